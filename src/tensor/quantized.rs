//! Tensors that are stored in blocks. An op that takes one gets its widened values, unless the result can be stored in the
//! same blocks.

use smallvec::SmallVec;

use super::tree::{Flat, Parts};
use super::{Ambient, Tensor, Value, op, trace};
use crate::base::{
    Array, Blocked, DType, Device, Expr, Quantization, RUN, Result, element_count, ensure, inverse_order, is_order,
};
use crate::eager;
use crate::graph::{Op, Token, Type, infer};

/// A tensor that is cast more often than this, with a loss each time, is widened.
const MOST_CASTS: usize = 3;

/// A matrix in blocks, which is reshaped to `shape`, permuted by `order`, and then cast to each of `casts`.
///
/// It is widened where it is used and not before. So in a trace, a product in a loop or after a graph break still finds
/// the blocks behind its operand.
#[derive(Clone)]
pub(crate) struct Quantized {
    quantization: Quantization,
    rows: usize,
    depth: usize,
    shape: Vec<usize>,
    order: Vec<usize>,
    casts: Vec<DType>,
    /// They may be real, fake or traced.
    pub words: Tensor,
}

crate::impl_tree!(
    enum Quantization {
        Q8_0,
        Q4_0,
        Q4_1,
        Q5_0,
        Q5_1,
        Q2_K,
        Q3_K,
        Q4_K,
        Q5_K,
        Q6_K,
        Affine4,
        Affine8,
    }
);

/// Quantization.
impl Tensor {
    /// These floats, rounded to a few bits each and stored in blocks along the last axis, whatever its length. The result
    /// has the same dtype and shape, and every op takes it. No gradient flows back through the rounding.
    ///
    /// It stays small as a capture, an argument, a result, a global or an external, in an artifact, on a GPU, and through
    /// `cast`, `reshape` and a transpose. Compiled products and lookups read the blocks where they lie. Any other op sees
    /// the widened values.
    ///
    /// A tensor of three or more axes whose last is shorter than 32 is taken for a convolution's weight. Its blocks then run
    /// through each filter, with the input's channels last. Rows are stored in sixteens, so a vector does not shrink.
    ///
    /// ```
    /// use tracekiln::Quantization;
    /// use tracekiln::prelude::*;
    ///
    /// let weight = Tensor::randn([48, 100], DType::F32, 0).quantize(Quantization::Q4_0);
    /// assert_eq!(weight.transpose(0, 1).quantization(), Some(Quantization::Q4_0));
    /// assert_eq!(weight.relu().quantization(), None);
    /// ```
    #[must_use]
    #[track_caller]
    pub fn quantize(&self, quantization: Quantization) -> Tensor {
        op("quantize", || {
            self.check()?;
            let (dtype, dims) = (self.dtype(), self.fixed_dims()?);
            ensure!(dtype.is_float(), DType, "only floats can be quantized, not {dtype}");
            ensure!(!dims.is_empty(), Shape, "a tensor of rank 0 has no axis to quantize along");
            if self.quantization() == Some(quantization) {
                return Ok(self.clone());
            }
            let (order, row_axes) = Quantized::arrangement(&dims);
            let shape: Vec<usize> = order.iter().map(|&axis| dims[axis]).collect();
            let [rows, depth] = [&shape[..row_axes], &shape[row_axes..]].map(|sizes| sizes.iter().product());
            let blocked = Blocked { quantization, rows, depth };
            let words = match self.value() {
                Value::Fake { .. } => Tensor::fake(&blocked.words_shape()[..], DType::I32),
                _ => Tensor::real(quantized_words(&self.host_array()?.permute(&order), blocked)?),
            };
            let words = trace::suspended(|| words.to(self.device()));
            words.check()?;
            let plain = Quantized { order: inverse_order(&order), ..Quantized::new(blocked, words, shape) };
            Ok(plain.cast(dtype).into())
        })
    }

    /// How it is stored, if that is in blocks.
    pub fn quantization(&self) -> Option<Quantization> {
        self.as_quantized().map(|own| own.quantization)
    }

    #[inline]
    pub(crate) fn as_quantized(&self) -> Option<&Quantized> {
        if let Value::Quantized(quantized) = self.value() { Some(quantized) } else { None }
    }

