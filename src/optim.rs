//! Optimizers, as plain functions over trees.
//!
//! Each takes the parameters, a like tree of gradients from [`Gradients::wrt`](crate::Gradients::wrt), and its state.
//! With the parameters and the state as `&mut` arguments, forward, backward and the update compile into one program.
//! A learning rate that is a tensor may change from call to call with no new compile.
//!
//! ```
//! use tracekiln::nn::{Linear, Weights};
//! use tracekiln::optim::{AdamWOptions, AdamWState, adamw};
//! use tracekiln::prelude::*;
//!
//! let step = compile(|model: &mut Linear, state: &mut AdamWState, x: &Tensor, rate: &Tensor| {
//!     let tracked = model.requires_grad();
//!     let loss = tracked.forward(x).mse_loss(&x.sum_keepdim(1), LossReduction::Mean);
//!     adamw(model, &loss.backward()?.wrt(&tracked), state, rate, AdamWOptions::new())?;
//!     Ok(loss.detach())
//! });
//! let mut model = Linear::new(&Weights::random(0), 4, 1)?;
//! let (mut state, x) = (AdamWState::new(&model), Tensor::randn([64, 4], DType::F32, 1));
//! let mut loss = Tensor::scalar(0f32);
//! for left in (0..100).rev() {
//!     loss = step.call((&mut model, &mut state, &x, &Tensor::scalar(left as f32 * 0.002)))?;
//! }
//! assert!(loss.item::<f32>()? < 1e-3 && step.stats().compiles == 1);
//! # Ok::<(), Error>(())
//! ```

pub use crate::autograd::is_absent;
use crate::base::{DType, Result, ensure};
use crate::graph::{Token, token_paths};
use crate::nn::shaped;
use crate::ops::Operand;
use crate::ops::options::setters;
use crate::tensor::trace::is_compiling;
use crate::tensor::tree::{Flat, Parts, Snapshot, Tree};
use crate::tensor::{Tensor, attempt, op};

/// The settings of [`sgd`]. They start from PyTorch's defaults: no momentum and no weight decay.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SgdOptions {
    momentum: f64,
    nesterov: bool,
    weight_decay: f64,
}
crate::impl_tree!(SgdOptions { momentum, nesterov, weight_decay });

impl SgdOptions {
    /// Plain gradient descent.
    pub fn new() -> SgdOptions {
        SgdOptions::default()
    }

    setters! {
        /// The share of the last step's direction that the next one keeps.
        momentum(momentum: f64) => momentum = momentum;
        /// Whether a step looks ahead by its momentum.
        nesterov(nesterov: bool) => nesterov = nesterov;
        /// The share of each parameter that is added to its gradient.
        weight_decay(decay: f64) => weight_decay = decay;
    }
}

/// What [`sgd`] keeps from step to step. It is a tree.
#[derive(Clone, Debug)]
pub struct SgdState {
    momentum_buffer: Vec<Tensor>,
}
crate::impl_tree!(SgdState { momentum_buffer });

impl SgdState {
    /// The state before the first step.
    pub fn new(parameters: &impl Tree) -> SgdState {
        SgdState { momentum_buffer: moments(parameters) }
    }
}

/// One step of `torch.optim.SGD`. If it fails, it changes nothing.
///
/// ```
/// use tracekiln::prelude::*;
///
/// use tracekiln::optim::{SgdOptions, SgdState, sgd};
///
/// let mut weight = Tensor::scalar(3f32);
/// let (tracked, mut state) = (weight.requires_grad(), SgdState::new(&weight));
/// sgd(&mut weight, &tracked.square().backward()?.wrt(&tracked), &mut state, 0.25, SgdOptions::new())?;
/// assert_eq!(weight.item::<f32>()?, 1.5);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn sgd<T: Tree>(
    parameters: &mut T,
    gradients: &T,
    state: &mut SgdState,
    learning_rate: impl Operand,
    options: SgdOptions,
) -> Result<()> {
    attempt("sgd", || {
        let (SgdOptions { momentum, nesterov, weight_decay }, rate) =
            (options, Tensor::full((), learning_rate, DType::F64).detach());
        ensure!(momentum >= 0.0 && weight_decay >= 0.0, Argument, "{options:?} has a negative setting");
        update(parameters, gradients, [&mut state.momentum_buffer], |_, parameter, gradient, [buffer]| {
            let mut direction = if weight_decay > 0.0 { gradient + &parameter * weight_decay } else { gradient };
            if momentum > 0.0 {
                *buffer = &*buffer * momentum + &direction;
                direction = if nesterov { direction + &*buffer * momentum } else { buffer.clone() };
            }
            &parameter - direction * rate.cast(parameter.dtype())
        })
    })
}

