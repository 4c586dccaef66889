//! Sorts and searches on all threads. Each has one right answer, so how it is shared does not show.

use std::hint::select_unpredictable;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, Ordering};

use super::ranges::part;
use super::split::{SHARED_FROM, TASKS_PER_THREAD, threads_for};
use super::team::Team;
use crate::base::{Array, DType, Element, Error, Result, Scalar, reserve};
use crate::eager::{cast, is_before, place_in};

/// What one comparison costs, in operations on one vector lane.
const COMPARISON: usize = 64;
/// Each bucket of a shared row reads the whole row, so more of them than this gain little.
const MOST_BUCKETS: usize = 16;
/// The elements that are sampled for each bucket, to find its bounds.
const SAMPLES: usize = 256;
/// So many elements are compared with the worst one kept at once, and so many searches go side by side.
const GROUP: usize = 16;

/// Writes the positions of the first `count` elements in a stable sort of each row of `x`.
///
/// # Safety
/// `out` must have room for `count` positions for each row, and be this call's alone.
pub(super) unsafe fn sort(x: &Array, count: usize, descending: bool, out: *mut i64, team: &mut Team) -> Result<()> {
    let len = *x.shape().last().expect("a sort has an axis");
    if count == 0 || x.len() == 0 {
        return Ok(());
    }
    // A key has the element's rank beside its position, in 32 bits each if both fit. Narrower elements are widened first.
    let fits_32_bits = x.dtype().size_in_bytes() <= 4 && len <= u32::MAX as usize;
    let dtype = match (x.dtype().is_float(), fits_32_bits) {
        (true, true) => DType::F32,
        (true, false) => DType::F64,
        (false, true) => DType::I32,
        (false, false) => DType::I64,
    };
    let (x, out, failure) = (cast(x, dtype)?, Positions(AtomicPtr::new(out)), Mutex::new(None));
    macro_rules! sort {
        ($element:ty, $key:ty) => {{
            let values = x.as_slice::<$element>().expect("a cast is dense");
            Sorter { values, len, count, descending, out, failure: &failure }.run::<$key>(team)
        }};
    }
    match dtype {
        DType::F32 => sort!(f32, u64),
        DType::F64 => sort!(f64, u128),
        DType::I32 => sort!(i32, u64),
        _ => sort!(i64, u128),
    }
    failure.into_inner().ok().flatten().map_or(Ok(()), Err)
}

/// Writes where each of `values` belongs in its row of `sorted`.
///
/// # Safety
/// `out` must have room for a position for each value, and be this call's alone.
pub(super) unsafe fn search(sorted: &Array, values: &Array, right: bool, out: *mut i64, team: &mut Team) {
    let [len, per_row] = [sorted, values].map(|x| *x.shape().last().expect("a search has an axis"));
    let (out, total, steps) =
        (Positions(AtomicPtr::new(out)), values.len(), (usize::BITS - len.leading_zeros()) as usize);
    let (threads, tasks) = sharing(total.saturating_mul(steps + 1));
    type Finder<'a> = dyn Fn(Range<usize>, Range<usize>, &mut [MaybeUninit<i64>]) + Sync + 'a;
    let mut share = |find: &Finder<'_>| {
        team.run(threads, tasks, &|task, _| {
            let mut left = part(total, tasks, task, GROUP);
            while !left.is_empty() {
                let row = left.start / per_row;
                let own = left.start..left.end.min((row + 1) * per_row);
                // SAFETY: no other task has these values.
                find(row * len..(row + 1) * len, own.clone(), unsafe { out.part(own.clone()) });
                left.start = own.end;
            }
        })
    };
    macro_rules! search {
        ($element:ty) => {{
            let [sorted, values] = [sorted, values].map(|x| x.as_slice::<$element>().expect("an operand is dense"));
            share(&|row, own, found| match right {
                true => bisect(&sorted[row], &values[own], <$element>::lt, found),
                false => bisect(&sorted[row], &values[own], <$element>::le, found),
            })
        }};
    }
    match sorted.dtype() {
        DType::F32 => search!(f32),
        DType::F64 => search!(f64),
        DType::I32 => search!(i32),
        DType::I64 => search!(i64),
        // Lists of the narrow dtypes are rare or short, and share eager mode's loop.
        _ => {
            let is_before = is_before(sorted, values, right);
            share(&|row, own, found| {
                for (position, value) in found.iter_mut().zip(own) {
                    position.write(place_in(row.clone(), value, &is_before));
                }
            })
        }
    }
}

