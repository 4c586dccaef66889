//! Recurrent layers.

use std::collections::BTreeMap;

use super::{Call, Operator, Value, any, one, refuse_dropout};
use crate::base::{Result, bail, ensure};
use crate::nn::{Gru, Lstm, Nonlinearity, RecurrentOptions, Rnn, Weights, gru_cell, lstm_cell};
use crate::tensor::Tensor;

const LAYERS: &str = "hx params has_biases num_layers dropout train bidirectional batch_first";
const CELL: &str = "hx w_ih w_hh b_ih b_hh";

pub(super) const OPERATORS: &[Operator] = &[
    any("lstm", LAYERS, |call| {
        let (Layers { weights, inputs, hidden, options }, state) = (Layers::of(call)?, call.get::<Vec<Tensor>>("hx")?);
        let [first, cell] = &state[..] else { bail!(Format, "its state is not two tensors") };
        let (outputs, (last, cell)) =
            Lstm::new(&weights, inputs, hidden, options)?.forward(&call.x()?, Some((first, cell)), None);
        Ok(vec![outputs, last, cell].into())
    }),
    any("gru", LAYERS, |call| {
        let Layers { weights, inputs, hidden, options } = Layers::of(call)?;
        Ok(Gru::new(&weights, inputs, hidden, options)?.forward(&call.x()?, Some(&call.tensor("hx")?), None).into())
    }),
    any("lstm_cell", CELL, |call| {
        let [hidden, memory] = &call.get::<Vec<Tensor>>("hx")?[..] else {
            bail!(Format, "its state is not two tensors")
        };
        products(call, hidden).map(|[a, b]| Vec::from(lstm_cell(&a, &b, memory)).into())
    }),
    one("gru_cell", CELL, |call| {
        let hidden = call.tensor("hx")?;
        products(call, &hidden).map(|[a, b]| gru_cell(&a, &b, &hidden))
    }),
    one("rnn_tanh_cell", CELL, |call| products(call, &call.tensor("hx")?).map(|[a, b]| (a + b).tanh())),
    one("rnn_relu_cell", CELL, |call| products(call, &call.tensor("hx")?).map(|[a, b]| (a + b).relu())),
    any("rnn_tanh", LAYERS, |call| plain(call, Nonlinearity::Tanh)),
    any("rnn_relu", LAYERS, |call| plain(call, Nonlinearity::Relu)),
];

/// What the input and the state add to a cell's gates.
fn products(call: &Call<'_>, hidden: &Tensor) -> Result<[Tensor; 2]> {
    Ok([
        call.x()?.linear(&call.tensor("w_ih")?, call.tensor_if_any("b_ih")?.as_ref()),
        hidden.linear(&call.tensor("w_hh")?, call.tensor_if_any("b_hh")?.as_ref()),
    ])
}

/// What a layer of `nn` is made from.
struct Layers {
    weights: Weights,
    inputs: usize,
    hidden: usize,
    options: RecurrentOptions,
}

impl Layers {
    fn of(call: &Call<'_>) -> Result<Layers> {
        refuse_dropout(call.flag("train")? && call.get::<f64>("dropout")? > 0.0)?;
        let (count, has_biases, is_bidirectional) =
            (call.get::<usize>("num_layers")?, call.flag("has_biases")?, call.flag("bidirectional")?);
        let kinds = &["weight_ih", "weight_hh", "bias_ih", "bias_hh"][..if has_biases { 4 } else { 2 }];
        let directions = &["", "_reverse"][..1 + usize::from(is_bidirectional)];
        let listed = call.get::<Vec<Tensor>>("params")?;
        let fits = count > 0 && listed.len() == count * directions.len() * kinds.len();
        ensure!(fits, Unsupported, "it has {} parameters, as with projections, which are not supported", listed.len());
        let (inputs, hidden) = (listed[0].size(1).get()?, listed[1].size(1).get()?);
        let cells = (0..count).flat_map(|layer| directions.iter().map(move |direction| format!("l{layer}{direction}")));
        let names = cells.flat_map(|cell| kinds.iter().map(move |kind| format!("{kind}_{cell}")));
        let options = RecurrentOptions::new().num_layers(count).bias(has_biases).bidirectional(is_bidirectional);
        let weights = names.zip(listed).collect::<BTreeMap<_, _>>().into();
        Ok(Layers { weights, inputs, hidden, options: options.batch_first(call.flag("batch_first")?) })
    }
}

fn plain(call: &Call<'_>, nonlinearity: Nonlinearity) -> Result<Value> {
    let Layers { weights, inputs, hidden, options } = Layers::of(call)?;
    Ok(Rnn::new(&weights, inputs, hidden, nonlinearity, options)?
        .forward(&call.x()?, Some(&call.tensor("hx")?), None)
        .into())
}