    /// Whether [`Tree::quantize_weights`] takes it: floats that are not in blocks yet, whose rows are long and fill a panel.
    pub(super) fn is_worth_quantizing(&self) -> bool {
        let Ok(dims) = self.fixed_dims() else { return false };
        let (rows, depth) = dims.split_at(Quantized::arrangement(&dims).1);
        let is_free = self.quantization().is_none() && self.own_link().is_none() && self.0.external.is_none();
        is_free && self.dtype().is_float() && Blocked::is_worthwhile(rows.iter().product(), depth.iter().product())
    }

    fn fixed_dims(&self) -> Result<Vec<usize>> {
        self.shape().into_iter().map(|size| size.get()).collect()
    }

    /// The same values, as a tensor that is not in blocks.
    pub(crate) fn widened(&self) -> Result<Tensor> {
        let Some(quantized) = self.as_quantized() else { return Ok(self.clone()) };
        match *quantized.words.value() {
            Value::Fake { device, .. } => Ok(Tensor::fake(quantized.dims(), self.dtype()).to(device)),
            _ if trace::is_compiling() => {
                let ty = self.ty()?;
                trace::record(Op::Cast(ty.dtype), &[self], &[&ty], ty.clone())
            }
            _ => Ok(Tensor::real(self.array()?.into_owned())),
        }
    }

    /// The result of a primitive on this tensor, which has the type `ty`, if it can share this one's blocks.
    pub(super) fn in_same_blocks(&self, op: &Op, ty: &Type) -> Result<Option<Tensor>> {
        let Some(own) = self.as_quantized() else { return Ok(None) };
        if let Some(cell) = self.0.external.as_ref().filter(|_| trace::is_compiling()) {
            return trace::external(cell)?.in_same_blocks(op, ty);
        }
        let same = match (op, ty.sizes_at(&[])) {
            (Op::Cast(dtype), _) if dtype.is_float() && own.casts.len() < MOST_CASTS => own.clone().cast(*dtype),
            (Op::Permute(order), _) => {
                Quantized { order: order.iter().map(|&axis| own.order[axis]).collect(), ..own.clone() }
            }
            (Op::Reshape(_), Some(shape)) if shape[..] == own.dims() => own.clone(),
            (Op::Reshape(_), Some(shape)) if own.order.is_sorted() => {
                Quantized { order: (0..shape.len()).collect(), shape: shape.to_vec(), ..own.clone() }
            }
            _ => return Ok(None),
        };
        Ok(Some(same.into()))
    }
}

/// The words for the floats of a host's `array`, in row-major order.
pub(crate) fn quantized_words(array: &Array, blocked: Blocked) -> Result<Array> {
    let wide = match array.dtype() {
        DType::F32 => array.clone(),
        _ => eager::evaluate(&Op::Cast(DType::F32), &[array], &Type { dtype: DType::F32, ..Type::of(array) }, &[])?,
    };
    blocked.quantize(&wide.values()?)
}

impl Quantized {
    /// The matrix that `words` hold, as a tensor of `f32` with this `shape`.
    pub fn new(Blocked { quantization, rows, depth }: Blocked, words: Tensor, shape: Vec<usize>) -> Quantized {
        Quantized { quantization, rows, depth, order: (0..shape.len()).collect(), shape, casts: Vec::new(), words }
    }

    /// The order of axes in which a tensor is stored, and how many of those count its rows.
    fn arrangement(dims: &[usize]) -> (Vec<usize>, usize) {
        match dims {
            [_, _, .., last] if *last < RUN => ([0].into_iter().chain(2..dims.len()).chain([1]).collect(), 1),
            _ => ((0..dims.len()).collect(), dims.len().saturating_sub(1)),
        }
    }

    fn blocked(&self) -> Blocked {
        Blocked { quantization: self.quantization, rows: self.rows, depth: self.depth }
    }

    pub fn dtype(&self) -> DType {
        self.casts.last().copied().unwrap_or(DType::F32)
    }

    pub fn dims(&self) -> Vec<usize> {
        self.order.iter().map(|&axis| self.shape[axis]).collect()
    }

    pub fn with_words(&self, words: Tensor) -> Tensor {
        Quantized { words, ..self.clone() }.into()
    }