/// Takes eager mode's steps, so that the two agree on any list. A group of searches hides the latency of each.
fn bisect<T: Copy>(sorted: &[T], values: &[T], is_before: impl Fn(&T, &T) -> bool, out: &mut [MaybeUninit<i64>]) {
    for (values, out) in values.chunks(GROUP).zip(out.chunks_mut(GROUP)) {
        // The part of the list that each search has left. Each step at least halves it, with its middle taken out.
        let mut bounds = [(0, sorted.len()); GROUP];
        let step = |value: &T, middle: usize, (low, high): (usize, usize), element: &T| {
            let goes_down = is_before(value, element);
            (select_unpredictable(goes_down, low, middle + 1), select_unpredictable(goes_down, middle, high))
        };
        for _ in 0..(sorted.len() + 1).ilog2() {
            for (value, bounds) in values.iter().zip(&mut bounds) {
                let middle = (bounds.0 + bounds.1) / 2;
                // SAFETY: a part of `2^k - 1` elements or more leaves one of `2^(k - 1) - 1` or more, so none is empty yet.
                *bounds = step(value, middle, *bounds, unsafe { sorted.get_unchecked(middle) });
            }
        }
        // At most one element is left.
        for (value, (low, high)) in values.iter().zip(&mut bounds) {
            *low += usize::from(sorted.get(*low).is_some_and(|last| (*low < *high) & !is_before(value, last)));
        }
        for (position, (low, _)) in out.iter_mut().zip(bounds) {
            position.write(low as i64);
        }
    }
}

/// The threads and the tasks for so many comparisons.
fn sharing(comparisons: usize) -> (usize, usize) {
    let work = comparisons.saturating_mul(COMPARISON);
    let threads = if work < SHARED_FROM { 1 } else { threads_for(work, Team::size()) };
    (threads, if threads == 1 { 1 } else { threads * TASKS_PER_THREAD })
}

/// A result that tasks write parts of.
struct Positions(AtomicPtr<i64>);

impl Positions {
    /// # Safety
    /// The range must be inside the result, and no other thread's.
    #[allow(clippy::mut_from_ref)] // the caller vouches that the parts are apart
    unsafe fn part(&self, range: Range<usize>) -> &mut [MaybeUninit<i64>] {
        // SAFETY: these positions are inside the result, and this thread's alone.
        unsafe { std::slice::from_raw_parts_mut(self.0.load(Ordering::Relaxed).add(range.start).cast(), range.len()) }
    }
}

/// An element's rank above its position. No two are equal, so an unstable sort of them is a stable sort of the elements.
trait Key: Ord + Copy + Send + Sync {
    const GREATEST: Self;

    fn new(rank: u64, position: usize) -> Self;
    fn position(self) -> i64;
}

macro_rules! keys {
    ($($key:ty, $half:ty);*) => {$(
        impl Key for $key {
            const GREATEST: $key = <$key>::MAX;

            fn new(rank: u64, position: usize) -> $key {
                (rank as $key) << <$half>::BITS | position as $key
            }

            fn position(self) -> i64 {
                self as $half as i64
            }
        }
    )*};
}

keys!(u64, u32; u128, u64);

struct Sorter<'a, T> {
    values: &'a [T],
    /// The length of a row, and how many of its positions are wanted.
    len: usize,
    count: usize,
    descending: bool,
    out: Positions,
    /// A task that runs out of memory says so here.
    failure: &'a Mutex<Option<Error>>,
}

