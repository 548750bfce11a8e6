//! Blocked attention, with the bits of [`BlockedSoftmax`].

use croton_graph::{
    ops::{BlockedSoftmax, Precision},
    tensor_core,
};

use super::task::{BLOCK, Lanes, Queries, Rows, Task, raise_to_highest};
use crate::cpu::{
    memory::Ptr,
    team::runs_of,
    tensor_core::{Packed, accumulate},
};

/// Packs `[lines, terms]` of a matrix with these strides, and rounds them.
fn pack(into: &mut Packed, elements: &[f32], [lines, terms]: [usize; 2], strides: [usize; 2]) {
    assert!((lines - 1) * strides[0] + (terms - 1) * strides[1] < elements.len());
    let from = (
        Ptr::at(elements.as_ptr()),
        strides.map(|stride| stride as isize),
    );
    // SAFETY: the last element was just found to lie in the slice.
    unsafe { into.pack_matrix(lines, terms, from) }
}

fn empty(task: &Task) -> Packed {
    Packed::new(Precision::BFloat16, task.plan.simd)
}

/// As a factor whose terms run along each row.
fn by_rows(task: &Task, rows: &Rows) -> Packed {
    let mut packed = empty(task);
    pack(
        &mut packed,
        &rows.elements,
        [rows.len, rows.width],
        [rows.stride, 1],
    );
    packed
}

fn by_columns(task: &Task, rows: &Rows) -> Packed {
    let mut packed = empty(task);
    pack(
        &mut packed,
        &rows.elements,
        [rows.width, rows.len],
        [1, rows.stride],
    );
    packed
}

/// With a line for each of so many queries, and a term for each key.
fn pack_by_queries(into: &mut Packed, rows: &[Lanes], queries: usize) {
    pack(into, rows.as_flattened(), [queries, rows.len()], [1, BLOCK]);
}

fn pack_by_keys(into: &mut Packed, rows: &[Lanes], queries: usize) {
    pack(into, rows.as_flattened(), [rows.len(), queries], [BLOCK, 1]);
}

fn multiply(products: &mut [Lanes], keys: &Packed, queries: &Packed) {
    products.fill([0.0; BLOCK]);
    accumulate(keys, queries, products.as_flattened_mut(), BLOCK);
}

#[inline(always)]
fn mask(task: &Task, scores: &mut [Lanes], first: usize, queries: &Queries) {
    let scale = task.plan.softmax.scale;
    task.mask(scores, first, queries, f32::NEG_INFINITY, |x, bias| {
        x.mul_add(scale, bias)
    });
}

fn keys_met(task: &Task, query: usize) -> usize {
    BlockedSoftmax::keys_met(task.plan.kernel.op.is_causal, query, task.plan.shape.keys)
}

/// A block of queries, as keys pass it. Its sums are transposed.
struct Running {
    queries: Queries,
    packed: Packed,
    ceilings: Lanes,
    totals: Lanes,
    sums: Vec<Lanes>,
}

#[inline(always)]
pub fn forward(task: &Task) {
    let (shape, softmax, (head, share)) = (task.plan.shape, task.plan.softmax, task.share());
    let mut blocks = Vec::new();
    for range in runs_of(BLOCK, share.clone()) {
        blocks.push(Running {
            packed: by_rows(task, &task.read(0, head, &range)),
            queries: task.queries(head, range),
            ceilings: [f32::MIN; BLOCK],
            totals: [0.0; BLOCK],
            sums: vec![[0.0; BLOCK]; shape.value_width],
        });
    }
    let (mut ones, mut weights, mut scores) = (empty(task), empty(task), [[0.0; BLOCK]; BLOCK]);
    for range in runs_of(BLOCK, 0..keys_met(task, share.end - 1)) {
        let keys = by_rows(task, &task.read(1, head / shape.group, &range));
        let values = by_columns(task, &task.read(2, head / shape.group, &range));
        pack(&mut ones, &[1.0; BLOCK], [1, range.len()], [BLOCK, 1]);
        let scores = &mut scores[..range.len()];
        for own in &mut blocks {
            if range.start >= keys_met(task, own.queries.range.start) {
                continue;
            }
            multiply(scores, &keys, &own.packed);
            mask(task, scores, range.start, &own.queries);
            let (mut tops, mut factors) = ([f32::NEG_INFINITY; BLOCK], [0.0; BLOCK]);
            raise_to_highest(&mut tops, scores);
            for at in 0..BLOCK {
                factors[at] = softmax.raise(&mut own.ceilings[at], tops[at]);
            }
            for row in own.sums.iter_mut().chain([&mut own.totals]) {
                row.iter_mut()
                    .zip(factors)
                    .for_each(|(x, factor)| *x *= factor);
            }
            for row in &mut *scores {
                for (x, ceiling) in row.iter_mut().zip(&own.ceilings) {
                    *x = softmax.weight(*x - ceiling);
                }
            }
            pack_by_queries(&mut weights, scores, own.queries.range.len());
            accumulate(&ones, &weights, &mut own.totals, BLOCK);
            if task.plan.kernel.op.dropout.is_some() {
                task.drop_out(scores, range.start, &own.queries, 1.0);
                pack_by_queries(&mut weights, scores, own.queries.range.len());
            }
            accumulate(&values, &weights, own.sums.as_flattened_mut(), BLOCK);
        }
    }
    for own in &blocks {
        let [mut lses, mut rests, mut factors] = [[0.0; BLOCK]; 3];
        for at in 0..own.queries.range.len() {
            [lses[at], rests[at], factors[at]] = softmax.close(own.ceilings[at], own.totals[at]);
        }
        task.save(&own.queries, [&lses, &rests]);
        task.write(0, head, &own.queries.range, |query, column| {
            BlockedSoftmax::finish(own.sums[column][query], factors[query])
        });
    }
}

