//! Attention by warps, each of which has 16 queries. The scores never leave its registers. If there are no more queries
//! than that, as in decoding, or too few to fill the chip, the warps of a block share the keys instead.

use super::emitter::{Context, Emitted, Emitter, Launch, Successor, index_type};
use super::epilogue::ResultCorner;
use super::pipeline::{Pipeline, Prefetch};
use super::results::{Results, Slices};
use super::scores::{KeyTiles, QUAD, Rows};
use super::softmax::{Folds, Running, Softmax};
use super::tile::{Corner, Loader, Part, Tile};
use super::warp::{Core, Sums, View};
use super::ways::{Way, all, choose};
use super::weighing::Weighing;
use super::{MULTIPROCESSORS, alone, hopper, key_parts};
use crate::base::{Expr, Result};
use crate::compiler::cuda::attention::{Attention, QUERIES_OF_WARP};
use crate::compiler::cuda::chunks::covering;
use crate::compiler::cuda::key_parts::{KeyParts, PARTS};
use crate::compiler::cuda::matrix::{Matrix, Product};
use crate::compiler::cuda::thread::{Address, Space, Ty, Value, WARP};
use crate::graph::CompareOp;

/// Even with more queries than a warp takes, warps share the keys while each block has a multiprocessor to itself, and most
/// warps have keys.
const MOST_SHARING_BLOCKS: i64 = MULTIPROCESSORS;
const FEWEST_SHARED_KEYS: i64 = 65;
/// What every supported GPU gives a block.
const MOST_SHARED_BYTES: i64 = 99 << 10;

/// How a block shares its work.
#[derive(Clone, Copy)]
struct Tiling {
    /// The warps that have queries of their own, and how many of them share the keys of each.
    down: i64,
    across: i64,
    /// The keys that a warp takes at a time, and how many tiles of them shared memory holds.
    keys: i64,
    stages: i64,
}

impl Tiling {
    fn queries(self) -> i64 {
        self.down * QUERIES_OF_WARP
    }

    fn all_keys(self) -> i64 {
        self.across * self.keys
    }
}

const fn tiling([down, across]: [i64; 2], keys: i64, stages: i64) -> Tiling {
    Tiling { down, across, keys, stages }
}

/// From the largest to the smallest.
const FOR_MANY_QUERIES: [Tiling; 5] =
    [tiling([4, 1], 64, 2), tiling([4, 1], 32, 2), tiling([2, 1], 32, 2), tiling([2, 1], 16, 2), tiling([1, 1], 16, 2)];
const FOR_FEW_QUERIES: [Tiling; 5] =
    [tiling([1, 8], 16, 3), tiling([1, 4], 16, 3), tiling([1, 4], 16, 2), tiling([1, 2], 16, 2), tiling([1, 1], 16, 2)];

/// The tiles of a block, and where each lies in shared memory.
struct Layout<'m> {
    attention: &'m Attention,
    core: Core,
    tiling: Tiling,
    /// One of each for each source.
    queries: Vec<Loader<'m>>,
    keys: Vec<Loader<'m>>,
    values: Loader<'m>,
    /// Unless they are halves, a tile's weights pass through shared memory to become a left-hand operand.
    weights_bytes: i64,
}

