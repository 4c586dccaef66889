//! Recurrent layers.

use std::collections::BTreeMap;

use super::recurrence::is_running;
use super::weights::shaped;
use super::{Init, Weights, recur};
use crate::base::{Result, bail, ensure, error};
use crate::ops::options::setters;
use crate::ops::shared_dtype;
use crate::tensor::tree::{Flat, Parts, Tree};
use crate::tensor::{Dim, Tensor, attempt};

/// How an [`Lstm`], a [`Gru`] or an [`Rnn`] is laid out. It starts from PyTorch's defaults.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RecurrentOptions {
    num_layers: usize,
    bias: bool,
    batch_first: bool,
    bidirectional: bool,
}
crate::impl_tree!(RecurrentOptions { num_layers, bias, batch_first, bidirectional });

impl RecurrentOptions {
    /// One layer with biases, which goes forwards through `[time, batch, inputs]`.
    pub fn new() -> RecurrentOptions {
        RecurrentOptions { num_layers: 1, bias: true, batch_first: false, bidirectional: false }
    }

    setters! {
        /// How many layers there are. Each takes the outputs of the one before.
        num_layers(count: usize) => num_layers = count;
        /// Whether the cells have biases.
        bias(bias: bool) => bias = bias;
        /// Whether inputs and outputs are `[batch, time, ..]`. The state's axes stay as they are.
        batch_first(batch_first: bool) => batch_first = batch_first;
        /// Whether each layer has a second cell that goes backwards, whose outputs follow the first's on the last axis.
        bidirectional(bidirectional: bool) => bidirectional = bidirectional;
    }

    /// For each cell of a layer, whether it goes backwards.
    fn directions(&self) -> &'static [bool] {
        if self.bidirectional { &[false, true] } else { &[false] }
    }
}

impl Default for RecurrentOptions {
    fn default() -> RecurrentOptions {
        RecurrentOptions::new()
    }
}

/// `torch.nn.LSTM`.
///
/// ```
/// use tracekiln::nn::{Lstm, RecurrentOptions, Weights};
/// use tracekiln::prelude::*;
///
/// let lstm = Lstm::new(&Weights::random(0), 3, 8, RecurrentOptions::new().bidirectional(true))?;
/// let (outputs, (hidden, _cell)) = lstm.forward(&Tensor::ones([5, 4, 3], DType::F32), None, None);
/// assert_eq!((outputs.dims(), hidden.dims()), (vec![5, 4, 16], vec![2, 4, 8]));
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Lstm(Stack<()>);

impl Lstm {
    /// Takes `weight_ih_l0`, `weight_hh_l0`, `bias_ih_l0` and `bias_hh_l0`, and the like for each further layer. Those of
    /// a cell that goes backwards end in `_reverse`.
    #[track_caller]
    pub fn new(weights: &Weights, inputs: usize, hidden: usize, options: RecurrentOptions) -> Result<Lstm> {
        attempt("Lstm", || Stack::new(weights, inputs, hidden, 4, (), options).map(Lstm))
    }

    /// The last layer's outputs for `x`, and each cell's last hidden and cell state.
    ///
    /// `x` is `[time, batch, inputs]`, and the outputs are `[time, batch, directions * hidden]`. Each part of a state is
    /// `[layers * directions, batch, hidden]`, and starts as zeros if there is none. With no batch, every operand goes
    /// without that axis.
    ///
    /// `lengths` is `[batch]`, and stands for PyTorch's packed sequences. Beyond its length, a sequence's inputs are
    /// ignored and its outputs are zeros. Its last state is that at its end, where a cell that goes backwards starts.
    #[must_use]
    #[track_caller]
    pub fn forward(
        &self,
        x: &Tensor,
        state: Option<(&Tensor, &Tensor)>,
        lengths: Option<&Tensor>,
    ) -> (Tensor, (Tensor, Tensor)) {
        let state = state.map(<[&Tensor; 2]>::from);
        let (outputs, state) = self
            .0
            .forward("Lstm", x, state, lengths, |of_input, of_hidden, state| lstm_cell(of_input, of_hidden, &state[1]));
        (outputs, state.into())
    }
}

/// An LSTM's next hidden and cell state, from what the input and the hidden state add to its gates.
pub(crate) fn lstm_cell(of_input: &Tensor, of_hidden: &Tensor, cell: &Tensor) -> [Tensor; 2] {
    let [input, forget, candidate, output] = (of_input + of_hidden).chunk(-1);
    let cell = forget.sigmoid() * cell + input.sigmoid() * candidate.tanh();
    [output.sigmoid() * cell.tanh(), cell]
}

/// `torch.nn.GRU`.
#[derive(Clone, Debug)]
pub struct Gru(Stack<()>);

impl Gru {
    /// Takes parameters by the same names as [`Lstm::new`].
    #[track_caller]
    pub fn new(weights: &Weights, inputs: usize, hidden: usize, options: RecurrentOptions) -> Result<Gru> {
        attempt("Gru", || Stack::new(weights, inputs, hidden, 3, (), options).map(Gru))
    }

