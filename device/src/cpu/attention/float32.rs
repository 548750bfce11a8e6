//! Attention in float32, with the bits of its plain ops. A block of queries has all its scores in cache.

use std::ops::Range;

use croton_graph::{
    math,
    ops::{Precision, REDUCE_BLOCK},
};

use super::{
    multiply::Product,
    task::{BLOCK, Lanes, Queries, Rows, Task, raise_to_highest},
};
use crate::cpu::team::runs_of;

/// The terms of one of a product's chains.
const CHAIN: usize = Precision::Float32.block_len();
/// From here down, `exp` gives 0.
const VANISHING: f32 = -104.0;

/// Sums that meet in the fixed tree: the finished subtrees, each with its number of leaves.
#[derive(Default)]
struct Tree(Vec<(usize, Vec<f32>)>);

impl Tree {
    #[inline(always)]
    fn push(&mut self, leaf: &[f32]) {
        let (mut leaves, mut sums) = (1, leaf.to_vec());
        while let Some((_, left)) = self.0.pop_if(|left| left.0 == leaves) {
            sums.iter_mut().zip(left).for_each(|(sum, x)| *sum += x);
            leaves *= 2;
        }
        self.0.push((leaves, sums));
    }

    /// The total, plus zero.
    #[inline(always)]
    fn total(self, len: usize) -> Vec<f32> {
        let mut sums = vec![0.0; len];
        for (_, left) in self.0.iter().rev() {
            sums.iter_mut().zip(left).for_each(|(sum, x)| *sum += x);
        }
        sums
    }
}

/// Sums `term(key, lane)` over so many keys, as a reduction of the last axis does.
#[inline(always)]
fn sum_over_keys(
    keys: usize,
    scratch: &mut [Lanes],
    term: impl Fn(usize, usize) -> f32,
) -> Vec<f32> {
    let mut tree = Tree::default();
    for leaf in runs_of(REDUCE_BLOCK, 0..keys) {
        let mut len = leaf.len().next_power_of_two().div_ceil(2);
        for (low, sums) in leaf.clone().zip(&mut scratch[..len]) {
            let sums = sums.iter_mut().enumerate();
            match low + len < leaf.end {
                true => sums.for_each(|(at, sum)| *sum = term(low, at) + term(low + len, at)),
                false => sums.for_each(|(at, sum)| *sum = term(low, at)),
            }
        }
        while len > 1 {
            len /= 2;
            let (lower, upper) = scratch.split_at_mut(len);
            let pairs = lower
                .as_flattened_mut()
                .iter_mut()
                .zip(upper.as_flattened());
            pairs.for_each(|(low, high)| *low += high);
        }
        tree.push(&scratch[0]);
    }
    tree.total(BLOCK)
}

fn room_to_sum(keys: usize) -> Vec<Lanes> {
    vec![[0.0; BLOCK]; keys.min(REDUCE_BLOCK).next_power_of_two().div_ceil(2)]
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
    numbers.iter().fold(true, |all, x| all & (x.abs() < 1e9))
}

/// The keys and values of one head.
struct Shared {
    keys: Rows,
    values: Rows,
    /// Whether what a causal mask hides adds only zeros, if the queries are moderate too.
    may_skip: bool,
}

impl Shared {
    #[inline(always)]
    fn of(task: &Task, matrix: usize) -> Self {
        let (all, softmax) = (0..task.plan.shape.keys, task.plan.softmax);
        let (keys, values) = (task.read(1, matrix, &all), task.read(2, matrix, &all));
        let may_skip = task.plan.kernel.op.is_causal
            && !softmax.has_bias
            && is_moderate(&[softmax.scale, softmax.kept_scale])
            && is_moderate(&keys.elements)
            && is_moderate(&values.elements);
        Self {
            keys,
            values,
            may_skip,
        }
    }

    #[inline(always)]
    fn keys_met(&self, queries: &Queries, factors: [&Rows; 2]) -> usize {
        let skips =
            self.may_skip && is_moderate(&factors[0].elements) && is_moderate(&factors[1].elements);
        if skips {
            self.keys.len.min(queries.range.end)
        } else {
            self.keys.len
        }
    }
}

