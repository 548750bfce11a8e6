//! The inner loops of the tensor cores' sum. Vectors run across outputs.
//!
//! A panel has a line, a row of `a` or a column of `b`, in each lane. For each group of terms it holds
//! these vectors:
//!
//! - for each term, its value over 2 to the line's largest exponent in the group;
//! - for each four terms, in a byte each, how far their exponents lie below that one;
//! - that exponent, with float32's bias.
//!
//! So the largest exponent among a group's products takes a few operations on bytes, and each product
//! is exact in float32 however large or small the factors are. It is then scaled to the group's unit,
//! truncated to an int32, and added. The few sums that this cannot make go to the definition.

// Indexed loops over fixed arrays are what the compiler reliably keeps in registers.
#![allow(clippy::needless_range_loop)]

use std::marker::PhantomData;

use croton_graph::{
    ops::Precision,
    tensor_core::{self, FRACTION_BITS},
};

use super::lanes::Lanes;
use crate::cpu::{memory::Ptr, simd::Loop};

/// Rows that are summed side by side, to hide the latency of each.
pub const ROWS: usize = 4;

const BIAS: i32 = 127;
const MANTISSA_BITS: i32 = 23;
const INFINITY: i32 = 0xff << MANTISSA_BITS;
/// A value that lies this far below its line's largest is dropped, so that no product underflows.
const DROPPED: i32 = 61;
/// Its products then truncate to zero, if the group's exponent lies at most this far below the sum of
/// its two lines' largest.
const DEEPEST: i32 = DROPPED - 2 - FRACTION_BITS;
/// If it lies this far above, all products do.
const HIGHEST: i32 = FRACTION_BITS + 3;
/// The byte of a zero. Two others add up to less.
const ZERO: i32 = 127;
/// The exponent of a line that has an infinity or a NaN in the group, or a value too large to scale.
const EXTREME: i32 = 1000;
/// Between these exponents of a group, its unit and any sum of its terms are normal numbers.
const LEAST_EXPONENT: i32 = FRACTION_BITS + 1;
const MOST_EXPONENT: i32 = 248;
/// A sum of more units may have wrapped around: the products fit an int32, but not with the accumulator.
const MOST_UNITS: i32 = i32::MAX - (2 << FRACTION_BITS);

/// The vectors that a panel has for a group of `len` terms.
pub const fn record_len(len: usize) -> usize {
    len + len / 4 + 1
}

const fn precision_of(group_len: usize) -> Precision {
    if group_len == Precision::BFloat16.group_len() {
        Precision::BFloat16
    } else {
        Precision::Tf32
    }
}

/// One panel: a vector of unrounded float32s for each of `depth` terms, and a record for each group.
#[derive(Clone, Copy)]
pub struct Panel {
    pub values: Ptr,
    pub records: Ptr,
    pub depth: usize,
}

/// Makes a [`Panel`]'s records, for groups of `LEN` terms.
pub struct Prepare<V, const LEN: usize>(PhantomData<V>);

impl<V: Lanes, const LEN: usize> Prepare<V, LEN> {
    /// As [`Precision::round`], but for NaN.
    #[inline(always)]
    unsafe fn round(x: V) -> V {
        let dropped = match precision_of(LEN) {
            Precision::BFloat16 => 16,
            _ => 13,
        };
        // SAFETY: the loop's caller has these registers.
        unsafe {
            let odd = x.shift_right(V::splat(dropped)).and(V::splat(1));
            let raised = x.add(V::splat((1 << (dropped - 1)) - 1)).add(odd);
            raised.and(V::splat(-1 << dropped))
        }
    }
}

impl<V: Lanes, const LEN: usize> Loop for Prepare<V, LEN> {
    type Args = Panel;