    /// The last layer's outputs for `x`, and each cell's last state. The shapes are those of [`Lstm::forward`].
    #[must_use]
    #[track_caller]
    pub fn forward(&self, x: &Tensor, state: Option<&Tensor>, lengths: Option<&Tensor>) -> (Tensor, Tensor) {
        let state = state.map(|hidden| [hidden]);
        let (outputs, [state]) = self
            .0
            .forward("Gru", x, state, lengths, |of_input, of_hidden, state| [gru_cell(of_input, of_hidden, &state[0])]);
        (outputs, state)
    }
}

/// A GRU's next state, from what the input and the state add to its gates.
pub(crate) fn gru_cell(of_input: &Tensor, of_hidden: &Tensor, hidden: &Tensor) -> Tensor {
    let (of_input, of_hidden) = (of_input.chunk::<3>(-1), of_hidden.chunk::<3>(-1));
    let [reset, update] = [0, 1].map(|gate| (&of_input[gate] + &of_hidden[gate]).sigmoid());
    let candidate = (&of_input[2] + reset * &of_hidden[2]).tanh();
    (hidden - &candidate) * update + candidate
}

/// The activation of an [`Rnn`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Nonlinearity {
    /// [`Tensor::tanh`], which is PyTorch's default.
    #[default]
    Tanh,
    /// [`Tensor::relu`].
    Relu,
}
crate::impl_tree!(
    enum Nonlinearity {
        Tanh,
        Relu,
    }
);

/// `torch.nn.RNN`.
#[derive(Clone, Debug)]
pub struct Rnn(Stack<Nonlinearity>);

impl Rnn {
    /// Takes parameters by the same names as [`Lstm::new`].
    #[track_caller]
    pub fn new(
        weights: &Weights,
        inputs: usize,
        hidden: usize,
        nonlinearity: Nonlinearity,
        options: RecurrentOptions,
    ) -> Result<Rnn> {
        attempt("Rnn", || Stack::new(weights, inputs, hidden, 1, nonlinearity, options).map(Rnn))
    }

    /// The last layer's outputs for `x`, and each cell's last state. The shapes are those of [`Lstm::forward`].
    #[must_use]
    #[track_caller]
    pub fn forward(&self, x: &Tensor, state: Option<&Tensor>, lengths: Option<&Tensor>) -> (Tensor, Tensor) {
        let state = state.map(|hidden| [hidden]);
        let (outputs, [state]) = self.0.forward("Rnn", x, state, lengths, |of_input, of_hidden, _| match self.0.cell {
            Nonlinearity::Tanh => [(of_input + of_hidden).tanh()],
            Nonlinearity::Relu => [(of_input + of_hidden).relu()],
        });
        (outputs, state)
    }
}

/// The cells of all layers and directions. `Cell` is whatever settings their kind has.
#[derive(Clone, Debug)]
struct Stack<Cell> {
    cell: Cell,
    options: RecurrentOptions,
    /// By PyTorch's names. A bias that is not wanted is `None`, so that loading one is refused.
    parameters: BTreeMap<String, Option<Tensor>>,
}

/// PyTorch's name for a parameter of one cell.
fn name_of(parameter: &str, layer: usize, reverse: bool) -> String {
    format!("{parameter}_l{layer}{}", if reverse { "_reverse" } else { "" })
}

impl<Cell> Stack<Cell> {
    fn new(
        weights: &Weights,
        inputs: usize,
        hidden: usize,
        gates: usize,
        cell: Cell,
        options: RecurrentOptions,
    ) -> Result<Stack<Cell>> {
        let layers = options.num_layers;
        ensure!(
            hidden > 0 && layers > 0,
            Argument,
            "the hidden size is {hidden} and num_layers {layers}, but neither may be 0"
        );
        let (rows, init, mut parameters) = (hidden.saturating_mul(gates), Init::for_fan_in(hidden), BTreeMap::new());
        for layer in 0..layers {
            let inputs = if layer == 0 { inputs } else { hidden * options.directions().len() };
            for &reverse in options.directions() {
                for (weight, bias, columns) in [("weight_ih", "bias_ih", inputs), ("weight_hh", "bias_hh", hidden)] {
                    let (weight, bias) = (name_of(weight, layer, reverse), name_of(bias, layer, reverse));
                    if !options.bias
                        && let Some(name) = weights.stored_name(&bias)
                    {
                        bail!(Argument, "there is a weight {name:?}, but the layer has no bias");
                    }
                    parameters.insert(weight.clone(), Some(weights.get(&weight, [rows, columns], init)?));
                    parameters
                        .insert(bias.clone(), options.bias.then(|| weights.get(&bias, [rows], init)).transpose()?);
                }
            }
        }
        Ok(Stack { cell, options, parameters })
    }

    fn parameter(&self, parameter: &str, layer: usize, reverse: bool) -> Option<&Tensor> {
        self.parameters.get(&name_of(parameter, layer, reverse))?.as_ref()
    }

    fn weight(&self, parameter: &str, layer: usize, reverse: bool) -> Result<&Tensor> {
        let missing = || error!(Argument, "the layer has no {}", name_of(parameter, layer, reverse));
        self.parameter(parameter, layer, reverse).ok_or_else(missing)
    }

