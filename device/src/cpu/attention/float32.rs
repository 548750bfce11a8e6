//! Attention in float32, with the bits of its plain ops. A block of queries has all its scores in cache.

use std::ops::Range;

use croton_compiler::ir::AttentionShape;
use croton_graph::{
    math,
    ops::{Precision, REDUCE_BLOCK},
};

use super::{
    multiply::{Product, transpose},
    room::{BLOCK, Lanes, Room, Tree, VECTOR},
    task::{Queries, Rows, Task, raise_to_highest},
};
use crate::cpu::team::runs_of;

/// The terms of one of a product's chains.
const CHAIN: usize = Precision::Float32.block_len();
/// From here down, `exp` gives 0.
const VANISHING: f32 = -104.0;

/// The float32s of workspace that the backward pass takes, which is more than the forward pass does.
pub fn room_needed(shape: AttentionShape) -> usize {
    let widths = shape.width.next_multiple_of(VECTOR) + shape.value_width.next_multiple_of(VECTOR);
    let over_queries = Tree::arrays((shape.group * shape.queries).div_ceil(CHAIN));
    let over_keys = Tree::arrays(shape.keys.div_ceil(CHAIN.min(REDUCE_BLOCK)));
    let for_each_key = (1 + over_queries) * widths + 2 * BLOCK;
    shape.keys * for_each_key + BLOCK * ((2 + over_keys) * widths + over_keys + REDUCE_BLOCK / 2)
}

/// Sums `term(key, lane)` over so many keys, as a reduction of the last axis does.
#[inline(always)]
fn sum_over_keys(mut room: Room, keys: usize, term: impl Fn(usize, usize) -> f32) -> Lanes {
    let mut tree = Tree::new(&mut room, BLOCK, keys.div_ceil(REDUCE_BLOCK));
    let folded = room.lanes(REDUCE_BLOCK / 2);
    for leaf in runs_of(REDUCE_BLOCK, 0..keys) {
        let mut len = leaf.len().next_power_of_two().div_ceil(2);
        for (low, sums) in leaf.clone().zip(&mut folded[..len]) {
            *sums = match low + len < leaf.end {
                true => lanes(|at| term(low, at) + term(low + len, at)),
                false => lanes(|at| term(low, at)),
            };
        }
        while len > 1 {
            len /= 2;
            let (lower, upper) = folded.split_at_mut(len);
            for (low, high) in lower
                .as_flattened_mut()
                .iter_mut()
                .zip(upper.as_flattened())
            {
                *low += high;
            }
        }
        tree.leaf.copy_from_slice(&folded[0]);
        if leaf.end < keys {
            tree.push();
        }
    }
    let total = tree.total();
    lanes(|at| total[at] + 0.0)
}

/// As `array::from_fn`, but always compiled for its caller's vectors.
#[inline(always)]
fn lanes(value: impl Fn(usize) -> f32) -> Lanes {
    let mut all = [0.0; BLOCK];
    for (at, lane) in all.iter_mut().enumerate() {
        *lane = value(at);
    }
    all
}

/// `exp(x)`. Masked scores never reach it, since an underflow is slow on some processors.
#[inline(always)]
fn power(x: f32) -> f32 {
    let vanishes = x < VANISHING;
    let power = math::exp(if vanishes { 0.0 } else { x });
    if vanishes { 0.0 } else { power }
}

/// Whether no product of a few such numbers can overflow.
#[inline(always)]
fn is_moderate(numbers: &[f32]) -> bool {
    let mut all = true;
    for x in numbers {
        all &= x.abs() < 1e9;
    }
    all
}

/// The keys and values of one head.
struct Shared<'a> {
    keys: Rows<'a>,
    values: Rows<'a>,
    /// Whether what a causal mask hides adds only zeros, if the queries are moderate too.
    may_skip: bool,
}

