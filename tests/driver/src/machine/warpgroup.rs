//! Executes `wgmma`. Each warp of a warpgroup computes its own 16 rows.
//!
//! A product is computed as late as it may be, when it is waited for. So a kernel that reads its sums too soon, or that
//! changes its operands meanwhile, gets a wrong result or a race.

use std::collections::VecDeque;

use super::Block;
use super::access::Request;
use super::engine::swizzled;
use super::fault::{Fault, Problem};
use super::tensor::truncate;
use super::warp::Warp;
use crate::ptx::{LANES, MmaInput, Mode, Op, Pc, Space, Value, Wgmma, WgmmaLeft, f16_to_f32};

const DEPTH: usize = 16;

/// The products that a warp has started and not waited for.
#[derive(Default)]
pub struct PendingProducts {
    products: VecDeque<Pending>,
    committed: usize,
}

/// A `wgmma` with the values that it took when it started.
struct Pending {
    pc: Pc,
    /// How many groups had been committed before it.
    group: usize,
    descriptors: [u64; 2],
    adds: bool,
}

impl PendingProducts {
    pub fn commit(&mut self) {
        self.committed += 1;
    }
}

impl Warp {
    pub fn start_product(&mut self, wgmma: &Wgmma, pc: Pc) {
        let a = if let WgmmaLeft::Shared(a) = wgmma.a { self.registers[a.descriptor][0] } else { 0 };
        let (descriptors, adds) = ([a, self.registers[wgmma.b.descriptor][0]], self.registers[wgmma.adds][0] & 1 == 1);
        self.products.products.push_back(Pending { pc, group: self.products.committed, descriptors, adds });
    }

    /// Computes the products of all but the `allowed` latest committed groups.
    pub fn finish_products(&mut self, allowed: usize, block: &mut Block) -> Result<(), Fault> {
        let committed = self.products.committed;
        while let Some(pending) = self.products.products.pop_front_if(|own| committed - own.group > allowed) {
            self.compute(&pending, block)?;
        }
        Ok(())
    }

    fn compute(&mut self, pending: &Pending, block: &mut Block) -> Result<(), Fault> {
        let instruction = &block.launch.image.module.code[pending.pc as usize];
        let Op::Wgmma(wgmma) = &instruction.op else { unreachable!("a product is a wgmma") };
        let (columns, first_row) = (2 * wgmma.sums.len(), self.first_thread / LANES % 4 * 16);
        let widen = |bits: u16| match wgmma.input {
            MmaInput::F16 => f16_to_f32(bits),
            _ => f32::from_bits(u32::from(bits) << 16),
        };
        let mut operand = |number: usize, transposed, outer| {
            let bits = self.read_operand(pending.descriptors[number], transposed, outer, instruction.line, block)?;
            Ok(bits.into_iter().map(|own| f64::from(widen(own))).collect::<Vec<f64>>())
        };
        let b = operand(1, wgmma.b.transposed, 0..columns)?;
        let a = match wgmma.a {
            WgmmaLeft::Shared(a) => operand(0, a.transposed, first_row..first_row + 16)?,
            // Its four words go down, and then along the depth.
            WgmmaLeft::Registers(words) => (0..DEPTH * 16)
                .map(|index| {
                    let (depth, row) = (index / 16, index % 16);
                    let word = self.registers[words[depth / 8 * 2 + row / 8]][row % 8 * 4 + depth % 8 / 2];
                    f64::from(widen((word >> (depth % 2 * 16)) as u16))
                })
                .collect(),
        };

        let mut product = vec![0.0; 16 * columns];
        for (row, sums) in product.chunks_mut(columns).enumerate() {
            for (a, b) in a.chunks(16).zip(b.chunks(columns)) {
                sums.iter_mut().zip(b).for_each(|(sum, b)| *sum += a[row] * b);
            }
        }
        for (index, &slot) in wgmma.sums.iter().enumerate() {
            let before = self.registers[slot];
            self.registers[slot] = std::array::from_fn(|lane| {
                let sum = product[(index / 2 % 2 * 8 + lane / 4) * columns + index / 4 * 8 + lane % 4 * 2 + index % 2];
                truncate(if pending.adds { sum + f64::from(f32::unpack(before[lane])) } else { sum }).pack()
            });
        }
        Ok(())
    }

    /// The elements at these `outer` positions of the slice that a descriptor names, for one depth after another.
    fn read_operand(
        &self,
        descriptor: u64,
        transposed: bool,
        outer: std::ops::Range<usize>,
        line: u32,
        block: &mut Block,
    ) -> Result<Vec<u16>, Fault> {
        let [start, leading, stride] = [0, 16, 32].map(|shift| (descriptor >> shift & 0x3fff) as usize * 16);
        // The top bits have the kind of swizzle, and an offset for tiles that are not aligned to its pattern.
        if descriptor >> 46 != 1 << 16 || start & 0x380 != 0 {
            return Err(self.fault(line, 0, Problem::BadDescriptor));
        }
        let (access, count) = (block.clock.access(self.first_thread, line, Mode::Plain), outer.len());
        let (mut elements, [outer_step, depth_step]) =
            (vec![0; DEPTH * count], if transposed { [8, 1] } else { [1, 8] });
        for position in outer.clone().step_by(outer_step) {
            for depth in (0..DEPTH).step_by(depth_step) {
                let offset = match transposed {
                    true => position / 64 * leading + position % 64 * 2 + depth / 8 * stride + depth % 8 * 128,
                    false => position / 8 * stride + position % 8 * 128 + depth * 2,
                };
                let request = Request { space: Space::Shared, address: swizzled((start + offset) as u64), access };
                let (chunk, first): ([u8; 16], _) =
                    (block.read(request, line)?, depth * count + position - outer.start);
                for (number, &bytes) in chunk.as_chunks().0.iter().enumerate() {
                    elements[first + number * if transposed { 1 } else { count }] = u16::from_le_bytes(bytes);
                }
            }
        }
        Ok(elements)
    }
}
