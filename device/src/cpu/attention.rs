//! Blocked attention. A block of scores is held with a row for each key, so that vectors run across the
//! queries, and the softmax never looks across one.

use std::{marker::PhantomData, ops::Range};

use croton_compiler::{
    ir::{Attention, AttentionPart, AttentionShape},
    view::{View, position},
};
use croton_graph::{
    Result, bf16,
    ops::{BlockedSoftmax, Dropout, Precision},
};

use super::{
    Operands, Routine,
    memory::Ptr,
    simd::{Loop, Simd},
    team::{Team, runs_of},
};

const BLOCK: usize = BlockedSoftmax::BLOCK;
/// The queries that share one packing of the keys and values, in the forward pass.
const TASK_QUERIES: usize = 4 * BLOCK;

/// One number for each query of a block.
type Lanes<T = f32> = [T; BLOCK];

pub struct Attender {
    kernel: Attention,
    shape: AttentionShape,
    softmax: BlockedSoftmax,
    reads: Vec<View>,
    writes: Vec<View>,
    simd: Simd,
}

impl Attender {
    pub fn new(kernel: &Attention, reads: &[View], writes: &[View], simd: Simd) -> Self {
        Self {
            kernel: kernel.clone(),
            shape: AttentionShape::of(reads),
            softmax: kernel.softmax(reads),
            reads: reads.into(),
            writes: writes.into(),
            simd,
        }
    }
}

impl Routine for Attender {
    unsafe fn run(&self, operands: &Operands, team: &mut Team) -> Result<()> {
        let (shape, reads, writes) = (self.shape, operands.reads, operands.writes);
        let tasks = match self.kernel.part {
            AttentionPart::Forward => shape.heads * shape.queries.div_ceil(TASK_QUERIES),
            _ => shape.heads / shape.group,
        };
        let cost = shape.heads * shape.queries / tasks * shape.keys * shape.width;
        team.each(tasks, cost, |index, _| {
            let task = Task {
                of: self,
                reads,
                writes,
                index,
            };
            // SAFETY: the caller gives this routine's views, and `Tuning` a width that the processor
            // has. No two tasks write the same row.
            unsafe { self.simd.compile::<Sweep>()(&task) }
        });
        Ok(())
    }
}

/// Rows of a matrix of bfloat16. Its maker keeps them within the kernel's views.
#[derive(Clone, Copy)]
struct Rows {
    first: Ptr,
    stride: usize,
    len: usize,
    width: usize,
}

impl Rows {
    fn of(view: &View, start: Ptr, matrix: usize, rows: &Range<usize>) -> Self {
        let stride = view.axes[2].stride as usize;
        let skipped = position(&view.axes[..2], matrix) as usize + rows.start * stride;
        Self {
            first: start + skipped * size_of::<bf16>(),
            stride,
            len: rows.len(),
            width: view.axes[3].len,
        }
    }

    #[inline(always)]
    fn place(&self, row: usize, column: usize) -> *mut u16 {
        debug_assert!(row < self.len && column < self.width);
        self.first
            .cast::<u16>()
            .wrapping_add(row * self.stride + column)
    }

    #[inline(always)]
    fn at(&self, row: usize, column: usize) -> f32 {
        // SAFETY: callers stay below `len` and `width`, and so within a view that nothing writes now.
        f32::from_bits(u32::from(unsafe { *self.place(row, column) }) << 16)
    }

    /// Stores `value(row, column)`, which is a bfloat16, in each element.
    #[inline(always)]
    fn fill(&self, value: impl Fn(usize, usize) -> f32) {
        for row in 0..self.len {
            for column in 0..self.width {
                let bits = bf16::from_f32(value(row, column)).to_bits();
                // SAFETY: the element lies in a written view, in rows that only this task has.
                unsafe { *self.place(row, column) = bits };
            }
        }
    }

    /// As a factor whose terms run along each row.
    #[inline(always)]
    fn pack(&self, mut into: Packed) -> Packed {
        into.pack(self.len, self.width, |row, k| self.at(row, k));
        into
    }

    /// As a factor whose terms run down each column. Any further columns hold ones.
    #[inline(always)]
    fn pack_transposed(&self, mut into: Packed, columns: usize) -> Packed {
        let value = |column, k| {
            if column < self.width {
                self.at(k, column)
            } else {
                1.0
            }
        };
        into.pack(columns, self.len, value);
        into
    }
}

/// Some queries of one head in the forward pass, and all the heads of one key in the backward pass.
struct Task<'a> {
    of: &'a Attender,
    reads: &'a [Ptr],
    writes: &'a [Ptr],
    index: usize,
}

