//! Factors in the form that the inner loops take, and the sums of their products.

use bytemuck::{Pod, Zeroable};
use croton_graph::ops::Precision;

use super::{
    groups::{Accumulate, Panel, Prepare, ROWS, Tile, record_len},
    lanes::Lanes,
};
use crate::cpu::{
    memory::{CACHE_LINE, Ptr},
    pack::{Block, Pack},
    simd::{Loop, LoopFn, Simd},
};

const LINE_LEN: usize = CACHE_LINE / size_of::<f32>();

/// As wide as the widest vector, and aligned.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([f32; LINE_LEN]);

#[derive(Clone, Copy)]
struct Loops {
    lanes: usize,
    group_len: usize,
    pack: LoopFn<Block>,
    prepare: LoopFn<Panel>,
    accumulate: LoopFn<Tile>,
}

impl Loops {
    fn new<const LEN: usize>(simd: Simd) -> Self {
        #[cfg(target_arch = "x86_64")]
        use std::arch::x86_64::{__m256, __m256i, __m512, __m512i};
        macro_rules! loops {
            ($compiled:ident, $V:ty, $Floats:ty) => {
                Self {
                    lanes: <$V as Lanes>::LANES,
                    group_len: LEN,
                    pack: Pack::<$Floats, { <$V as Lanes>::LANES }>::$compiled,
                    prepare: Prepare::<$V, LEN>::$compiled,
                    accumulate: Accumulate::<$V, LEN>::$compiled,
                }
            };
        }
        match simd.min(Simd::widest()) {
            #[cfg(target_arch = "x86_64")]
            Simd::Avx512 => loops!(avx512, __m512i, __m512),
            #[cfg(target_arch = "x86_64")]
            Simd::Avx2 => loops!(avx2, __m256i, __m256),
            _ => loops!(portable, [i32; 4], [f32; 4]),
        }
    }
}

/// Some lines of a factor, rows of `a` or columns of `b`, over a run of terms. It rounds their values,
/// and keeps its memory from one packing to the next.
pub struct Packed {
    loops: Loops,
    lines: usize,
    depth: usize,
    values: Vec<CacheLine>,
    records: Vec<CacheLine>,
}

impl Packed {
    /// `precision` is bfloat16 or TF32.
    pub fn new(precision: Precision, simd: Simd) -> Self {
        Self {
            loops: match precision {
                Precision::BFloat16 => Loops::new::<{ Precision::BFloat16.group_len() }>(simd),
                _ => Loops::new::<{ Precision::Tf32.group_len() }>(simd),
            },
            lines: 0,
            depth: 0,
            values: Vec::new(),
            records: Vec::new(),
        }
    }

    /// Takes `value(line, term)` for each line and term.
    #[inline]
    pub fn pack(&mut self, lines: usize, depth: usize, value: impl Fn(usize, usize) -> f32) {
        self.resize(lines, depth);
        let lanes = self.loops.lanes;
        let mut vectors = bytemuck::cast_slice_mut(&mut self.values).chunks_exact_mut(lanes);
        for first in (0..lines).step_by(lanes) {
            for (term, vector) in (0..depth).zip(&mut vectors) {
                let (used, spare) = vector.split_at_mut(lanes.min(lines - first));
                (used.iter_mut().zip(first..)).for_each(|(to, line)| *to = value(line, term));
                spare.fill(0.0);
            }
        }
        self.prepare();
    }

    /// As [`Self::pack`], from a matrix with these strides, in elements, between lines and between terms.
    ///
    /// # Safety
    /// It must have a float32 for each line and term.
    pub unsafe fn pack_matrix(&mut self, lines: usize, depth: usize, from: (Ptr, [isize; 2])) {
        self.resize(lines, depth);
        let [across, along] = from.1.map(|stride| stride * size_of::<f32>() as isize);
        let block = Block {
            from: from.0,
            across,
            along,
            width: lines,
            depth,
            to: Ptr::of(&mut self.values),
        };
        // SAFETY: the caller gives the matrix, and `resize` has made room for its panels.
        unsafe { (self.loops.pack)(&block) };
        self.prepare();
    }