    #[inline(always)]
    unsafe fn run(panel: &Panel) {
        let bytes = size_of::<V>();
        // SAFETY: the panel's maker gives `depth` vectors of values, and a record for each group.
        unsafe {
            let [zero, one, sign, mantissa] = [
                V::splat(0),
                V::splat(1),
                V::splat(31),
                V::splat(MANTISSA_BITS),
            ];
            for group in 0..panel.depth.div_ceil(LEN) {
                let record = panel.records + group * record_len(LEN) * bytes;
                let (mut values, mut largest) = ([zero; LEN], zero);
                for term in 0..LEN {
                    if group * LEN + term < panel.depth {
                        values[term] = V::load(panel.values + (group * LEN + term) * bytes);
                    }
                    largest = largest.max(values[term].and(V::splat(i32::MAX)));
                }
                let largest = Self::round(largest.min(V::splat(INFINITY)));
                let top = largest.shift_right(mantissa).max(one);
                let scale = V::splat(2 * BIAS).sub(top).shift_left(mantissa);
                for four in 0..LEN / 4 {
                    let mut depths = zero;
                    for term in 4 * four..4 * four + 4 {
                        let value = Self::round(values[term]);
                        let magnitude = value.and(V::splat(i32::MAX));
                        let depth = top.sub(magnitude.shift_right(mantissa).max(one));
                        let is_kept = depth.sub(V::splat(DROPPED)).shift_right_signed(sign);
                        (value.and(is_kept).multiply_floats(scale)).store(record + term * bytes);
                        let is_zero = magnitude.sub(one).shift_right_signed(sign);
                        let byte = depth.min(V::splat(DROPPED)).or(is_zero).and(V::splat(ZERO));
                        depths = depths.or(byte.shift_left(V::splat(term as i32 % 4 * 8)));
                    }
                    depths.store(record + (LEN + four) * bytes);
                }
                let is_extreme = V::splat(2 * BIAS - 1).sub(top).shift_right_signed(sign);
                let top = top.max(is_extreme.and(V::splat(EXTREME)));
                top.store(record + (record_len(LEN) - 1) * bytes);
            }
        }
    }
}

/// Carries on the chains of [`ROWS`] lines of `a`, from its lane `first`, with each line of `b`.
pub struct Tile {
    pub a: Panel,
    pub first: usize,
    pub b: Panel,
    /// A vector for each row, perhaps unaligned, and the bytes from one to the next.
    pub sums: Ptr,
    pub row_bytes: usize,
}

pub struct Accumulate<V, const LEN: usize>(PhantomData<V>);

impl<V: Lanes, const LEN: usize> Accumulate<V, LEN> {
    /// Adds one group to the sums. A lane that it cannot make is negative in `failed`.
    #[inline(always)]
    unsafe fn group(sums: &mut [V; ROWS], failed: &mut [V; ROWS], [a, b]: [Ptr; 2]) {
        let bytes = size_of::<V>();
        // SAFETY: `a` points to `ROWS` lanes of a record, and `b` to a whole one.
        unsafe {
            macro_rules! of_row {
                ($row:expr, $vector:expr) => {
                    V::splat((a + $vector * bytes).cast::<i32>().add($row).read())
                };
            }
            let (zero, mantissa, last) =
                (V::splat(0), V::splat(MANTISSA_BITS), record_len(LEN) - 1);
            let (mut to_units, mut scales, mut units) = ([zero; ROWS], [zero; ROWS], [zero; ROWS]);
            let top_of_b = V::load(b + last * bytes);
            for row in 0..ROWS {
                let mut least = of_row!(row, LEN).add(V::load(b + LEN * bytes));
                for four in LEN + 1..last {
                    least = least.min_bytes(of_row!(row, four).add(V::load(b + four * bytes)));
                }
                least = least.min_bytes(least.shift_right(V::splat(16)));
                least = least.min_bytes(least.shift_right(V::splat(8)));
                let (top, magnitude) = (
                    of_row!(row, last).add(top_of_b),
                    sums[row].and(V::splat(i32::MAX)),
                );
                // Exponents of products have the bias twice.
                let of_sum = magnitude.shift_right(mantissa).add(V::splat(BIAS));
                let mut exponent = top.sub(least).max(of_sum);
                let mut depth = top.sub(exponent).max(V::splat(-HIGHEST));
                let is_low = exponent
                    .sub(V::splat(BIAS + LEAST_EXPONENT))
                    .or(V::splat(DEEPEST).sub(depth));
                let is_high = V::splat(BIAS + MOST_EXPONENT).sub(exponent);
                failed[row] = is_low.or(is_high);
                // Nothing but zeros is common, and gives zero in any unit.
                if failed[row].any_negative() {
                    let has_terms = least.sub(V::splat(ZERO)).or(zero.sub(magnitude));
                    failed[row] = is_low.and(has_terms).or(is_high);
                    exponent = exponent.max(V::splat(BIAS + LEAST_EXPONENT));
                    depth = depth.min(V::splat(DEEPEST));
                }
                to_units[row] = V::splat(3 * BIAS + FRACTION_BITS)
                    .sub(exponent)
                    .shift_left(mantissa);
                units[row] = sums[row].multiply_floats(to_units[row]).truncated();
                scales[row] = depth
                    .add(V::splat(BIAS + FRACTION_BITS))
                    .shift_left(mantissa);
            }
            for term in 0..LEN {
                let factor = V::load(b + term * bytes);
                for row in 0..ROWS {
                    let product = of_row!(row, term).multiply_floats(factor);
                    units[row] = units[row].add(product.multiply_floats(scales[row]).truncated());
                }
            }
            for row in 0..ROWS {
                if LEN > 8 {
                    failed[row] = failed[row].or(V::splat(MOST_UNITS).sub(units[row].abs()));
                }
                let unit = V::splat((2 * BIAS) << MANTISSA_BITS).sub(to_units[row]);
                sums[row] = units[row].to_floats_toward_zero().multiply_floats(unit);
            }
        }
    }
}