impl<'a> Shared<'a> {
    #[inline(always)]
    fn of(task: &Task, room: &mut Room<'a>, matrix: usize) -> Self {
        let (all, softmax) = (0..task.plan.shape.keys, task.plan.softmax);
        let (keys, values) = (
            task.read(room, 1, matrix, &all),
            task.read(room, 2, matrix, &all),
        );
        let may_skip = task.plan.kernel.op.is_causal
            && !softmax.has_bias
            && is_moderate(&[softmax.scale, softmax.kept_scale])
            && is_moderate(keys.elements)
            && is_moderate(values.elements);
        Self {
            keys,
            values,
            may_skip,
        }
    }

    #[inline(always)]
    fn keys_met(&self, queries: &Queries, [a, b]: [&Rows; 2]) -> usize {
        match self.may_skip && is_moderate(a.elements) && is_moderate(b.elements) {
            true => self.keys.len.min(queries.range.end),
            false => self.keys.len,
        }
    }
}

/// For each of some keys, its row's products with a block's rows, which come transposed.
fn multiply(task: &Task, products: &mut [Lanes], rows: &Rows, first: usize, columns: &[Lanes]) {
    let product = Product {
        lengths: [products.len(), rows.width, BLOCK],
        left: (&rows.elements[first * rows.stride..], [rows.stride, 1]),
        right: columns.as_flattened(),
        resumes: false,
    };
    product.sum_into(products.as_flattened_mut(), task.plan.simd);
}

#[inline(always)]
fn score(
    task: &Task,
    scores: &mut [Lanes],
    shared: &Shared,
    first: usize,
    queries: &Queries,
    columns: &[Lanes],
) {
    multiply(task, scores, &shared.keys, first, columns);
    scale(task, scores);
    task.mask(scores, first, queries, f32::NEG_INFINITY, |x, bias| {
        x + bias
    });
}

#[inline(always)]
fn scale(task: &Task, rows: &mut [Lanes]) {
    let scale = task.plan.softmax.scale;
    for x in rows.as_flattened_mut() {
        *x *= scale;
    }
}

/// Adds to the sums of each query the rows of some keys, each times its factor.
#[inline(always)]
fn add_keys(task: &Task, sums: &mut Tree, factors: &[Lanes], rows: &Rows, keys: &Range<usize>) {
    let resumes = !keys.start.is_multiple_of(CHAIN);
    if !resumes && keys.start > 0 {
        sums.push();
    }
    let product = Product {
        lengths: [sums.leaf.len() / rows.stride, keys.len(), rows.stride],
        left: (factors.as_flattened(), [1, BLOCK]),
        right: &rows.elements[keys.start * rows.stride..],
        resumes,
    };
    product.sum_into(sums.leaf, task.plan.simd);
}

/// Adds to the sums of each key from `first` a block's rows, each times its factor.
fn add_queries(task: &Task, sums: &mut Tree, factors: &[Lanes], rows: &Rows, first: usize) {
    let product = Product {
        lengths: [factors.len(), rows.len, rows.stride],
        left: (factors.as_flattened(), [BLOCK, 1]),
        right: rows.elements,
        resumes: true,
    };
    product.sum_into(&mut sums.leaf[first * rows.stride..], task.plan.simd);
}

#[inline(always)]
pub fn forward(task: &Task, mut room: Room) {
    let (shape, (head, share)) = (task.plan.shape, task.share());
    let shared = Shared::of(task, &mut room, head / shape.group);
    let scores = room.lanes(shape.keys);
    for range in runs_of(BLOCK, share) {
        let room = &mut room.rest();
        let (own, queries) = (task.read(room, 0, head, &range), task.queries(head, range));
        let columns = transpose(room, own.elements, own.stride, task.plan.simd);
        let (met, mut tops) = (shared.keys_met(&queries, [&own; 2]), [f32::MIN; BLOCK]);
        for keys in runs_of(BLOCK, 0..met) {
            score(
                task,
                &mut scores[keys.clone()],
                &shared,
                keys.start,
                &queries,
                columns,
            );
            raise_to_highest(&mut tops, &scores[keys]);
        }
        for row in &mut scores[..met] {
            for (x, top) in row.iter_mut().zip(&tops) {
                *x = power(*x - top);
            }
        }
        let sums = sum_over_keys(room.rest(), met, |key, at| scores[key][at]);
        let totals = lanes(|at| if sums[at] < 1.0 { 1.0 } else { sums[at] });
        task.save(&queries, [&tops, &totals]);

        let mut result = Tree::new(room, own.len * shared.values.stride, met.div_ceil(CHAIN));
        for keys in runs_of(BLOCK, 0..met) {
            let weights = &mut scores[keys.clone()];
            for row in &mut *weights {
                *row = lanes(|at| row[at] / totals[at]);
            }
            task.drop_out(weights, keys.start, &queries, task.plan.softmax.kept_scale);
            add_keys(task, &mut result, weights, &shared.values, &keys);
        }
        task.write(0, head, &queries.range, result.total(), |_, sum| sum + 0.0);
    }
}