#[inline(always)]
fn transposed(rows: &Rows) -> Vec<Lanes> {
    let mut columns = vec![[0.0; BLOCK]; rows.width];
    for at in 0..rows.len.min(BLOCK) {
        columns
            .iter_mut()
            .zip(rows.row(at))
            .for_each(|(column, &x)| column[at] = x);
    }
    columns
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
    let scale = task.plan.softmax.scale;
    multiply(task, scores, &shared.keys, first, columns);
    scores
        .as_flattened_mut()
        .iter_mut()
        .for_each(|x| *x *= scale);
    task.mask(scores, first, queries, f32::NEG_INFINITY, |x, bias| {
        x + bias
    });
}

/// A block of queries' sums over the keys, transposed.
struct SumsOverKeys {
    chains: Vec<Lanes>,
    tree: Tree,
}

impl SumsOverKeys {
    fn new(width: usize) -> Self {
        Self {
            chains: vec![[0.0; BLOCK]; width],
            tree: Tree::default(),
        }
    }

    /// Adds the rows of some keys, of `met` in all, each times its factors.
    #[inline(always)]
    fn add(
        &mut self,
        task: &Task,
        factors: &[Lanes],
        rows: &Rows,
        keys: &Range<usize>,
        met: usize,
    ) {
        let product = Product {
            lengths: [rows.width, keys.len(), BLOCK],
            left: (&rows.elements[keys.start * rows.stride..], [1, rows.stride]),
            right: factors.as_flattened(),
            resumes: !keys.start.is_multiple_of(CHAIN),
        };
        product.sum_into(self.chains.as_flattened_mut(), task.plan.simd);
        if keys.end.is_multiple_of(CHAIN) || keys.end == met {
            self.tree.push(self.chains.as_flattened());
        }
    }

    #[inline(always)]
    fn write(self, task: &Task, Queries { head, range, .. }: &Queries) {
        let sums = self.tree.total(self.chains.len() * BLOCK);
        task.write(0, *head, range, |query, column| {
            sums[column * BLOCK + query]
        });
    }
}

#[inline(always)]
pub fn forward(task: &Task) {
    let (shape, (head, share)) = (task.plan.shape, task.share());
    let shared = Shared::of(task, head / shape.group);
    let (mut scores, mut scratch) = (vec![[0.0; BLOCK]; shape.keys], room_to_sum(shape.keys));
    for range in runs_of(BLOCK, share) {
        let (own, queries) = (task.read(0, head, &range), task.queries(head, range));
        let (columns, met) = (transposed(&own), shared.keys_met(&queries, [&own; 2]));
        let mut tops = [f32::MIN; BLOCK];
        for keys in runs_of(BLOCK, 0..met) {
            score(
                task,
                &mut scores[keys.clone()],
                &shared,
                keys.start,
                &queries,
                &columns,
            );
            raise_to_highest(&mut tops, &scores[keys]);
        }
        for row in &mut scores[..met] {
            for (x, top) in row.iter_mut().zip(&tops) {
                *x = power(*x - top);
            }
        }
        let sums = sum_over_keys(met, &mut scratch, |key, at| scores[key][at]);
        let totals: Lanes = std::array::from_fn(|at| if sums[at] < 1.0 { 1.0 } else { sums[at] });
        task.save(&queries, [&tops, &totals]);

        let mut result = SumsOverKeys::new(shape.value_width);
        for keys in runs_of(BLOCK, 0..met) {
            let weights = &mut scores[keys.clone()];
            for row in &mut *weights {
                row.iter_mut()
                    .zip(&totals)
                    .for_each(|(x, total)| *x /= total);
            }
            task.drop_out(weights, keys.start, &queries, task.plan.softmax.kept_scale);
            result.add(task, weights, &shared.values, &keys, met);
        }
        result.write(task, &queries);
    }
}