/// The settings of [`adamw`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdamWOptions {
    betas: (f64, f64),
    eps: f64,
    weight_decay: f64,
}
crate::impl_tree!(AdamWOptions { betas, eps, weight_decay });

impl AdamWOptions {
    /// PyTorch's defaults: betas of 0.9 and 0.999, an `eps` of 1e-8 and a weight decay of 0.01.
    pub fn new() -> AdamWOptions {
        AdamWOptions { betas: (0.9, 0.999), eps: 1e-8, weight_decay: 0.01 }
    }

    setters! {
        /// How slowly the running means of the gradient, and of its square, forget.
        betas(betas: (f64, f64)) => betas = betas;
        /// What is added to the divisor.
        eps(eps: f64) => eps = eps;
        /// Each step shrinks a parameter by this times the learning rate.
        weight_decay(decay: f64) => weight_decay = decay;
    }
}

impl Default for AdamWOptions {
    fn default() -> AdamWOptions {
        AdamWOptions::new()
    }
}

/// What [`adamw`] keeps from step to step. It is a tree.
///
/// As in PyTorch, a parameter's running means are corrected by the number of steps in which it had a gradient. A
/// compiled function counts those in a state that is among its arguments. One that it captures, or reads from a
/// [`Global`](crate::Global), must keep its structure, and so is counted only if such a call or an eager step began to.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AdamWState {
    /// The number of steps so far, as an `i64` of rank 0. It counts each step, whichever parameters that moved.
    pub step: Tensor,
    exp_avg: Vec<Tensor>,
    exp_avg_sq: Vec<Tensor>,
    /// For each parameter, how many of the steps gave it no gradient.
    skipped: Tensor,
    /// If not, `skipped` is zeros, and is in the tree only as a call's argument.
    counts_skipped: bool,
}

impl Tree for AdamWState {
    fn flatten_tree<'a>(&'a self, flat: &mut Flat<'a>) {
        let shows_skipped = flat.shows_added("skipped_steps", self.counts_skipped);
        flat.fields(3 + usize::from(shows_skipped));
        flat.field("step", &self.step);
        flat.field("exp_avg", &self.exp_avg);
        flat.field("exp_avg_sq", &self.exp_avg_sq);
        if shows_skipped {
            flat.field("skipped_steps", &self.skipped);
        }
    }

    fn rebuild(parts: &mut Parts<'_>) -> Result<AdamWState> {
        let counts_skipped = parts.fields_and_added("AdamWState", 3)?;
        let (step, exp_avg, exp_avg_sq): (_, Vec<Tensor>, _) =
            (parts.field("step")?, parts.field("exp_avg")?, parts.field("exp_avg_sq")?);
        let skipped =
            if counts_skipped { parts.field("skipped_steps")? } else { Tensor::zeros([exp_avg.len()], DType::I64) };
        Ok(AdamWState { step, exp_avg, exp_avg_sq, skipped, counts_skipped })
    }
}

impl AdamWState {
    /// The state before the first step.
    pub fn new(parameters: &impl Tree) -> AdamWState {
        let exp_avg = moments(parameters);
        AdamWState {
            step: Tensor::scalar(0i64),
            skipped: Tensor::zeros([exp_avg.len()], DType::I64),
            counts_skipped: is_compiling(),
            exp_avg,
            exp_avg_sq: moments(parameters),
        }
    }
}

/// One step of `torch.optim.AdamW`. If it fails, it changes nothing.
#[track_caller]
pub fn adamw<T: Tree>(
    parameters: &mut T,
    gradients: &T,
    state: &mut AdamWState,
    learning_rate: impl Operand,
    options: AdamWOptions,
) -> Result<()> {
    attempt("adamw", || {
        let AdamWOptions { betas: (first, second), eps, weight_decay } = options;
        let valid = [first, second].iter().all(|beta| (0.0..1.0).contains(beta)) && eps >= 0.0 && weight_decay >= 0.0;
        ensure!(valid, Argument, "{options:?} has a beta outside 0..1, or a negative setting");
        let (step, rate) = (&state.step + 1, Tensor::full((), learning_rate, DType::F64).detach());
        let absent = gradients.tensors().into_iter().map(is_absent).collect::<Result<Vec<_>>>()?;
        // `step` is public, and may have been set back.
        let own_steps = (&step - &state.skipped).clamp_min(1);
        let correction = |beta: f64| 1.0 - Tensor::scalar(beta).pow(&own_steps);
        let kept = 1.0 - &rate * weight_decay;
        let factors = [&rate / correction(first), correction(second).rsqrt()];
        let narrow_factors = factors.each_ref().map(|factor| factor.cast(DType::F32));
        update(
            parameters,
            gradients,
            [&mut state.exp_avg, &mut state.exp_avg_sq],
            |number, parameter, gradient, [mean, square]| {
                let factors = if parameter.dtype() == DType::F64 { &factors } else { &narrow_factors };
                let [size, scale] = factors.each_ref().map(|factor| factor.select(0, number));
                let kept = kept.cast(parameter.dtype());
                *mean = (&gradient - &*mean) * (1.0 - first) + &*mean;
                *square = &*square * second + gradient.square() * (1.0 - second);
                parameter * kept - &*mean / (square.sqrt() * scale + eps) * size
            },
        )?;
        state.step = step;
        // A loop, and a function that is compiled ahead of time, must give back the structure that they took.
        if absent.contains(&true) && (state.counts_skipped || !is_compiling()) {
            let count = absent.len();
            state.skipped += Tensor::from_vec(absent, [count]);
            state.counts_skipped = true;
        }
        Ok(())
    })
}

