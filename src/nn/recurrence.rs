//! One pass of a recurrent cell over a batch of sequences.

use super::weights::shaped;
use crate::base::{DType, Result, ensure};
use crate::control::{Direction, scan_as};
use crate::tensor::{Dim, Tensor, attempt};

/// Takes `state` through each time of `projected`, and returns the outputs `[time, batch, hidden]` and the last state.
///
/// `projected` is `[time, batch, gates * hidden]`: what the inputs add to the gates, which one product can give for all
/// times. Each tensor of `state` is `[batch, hidden]`, and the first is also the output. `step` makes the next state of
/// one time's projections and the state so far.
///
/// With `lengths`, which is `[batch]`, a sequence keeps its state and gives zeros beyond its end. So with `reverse` it
/// starts at that end.
#[track_caller]
pub(crate) fn recur(
    projected: &Tensor,
    state: Vec<Tensor>,
    lengths: Option<&Tensor>,
    reverse: bool,
    step: impl Fn(&Tensor, &[Tensor]) -> Vec<Tensor>,
) -> Result<(Tensor, Vec<Tensor>)> {
    attempt("recur", || {
        let (time, batch) = (projected.of_rank("the input", 3..=3)?.size(0), projected.size(1));
        ensure!(!state.is_empty(), Argument, "a recurrent cell needs a state");
        for part in &state {
            shaped("the state", part, &[batch, part.size(-1)])?;
        }
        let hidden = state[0].size(1);
        // With no sequences, no memory bounds the time, and one step gives as much as any number.
        let mut steps = if batch.known() == Some(0) { time.min(1) } else { time };
        let direction = if reverse { Direction::Backwards } else { Direction::Forwards };
        let is_running = lengths.map(|lengths| is_running(lengths, time, batch)).transpose()?;
        if let Some(is_running) = &is_running {
            // A time that no sequence reaches changes no state. One step is kept, which puts the results on the tape.
            steps = is_running.any([1, 2]).sum(0).to_dim(..).max(1).min(steps);
        }
        let items = [projected].into_iter().chain(&is_running).map(|x| x.narrow(0, 0, steps));

        let (state, outputs) = scan_as("scan", direction, state, &items.collect::<Vec<_>>(), |state, item| {
            let next = step(&item[0], &state);
            let Some(is_running) = item.get(1) else { return (next.clone(), next[0].clone()) };
            let held = next.iter().zip(&state).map(|(next, last)| is_running.where_cond(next, last));
            (held.collect(), is_running.where_cond(&next[0], 0))
        });
        let outputs = match lengths {
            Some(_) => {
                Tensor::cat(&[outputs.clone(), Tensor::zeros([time - steps, batch, hidden], outputs.dtype())], 0)
            }
            None => outputs,
        };
        let outputs = outputs.reshape([time, batch, hidden]);
        state.iter().chain([&outputs]).try_for_each(Tensor::check)?;
        Ok((outputs, state))
    })
}

/// Whether each sequence has reached each time, as `[time, batch, 1]`.
pub(super) fn is_running(lengths: &Tensor, time: Dim, batch: Dim) -> Result<Tensor> {
    let dtype = shaped("lengths", lengths, &[batch])?.dtype();
    ensure!(matches!(dtype, DType::I32 | DType::I64), DType, "lengths must be i64 or i32, not {dtype}");
    let fits = lengths.ge(0) & lengths.le(time);
    let lengths = lengths.only_where(&fits, "a sequence's length of {} is negative, or more than the input has")?;
    Ok(Tensor::positions(time).unsqueeze(1).lt(lengths).unsqueeze(2))
}