#[inline(always)]
pub fn backward(task: &Task) {
    let (shape, softmax) = (task.plan.shape, task.plan.softmax);
    let (width, value_width) = (shape.width, shape.value_width);
    let mut blocks = Vec::new();
    for range in runs_of(BLOCK, 0..shape.keys) {
        let (keys, values) = (
            task.read(1, task.index, &range),
            task.read(2, task.index, &range),
        );
        blocks.push((
            range,
            by_rows(task, &keys),
            by_columns(task, &keys),
            by_rows(task, &values),
        ));
    }
    let mut key_sums = vec![0.0; shape.keys * width];
    let mut value_sums = vec![0.0; shape.keys * value_width];
    let ([mut weights, mut gradients], mut factor) = ([[[0.0; BLOCK]; BLOCK]; 2], empty(task));
    let ranges = |head| runs_of(BLOCK, 0..shape.queries).map(move |range| (head, range));
    for (head, range) in task.heads().flat_map(ranges) {
        let (queries, len) = (task.queries(head, range.clone()), range.len());
        let [own, arriving, result] = [0, 3, 4].map(|at| task.read(at, head, &range));
        let ([lses, rests], mut means) = (task.saved(&queries), [0.0; BLOCK]);
        for (at, mean) in means[..len].iter_mut().enumerate() {
            *mean =
                tensor_core::accumulate(Precision::BFloat16, 0.0, arriving.row(at), result.row(at));
        }
        let [query_rows, arrival_rows] = [&own, &arriving].map(|rows| by_rows(task, rows));
        let [query_columns, arrival_columns] = [&own, &arriving].map(|rows| by_columns(task, rows));
        let mut sums = vec![[0.0; BLOCK]; width];
        for (met, keys, key_columns, values) in
            &blocks[..keys_met(task, range.start).div_ceil(BLOCK)]
        {
            let (weights, gradients) = (&mut weights[..met.len()], &mut gradients[..met.len()]);
            multiply(weights, keys, &query_rows);
            mask(task, weights, met.start, &queries);
            multiply(gradients, values, &arrival_rows);
            task.drop_out(gradients, met.start, &queries, 1.0);
            for (weights, gradients) in weights.iter_mut().zip(&mut *gradients) {
                for at in 0..BLOCK {
                    weights[at] = softmax.weight((weights[at] - lses[at]) - rests[at]);
                    gradients[at] =
                        weights[at] * gradients[at].mul_add(softmax.kept_scale, -means[at]);
                }
            }
            task.write_to_mask(gradients, met.start, &queries, |x| x);
            task.drop_out(weights, met.start, &queries, 1.0);
            pack_by_keys(&mut factor, weights, len);
            accumulate(
                &factor,
                &arrival_columns,
                &mut value_sums[met.start * value_width..],
                value_width,
            );
            pack_by_keys(&mut factor, gradients, len);
            accumulate(
                &factor,
                &query_columns,
                &mut key_sums[met.start * width..],
                width,
            );
            pack_by_queries(&mut factor, gradients, len);
            accumulate(key_columns, &factor, sums.as_flattened_mut(), BLOCK);
        }
        task.write(0, head, &range, |query, column| {
            BlockedSoftmax::finish(sums[column][query], softmax.scale)
        });
    }
    task.write(1, task.index, &(0..shape.keys), |key, column| {
        BlockedSoftmax::finish(key_sums[key * width + column], softmax.scale)
    });
    task.write(2, task.index, &(0..shape.keys), |key, column| {
        BlockedSoftmax::finish(value_sums[key * value_width + column], softmax.kept_scale)
    });
}