impl<T: Element> Sorter<'_, T> {
    fn run<K: Key>(&self, team: &mut Team) {
        let rows = self.values.len() / self.len;
        let is_selection = self.count <= self.len / GROUP;
        let per_element = if is_selection { 1 } else { 1 + self.len.ilog2() as usize };
        let (threads, tasks) =
            sharing(self.values.len().saturating_mul(per_element) / if is_selection { 4 } else { 1 });
        if rows >= threads {
            let tasks = tasks.min(rows);
            return team.run(threads, tasks, &|task, _| {
                let Some(mut keys) = self.room::<K>(self.room_to_select(self.len)) else { return };
                for row in part(rows, tasks, task, 1) {
                    self.select(row, 0..self.len, &mut keys);
                    self.finish(row, 0, &mut keys);
                }
            });
        }
        for row in 0..rows {
            if is_selection {
                self.select_by_parts::<K>(row, threads, team)
            } else {
                self.sort_by_buckets::<K>(row, threads, team)
            }
        }
    }

    /// Each thread selects from one part of the row, and then one selects from what they have found.
    fn select_by_parts<K: Key>(&self, row: usize, threads: usize, team: &mut Team) {
        let parts = threads.min(self.len / self.count / GROUP);
        let Some(found) = self.room::<K>(parts * self.count).map(Mutex::new) else { return };
        team.run(threads, parts, &|number, _| {
            let own = part(self.len, parts, number, 1);
            let Some(mut keys) = self.room::<K>(self.room_to_select(own.len())) else { return };
            self.select(row, own, &mut keys);
            keep_least(&mut keys, self.count);
            found.lock().expect("no task panics").extend(keys);
        });
        self.finish(row, 0, &mut found.into_inner().expect("no task panics"));
    }

    /// Each thread sorts the keys between two bounds, and puts them after as many as lie below those.
    fn sort_by_buckets<K: Key>(&self, row: usize, threads: usize, team: &mut Team) {
        let (values, buckets) = (self.row(row), threads.min(MOST_BUCKETS));
        let sampled = |number: usize| (number as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) as usize % self.len;
        let mut sample: Vec<K> =
            (0..buckets * SAMPLES).map(sampled).map(|at| K::new(self.rank(values[at]), at)).collect();
        sample.sort_unstable();
        // The buckets share the keys that are wanted. The last one has the others too.
        let wanted = (sample.len() as f64 * self.count as f64 / self.len as f64) as usize;
        let bound = |bucket: usize| if bucket == buckets { K::GREATEST } else { sample[wanted * bucket / buckets] };
        team.run(threads, buckets, &|bucket, _| {
            let (least, end) = (if bucket == 0 { K::new(0, 0) } else { bound(bucket) }, bound(bucket + 1));
            let keys = || values.iter().enumerate().map(|(at, &value)| K::new(self.rank(value), at));
            let (below, within) = keys().fold((0, 0), |(a, b), key| {
                (a + usize::from(key < least), b + usize::from((least <= key) & (key < end)))
            });
            let Some(mut own) = self.room::<K>(within + 1).filter(|_| below < self.count) else { return };
            // Writing each key, and keeping only those within, needs no branch.
            own.resize(within + 1, end);
            let mut filled = 0;
            for key in keys() {
                own[filled] = key;
                filled += usize::from((least <= key) & (key < end));
            }
            own.pop();
            self.finish(row, below, &mut own);
        });
    }

    fn room_to_select(&self, len: usize) -> usize {
        len.min(2 * self.count + 2 * GROUP)
    }

    /// Leaves in `keys` some of those of these `positions`, among which are the least. It keeps the best so far, and
    /// passes quickly over what is worse than all of them.
    fn select<K: Key>(&self, row: usize, positions: Range<usize>, keys: &mut Vec<K>) {
        if self.count <= GROUP {
            return self.select_few(row, positions, keys);
        }
        let values = &self.row(row)[positions.clone()];
        let key = |(&value, at): (&T, usize)| K::new(self.rank(value), at);
        let first = values.len().min(self.room_to_select(values.len()));
        keys.clear();
        keys.extend(values[..first].iter().zip(positions.clone()).map(key));
        let mut worst = None;
        for (group, start) in values[first..].chunks(GROUP).zip((positions.start + first..).step_by(GROUP)) {
            if keys.len() + GROUP > first {
                worst = Some(self.row(row)[keep_least(keys, self.count).position() as usize]);
            }
            let worst = worst.expect("the first keys fill their room");
            if !self.all_lose(group, worst) {
                keys.extend(group.iter().zip(start..).filter(|(value, _)| !self.loses(**value, worst)).map(key));
            }
        }
    }

    /// Leaves just the least in `keys`, in order. Each that enters is passed along them, which needs no branch.
    fn select_few<K: Key>(&self, row: usize, positions: Range<usize>, keys: &mut Vec<K>) {
        keys.clear();
        keys.resize(self.count, K::GREATEST);
        let (values, mut worst) = (self.row(row), None);
        for (group, start) in values[positions.clone()].chunks(GROUP).zip(positions.step_by(GROUP)) {
            if worst.is_some_and(|worst| self.all_lose(group, worst)) {
                continue;
            }
            for (&value, at) in group.iter().zip(start..) {
                if !worst.is_some_and(|worst| self.loses(value, worst)) {
                    let mut key = K::new(self.rank(value), at);
                    keys.iter_mut().for_each(|own| (*own, key) = (key.min(*own), key.max(*own)));
                }
            }
            worst = Some(values[keys[self.count - 1].position() as usize]);
        }
    }

    /// Whether a later `value` is sure to come after the `worst` that is kept. A NaN never is.
    #[inline(always)]
    fn loses(&self, value: T, worst: T) -> bool {
        if self.descending { value <= worst } else { value >= worst }
    }

    /// The elements themselves are compared, in vectors.
    #[inline(always)]
    fn all_lose(&self, group: &[T], worst: T) -> bool {
        group.iter().fold(true, |all, &value| all & self.loses(value, worst))
    }

    /// Writes the positions of the least `keys`, from place `first` of the row's result on.
    fn finish<K: Key>(&self, row: usize, first: usize, keys: &mut Vec<K>) {
        if keys.len() > self.count - first {
            keep_least(keys, self.count - first);
        }
        keys.sort_unstable();
        let start = row * self.count + first;
        // SAFETY: these places are within the row's `count`, and no other task has keys of these ranks in this row.
        for (position, key) in unsafe { self.out.part(start..start + keys.len()) }.iter_mut().zip(keys) {
            position.write(key.position());
        }
    }

    fn row(&self, row: usize) -> &[T] {
        &self.values[row * self.len..][..self.len]
    }

    fn room<K>(&self, count: usize) -> Option<Vec<K>> {
        reserve(count).map_err(|error| *self.failure.lock().expect("no task panics") = Some(error)).ok()
    }

    /// A number that orders as the element does, with no more bits than it is worked in. The two zeros are equal, and
    /// every NaN is the greatest.
    #[inline(always)]
    fn rank(&self, value: T) -> u64 {
        macro_rules! of_float {
            ($float:ty, $signed:ty) => {{
                let number = Scalar::of(value).to::<$float>();
                let size = number.abs().to_bits() as $signed;
                select_unpredictable(number.is_nan(), <$signed>::MAX, select_unpredictable(number < 0.0, -size, size))
            }};
        }
        let flip = if self.descending { i64::MAX } else { i64::MIN };
        let of_narrow = |signed: i32| u64::from((signed ^ (flip >> 32) as i32) as u32);
        match T::DTYPE {
            DType::F64 => (of_float!(f64, i64) ^ flip) as u64,
            DType::I64 => (Scalar::of(value).to::<i64>() ^ flip) as u64,
            DType::F32 => of_narrow(of_float!(f32, i32)),
            _ => of_narrow(Scalar::of(value).to()),
        }
    }
}

/// Keeps the `count` least, in any order, and returns the greatest of them. There are at least so many.
fn keep_least<K: Key>(keys: &mut Vec<K>, count: usize) -> K {
    let last = *keys.select_nth_unstable(count - 1).1;
    keys.truncate(count);
    last
}