enum Method<'m> {
    Warps(Box<Layout<'m>>, Successor),
    Warpgroups(Box<hopper::AttentionLayout<'m>>),
}

pub(super) fn variants(context: Context<'_>, attention: &Attention) -> Result<Vec<Emitted>> {
    let Some(parts) = &attention.parts else { return whole_variants(context, attention) };
    // Tuning has no say here, since the kernel of the parts runs whatever this one does.
    let merging = alone(context, |e| key_parts::merge(e, attention, parts))?;
    if parts.when.is_non_negative() {
        return Ok(vec![merging]);
    }
    let first = Emitted { when: Some(parts.when.clone()), ..merging };
    Ok([first].into_iter().chain(whole_variants(context, attention)?).collect())
}

/// The variants in which a block takes its queries through all the keys.
fn whole_variants(context: Context<'_>, attention: &Attention) -> Result<Vec<Emitted>> {
    let by_warps = |tilings, successor| Method::Warps(Box::new(Layout::of(attention, tilings)), successor);
    let (Product { batch, left, right, .. }, usual) = (attention.scoring(), core_of(attention).successor());
    let blocks = batch * covering(&left.outer, QUERIES_OF_WARP);
    let is_worth_sharing = all([Expr::Const(MOST_SHARING_BLOCKS) - blocks, &right.outer - FEWEST_SHARED_KEYS]);
    let mut ways = vec![
        // What follows so few queries is a product that only waits for memory.
        Way::new(Expr::Const(QUERIES_OF_WARP) - &left.outer, by_warps(FOR_FEW_QUERIES, Successor::AtOnce)),
        Way::new(is_worth_sharing, by_warps(FOR_FEW_QUERIES, usual)),
    ];
    ways.extend(hopper::AttentionLayout::of(context, attention).map(|layout| Way {
        serves: layout.serves(context),
        suits: layout.suits(),
        method: Method::Warpgroups(Box::new(layout)),
    }));
    ways.push(Way::new(Expr::ZERO, by_warps(FOR_MANY_QUERIES, usual)));
    choose(context, &ways, |method| match method {
        Method::Warps(layout, successor) => layout.emit(context, *successor, None),
        Method::Warpgroups(layout) => layout.emit(context),
    })
}

fn core_of(attention: &Attention) -> Core {
    attention.halves.map_or(Core::for_f32(attention.scoring().precision), Core::Halves)
}

/// The kernel that has a block for each part of the keys.
pub(super) fn of_key_parts(context: Context<'_>, attention: &Attention) -> Result<Emitted> {
    let parts = attention.parts.as_ref().expect("its keys have parts");
    Layout::of(attention, FOR_FEW_QUERIES).emit(context, Successor::AtOnce, Some(parts))
}

impl<'m> Layout<'m> {
    /// The first of `tilings` that fits.
    fn of(attention: &'m Attention, tilings: [Tiling; 5]) -> Layout<'m> {
        let Attention { sources, mixing, .. } = attention;
        let core = core_of(attention);
        let padded = |size: &Expr| (size.range().1 as u64).next_multiple_of(16) as i64;
        let layout = |tiling: Tiling| {
            let (queries, keys) = (tiling.queries(), tiling.all_keys());
            let loader =
                |matrix: &'m Matrix, outer| Loader::new(matrix, [outer, padded(&matrix.depth)], core.element_bytes());
            Layout {
                attention,
                core,
                tiling,
                queries: sources.iter().map(|source| loader(&source.left, queries)).collect(),
                keys: sources.iter().map(|source| loader(&source.right, keys)).collect(),
                values: Loader::new(&mixing.right, [padded(&mixing.right.outer), keys], core.element_bytes()),
                weights_bytes: if let Core::Halves(_) = core { 0 } else { Results::tile(queries, keys).bytes() },
            }
        };
        tilings.into_iter().map(layout).find(|own| own.bytes() <= MOST_SHARED_BYTES).expect("a head is narrow enough")
    }

    fn stage_bytes(&self) -> i64 {
        bytes_of(&self.keys) + self.values.tile.bytes()
    }

    fn result_tile(&self) -> Tile {
        Results::tile(self.tiling.queries(), self.values.tile.outer)
    }

    /// The queries come first, then the weights, then the stages. At the end the results take their place, from each of
    /// the warps that share keys. Then come a peak and a total for each row, as a whole and from each of those warps.
    fn bytes(&self) -> i64 {
        let Tiling { across, stages, .. } = self.tiling;
        let results = across * self.result_tile().bytes() + (1 + across) * 8 * self.tiling.queries();
        results.max(bytes_of(&self.queries) + self.weights_bytes + stages * self.stage_bytes())
    }

    /// With `parts`, a block takes one of those in place of a tile of the queries, and runs no epilogue.
    fn emit(&self, context: Context<'_>, successor: Successor, parts: Option<&KeyParts>) -> Result<Emitted> {
        let &Layout { attention, core, tiling, ref queries, ref keys, ref values, .. } = self;
        let (scoring, threads) = (attention.scoring(), tiling.down * tiling.across * WARP);
        let (in_a_matrix, matrices) = match parts {
            Some(parts) => (Expr::Const(PARTS), &scoring.batch * parts.are_used()),
            None => (covering(&scoring.left.outer, tiling.queries()), scoring.batch.clone()),
        };
        let (mut e, blocks, zero) = (Emitter::new(context), matrices * &in_a_matrix, Value::of(Ty::I32, 0));

        let block = e.block_below(&blocks);
        let (batch, number) = e.split(block, &in_a_matrix);
        let tile = e.convert(if parts.is_some() { zero } else { number }, index_type(&scoring.rows()));
        let (first_row, shared, (warp, _)) = (e.mul(tile, tiling.queries()), e.shared_memory(), e.warp_and_lane());
        let (down, share) = if tiling.across == 1 { (e.mul(warp, QUERIES_OF_WARP), zero) } else { (zero, warp) };
        let (key_tiles, own_keys) =
            (KeyTiles::new(attention, [tiling.queries(), tiling.all_keys()]), e.mul(share, tiling.keys));
        let (weighing, running) = (Weighing::new(context, attention, &key_tiles)?, Running::new(&mut e));
        let (rows, steps) = (Rows::new(&mut e, attention, batch, first_row, down), key_tiles.steps(&mut e, first_row));
        let steps = if parts.is_some() { key_parts::steps_of(&mut e, number, steps) } else { steps };
        let (sums, query_starts) =
            (Sums::new(&mut e, QUERIES_OF_WARP, values.tile.outer), starts_of(&mut e, queries, shared));
        let weights_start = e.add(shared, bytes_of(queries));
        let tiles_of = |e: &mut Emitter<'_>, stage: Value| {
            let first = e.add(weights_start, self.weights_bytes);
            let start = e.mul_add(stage, self.stage_bytes(), first);
            (starts_of(e, keys, start), e.add(start, bytes_of(keys)))
        };

        let query_corner = Corner { batch, outer: first_row, depth: zero };
        // For a step, each loader of keys or values with the corner of its tile.
        let corners = |e: &mut Emitter<'_>, step: Value| {
            let first_key = e.mul(step, tiling.all_keys());
            let of_keys = keys.iter().map(move |loader| (loader, Corner { batch, outer: first_key, depth: zero }));
            of_keys.chain([(values, Corner { batch, outer: zero, depth: first_key })])
        };
        let load = |e: &mut Emitter<'_>, step: Value, stage: Value, part| {
            let (corners, (key_starts, value_start)) = (corners(e, step), tiles_of(e, stage));
            for ((loader, corner), start) in corners.zip(key_starts.into_iter().chain([value_start])) {
                loader.load(e, threads, corner, start, part);
            }
        };

        // On halves it mostly starts while the product before it runs, and spends that time on its first addresses. The
        // assembler would put those off until after the wait if nothing used them before. A part may have no keys to address.
        let has_keys = parts.is_none() && scoring.right.outer.range().0 > 0;
        if context.starts_early() && matches!(core, Core::Halves(_)) && has_keys {
            for (loader, corner) in queries.iter().map(|own| (own, query_corner)).chain(corners(&mut e, steps[0])) {
                loader.prefetch(&mut e, threads, corner);
            }
        }
        e.successor = successor;
        e.await_inputs();
        // These copies join the group of the first keys.
        for (loader, &start) in queries.iter().zip(&query_starts) {
            loader.load(&mut e, threads, query_corner, start, Part::WHOLE);
        }
        let pipeline = Pipeline { steps, stages: tiling.stages };
        pipeline.start_unrolled(&mut e, &load);
        pipeline.run(&mut e, &load, |e, step, stage, prefetch| {
            let (further, (key_starts, value_start)) = (e.convert(own_keys, step.ty()), tiles_of(e, stage));
            let first_key = e.mul_add(step, tiling.all_keys(), further);
            let product = |source: usize| {
                let (products, tile) = (Sums::new(e, QUERIES_OF_WARP, tiling.keys), keys[source].tile);
                let left = View::new(queries[source].tile, query_starts[source]).starting_at(e, down, zero);
                let right = View::new(tile, key_starts[source]).starting_at(e, own_keys, zero);
                let prefetch = if source == 0 { prefetch } else { Prefetch::NONE };
                products.add_product(e, core, [left, right], tile.depth, prefetch, None);
                products
            };
            let products: Vec<Sums> = (0..queries.len()).map(product).collect();
            if let Some(factors) = weighing.weigh(e, (&rows, first_key), &running, &products) {
                sums.scale_rows(e, factors);
            }

            let values = View::new(values.tile, value_start).starting_at(e, zero, own_keys);
            if let Core::Halves(dtype) = core {
                for (deep, fragment) in (0..).step_by(16).zip(products[0].as_fragments(e, dtype)) {
                    let values = sums.right_fragments(e, core, values, deep);
                    sums.add_fragments(e, core, &[fragment], &values);
                }
            } else {
                let tile = Results::tile(tiling.queries(), tiling.all_keys());
                let weights = View::new(tile, weights_start).starting_at(e, down, own_keys);
                products[0].store(e, weights);
                e.barrier();
                sums.add_product(e, core, [weights, values], tiling.keys, Prefetch::NONE, None);
            }
        });

        let tile = self.result_tile();
        let whole = e.add(shared, tiling.across * tile.bytes());
        if let Weighing::Softmax(softmax) = &weighing {
            let mut folds = softmax.unscaled_folds(&mut e, &running);
            if tiling.across > 1 {
                folds = self.merge(&mut e, softmax, (whole, share), folds, &sums);
            }
            if parts.is_none() {
                folds = folds.map(|own| softmax.scaled(&mut e, own));
            }
            let is_first = e.compare(CompareOp::Eq, share, 0);
            self.store_folds(&mut e, is_first, (whole, down), folds);
        }
        let own_slice = e.mul_add(share, tile.bytes(), shared);
        let own = View::new(tile, own_slice).starting_at(&mut e, down, zero);
        sums.store(&mut e, own);
        e.barrier();
        let lists = [0, 4 * tile.outer].map(|offset| e.add(whole, offset));
        let slices = Slices { tile, count: tiling.across };
        if let Some(parts) = parts {
            key_parts::write(&mut e, parts, block, slices, lists, threads);
        } else {
            let (folds, corner) = (attention.folds(), ResultCorner { batch, row: first_row, column: zero });
            Results::new(context, (&attention.mixing, &folds), slices, corner, threads)?
                .store(&mut e, &lists[..folds.len()]);
        }

        let in_parts = if parts.is_some() { format!(", in {PARTS} parts") } else { String::new() };
        let layout =
            format!("{} queries by {} keys, by {}{in_parts}", tiling.queries(), tiling.all_keys(), core.name());
        Ok(e.finish(Launch { blocks, threads, shared_bytes: self.bytes(), layout }))
    }

    /// Where a peak and a total lie for each of the lane's two rows, in the lists at `start`.
    fn fold_addresses(&self, e: &mut Emitter<'_>, (start, down): (Value, Value)) -> [[Address; 2]; 2] {
        let (_, lane) = e.warp_and_lane();
        let g = e.quotient(lane, QUAD);
        let row = e.add(down, g);
        let first = Space::Shared.at(e.mul_add(row, 4, start));
        [0, 8].map(|row| [0, self.tiling.queries()].map(|list| first.plus(4 * (list + row))))
    }

    fn store_folds(&self, e: &mut Emitter<'_>, holds: Value, place: (Value, Value), folds: Folds) {
        let (_, lane) = e.warp_and_lane();
        let t = e.and(lane, QUAD - 1);
        let is_first = e.compare(CompareOp::Eq, t, 0);
        let is_active = e.and(holds, is_first);
        for (address, fold) in self.fold_addresses(e, place).into_iter().flatten().zip(folds.into_iter().flatten()) {
            e.store_if(is_active, address, 4, &[fold]);
        }
    }

    /// The folds of all the warps that share the keys. Each scales its `sums` to the peaks of those.
    fn merge(
        &self,
        e: &mut Emitter<'_>,
        softmax: &Softmax<'_>,
        (whole, share): (Value, Value),
        own: Folds,
        sums: &Sums,
    ) -> Folds {
        let (lists_bytes, zero) = (8 * self.tiling.queries(), Value::of(Ty::I32, 0));
        let first = e.add(whole, lists_bytes);
        let own_lists = e.mul_add(share, lists_bytes, first);
        self.store_folds(e, Value::TRUE, (own_lists, zero), own);
        e.barrier();
        let addresses = self.fold_addresses(e, (first, zero));
        let merged = [0, 1].map(|row| {
            let part = |warp: i64| addresses[row].map(|address| e.load_one(address.plus(warp * lists_bytes), Ty::F32));
            let parts: Vec<[Value; 2]> = (0..self.tiling.across).map(part).collect();
            softmax.merge(e, &parts)
        });
        let factors = [0, 1].map(|row| softmax.factor(e, own[row][0], merged[row][0]));
        sums.scale_rows(e, factors);
        merged
    }
}

/// The room for a tile of each.
fn bytes_of(loaders: &[Loader<'_>]) -> i64 {
    loaders.iter().map(|loader| loader.tile.bytes()).sum()
}

/// Where each of those lies, if the first is at `start`.
fn starts_of(e: &mut Emitter<'_>, loaders: &[Loader<'_>], start: Value) -> Vec<Value> {
    (0..loaders.len()).map(|number| e.add(start, bytes_of(&loaders[..number]))).collect()
}
