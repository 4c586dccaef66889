//! Executes the tensor-core instructions.
//!
//! All their fragments are built from tiles of 8 rows of four 32-bit words, one tile per register, in which lane `i`
//! holds word `i % 4` of row `i / 4`.

use super::Block;
use super::access::Request;
use super::fault::Fault;
use super::warp::{Step, Warp};
use crate::ptx::{Address, LANES, Mma, MmaInput, Mode, Slot, Space, Value, f16_to_f32};

impl Warp {
    /// `ldmatrix`: lanes `8 * m` to `8 * m + 7` give the addresses of the rows of matrix `m`.
    pub fn load_matrix(
        &mut self,
        to: &[Slot],
        address: Address,
        transposed: bool,
        step: Step,
        block: &mut Block,
    ) -> Result<(), Fault> {
        // Every row is read before any register is written, since the address may be in one of them.
        let mut rows = [[0; 16]; LANES];
        for (lane, row) in rows.iter_mut().enumerate().take(8 * to.len()) {
            let access = block.clock.access(self.first_thread + lane, step.line, Mode::Plain);
            let request = Request { space: Space::Shared, address: address.of(&self.registers.rows, lane), access };
            *row = block.read(request, step.line)?;
        }
        for (&slot, matrix) in to.iter().zip(rows.chunks_exact(8)) {
            let element = |row: usize, column: usize| {
                let (row, column) = if transposed { (column, row) } else { (row, column) };
                u64::from(u16::from_le_bytes([matrix[row][2 * column], matrix[row][2 * column + 1]]))
            };
            self.registers[slot] =
                std::array::from_fn(|lane| element(lane / 4, lane % 4 * 2) | element(lane / 4, lane % 4 * 2 + 1) << 16);
        }
        Ok(())
    }

    /// `mma` of a 16 by `k` and a `k` by 8 matrix.
    pub fn mma(&mut self, mma: &Mma) {
        match mma.input {
            MmaInput::F16 => self.multiply(mma, |word| [word as u16, (word >> 16) as u16].map(f16_to_f32)),
            MmaInput::Bf16 => self.multiply(mma, |word| [word << 16, word & 0xffff_0000].map(f32::from_bits)),
            // The low 13 bits of a tf32 are ignored, not rounded.
            MmaInput::Tf32 => self.multiply(mma, |word| [f32::from_bits(word & !0x1fff)]),
        }
    }

    /// `elements` splits a word into the `N` consecutive elements along `k` that it holds.
    fn multiply<const N: usize>(&mut self, mma: &Mma, elements: impl Fn(u32) -> [f32; N]) {
        let (mut a, mut b) = ([[0.0; 16]; 16], [[0.0; 8]; 16]);
        for lane in 0..LANES {
            let (row, word) = (lane / 4, lane % 4);
            // The tiles of A go down and then along k. Those of B go along k, and their rows are B's columns.
            for (tile, &slot) in mma.a.iter().enumerate() {
                for (index, element) in elements(self.registers[slot][lane] as u32).into_iter().enumerate() {
                    a[tile % 2 * 8 + row][(tile / 2 * 4 + word) * N + index] = f64::from(element);
                }
            }
            for (tile, &slot) in mma.b.iter().enumerate() {
                for (index, element) in elements(self.registers[slot][lane] as u32).into_iter().enumerate() {
                    b[(tile * 4 + word) * N + index][row] = f64::from(element);
                }
            }
        }

        let mut product = [[0.0; 8]; 16];
        for (sums, a) in product.iter_mut().zip(&a) {
            for (a, b) in a.iter().zip(&b).take(8 * N) {
                sums.iter_mut().zip(b).for_each(|(sum, b)| *sum += a * b);
            }
        }

        // A lane holds two neighboring columns of the result, in one row of the top half and one of the bottom half.
        let c = mma.c.map(|slot| self.registers[slot]);
        for (index, (&slot, c)) in mma.d.iter().zip(&c).enumerate() {
            self.registers[slot] = std::array::from_fn(|lane| {
                let sum = product[index / 2 * 8 + lane / 4][lane % 4 * 2 + index % 2];
                truncate(sum + f64::from(f32::unpack(c[lane]))).pack()
            });
        }
    }
}

/// Rounds toward zero. The ISA leaves the rounding of the sum open, and this is the less forgiving choice.
pub fn truncate(value: f64) -> f32 {
    let nearest = value as f32;
    let overshoots = nearest.is_finite() && f64::from(nearest).abs() > value.abs();
    f32::from_bits(nearest.to_bits() - u32::from(overshoots))
}