#[inline(always)]
pub fn backward(task: &Task, mut room: Room) {
    let (shape, softmax, simd) = (task.plan.shape, task.plan.softmax, task.plan.simd);
    let shared = Shared::of(task, &mut room, task.index);
    let (weights, gradients) = (room.lanes(shape.keys), room.lanes(shape.keys));
    // The heads' queries are the terms of one product, so a block ends where a chain does.
    let (mut term, terms) = (0, shape.group * shape.queries);
    let [mut to_key, mut to_value] = [&shared.keys, &shared.values]
        .map(|rows| Tree::new(&mut room, rows.elements.len(), terms.div_ceil(CHAIN)));
    while term < terms {
        for tree in [&mut to_key, &mut to_value]
            .into_iter()
            .filter(|_| term.is_multiple_of(CHAIN))
        {
            if term > 0 {
                tree.push();
            }
            tree.leaf.fill(0.0);
        }
        let (head, start) = (
            task.heads().start + term / shape.queries,
            term % shape.queries,
        );
        let range = start..shape.queries.min(start + BLOCK.min(CHAIN - term % CHAIN));
        let room = &mut room.rest();
        let (own, arriving) = (
            task.read(room, 0, head, &range),
            task.read(room, 3, head, &range),
        );
        let [columns, arrival_columns] =
            [&own, &arriving].map(|rows| transpose(room, rows.elements, rows.stride, simd));
        let queries = task.queries(head, range);
        let ([tops, totals], met) = (
            task.saved(&queries),
            shared.keys_met(&queries, [&own, &arriving]),
        );
        for keys in runs_of(BLOCK, 0..met) {
            let (weights, gradients) = (&mut weights[keys.clone()], &mut gradients[keys.clone()]);
            score(task, weights, &shared, keys.start, &queries, columns);
            for row in weights {
                for at in 0..BLOCK {
                    row[at] = power(row[at] - tops[at]) / totals[at];
                }
            }
            multiply(task, gradients, &shared.values, keys.start, arrival_columns);
            task.drop_out(gradients, keys.start, &queries, softmax.kept_scale);
        }
        let means = sum_over_keys(room.rest(), met, |key, at| {
            gradients[key][at] * weights[key][at]
        });

        let mut to_query = Tree::new(room, own.elements.len(), met.div_ceil(CHAIN));
        for keys in runs_of(BLOCK, 0..met) {
            let (weights, gradients) = (&mut weights[keys.clone()], &mut gradients[keys.clone()]);
            for (weights, row) in weights.iter().zip(&mut *gradients) {
                *row = lanes(|at| weights[at] * (row[at] - means[at]));
            }
            task.mask(gradients, keys.start, &queries, 0.0, |x, _| x);
            task.write_to_mask(gradients, keys.start, &queries, |x| x + 0.0);
            scale(task, gradients);
            add_keys(task, &mut to_query, gradients, &shared.keys, &keys);
            add_queries(task, &mut to_key, gradients, &own, keys.start);
            task.drop_out(weights, keys.start, &queries, softmax.kept_scale);
            add_queries(task, &mut to_value, weights, &arriving, keys.start);
        }
        task.write(0, head, &queries.range, to_query.total(), |_, sum| {
            sum + 0.0
        });
        term += own.len;
    }
    for (at, tree) in [(1, to_key), (2, to_value)] {
        task.write(at, task.index, &(0..shape.keys), tree.total(), |_, sum| {
            sum + 0.0
        });
    }
}