/// Scales the gradients down, if need be, so that the length of all of them together is at most `most`. Returns the
/// length that they had.
#[track_caller]
pub fn clip_grad_norm<T: Tree>(gradients: &mut T, most: f64) -> Tensor {
    op("clip_grad_norm", || {
        ensure!(most >= 0.0, Argument, "the greatest length {most} is negative");
        let tree = Snapshot::of(gradients);
        let floats = tree.leaves.tensors.iter().filter(|gradient| gradient.dtype().is_float());
        // By rows first, so that threads can share a large tensor.
        let squares = floats.map(|gradient| gradient.cast(gradient.dtype().widened()).square().sum(-1).sum(..));
        let length = squares.fold(Tensor::scalar(0f32), |total, square| total + square).sqrt();
        length.check()?;
        let scale = (most / (&length + 1e-6)).clamp_max(1.0);
        *gradients =
            tree.restore_with(tree.leaves.tensors.iter().map(|gradient| (gradient * &scale).cast(gradient.dtype())));
        Ok(length)
    })
}

/// Zeros for each tensor, in at least `f32`: a half would lose what a step adds. A quantized one is never trained, and
/// gets no room.
fn moments(parameters: &impl Tree) -> Vec<Tensor> {
    let shape = |tensor: &Tensor| if tensor.quantization().is_some() { vec![0.into()] } else { tensor.shape() };
    parameters.tensors().into_iter().map(|tensor| Tensor::zeros(shape(tensor), tensor.dtype().widened())).collect()
}

/// Gives `step` each parameter that has a gradient: its number, then itself, its gradient and its moments, in the dtype
/// of the moments.
fn update<T: Tree, const N: usize>(
    parameters: &mut T,
    gradients: &T,
    moments: [&mut Vec<Tensor>; N],
    step: impl Fn(usize, Tensor, Tensor, [&mut Tensor; N]) -> Tensor,
) -> Result<()> {
    let (tree, gradients) = (Snapshot::of(parameters), Snapshot::of(gradients));
    let (mut tensors, mut next) = (tree.leaves.tensors.to_vec(), moments.each_ref().map(|own| own.to_vec()));
    let alike = tree.tokens == gradients.tokens && next.iter().all(|own| own.len() == tensors.len());
    ensure!(alike, Argument, "the gradients, or the state, are those of other parameters");
    let paths = token_paths("parameters", &tree.tokens)
        .into_iter()
        .zip(&tree.tokens)
        .filter(|(_, token)| **token == Token::Tensor);
    for (number, ((parameter, gradient), (path, _))) in
        tensors.iter_mut().zip(&gradients.leaves.tensors).zip(paths).enumerate()
    {
        if is_absent(gradient)? {
            continue;
        }
        let (shape, dtype) = (parameter.shape(), parameter.dtype());
        ensure!(dtype.is_float(), DType, "{path} holds {dtype}, and cannot be trained");
        shaped(format_args!("the gradient of {path}"), gradient, &shape)?;
        next.iter().try_for_each(|own| shaped(format_args!("the state of {path}"), &own[number], &shape).map(drop))?;
        let wide = |x: &Tensor| x.detach().cast(dtype.widened());
        *parameter =
            step(number, wide(parameter), wide(gradient), next.each_mut().map(|own| &mut own[number])).cast(dtype);
        parameter.check()?;
    }
    *parameters = tree.restore_with(tensors);
    moments.into_iter().zip(next).for_each(|(own, next)| *own = next);
    Ok(())
}
