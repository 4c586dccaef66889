//! Chooses the scales and the codes that stand for given values. Each group's range is covered, and each value takes the
//! nearest code under the scale as it is stored.

use half::f16;
use smallvec::SmallVec;

use super::layout::{Factor, Layout, RUN};
use super::{BlockWriter, Blocked};
use crate::base::{Array, Result, bail, ensure};

type PerGroup = SmallVec<[f32; 16]>;

impl Blocked {
    /// The words for `values`, which are the matrix in row-major order.
    pub fn quantize(self, values: &[f32]) -> Result<Array> {
        assert_eq!(values.len(), self.rows * self.depth);
        self.encode(|row, first, writer| {
            let end = self.depth.min(first + writer.layout.block);
            write_block(&values[row * self.depth..][first..end], writer)
        })
    }
}

fn write_block(values: &[f32], writer: &mut BlockWriter) -> Result<()> {
    if let Some(value) = values.iter().find(|value| !value.is_finite()) {
        bail!(Argument, "{value} cannot be quantized");
    }
    let layout = writer.layout;
    let (scales, leasts): (PerGroup, PerGroup) = values.chunks(layout.group).map(|own| range(&layout, own)).unzip();
    let mut fits = write_factors(layout.scale, &scales, writer);
    if let Some(offset) = layout.offset {
        fits &= write_factors(offset, &leasts, writer);
    }
    ensure!(fits, Argument, "{} is too large for a scale of f{}", farthest(values), layout.scale.float.bits);
    if let Some(field) = layout.zero_point {
        for (group, (&scale, least)) in scales.iter().zip(leasts).enumerate() {
            writer.set(field, group, nearest(-least, scale, 0.0, layout.bits).into());
        }
    }

    for (run, values) in values.chunks(RUN).enumerate() {
        let mut codes = [0; RUN];
        for (within, (codes, values)) in codes.chunks_mut(layout.group).zip(values.chunks(layout.group)).enumerate() {
            let group = writer.group(run * RUN / layout.group + within);
            let offset = group.offset.unwrap_or(0.0);
            for (code, value) in codes.iter_mut().zip(values) {
                *code = nearest(value - offset, group.scale, group.zero, layout.bits);
            }
        }
        writer.set_codes(run, &codes);
    }
    Ok(())
}

/// The scale with which a group's codes cover its values, and the value of code 0 if the layout may choose it.
fn range(layout: &Layout, values: &[f32]) -> (f32, f32) {
    if layout.offset.is_none() && layout.zero_point.is_none() {
        // There is one more code below the zero point than above it, which matters only if there are few.
        let reach = if layout.bits == 8 { 127.0 } else { -layout.zero as f32 };
        return (farthest(values) / reach, 0.0);
    }
    // A zero point is itself a code, and multiples of one offset all have its sign.
    let start = if layout.offset.is_some_and(|offset| offset.multiple.is_none()) { values[0] } else { 0.0 };
    let (least, greatest) = values.iter().fold((start, start), |(low, high), &own| (own.min(low), own.max(high)));
    ((greatest - least) / ((1 << layout.bits) - 1) as f32, least)
}

/// Writes what is nearest to each group's wanted value. Returns false if one is too large.
fn write_factors(factor: Factor, wanted: &[f32], writer: &mut BlockWriter) -> bool {
    let mut write_float = |group: usize, value: f32| {
        let half = f16::from_f32(value);
        let (bits, stored) =
            if factor.float.bits == 16 { (half.to_bits().into(), half.to_f32()) } else { (value.to_bits(), value) };
        writer.set(factor.float, group, bits);
        stored
    };
    let Some(multiple) = factor.multiple else {
        return wanted.iter().enumerate().all(|(group, &value)| write_float(group, value).is_finite());
    };
    let reach = if factor.zero == 0 { (1 << multiple.bits) - 1 } else { -factor.zero };
    let unit = write_float(0, farthest(wanted) / reach as f32);
    for (group, &value) in wanted.iter().enumerate() {
        writer.set(multiple, group, nearest(value, unit, factor.zero as f32, multiple.bits).into());
    }
    unit.is_finite()
}

/// The first of the values that are farthest from zero.
fn farthest(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |farthest, &value| if value.abs() > farthest.abs() { value } else { farthest })
}

/// The number of so many `bits` for which `unit * (number - zero)` is nearest to `value`.
#[inline]
fn nearest(value: f32, unit: f32, zero: f32, bits: usize) -> u8 {
    let number = if unit == 0.0 { zero } else { value / unit + zero };
    ((number + 0.5) as u8).min(u8::MAX >> (8 - bits))
}