/// Carries on the chains of the keys from `first`, over a block's rows.
fn add_queries(task: &Task, chains: &mut [f32], factors: &[Lanes], first: usize, rows: &Rows) {
    let product = Product {
        lengths: [factors.len(), rows.len, rows.stride],
        left: (factors.as_flattened(), [BLOCK, 1]),
        right: &rows.elements,
        resumes: true,
    };
    product.sum_into(&mut chains[first * rows.stride..], task.plan.simd);
}

#[inline(always)]
pub fn backward(task: &Task) {
    let (shape, softmax, shared) = (
        task.plan.shape,
        task.plan.softmax,
        Shared::of(task, task.index),
    );
    let [mut weights, mut gradients] = [(); 2].map(|()| vec![[0.0; BLOCK]; shape.keys]);
    let (mut scratch, strides) = (
        room_to_sum(shape.keys),
        [shared.keys.stride, shared.values.stride],
    );
    let mut chains = strides.map(|stride| vec![0.0; shape.keys * stride]);
    let mut trees = [Tree::default(), Tree::default()];
    // The heads' queries are the terms of one product, so a block ends where a chain does.
    let (mut term, terms) = (0, shape.group * shape.queries);
    while term < terms {
        let (head, start) = (
            task.heads().start + term / shape.queries,
            term % shape.queries,
        );
        let range = start..shape.queries.min(start + BLOCK.min(CHAIN - term % CHAIN));
        let (own, arriving) = (task.read(0, head, &range), task.read(3, head, &range));
        let queries = task.queries(head, range);
        let ([tops, totals], met) = (
            task.saved(&queries),
            shared.keys_met(&queries, [&own, &arriving]),
        );
        let (columns, arrival_columns) = (transposed(&own), transposed(&arriving));
        for keys in runs_of(BLOCK, 0..met) {
            let (weights, gradients) = (&mut weights[keys.clone()], &mut gradients[keys.clone()]);
            score(task, weights, &shared, keys.start, &queries, &columns);
            for row in weights {
                for at in 0..BLOCK {
                    row[at] = power(row[at] - tops[at]) / totals[at];
                }
            }
            multiply(
                task,
                gradients,
                &shared.values,
                keys.start,
                &arrival_columns,
            );
            task.drop_out(gradients, keys.start, &queries, softmax.kept_scale);
        }
        let means = sum_over_keys(met, &mut scratch, |key, at| {
            gradients[key][at] * weights[key][at]
        });

        let mut to_query = SumsOverKeys::new(shape.width);
        for keys in runs_of(BLOCK, 0..met) {
            let (weights, gradients) = (&mut weights[keys.clone()], &mut gradients[keys.clone()]);
            for (weights, gradients) in weights.iter().zip(&mut *gradients) {
                for ((x, weight), mean) in gradients.iter_mut().zip(weights).zip(&means[..BLOCK]) {
                    *x = weight * (*x - mean);
                }
            }
            task.mask(gradients, keys.start, &queries, 0.0, |x, _| x);
            task.write_to_mask(gradients, keys.start, &queries, |x| x + 0.0);
            gradients
                .as_flattened_mut()
                .iter_mut()
                .for_each(|x| *x *= softmax.scale);
            to_query.add(task, gradients, &shared.keys, &keys, met);
            add_queries(task, &mut chains[0], gradients, keys.start, &own);
            task.drop_out(weights, keys.start, &queries, softmax.kept_scale);
            add_queries(task, &mut chains[1], weights, keys.start, &arriving);
        }
        to_query.write(task, &queries);

        term += own.len;
        if term.is_multiple_of(CHAIN) || term == terms {
            for (tree, chains) in trees.iter_mut().zip(&mut chains) {
                tree.push(chains);
                chains.fill(0.0);
            }
        }
    }
    for (at, (tree, stride)) in (1..).zip(trees.into_iter().zip(strides)) {
        let sums = tree.total(shape.keys * stride);
        task.write(at, task.index, &(0..shape.keys), |key, column| {
            sums[key * stride + column]
        });
    }
}