    /// `step` makes a cell's next state of what the input adds to its gates, what the hidden state adds, and its state.
    #[track_caller]
    fn forward<const PARTS: usize>(
        &self,
        name: &'static str,
        x: &Tensor,
        state: Option<[&Tensor; PARTS]>,
        lengths: Option<&Tensor>,
        step: impl Fn(&Tensor, &Tensor, &[Tensor]) -> [Tensor; PARTS],
    ) -> (Tensor, [Tensor; PARTS]) {
        let results = attempt(name, || {
            let weight = self.weight("weight_hh", 0, false)?;
            let dtype = shared_dtype([x.floats_only()?, weight].into_iter().chain(state.into_iter().flatten()))?;
            let is_batched = x.of_rank("the input", 2..=3)?.rank() == 3;
            let time_axis = usize::from(is_batched && self.options.batch_first);
            let x = x.movedim(time_axis, 0);

            let batch = &x.shape()[1..x.rank() - 1];
            let cells = Dim::from(self.options.num_layers * self.options.directions().len());
            let state_shape = [&[cells], batch, &[weight.size(1)]].concat();
            let zeros = Tensor::zeros(&state_shape, dtype);
            let state = state.unwrap_or([&zeros; PARTS]);
            for part in state {
                shaped("the state", part, &state_shape)?;
            }
            let lengths = lengths.map(|own| shaped("lengths", own, batch)).transpose()?.map(Tensor::at_least_1d);

            let with_batch = |x: &Tensor| if is_batched { x.clone() } else { x.unsqueeze(1) };
            let like_input = |x: Tensor| if is_batched { x } else { x.squeeze(1) };
            let (outputs, state) =
                self.through_layers(with_batch(&x), state.map(with_batch), lengths.as_ref(), step)?;
            Ok((like_input(outputs).movedim(0, time_axis), state.map(like_input)))
        });
        results.unwrap_or_else(|error| {
            let failed = Tensor::failed(error);
            (failed.clone(), std::array::from_fn(|_| failed.clone()))
        })
    }

    /// `x` is `[time, batch, inputs]`, and each part of the state `[cells, batch, hidden]`.
    fn through_layers<const PARTS: usize>(
        &self,
        mut x: Tensor,
        state: [Tensor; PARTS],
        lengths: Option<&Tensor>,
        step: impl Fn(&Tensor, &Tensor, &[Tensor]) -> [Tensor; PARTS],
    ) -> Result<(Tensor, [Tensor; PARTS])> {
        if let Some(lengths) = lengths {
            // Otherwise a NaN in the padding would reach the gradients, as 0 times NaN.
            x = is_running(lengths, x.size(0), x.size(1))?.where_cond(&x, 0);
        }
        let mut last_states: Vec<Vec<Tensor>> = Vec::new();
        for layer in 0..self.options.num_layers {
            let mut outputs = Vec::new();
            for &reverse in self.options.directions() {
                let bias = |name| self.parameter(name, layer, reverse);
                let projected = x.linear(self.weight("weight_ih", layer, reverse)?, bias("bias_ih"));
                let (weight, bias) = (self.weight("weight_hh", layer, reverse)?, bias("bias_hh"));
                let first = state.iter().map(|part| part.select(0, last_states.len())).collect();
                let (output, last) = recur(&projected, first, lengths, reverse, |of_input, state| {
                    step(of_input, &state[0].linear(weight, bias), state).into()
                })?;
                outputs.push(output);
                last_states.push(last);
            }
            x = Tensor::cat(&outputs, 2);
        }
        let stacked = |part: usize| Tensor::stack(&last_states.iter().map(|last| &last[part]).collect::<Vec<_>>(), 0);
        Ok((x, std::array::from_fn(stacked)))
    }
}

// Each parameter is a field of its own, so that `state_dict` gives it PyTorch's name.
impl<Cell: Tree> Tree for Stack<Cell> {
    fn flatten_tree<'a>(&'a self, flat: &mut Flat<'a>) {
        flat.fields(2 + self.parameters.len());
        flat.field("cell", &self.cell);
        flat.field("options", &self.options);
        for (name, parameter) in &self.parameters {
            flat.field(name, parameter);
        }
    }

    fn rebuild(parts: &mut Parts<'_>) -> Result<Stack<Cell>> {
        let count = parts.count_fields("a recurrent layer")?;
        let (cell, options) = (parts.field("cell")?, parts.field("options")?);
        let parameters = (2..count).map(|_| Ok((String::rebuild(parts)?, Option::rebuild(parts)?)));
        Ok(Stack { cell, options, parameters: parameters.collect::<Result<_>>()? })
    }
}

macro_rules! trees_of_stacks {
    ($($name:ident),*) => {$(
        impl Tree for $name {
            fn flatten_tree<'a>(&'a self, flat: &mut Flat<'a>) {
                self.0.flatten_tree(flat);
            }

            fn rebuild(parts: &mut Parts<'_>) -> Result<$name> {
                Stack::rebuild(parts).map($name)
            }
        }
    )*};
}
trees_of_stacks!(Lstm, Gru, Rnn);
