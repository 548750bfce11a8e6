//! Factors in the form that the inner loops take, and the sums of their products.

use std::sync::OnceLock;

use bytemuck::{Pod, Zeroable};
use croton_graph::ops::Precision;

use super::{
    gather::{Gather, Gathering, Place},
    lanes::Lanes,
    ordinary::{self, Attempt, Exponents, Survey},
    scaled,
    tile::{Panel, ROWS, Tile, record_len},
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
    gather: LoopFn<Gathering>,
    prepare_ordinary: LoopFn<Survey>,
    add_ordinary: LoopFn<Attempt>,
    prepare_scaled: LoopFn<Panel>,
    add_scaled: LoopFn<Tile>,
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
                    gather: Gather::<$V>::$compiled,
                    prepare_ordinary: ordinary::Prepare::<$V, LEN>::$compiled,
                    add_ordinary: ordinary::Accumulate::<$V, LEN>::$compiled,
                    prepare_scaled: scaled::Prepare::<$V, LEN>::$compiled,
                    add_scaled: scaled::Accumulate::<$V, LEN>::$compiled,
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
    groups: usize,
    values: Vec<CacheLine>,
    /// The records and the exponents of each panel that is ordinary.
    ordinary: Vec<CacheLine>,
    exponents: Vec<Option<Exponents>>,
    /// The records of all panels for the other loop, once a tile has needed them.
    scaled: OnceLock<Vec<CacheLine>>,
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
            groups: 0,
            values: Vec::new(),
            ordinary: Vec::new(),
            exponents: Vec::new(),
            scaled: OnceLock::new(),
        }
    }

    /// Takes a matrix with these strides, in elements, between lines and between terms.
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

    /// Takes the places of a [`Gathering`].
    ///
    /// # Safety
    /// `base` must be a tensor, not empty, that has each of those places that is within `plane`.
    pub(super) unsafe fn gather(
        &mut self,
        lines: &[Place],
        terms: &[Place],
        base: Ptr,
        plane: [usize; 2],
    ) {
        self.resize(lines.len(), terms.len());
        let (values, [len, _]) = (Ptr::of(&mut self.values), self.panel_lens());
        for (nth, lines) in lines.chunks(self.loops.lanes).enumerate() {
            let to = values + nth * len * size_of::<f32>();
            // SAFETY: the caller gives the tensor, and `resize` has made room for this panel.
            unsafe {
                (self.loops.gather)(&Gathering {
                    base,
                    plane,
                    lines,
                    terms,
                    to,
                })
            };
        }
        self.prepare();
    }

    /// The float32s of one panel's values, and of its records.
    fn panel_lens(&self) -> [usize; 2] {
        let (lanes, group_len) = (self.loops.lanes, self.loops.group_len);
        let records = self.groups * record_len(group_len);
        [self.depth * lanes, records * lanes]
    }

    fn resize(&mut self, lines: usize, depth: usize) {
        (self.lines, self.depth) = (lines, depth);
        self.groups = depth.div_ceil(self.loops.group_len);
        let (panels, lens) = (lines.div_ceil(self.loops.lanes), self.panel_lens());
        for (buffer, len) in [&mut self.values, &mut self.ordinary].into_iter().zip(lens) {
            let needed = (panels * len).div_ceil(LINE_LEN).max(buffer.len());
            buffer.resize(needed, CacheLine::zeroed());
        }
    }

    /// The panel with this number, given where some records start.
    fn panel(&self, nth: usize, records: Ptr) -> Panel {
        let [of_values, of_records] = self.panel_lens().map(|len| nth * len * size_of::<f32>());
        Panel {
            values: Ptr::at(self.values.as_ptr()) + of_values,
            records: records + of_records,
            depth: self.depth,
        }
    }

    fn prepare(&mut self) {
        let records = Ptr::of(&mut self.ordinary);
        self.scaled.take();
        self.exponents.clear();
        for nth in 0..self.lines.div_ceil(self.loops.lanes) {
            let (panel, found) = (self.panel(nth, records), None.into());
            let survey = Survey { panel, found };
            // SAFETY: `resize` has made room for this panel, and the loop suits this processor.
            unsafe { (self.loops.prepare_ordinary)(&survey) };
            self.exponents.push(survey.found.get());
        }
    }

    fn ordinary_panel(&self, nth: usize) -> Panel {
        self.panel(nth, Ptr::at(self.ordinary.as_ptr()))
    }

    fn scaled_panel(&self, nth: usize) -> Panel {
        let all = self.scaled.get_or_init(|| {
            let (panels, [_, len]) = (self.exponents.len(), self.panel_lens());
            let mut all = vec![CacheLine::zeroed(); (panels * len).div_ceil(LINE_LEN)];
            for nth in 0..panels {
                // SAFETY: `all` has room for this panel's records, and the loop suits this processor.
                unsafe { (self.loops.prepare_scaled)(&self.panel(nth, Ptr::of(&mut all))) };
            }
            all
        });
        self.panel(nth, Ptr::at(all.as_ptr()))
    }
}

/// Carries on the chain in `sums[row * row_stride + column]`, for each line of `rows` and of `columns`.
///
/// # Panics
/// If the two differ in their precision, vectors or depth, or `sums` is too short.
pub fn accumulate(rows: &Packed, columns: &Packed, sums: &mut [f32], row_stride: usize) {
    let form = |own: &Packed| (own.loops.lanes, own.loops.group_len, own.depth);
    assert_eq!(form(rows), form(columns), "the factors are packed alike");
    let (loops, lanes) = (&rows.loops, rows.loops.lanes);
    for (across, column) in (0..columns.lines).step_by(lanes).enumerate() {
        let (b, width) = (
            columns.ordinary_panel(across),
            lanes.min(columns.lines - column),
        );
        for row in (0..rows.lines).step_by(ROWS) {
            // The lanes are a power of two, which spares a division for each tile.
            let (down, height) = (row >> lanes.ilog2(), ROWS.min(rows.lines - row));
            let exponents = rows.exponents[down].zip(columns.exponents[across]);
            let run = |sums: &mut [f32], stride: usize| {
                let mut tile = Tile {
                    a: rows.ordinary_panel(down),
                    first: row - down * lanes,
                    b,
                    sums: Ptr::of(&mut sums[..(ROWS - 1) * stride + lanes]),
                    row_bytes: stride * size_of::<f32>(),
                };
                // SAFETY: both panels are prepared alike, and for the loop that gets them. A panel's
                // lanes are a multiple of `ROWS`, and the slice holds a vector for each of those.
                unsafe {
                    if let Some(top) = exponents.and_then(|(a, b)| a.top_with(b)) {
                        let is_done = false.into();
                        let attempt = Attempt { tile, top, is_done };
                        (loops.add_ordinary)(&attempt);
                        if attempt.is_done.get() {
                            return;
                        }
                    }
                    (tile.a, tile.b) = (rows.scaled_panel(down), columns.scaled_panel(across));
                    (loops.add_scaled)(&tile);
                }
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