    fn cast(mut self, dtype: DType) -> Quantized {
        // A cast to f32 or f64 has changed no value.
        self.casts.pop_if(|last| last.widened() == *last);
        if self.dtype() != dtype {
            self.casts.push(dtype);
        }
        self
    }

    /// The primitives that lead from the words to the tensor, each with the type of its result.
    pub(super) fn steps(&self) -> SmallVec<[(Op, Type); 4]> {
        let ty = |dtype, sizes: &[usize]| Type { dtype, shape: sizes.iter().copied().map(Expr::from).collect() };
        let (matrix, shaped, dims) = ([self.rows, self.depth], ty(DType::F32, &self.shape), self.dims());
        let mut steps = SmallVec::from_iter([(Op::Widen(self.blocked()), ty(DType::F32, &matrix))]);
        if self.shape != matrix {
            steps.push((Op::Reshape(shaped.shape.clone()), shaped));
        }
        if !self.order.is_sorted() {
            steps.push((Op::Permute(self.order.clone()), ty(DType::F32, &dims)));
        }
        steps.extend(self.casts.iter().map(|&dtype| (Op::Cast(dtype), ty(dtype, &dims))));
        steps
    }

    /// The type of the tensor, if the words can be used here and now, and are those of its matrix.
    pub(super) fn ty(&self) -> Result<Type> {
        infer(&Op::Widen(self.blocked()), &[&self.words.ty()?], &mut Ambient)?;
        Ok(Type { dtype: self.dtype(), shape: self.dims().into_iter().map(Expr::from).collect() })
    }

    /// The tensor's values, on the device of its words.
    pub(super) fn widen(&self) -> Result<Array> {
        let words = self.words.array()?.into_owned();
        self.steps().iter().try_fold(words, |array, (op, ty)| eager::evaluate(op, &[&array], ty, &[]))
    }

    /// Some rows of a matrix on the host that is stored as it stands. Eager mode then widens only what it looks up.
    pub fn rows_at(&self, ids: &[i64]) -> Result<Option<Tensor>> {
        let is_plain = self.shape == [self.rows, self.depth] && self.order.is_sorted();
        let has = |id: &i64| usize::try_from(*id).is_ok_and(|row| row < self.rows);
        if !is_plain || self.words.device() != Device::Cpu || !ids.iter().all(has) {
            return Ok(None);
        }
        self.ty()?;
        let rows = Tensor::real(self.blocked().widen(&*self.words.array()?, ids.iter().map(|&id| id as usize))?);
        self.casts.iter().try_fold(rows, |rows, &dtype| super::apply(Op::Cast(dtype), &[&rows])).map(Some)
    }

    /// Adds it to a call's tree as a struct, so that its words are passed and all else is guarded.
    pub(super) fn open<'a>(&'a self, flat: &mut Flat<'a>) {
        flat.tokens.push(Token::Quantized(self.quantization));
        flat.fields(6);
        flat.field("rows", &self.rows);
        flat.field("depth", &self.depth);
        flat.field("shape", &self.shape);
        flat.field("order", &self.order);
        flat.field("casts", &self.casts);
        flat.field("words", &self.words);
    }

    /// Undoes [`Quantized::open`], after its first token. The tree may come from a file.
    pub(super) fn close(quantization: Quantization, parts: &mut Parts<'_>) -> Result<Tensor> {
        parts.fields("a quantized tensor", 6)?;
        let own = Quantized {
            quantization,
            rows: parts.field("rows")?,
            depth: parts.field("depth")?,
            shape: parts.field("shape")?,
            order: parts.field("order")?,
            casts: parts.field("casts")?,
            words: parts.field("words")?,
        };
        let fits = element_count(&own.shape)? == element_count(&[own.rows, own.depth])?
            && is_order(&own.order, own.shape.len())
            && own.casts.iter().all(|dtype| dtype.is_float());
        ensure!(
            fits,
            Format,
            "a matrix of {} by {} in blocks cannot be viewed as {:?}",
            own.rows,
            own.depth,
            own.shape
        );
        Ok(own.into())
    }
}

impl From<Quantized> for Tensor {
    fn from(quantized: Quantized) -> Tensor {
        Tensor::new(Value::Quantized(Box::new(quantized)))
    }
}
