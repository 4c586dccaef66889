//! Convolution layers.

use super::{BatchNorm, Init, Weights};
use crate::base::{DType, Result, ensure};
use crate::ops::options::ConvOptions;
use crate::tensor::{Tensor, attempt};

macro_rules! layers {
    ($($(#[$doc:meta])* $name:ident $transposed:literal [$one:ident $two:ident $three:ident];)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug)]
        #[non_exhaustive]
        pub struct $name {
            /// As the op takes it.
            pub weight: Tensor,
            /// `[outputs]`.
            pub bias: Option<Tensor>,
            /// How the kernel moves.
            pub options: ConvOptions,
        }
        crate::impl_tree!($name { weight, bias, options });

        impl $name {
            /// Takes `weight` and `bias`. `kernel` has a size for each of one to three spatial axes.
            #[track_caller]
            pub fn new<const N: usize>(
                weights: &Weights,
                inputs: usize,
                outputs: usize,
                kernel: [usize; N],
                options: ConvOptions,
            ) -> Result<$name> {
                Self::with(weights, [inputs, outputs], &kernel, options, true)
            }

            /// Takes `weight` alone.
            #[track_caller]
            pub fn without_bias<const N: usize>(
                weights: &Weights,
                inputs: usize,
                outputs: usize,
                kernel: [usize; N],
                options: ConvOptions,
            ) -> Result<$name> {
                Self::with(weights, [inputs, outputs], &kernel, options, false)
            }

            #[doc = concat!("[`Tensor::", stringify!($two), "`], or its like for the kernel's axes.")]
            #[must_use]
            #[track_caller]
            pub fn forward(&self, x: &Tensor) -> Tensor {
                match self.weight.rank() {
                    ..=3 => x.$one(&self.weight, &self.bias, self.options.clone()),
                    4 => x.$two(&self.weight, &self.bias, self.options.clone()),
                    _ => x.$three(&self.weight, &self.bias, self.options.clone()),
                }
            }

            #[track_caller]
            fn with(
                weights: &Weights,
                [inputs, outputs]: [usize; 2],
                kernel: &[usize],
                options: ConvOptions,
                biased: bool,
            ) -> Result<$name> {
                attempt(stringify!($name), || {
                    let channels = if $transposed { [inputs, outputs] } else { [outputs, inputs] };
                    let (shape, init) = weight_shape(channels, kernel, options.groups)?;
                    let weight = weights.get("weight", shape, init)?;
                    Ok($name { weight, bias: weights.bias(biased, [outputs], init)?, options })
                })
            }
        }
    )*};
}

layers! {
    /// `torch.nn.Conv1d`, `Conv2d` or `Conv3d`, by its kernel.
    Conv false [conv1d conv2d conv3d];
    /// `torch.nn.ConvTranspose1d`, `ConvTranspose2d` or `ConvTranspose3d`, by its kernel.
    ConvTranspose true [conv_transpose1d conv_transpose2d conv_transpose3d];
}

fn weight_shape([whole, grouped]: [usize; 2], kernel: &[usize], groups: usize) -> Result<(Vec<usize>, Init)> {
    ensure!((1..=3).contains(&kernel.len()), Argument, "the kernel {kernel:?} is not for one to three axes");
    let divides = groups > 0 && whole.is_multiple_of(groups) && grouped.is_multiple_of(groups);
    ensure!(divides, Argument, "{whole} and {grouped} channels are not each {groups} equal groups");
    let fan_in = kernel.iter().fold(grouped / groups, |count, &size| count.saturating_mul(size));
    Ok(([&[whole, grouped / groups], kernel].concat(), Init::for_fan_in(fan_in)))
}

impl Conv {
    /// One convolution that does this one and then `norm` with its running statistics, for inference. The
    /// parameters are worked in `f64`, and rounded once.
    #[track_caller]
    pub fn fold_batch_norm(&self, norm: &BatchNorm) -> Result<Conv> {
        attempt("fold_batch_norm", || {
            let (channels, normed, wide) = (self.weight.size(0), norm.weight.size(0), |x: &Tensor| x.cast(DType::F64));
            ensure!(channels == normed, Shape, "the convolution has {channels} channels, and the norm {normed}");
            let scale = wide(&norm.weight) * (wide(&norm.running_var) + norm.eps).rsqrt();
            let centred = self.bias.iter().fold(-wide(&norm.running_mean), |shift, bias| shift + wide(bias));
            let weight = (wide(&self.weight).flatten(1, -1) * scale.unsqueeze(1)).reshape(self.weight.shape());
            let [weight, bias] = [weight, centred * scale + wide(&norm.bias)].map(|x| x.cast(self.weight.dtype()));
            weight.check().and(bias.check())?;
            Ok(Conv { weight, bias: Some(bias), options: self.options.clone() })
        })
    }
}
