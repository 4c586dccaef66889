//! Repeatable shuffling, for the orders that CUDA leaves open.

/// A SplitMix64 generator.
pub struct Random(u64);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    /// A number in `0..bound`.
    pub fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mut bits = self.0;
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (bits ^ (bits >> 31)) % bound
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last as u64 + 1) as usize);
        }
    }

    /// Each of `0..count` once, in a scrambled order that takes no memory, since a grid may have billions of blocks.
    pub fn permutation(&mut self, count: u64) -> impl Iterator<Item = u64> + use<> {
        let size = count.next_power_of_two();
        let (factor, offset) = (self.below(u64::MAX) | 1, self.below(size));
        let shift = size.ilog2() / 2 + 1;
        // Both steps are bijections modulo a power of two.
        let scramble = move |index: u64| {
            let mixed = index.wrapping_mul(factor).wrapping_add(offset) & (size - 1);
            mixed ^ (mixed >> shift)
        };
        (0..size).map(scramble).filter(move |&index| index < count)
    }
}
