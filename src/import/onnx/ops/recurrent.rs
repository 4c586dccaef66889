//! `RNN`, `GRU` and `LSTM`.

use super::{Call, Operator, Value, several, values};
use crate::base::{DType, Result, bail, ensure};
use crate::nn::recur;
use crate::tensor::Tensor;

macro_rules! attributes {
    ($($more:literal)?) => {
        concat!("activation_alpha activation_beta activations clip direction hidden_size layout", $(" ", $more)?)
    };
}

pub(super) const OPERATORS: &[Operator] = &[
    several("RNN", 6, attributes!(), |call| layer(call, Cell::Plain)),
    several("GRU", 6, attributes!("linear_before_reset"), |call| {
        layer(call, Cell::Gru { resets_product: call.flag("linear_before_reset")? })
    }),
    several("LSTM", 8, attributes!("input_forget"), |call| {
        layer(call, Cell::Lstm { couples_gates: call.flag("input_forget")? })
    }),
];

#[derive(Clone, Copy)]
enum Cell {
    Plain,
    /// The reset gate scales the recurrent product and its bias, or else the state that goes into that product.
    Gru {
        resets_product: bool,
    },
    /// With coupled gates, the cell forgets as much as it takes in.
    Lstm {
        couples_gates: bool,
    },
}

type Activation = Box<dyn Fn(Tensor) -> Tensor>;

/// What one direction's step uses.
struct Direction<'a> {
    recurrent: Tensor,
    bias: Option<Tensor>,
    peepholes: Option<Tensor>,
    activations: &'a [Activation],
    clip: Option<f64>,
}

fn layer(call: &Call<'_>, cell: Cell) -> Result<Vec<Value>> {
    let (dtype, is_batch_first) = (call.tensor(0)?.dtype(), call.flag("layout")?);
    let wide = |number: usize| call.optional(number).map(|own| own.map(|own| own.cast(dtype.widened())));
    let turned = |x: Tensor| if is_batch_first { x.transpose(0, 1) } else { x };
    let x = turned(call.of_rank(0, 3..=3)?).cast(dtype.widened());
    let [weights, recurrent] = [call.of_rank(1, 3..=3)?, call.of_rank(2, 3..=3)?].map(|own| own.cast(x.dtype()));
    let reversals: &[bool] = call
        .choice("direction", &[("forward", &[false][..]), ("reverse", &[true]), ("bidirectional", &[false, true])])?;
    let (defaults, initial): (&[&str], _) = match cell {
        Cell::Plain => (&["Tanh"], vec![wide(5)?]),
        Cell::Gru { .. } => (&["Sigmoid", "Tanh"], vec![wide(5)?]),
        Cell::Lstm { .. } => (&["Sigmoid", "Tanh", "Tanh"], vec![wide(5)?, wide(6)?]),
    };
    let activations = activations(call, &defaults.repeat(reversals.len()))?;
    let lengths = call.optional(4)?.map(|lengths| lengths.cast(DType::I64));

    let (mut outputs, mut finals) = (Vec::new(), vec![Vec::new(); initial.len()]);
    for ((number, &is_reversed), activations) in reversals.iter().enumerate().zip(activations.chunks(defaults.len())) {
        let biases = wide(3)?.map(|both| both.select(0, number).chunk::<2>(0));
        let direction = Direction {
            recurrent: recurrent.select(0, number),
            bias: biases.as_ref().map(|[_, recurrent]| recurrent.clone()),
            peepholes: wide(7)?.map(|own| own.select(0, number)),
            activations,
            clip: call.attribute("clip")?,
        };
        let projected = x.linear(&weights.select(0, number), biases.as_ref().map(|[input, _]| input));
        let zeros = || Tensor::zeros((x.size(1), recurrent.size(2)), x.dtype());
        let start = initial.iter().map(|given| given.clone().map_or_else(zeros, |own| turned(own).select(0, number)));
        let step = |input: &Tensor, state: &[Tensor]| direction.step(cell, input, state);
        let (output, last) = recur(&projected, start.collect(), lengths.as_ref(), is_reversed, step)?;
        outputs.push(output);
        // ONNX does not say how an empty sequence ends. In ONNX Runtime it ends in zeros.
        let ending =
            |own: Tensor| lengths.iter().fold(own, |own, lengths| own.masked_fill(&lengths.eq(0).unsqueeze(1), 0));
        finals.iter_mut().zip(last).for_each(|(all, own)| all.push(ending(own)));
    }
    let y = Tensor::stack(&outputs, 1);
    let y = if is_batch_first { y.movedim(2, 0) } else { y };
    values([y].into_iter().chain(finals.iter().map(|own| turned(Tensor::stack(own, 0)))).map(|own| own.cast(dtype)))
}