    /// The float32s of one panel's values, and of its records.
    fn panel_lens(&self) -> [usize; 2] {
        let Loops {
            lanes, group_len, ..
        } = self.loops;
        let records = self.depth.div_ceil(group_len) * record_len(group_len);
        [self.depth * lanes, records * lanes]
    }

    fn resize(&mut self, lines: usize, depth: usize) {
        (self.lines, self.depth) = (lines, depth);
        let (panels, lens) = (lines.div_ceil(self.loops.lanes), self.panel_lens());
        for (buffer, len) in [&mut self.values, &mut self.records].into_iter().zip(lens) {
            let needed = (panels * len).div_ceil(LINE_LEN).max(buffer.len());
            buffer.resize(needed, CacheLine::zeroed());
        }
    }

    /// The panel that has this line, given where the values and the records start.
    fn panel(&self, line: usize, [values, records]: [Ptr; 2]) -> Panel {
        let nth = line / self.loops.lanes;
        let [of_values, of_records] = self.panel_lens().map(|len| nth * len * size_of::<f32>());
        Panel {
            values: values + of_values,
            records: records + of_records,
            depth: self.depth,
        }
    }

    fn prepare(&mut self) {
        let starts = [Ptr::of(&mut self.values), Ptr::of(&mut self.records)];
        for line in (0..self.lines).step_by(self.loops.lanes) {
            // SAFETY: `resize` has made room for this panel, and the loop suits this processor.
            unsafe { (self.loops.prepare)(&self.panel(line, starts)) };
        }
    }
}

/// Carries on the chain in `sums[row * row_stride + column]`, for each line of `rows` and of `columns`.
///
/// # Panics
/// If the two differ in their precision, vectors or depth, or `sums` is too short.
pub fn accumulate(rows: &Packed, columns: &Packed, sums: &mut [f32], row_stride: usize) {
    let form = |own: &Packed| (own.loops.lanes, own.loops.group_len, own.depth);
    assert_eq!(form(rows), form(columns), "the factors are packed alike");
    let starts = |own: &Packed| [&own.values, &own.records].map(|all| Ptr::at(all.as_ptr()));
    let (lanes, size) = (rows.loops.lanes, size_of::<f32>());
    for column in (0..columns.lines).step_by(lanes) {
        let (b, width) = (
            columns.panel(column, starts(columns)),
            lanes.min(columns.lines - column),
        );
        for row in (0..rows.lines).step_by(ROWS) {
            let (a, height) = (rows.panel(row, starts(rows)), ROWS.min(rows.lines - row));
            let run = |sums: &mut [f32], stride: usize| {
                let tile = Tile {
                    a,
                    first: row % lanes,
                    b,
                    sums: Ptr::of(&mut sums[..(ROWS - 1) * stride + lanes]),
                    row_bytes: stride * size,
                };
                // SAFETY: both panels are prepared alike, a panel's lanes are a multiple of `ROWS`,
                // and the slice holds a vector for each of those.
                unsafe { (rows.loops.accumulate)(&tile) };
            };
            let corner = &mut sums[row * row_stride + column..];
            if (height, width) == (ROWS, lanes) {
                run(corner, row_stride);
                continue;
            }
            let mut staged = [[0.0; LINE_LEN]; ROWS];
            for (nth, own) in staged[..height].iter_mut().enumerate() {
                own[..width].copy_from_slice(&corner[nth * row_stride..][..width]);
            }
            run(staged.as_flattened_mut(), LINE_LEN);
            for (nth, own) in staged[..height].iter().enumerate() {
                corner[nth * row_stride..][..width].copy_from_slice(&own[..width]);
            }
        }
    }
}
