//! The recurrent layers: names, lengths, dynamic sizes and errors. The op table holds their results to PyTorch's.

mod common;

use std::collections::BTreeMap;

use common::*;
use tracekiln::nn::{self, Gru, Lstm, Nonlinearity, RecurrentOptions, Rnn, Weights};
use tracekiln::prelude::*;

fn deep() -> RecurrentOptions {
    RecurrentOptions::new().num_layers(2).bidirectional(true)
}

fn flat((outputs, (hidden, cell)): (Tensor, (Tensor, Tensor))) -> [Tensor; 3] {
    [outputs, hidden, cell]
}

/// `sin(start)`, `sin(start + 1)` and so on.
fn sines(shape: &[usize], start: usize) -> Tensor {
    Tensor::arange(start, start + shape.iter().product::<usize>(), DType::F32).sin().reshape(shape)
}

/// Weights of the names and shapes that `layer` has. In that order, their sines start at 0, 1 and so on.
fn sine_weights(layer: &impl Tree) -> Weights {
    let named = nn::state_dict(layer).into_iter().enumerate();
    Weights::from(named.map(|(start, (name, own))| (name, sines(&own.dims(), start))).collect::<BTreeMap<_, _>>())
}

#[test]
fn deep_layers_give_pytorchs_numbers() -> Result<()> {
    let inputs = [sines(&[3, 2, 2], 0), vector(&[2i64, 3])];
    let joined = |parts: &[Tensor]| Tensor::cat(&parts.iter().map(|own| own.flatten(0, -1)).collect::<Vec<_>>(), 0);

    let lstm = Lstm::new(&sine_weights(&Lstm::new(&Weights::random(0), 2, 1, deep())?), 2, 1, deep())?;
    let expected = [
        0.070475, -0.122759, 0.052311, -0.151941, 0.065077, -0.102263, 0.098351, -0.108374, 0.0, 0.0, 0.073469,
        -0.101829, 0.21312, 0.209652, 0.132892, 0.021152, 0.065077, 0.073469, -0.122759, -0.151941, 0.279847, 0.293683,
        0.185486, 0.035932, 0.151558, 0.170493, -0.479771, -0.587823,
    ];
    gives(|x| joined(&flat(lstm.forward(&x[0], None, Some(&x[1])))), &inputs, &expected, 1e-5);

    let rnn = |weights: &Weights| Rnn::new(weights, 2, 1, Nonlinearity::Relu, deep());
    let rnn = rnn(&sine_weights(&rnn(&Weights::random(0))?))?;
    let expected = [
        1.095562, 0.0, 1.004333, 0.632325, 0.033873, 0.798107, 0.353998, 0.0, 0.0, 0.0, 0.437299, 0.798107, 0.0, 0.0,
        0.716114, 0.575823, 0.033873, 0.437299, 0.0, 0.632325,
    ];
    gives(|x| joined(&<[Tensor; 2]>::from(rnn.forward(&x[0], None, Some(&x[1])))), &inputs, &expected, 1e-5);
    Ok(())
}

#[test]
fn in_one_artifact_each_sequence_gives_what_it_would_alone() -> Result<()> {
    let lstm = Lstm::new(&Weights::random(0), 3, 5, deep().batch_first(true))?;
    let (batch, time) = (Dim::dynamic("batch", 0..=8), Dim::dynamic("time", 0..=20));
    let example = (&Tensor::fake((batch, time, 3), DType::F32), &Tensor::fake([batch], DType::I64));
    let forward = |x: &Tensor, lengths: &Tensor| flat(lstm.forward(x, None, Some(lengths)));
    let f = reloaded(&compile(forward).aot_compile(example)?)?;
    for (time, lengths) in [(6, &[6i64, 1, 0, 4][..]), (1, &[1]), (0, &[0, 0]), (4, &[])] {
        let x = random(&[lengths.len(), time, 3], 1);
        for [outputs, hidden, cell] in [f.call((&x, &vector(lengths)))?, forward(&x, &vector(lengths))] {
            assert_eq!((outputs.dims(), cell.dims()), (vec![lengths.len(), time, 10], vec![4, lengths.len(), 5]));
            for (number, &length) in lengths.iter().enumerate() {
                let alone = flat(lstm.forward(&x.select(0, number).narrow(0, 0, length), None, None));
                let padded = alone[0].pad([0, 0, 0, time as i64 - length], 0);
                assert!(outputs.select(0, number).allclose(&padded, 1e-5, 1e-6)?);
                assert!(hidden.select(1, number).allclose(&alone[1], 1e-5, 1e-6)?);
                assert!(cell.select(1, number).allclose(&alone[2], 1e-5, 1e-6)?);
            }
        }
    }
    Ok(())
}