struct Sweep<'a>(PhantomData<Task<'a>>);

impl<'a> Loop for Sweep<'a> {
    type Args = Task<'a>;

    #[inline(always)]
    unsafe fn run(task: &Task<'a>) {
        match task.of.kernel.part {
            AttentionPart::Forward => task.forward(),
            _ => task.backward(),
        }
    }
}

/// A block of queries.
struct Queries {
    head: usize,
    range: Range<usize>,
    packed: Packed,
    seeds: Lanes<u32>,
    keys_met: usize,
}

#[inline(always)]
fn round(x: f32) -> f32 {
    Precision::BFloat16.round(x)
}

impl Task<'_> {
    fn left(&self) -> Packed {
        Packed::rows(Precision::BFloat16, self.of.simd)
    }

    fn right(&self) -> Packed {
        Packed::columns(Precision::BFloat16, self.of.simd)
    }

    fn read(&self, at: usize, matrix: usize, rows: &Range<usize>) -> Rows {
        Rows::of(&self.of.reads[at], self.reads[at], matrix, rows)
    }

    fn written(&self, at: usize, matrix: usize, rows: &Range<usize>) -> Rows {
        Rows::of(&self.of.writes[at], self.writes[at], matrix, rows)
    }

    #[inline(always)]
    fn queries(&self, head: usize, range: Range<usize>) -> Queries {
        let Attender { kernel, shape, .. } = self.of;
        let mut seeds = [0; BLOCK];
        if let (_, Some(at)) = kernel.mask_and_seeds(self.reads.len()) {
            // SAFETY: that view has a seed for each query of each head.
            let all = unsafe { self.reads[at].slice(shape.heads * shape.queries) };
            seeds[..range.len()].copy_from_slice(&all[head * shape.queries..][range.clone()]);
        }
        Queries {
            head,
            packed: self.read(0, head, &range).pack(self.right()),
            seeds,
            keys_met: BlockedSoftmax::keys_met(kernel.op.is_causal, range.start, shape.keys),
            range,
        }
    }

    /// Makes the masked scores of the keys from `first`, one for each row.
    #[inline(always)]
    fn score(&self, scores: &mut [Lanes], keys: &Packed, first: usize, queries: &Queries) {
        let Attender {
            kernel, softmax, ..
        } = self.of;
        scores.fill([0.0; BLOCK]);
        accumulate(keys, &queries.packed, scores.as_flattened_mut(), BLOCK);
        if let (Some(at), _) = kernel.mask_and_seeds(self.reads.len()) {
            let (stack, matrix) = self.of.reads[at]
                .axes
                .split_at(self.of.reads[at].axes.len() - 2);
            let (start, mask) = (position(stack, queries.head), self.reads[at]);
            for (key, scores) in (first..).zip(&mut *scores) {
                for (query, score) in queries.range.clone().zip(scores) {
                    let place =
                        start + query as isize * matrix[0].stride + key as isize * matrix[1].stride;
                    // SAFETY: the mask's view has this element, of the dtype that `has_bias` tells.
                    unsafe {
                        if softmax.has_bias {
                            *score =
                                score.mul_add(softmax.scale, *mask.cast::<f32>().offset(place));
                        } else if *mask.cast::<u8>().offset(place) == 0 {
                            *score = f32::NEG_INFINITY;
                        }
                    }
                }
            }
        }
        if kernel.op.is_causal && first == queries.range.start {
            for (key, scores) in scores.iter_mut().enumerate() {
                scores[..key].fill(f32::NEG_INFINITY);
            }
        }
    }

    /// Zeros what dropout drops, in the rows of the keys from `first`.
    #[inline(always)]
    fn drop_out(&self, rows: &mut [Lanes], first: usize, queries: &Queries) {
        for (key, row) in (first..).zip(rows) {
            let power = Dropout::draw(1, key);
            for (x, seed) in row.iter_mut().zip(&queries.seeds) {
                let is_kept = seed.wrapping_mul(power) >= self.of.softmax.threshold;
                *x = if is_kept { *x } else { 0.0 };
            }
        }
    }

    #[inline(always)]
    fn forward(&self) {
        let (shape, softmax) = (self.of.shape, self.of.softmax);
        let (width, drops) = (shape.value_width, self.of.kernel.op.dropout.is_some());
        let runs = shape.queries.div_ceil(TASK_QUERIES);
        let (head, start) = (self.index / runs, self.index % runs * TASK_QUERIES);
        // Each has its ceilings, and its transposed sums, which end in a row of totals.
        let mut blocks = Vec::new();
        for range in runs_of(BLOCK, start..shape.queries.min(start + TASK_QUERIES)) {
            blocks.push((
                self.queries(head, range),
                [f32::MIN; BLOCK],
                vec![[0.0; BLOCK]; width + 1],
            ));
        }
        let (mut keys, mut values, mut ones, mut weights) =
            (self.left(), self.left(), self.left(), self.right());
        let mut scores = [[0.0; BLOCK]; BLOCK];
        for range in runs_of(BLOCK, 0..blocks[blocks.len() - 1].0.keys_met) {
            let [own_keys, own_values] = [1, 2].map(|at| self.read(at, head / shape.group, &range));
            keys = own_keys.pack(keys);
            // Dropped weights still count in the totals, which then need a product of their own.
            values = own_values.pack_transposed(values, width + usize::from(!drops));
            ones.pack(1, range.len(), |_, _| 1.0);
            let scores = &mut scores[..range.len()];
            for (queries, ceilings, sums) in &mut blocks {
                if range.start >= queries.keys_met {
                    continue;
                }
                self.score(scores, &keys, range.start, queries);
                let (mut tops, mut factors) = ([f32::NEG_INFINITY; BLOCK], [0.0; BLOCK]);
                for row in &*scores {
                    for (top, &score) in tops.iter_mut().zip(row) {
                        *top = if score > *top || score.is_nan() {
                            score
                        } else {
                            *top
                        };
                    }
                }
                for at in 0..BLOCK {
                    factors[at] = softmax.raise(&mut ceilings[at], tops[at]);
                }
                for row in &mut *sums {
                    (0..BLOCK).for_each(|at| row[at] *= factors[at]);
                }
                for row in &mut *scores {
                    for at in 0..BLOCK {
                        row[at] = round(softmax.weight(row[at] - ceilings[at]));
                    }
                }
                if drops {
                    weights.pack(queries.range.len(), scores.len(), |query, key| {
                        scores[key][query]
                    });
                    accumulate(&ones, &weights, &mut sums[width], BLOCK);
                    self.drop_out(scores, range.start, queries);
                }
                weights.pack(queries.range.len(), scores.len(), |query, key| {
                    scores[key][query]
                });
                accumulate(&values, &weights, sums.as_flattened_mut(), BLOCK);
            }
        }
        for (Queries { range, .. }, ceilings, sums) in &blocks {
            let place = (head * shape.queries + range.start) * size_of::<[f32; 2]>();
            // SAFETY: the statistics have a pair for each query, and only this task has these queries.
            let statistics = unsafe { (self.writes[1] + place).slice_mut::<[f32; 2]>(range.len()) };
            let mut factors = [0.0; BLOCK];
            for (at, saved) in statistics.iter_mut().enumerate() {
                [saved[0], saved[1], factors[at]] = softmax.close(ceilings[at], sums[width][at]);
            }
            let result = self.written(0, head, range);
            result
                .fill(|query, column| BlockedSoftmax::finish(sums[column][query], factors[query]));
        }
    }

    /// Each query's log-sum-exp, its rest, and the mean of the gradients by its weights.
    #[inline(always)]
    fn saved(&self, Queries { head, range, .. }: &Queries) -> [Lanes; 3] {
        let place = (head * self.of.shape.queries + range.start) * size_of::<[f32; 2]>();
        // SAFETY: the statistics have a pair for each query.
        let statistics = unsafe { (self.reads[5] + place).slice::<[f32; 2]>(range.len()) };
        let factors = [3, 4].map(|at| self.read(at, *head, range));
        let mut saved = [[0.0; BLOCK]; 3];
        for (at, &[lse, rest]) in statistics.iter().enumerate() {
            let [a, b] =
                factors.map(|rows| Vec::from_iter((0..rows.width).map(|k| rows.at(at, k))));
            let mean = croton_graph::tensor_core::accumulate(Precision::BFloat16, 0.0, &a, &b);
            [saved[0][at], saved[1][at], saved[2][at]] = [lse, rest, mean];
        }
        saved
    }

    #[inline(always)]
    fn backward(&self) {
        let (shape, softmax, shared) = (self.of.shape, self.of.softmax, self.index);
        let (width, value_width) = (shape.width, shape.value_width);
        let mut blocks = Vec::new();
        for range in runs_of(BLOCK, 0..shape.keys) {
            let [keys, values] = [1, 2].map(|at| self.read(at, shared, &range));
            let columns = keys.pack_transposed(self.left(), width);
            blocks.push((
                range,
                keys.pack(self.left()),
                values.pack(self.left()),
                columns,
            ));
        }
        let mut key_sums = vec![0.0; shape.keys * width];
        let mut value_sums = vec![0.0; shape.keys * value_width];
        let (mut weights, mut gradients) = ([[0.0; BLOCK]; BLOCK], [[0.0; BLOCK]; BLOCK]);
        let (mut left, mut right) = (self.left(), self.right());
        let heads = shared * shape.group..(shared + 1) * shape.group;
        for (head, range) in
            heads.flat_map(|head| runs_of(BLOCK, 0..shape.queries).map(move |range| (head, range)))
        {
            let (queries, len) = (self.queries(head, range.clone()), range.len());
            let [lses, rests, means] = self.saved(&queries);
            let query_columns = self
                .read(0, head, &range)
                .pack_transposed(self.right(), width);
            let arriving = self.read(3, head, &range);
            let arrivals = arriving.pack(self.right());
            let arrival_columns = arriving.pack_transposed(self.right(), value_width);
            let mut sums = vec![[0.0; BLOCK]; width];
            let to_mask = self.writes.get(3).map(|&all| {
                let place = (head * shape.queries + range.start) * shape.keys * size_of::<f32>();
                // SAFETY: that view has a row of keys for each query, and only this task has these.
                unsafe { (all + place).slice_mut::<f32>(len * shape.keys) }
            });
            let to_mask = to_mask.unwrap_or_default();
            to_mask.fill(0.0);
            for (own, keys, values, key_columns) in &blocks[..queries.keys_met.div_ceil(BLOCK)] {
                let (weights, gradients) = (&mut weights[..own.len()], &mut gradients[..own.len()]);
                self.score(weights, keys, own.start, &queries);
                gradients.fill([0.0; BLOCK]);
                accumulate(values, &arrivals, gradients.as_flattened_mut(), BLOCK);
                self.drop_out(gradients, own.start, &queries);
                for (weights, gradients) in weights.iter_mut().zip(&mut *gradients) {
                    for at in 0..BLOCK {
                        weights[at] = softmax.weight((weights[at] - lses[at]) - rests[at]);
                        gradients[at] =
                            weights[at] * gradients[at].mul_add(softmax.kept_scale, -means[at]);
                    }
                }
                for (query, row) in to_mask.chunks_mut(shape.keys).enumerate() {
                    let pairs = row[own.clone()].iter_mut().zip(&*gradients);
                    pairs.for_each(|(to, from)| *to = from[query]);
                }
                self.drop_out(weights, own.start, &queries);
                left.pack(own.len(), len, |key, query| round(weights[key][query]));
                accumulate(
                    &left,
                    &arrival_columns,
                    &mut value_sums[own.start * value_width..],
                    value_width,
                );
                left.pack(own.len(), len, |key, query| round(gradients[key][query]));
                accumulate(
                    &left,
                    &query_columns,
                    &mut key_sums[own.start * width..],
                    width,
                );
                right.pack(len, own.len(), |query, key| round(gradients[key][query]));
                accumulate(key_columns, &right, sums.as_flattened_mut(), BLOCK);
            }
            let to_query = self.written(0, head, &range);
            to_query
                .fill(|query, column| BlockedSoftmax::finish(sums[column][query], softmax.scale));
        }
        for (at, sums, factor) in [
            (1, key_sums, softmax.scale),
            (2, value_sums, softmax.kept_scale),
        ] {
            let to = self.written(at, shared, &(0..shape.keys));
            to.fill(|key, column| BlockedSoftmax::finish(sums[key * to.width + column], factor));
        }
    }
}

/// A factor of a product, with the terms of each row or column side by side.
#[derive(Default)]
struct Packed(Vec<Vec<f32>>);

impl Packed {
    fn rows(_: Precision, _: Simd) -> Self {
        Self::default()
    }

    fn columns(_: Precision, _: Simd) -> Self {
        Self::default()
    }

    fn pack(&mut self, len: usize, depth: usize, value: impl Fn(usize, usize) -> f32) {
        self.0 = Vec::from_iter((0..len).map(|at| (0..depth).map(|k| value(at, k)).collect()));
    }
}

fn accumulate(a: &Packed, b: &Packed, sums: &mut [f32], row_stride: usize) {
    for (row, a) in a.0.iter().enumerate() {
        for (sum, b) in sums[row * row_stride..].iter_mut().zip(&b.0) {
            *sum = croton_graph::tensor_core::accumulate(Precision::BFloat16, *sum, a, b);
        }
    }
}
