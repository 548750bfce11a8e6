//! Blocked attention, with the bits of [`BlockedSoftmax`].

use croton_compiler::ir::AttentionShape;
use croton_graph::{
    ops::{BlockedSoftmax, Precision},
    tensor_core,
};

use super::{
    room::{BLOCK, Lanes, Room, VECTOR},
    task::{Queries, Rows, TASK_QUERIES, Task, raise_to_highest},
};
use crate::cpu::{
    memory::Ptr,
    team::runs_of,
    tensor_core::{Packed, accumulate},
};

/// Of the rows of the keys' sums, and of the values'.
fn strides(shape: AttentionShape) -> [usize; 2] {
    [shape.width, shape.value_width].map(|width| width.next_multiple_of(VECTOR))
}

/// The float32s of workspace that either pass takes, at most.
pub fn room_needed(shape: AttentionShape) -> usize {
    (shape.keys + TASK_QUERIES + BLOCK) * strides(shape).iter().sum::<usize>()
}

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
        rows.elements,
        [rows.len, rows.width],
        [rows.stride, 1],
    );
    packed
}

fn by_columns(task: &Task, rows: &Rows) -> Packed {
    let mut packed = empty(task);
    pack(
        &mut packed,
        rows.elements,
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

/// A block of queries, as keys pass it.
struct Running<'a> {
    queries: Queries,
    packed: Packed,
    ceilings: Lanes,
    totals: Lanes,
    sums: &'a mut [f32],
}

#[inline(always)]
pub fn forward(task: &Task, mut room: Room) {
    let (shape, softmax, (head, share)) = (task.plan.shape, task.plan.softmax, task.share());
    let ([_, stride], mut blocks) = (strides(shape), Vec::new());
    for range in runs_of(BLOCK, share.clone()) {
        let packed = by_rows(task, &task.read(&mut room.rest(), 0, head, &range));
        blocks.push(Running {
            sums: room.zeros(range.len() * stride),
            queries: task.queries(head, range),
            packed,
            ceilings: [f32::MIN; BLOCK],
            totals: [0.0; BLOCK],
        });
    }
    let (mut ones, mut weights, mut scores) = (empty(task), empty(task), [[0.0; BLOCK]; BLOCK]);
    for range in runs_of(BLOCK, 0..keys_met(task, share.end - 1)) {
        let keys = by_rows(
            task,
            &task.read(&mut room.rest(), 1, head / shape.group, &range),
        );
        let values = by_columns(
            task,
            &task.read(&mut room.rest(), 2, head / shape.group, &range),
        );
        pack(&mut ones, &[1.0; BLOCK], [1, range.len()], [BLOCK, 1]);
        let scores = &mut scores[..range.len()];
        for own in &mut blocks {
            if range.start >= keys_met(task, own.queries.range.start) {
                continue;
            }
            multiply(scores, &keys, &own.packed);
            mask(task, scores, range.start, &own.queries);
            let mut tops = [f32::NEG_INFINITY; BLOCK];
            raise_to_highest(&mut tops, scores);
            for (at, sums) in own.sums.chunks_mut(stride).enumerate() {
                let factor = softmax.raise(&mut own.ceilings[at], tops[at]);
                own.totals[at] *= factor;
                for sum in sums {
                    *sum *= factor;
                }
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
            accumulate(&weights, &values, own.sums, stride);
        }
    }
    for own in &blocks {
        let [mut lses, mut rests, mut factors] = [[0.0; BLOCK]; 3];
        for at in 0..own.queries.range.len() {
            [lses[at], rests[at], factors[at]] = softmax.close(own.ceilings[at], own.totals[at]);
        }
        task.save(&own.queries, [&lses, &rests]);
        let finish = |query: usize, sum| BlockedSoftmax::finish(sum, factors[query]);
        task.write(0, head, &own.queries.range, own.sums, finish);
    }
}

#[inline(always)]
pub fn backward(task: &Task, mut room: Room) {
    let (shape, softmax) = (task.plan.shape, task.plan.softmax);
    let ([stride, value_stride], mut blocks) = (strides(shape), Vec::new());
    for range in runs_of(BLOCK, 0..shape.keys) {
        let room = &mut room.rest();
        let [keys, values] = [1, 2].map(|at| task.read(room, at, task.index, &range));
        blocks.push((
            range,
            by_rows(task, &keys),
            by_columns(task, &keys),
            by_rows(task, &values),
        ));
    }
    let (key_sums, value_sums) = (
        room.zeros(shape.keys * stride),
        room.zeros(shape.keys * value_stride),
    );
    let ([mut weights, mut gradients], mut factor) = ([[[0.0; BLOCK]; BLOCK]; 2], empty(task));
    let scaled = |_, sum| BlockedSoftmax::finish(sum, softmax.scale);
    let ranges = |head| runs_of(BLOCK, 0..shape.queries).map(move |range| (head, range));
    for (head, range) in task.heads().flat_map(ranges) {
        let (queries, len, room) = (
            task.queries(head, range.clone()),
            range.len(),
            &mut room.rest(),
        );
        let [own, arriving, result] = [0, 3, 4].map(|at| task.read(room, at, head, &range));
        let ([lses, rests], mut means) = (task.saved(&queries), [0.0; BLOCK]);
        for (at, mean) in means[..len].iter_mut().enumerate() {
            *mean =
                tensor_core::accumulate(Precision::BFloat16, 0.0, arriving.row(at), result.row(at));
        }
        let [query_rows, arrival_rows] = [&own, &arriving].map(|rows| by_rows(task, rows));
        let [query_columns, arrival_columns] = [&own, &arriving].map(|rows| by_columns(task, rows));
        let sums = room.zeros(len * stride);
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
                &mut value_sums[met.start * value_stride..],
                value_stride,
            );
            pack_by_keys(&mut factor, gradients, len);
            accumulate(
                &factor,
                &query_columns,
                &mut key_sums[met.start * stride..],
                stride,
            );
            pack_by_queries(&mut factor, gradients, len);
            accumulate(&factor, key_columns, sums, stride);
        }
        task.write(0, head, &range, sums, scaled);
    }
    task.write(1, task.index, &(0..shape.keys), key_sums, scaled);
    let kept = |_, sum| BlockedSoftmax::finish(sum, softmax.kept_scale);
    task.write(2, task.index, &(0..shape.keys), value_sums, kept);
}
