//! The inner loop for values of any size.
//!
//! A record has each line's values over 2 to its largest exponent in the group, their depths below
//! that exponent, and then the exponent. So no product overflows or underflows. The few sums that
//! this loop cannot make go to the definition.

// Indexed loops over fixed arrays are what the compiler reliably keeps in registers.
#![allow(clippy::needless_range_loop)]

use std::marker::PhantomData;

use croton_graph::tensor_core::{self, FRACTION_BITS};

use super::{
    lanes::Lanes,
    tile::{
        BIAS, INFINITY, LEAST_EXPONENT, MANTISSA_BITS, Panel, ROWS, Records, Tile, ZERO,
        from_units, precision_of, record_len, round,
    },
};
use crate::cpu::{memory::Ptr, simd::Loop};

/// A value that lies this far below its line's largest is dropped, so that no product underflows.
const DROPPED: i32 = 61;
/// Its products then truncate to zero, if the group's exponent lies at most this far below the sum of
/// its two lines' largest.
const DEEPEST: i32 = DROPPED - 2 - FRACTION_BITS;
/// If it lies this far above, all products do.
const HIGHEST: i32 = FRACTION_BITS + 3;
/// The exponent of a line that has an infinity or a NaN in the group, or a value too large to scale.
const EXTREME: i32 = 1000;
/// Up to this exponent of a group, with its bias, any sum of its terms is finite.
const MOST_EXPONENT: i32 = 248;
/// A sum of more units may have wrapped around: the products fit an int32, but not with the accumulator.
const MOST_UNITS: i32 = i32::MAX - (2 << FRACTION_BITS);

/// Makes a [`Panel`]'s records, for groups of `LEN` terms.
pub struct Prepare<V, const LEN: usize>(PhantomData<V>);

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
                let (values, mut largest) = (panel.group::<V, LEN>(group), zero);
                for value in values {
                    largest = largest.max(value.and(V::splat(i32::MAX)));
                }
                let largest = round::<V, LEN>(largest.min(V::splat(INFINITY)));
                let top = largest.shift_right(mantissa).max(one);
                let scale = V::splat(2 * BIAS).sub(top).shift_left(mantissa);
                for four in 0..LEN / 4 {
                    let mut depths = zero;
                    for term in 4 * four..4 * four + 4 {
                        let value = round::<V, LEN>(values[term]);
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

pub struct Accumulate<V, const LEN: usize>(PhantomData<V>);

impl<V: Lanes, const LEN: usize> Accumulate<V, LEN> {
    /// Adds one group to the sums. A lane that it cannot make is negative in `failed`.
    #[inline(always)]
    unsafe fn group(sums: &mut [V; ROWS], failed: &mut [V; ROWS], records: Records) {
        // SAFETY: the records are those that `Prepare` made, which end in their exponents.
        unsafe {
            let (zero, mantissa, last) =
                (V::splat(0), V::splat(MANTISSA_BITS), record_len(LEN) - 1);
            let (mut to_units, mut scales, mut units) = ([zero; ROWS], [zero; ROWS], [zero; ROWS]);
            for row in 0..ROWS {
                let least = records.least_depth::<V, LEN>(row).shift_right(V::splat(24));
                let top = records.of_row::<V>(row, last).add(records.of_columns(last));
                let magnitude = sums[row].and(V::splat(i32::MAX));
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
            records.add_products::<V, LEN>(&mut units, &scales);
            for row in 0..ROWS {
                if LEN > 8 {
                    failed[row] = failed[row].or(V::splat(MOST_UNITS).sub(units[row].abs()));
                }
                sums[row] = from_units(units[row], to_units[row]);
            }
        }
    }
}

impl<V: Lanes, const LEN: usize> Loop for Accumulate<V, LEN> {
    type Args = Tile;

    #[inline(always)]
    unsafe fn run(tile: &Tile) {
        // SAFETY: the tile is as its methods need it, with the records that `Prepare` made.
        unsafe {
            let mut sums = tile.load::<V>();
            for group in 0..tile.b.depth.div_ceil(LEN) {
                let (before, mut failed) = (sums, [V::splat(0); ROWS]);
                Self::group(&mut sums, &mut failed, tile.records::<V, LEN>(group));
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
            tile.store(sums);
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