impl Direction<'_> {
    fn activated(&self, number: usize, x: Tensor) -> Tensor {
        self.activations[number](self.clip.map_or(x.clone(), |clip| x.clamp(-clip, clip)))
    }

    fn step(&self, cell: Cell, input: &Tensor, state: &[Tensor]) -> Vec<Tensor> {
        let hidden = &state[0];
        let product = || hidden.linear(&self.recurrent, self.bias.as_ref());
        match cell {
            Cell::Plain => vec![self.activated(0, input + product())],
            Cell::Gru { resets_product } => {
                let ([update, reset, new], [own_update, own_reset, own_new]) = (input.chunk(1), product().chunk(1));
                let (update, reset) = (self.activated(0, update + own_update), self.activated(0, reset + own_reset));
                let last_third = |own: &Tensor| own.chunk::<3>(0)[2].clone();
                let recalled = match resets_product {
                    true => reset * own_new,
                    false => (reset * hidden)
                        .linear(&last_third(&self.recurrent), self.bias.as_ref().map(last_third).as_ref()),
                };
                vec![(1.0 - &update) * self.activated(1, new + recalled) + update * hidden]
            }
            Cell::Lstm { couples_gates } => {
                let [admit, emit, keep, new] = (input + product()).chunk(1);
                let gate = |sum: Tensor, number: usize, memory: &Tensor| {
                    let peeped = self.peepholes.as_ref().map(|all| &all.chunk::<3>(0)[number] * memory);
                    self.activated(0, peeped.map_or(sum.clone(), |peeped| sum + peeped))
                };
                let admit = gate(admit, 0, &state[1]);
                let keep = if couples_gates { 1.0 - &admit } else { gate(keep, 2, &state[1]) };
                let memory = keep * &state[1] + admit * self.activated(1, new);
                vec![gate(emit, 1, &memory) * self.activations[2](memory.clone()), memory]
            }
        }
    }
}

/// One for each of `defaults`. Those that have parameters take them in turn from the node's two lists.
fn activations(call: &Call<'_>, defaults: &[&str]) -> Result<Vec<Activation>> {
    let names = call.attribute::<&[String]>("activations")?;
    let names: Vec<&str> = names.map_or(defaults.to_vec(), |names| names.iter().map(String::as_str).collect());
    ensure!(names.len() >= defaults.len(), Format, "it has {} activations, and needs {}", names.len(), defaults.len());
    let mut alphas = call.get_or("activation_alpha", Vec::<f64>::new())?.into_iter();
    let mut betas = call.get_or("activation_beta", Vec::<f64>::new())?.into_iter();
    let mut activations: Vec<Activation> = Vec::new();
    for name in names {
        let mut alpha = |default: f64| alphas.next().unwrap_or(default);
        let mut beta = |default: f64| betas.next().unwrap_or(default);
        let (function, alpha, beta): (fn(Tensor, f64, f64) -> Tensor, _, _) = match &*name.to_ascii_lowercase() {
            "relu" => (|x, _, _| x.relu(), 0.0, 0.0),
            "tanh" => (|x, _, _| x.tanh(), 0.0, 0.0),
            "sigmoid" => (|x, _, _| x.sigmoid(), 0.0, 0.0),
            "softsign" => (|x, _, _| x.softsign(), 0.0, 0.0),
            "softplus" => (|x, _, _| x.softplus(1.0), 0.0, 0.0),
            "elu" => (|x, alpha, _| x.elu(alpha), alpha(1.0), 0.0),
            "leakyrelu" => (|x, alpha, _| x.leaky_relu(alpha), alpha(0.01), 0.0),
            "thresholdedrelu" => (|x, alpha, _| x.gt(alpha).where_cond(&x, 0), alpha(1.0), 0.0),
            "affine" => (|x, alpha, beta| x * alpha + beta, alpha(1.0), beta(0.0)),
            "scaledtanh" => (|x, alpha, beta| (x * beta).tanh() * alpha, alpha(1.0), beta(1.0)),
            "hardsigmoid" => (|x, alpha, beta| (x * alpha + beta).clamp(0.0, 1.0), alpha(0.2), beta(0.5)),
            _ => bail!(Unsupported, "the activation {name:?} is not supported"),
        };
        activations.push(Box::new(move |x| function(x, alpha, beta)));
    }
    Ok(activations)
}