#[test]
fn what_pads_a_sequence_reaches_no_gradient() -> Result<()> {
    let gradients = |gru: &Gru, x: &Tensor| {
        let gru = gru.requires_grad();
        let (outputs, state) = gru.forward(x, None, Some(&vector(&[2i64, 2])));
        Ok((outputs.square().sum(..) + state.sum(..)).backward()?.wrt(&gru))
    };
    let gru = Gru::new(&Weights::random(0), 3, 4, RecurrentOptions::new().bidirectional(true))?;
    let x = random(&[2, 2, 3], 1);
    let (expected, padded) = (gradients(&gru, &x)?, x.pad([0, 0, 0, 0, 0, 2], f64::NAN));
    for got in [gradients(&gru, &padded)?, compile(gradients).call((&gru, &padded))?] {
        assert_eq!(got.tensors().len(), 8);
        for (got, expected) in got.tensors().into_iter().zip(expected.tensors()) {
            assert!(got.allclose(expected, 1e-4, 1e-6)?, "{got}\nand not\n{expected}");
        }
    }
    Ok(())
}

#[test]
fn parameters_have_pytorchs_names_and_none_is_dropped() -> Result<()> {
    let named = nn::state_dict(&Gru::new(&Weights::random(0), 3, 4, deep())?);
    assert_eq!(named.len(), 16);
    let shapes =
        ["weight_ih_l0", "weight_ih_l1_reverse", "weight_hh_l1", "bias_hh_l1_reverse"].map(|name| named[name].dims());
    assert_eq!(shapes, [vec![12, 3], vec![12, 8], vec![12, 4], vec![12]]);

    let (weights, mut other) = (Weights::from(named.clone()), Gru::new(&Weights::random(1), 3, 4, deep())?);
    nn::load_state_dict_strict(&mut other, &weights)?;
    assert!(nn::state_dict(&other)["bias_ih_l1"].allclose(&named["bias_ih_l1"], 0.0, 0.0)?);

    refused(Gru::new(&weights, 3, 4, deep().bias(false)), ErrorKind::Argument, &["\"bias_ih_l0\"", "no bias"]);
    let mut unbiased = Gru::new(&Weights::random(1), 3, 4, deep().bias(false))?;
    refused(nn::load_state_dict(&mut unbiased, &weights), ErrorKind::Argument, &["\"bias_hh_l0\""]);
    refused(Gru::new(&weights, 3, 4, deep().num_layers(3)), ErrorKind::Argument, &["no weight \"weight_ih_l2\""]);
    refused(Lstm::new(&weights, 3, 4, deep()), ErrorKind::Shape, &["[12, 3], not [16, 3]", "recurrent.rs"]);
    refused(Gru::new(&weights, 3, 4, deep().num_layers(0)), ErrorKind::Argument, &["num_layers 0"]);
    Ok(())
}

#[test]
fn a_mistake_in_a_call_is_named() -> Result<()> {
    let (gru, x) = (Gru::new(&Weights::random(0), 3, 4, RecurrentOptions::new())?, random(&[5, 2, 3], 0));
    let with_lengths = |x: &[Tensor]| gru.forward(&x[0], None, Some(&x[1])).0;
    let with_state = |x: &[Tensor]| gru.forward(&x[0], Some(&x[1]), None).1;
    let beside_x = |other: Tensor| [x.clone(), other];
    fails(with_lengths, &beside_x(vector(&[5i64, 6])), ErrorKind::Index, &["length of 6", "tests/recurrent.rs"]);
    fails(with_lengths, &beside_x(vector(&[5i64])), ErrorKind::Shape, &["lengths has shape [1], not [2]"]);
    fails(with_lengths, &beside_x(vector(&[5f32, 1.0])), ErrorKind::DType, &["lengths", "f32"]);
    fails(with_state, &beside_x(random(&[1, 1, 4], 0)), ErrorKind::Shape, &["[1, 1, 4], not [1, 2, 4]"]);
    fails(with_state, &beside_x(Tensor::zeros([1, 2, 4], DType::F64)), ErrorKind::DType, &["f32 and f64"]);
    Ok(())
}

#[test]
fn sequences_of_no_steps_have_gradients_of_zero() -> Result<()> {
    let layer = Gru::new(&Weights::random(0), 3, 2, RecurrentOptions::new())?;
    let x = Tensor::ones([4, 2, 3], DType::F32).requires_grad();
    let (outputs, _) = layer.forward(&x, None, Some(&Tensor::zeros([2], DType::I64)));
    assert_eq!(outputs.sum(..).backward()?.wrt(&x).to_vec::<f32>()?, [0.0; 24]);
    Ok(())
}