impl<V: Lanes, const LEN: usize> Loop for Accumulate<V, LEN> {
    type Args = Tile;

    #[inline(always)]
    unsafe fn run(tile: &Tile) {
        let record = record_len(LEN) * size_of::<V>();
        // SAFETY: the tile's maker gives two prepared panels of one depth, `ROWS` lanes from `first`,
        // and a vector of sums for each.
        unsafe {
            let mut sums = [V::splat(0); ROWS];
            for row in 0..ROWS {
                sums[row] = V::load(tile.sums + row * tile.row_bytes);
            }
            let records = [tile.a.records + tile.first * 4, tile.b.records];
            for group in 0..tile.b.depth.div_ceil(LEN) {
                let (before, mut failed) = (sums, [V::splat(0); ROWS]);
                Self::group(
                    &mut sums,
                    &mut failed,
                    records.map(|own| own + group * record),
                );
                if failed[0]
                    .or(failed[1])
                    .or(failed[2])
                    .or(failed[3])
                    .any_negative()
                {
                    let (mut made, len) = (sums, ROWS * V::LANES);
                    let (marks, earlier) = (failed, before);
                    redo(
                        tile,
                        [LEN, group],
                        Ptr::at(&marks).slice(len),
                        Ptr::at(&earlier).slice(len),
                        Ptr::of(&mut made).slice_mut(len),
                    );
                    sums = made;
                }
            }
            for row in 0..ROWS {
                sums[row].store(tile.sums + row * tile.row_bytes);
            }
        }
    }
}

/// Makes again, by the definition, the sums after this group that are negative in `failed`.
///
/// # Safety
/// The tile must be as [`Accumulate`] needs it.
#[cold]
#[inline(never)]
unsafe fn redo(
    tile: &Tile,
    [len, group]: [usize; 2],
    failed: &[i32],
    before: &[f32],
    sums: &mut [f32],
) {
    let (lanes, precision) = (sums.len() / ROWS, precision_of(len));
    // SAFETY: each panel has `depth` vectors of values.
    let panels = [tile.a, tile.b].map(|own| unsafe { own.values.slice::<f32>(own.depth * lanes) });
    let line = |panel: usize, lane: usize| -> [f32; 16] {
        let value = |term| panels[panel].get((group * len + term) * lanes + lane);
        std::array::from_fn(|term| precision.round(value(term).copied().unwrap_or(0.0)))
    };
    for at in (0..sums.len()).filter(|&at| failed[at] < 0) {
        sums[at] = before[at];
        // A run that has diverged would otherwise take a hundred times as long to say so.
        if !before[at].is_nan() {
            let (a, b) = (line(0, tile.first + at / lanes), line(1, at % lanes));
            sums[at] = tensor_core::accumulate(precision, before[at], &a[..len], &b[..len]);
        }
    }
}
