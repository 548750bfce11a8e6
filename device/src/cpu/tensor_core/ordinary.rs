//! The inner loop for panels whose exponents lie close together, and far from float32's limits.
//!
//! A record has the values as they are, and their depths below the panel's largest exponent. Nothing
//! can then overflow or underflow, so the loop checks nothing.

// Indexed loops over fixed arrays are what the compiler reliably keeps in registers.
#![allow(clippy::needless_range_loop)]

use std::{cell::Cell, marker::PhantomData};

use croton_graph::tensor_core::FRACTION_BITS;

use super::{
    lanes::Lanes,
    tile::{
        BIAS, INFINITY, LEAST_EXPONENT, MANTISSA_BITS, Panel, ROWS, Tile, ZERO, from_units,
        record_len, round,
    },
};
use crate::cpu::{memory::Ptr, simd::Loop};

/// Neither a product's exponent, with its bias, nor a starting sum's is higher. Then so many terms
/// leave every unit a normal number.
const MOST_EXPONENT: i32 = 220;
const MOST_TERMS: usize = 1 << 16;
/// If the mantissas in a group of 16 add up to no more, its products and a sum fit an int32.
const MOST_MANTISSAS: i32 = 15 << MANTISSA_BITS;

/// The exponents of an ordinary panel's values that are not zero, with their bias.
#[derive(Clone, Copy)]
pub struct Exponents {
    least: i32,
    most: i32,
    /// Whether some line has a group of nothing but large mantissas.
    may_overflow: bool,
}

impl Exponents {
    /// The exponent of a product of no depth, if the two panels suit this loop.
    pub fn top_with(self, other: Self) -> Option<i32> {
        let top = self.most + other.most - BIAS;
        let suits = self.least + other.least - BIAS >= LEAST_EXPONENT
            && top <= MOST_EXPONENT
            && !(self.may_overflow && other.may_overflow);
        suits.then_some(top)
    }
}

/// Makes a panel's records, and gives its exponents, if it is ordinary.
pub struct Survey {
    pub panel: Panel,
    pub found: Cell<Option<Exponents>>,
}

pub struct Prepare<V, const LEN: usize>(PhantomData<V>);

impl<V: Lanes, const LEN: usize> Loop for Prepare<V, LEN> {
    type Args = Survey;

    #[inline(always)]
    unsafe fn run(Survey { panel, found }: &Survey) {
        let bytes = size_of::<V>();
        // SAFETY: the panel's maker gives `depth` vectors of values, and a record for each group.
        unsafe {
            let (zero, one, unsigned) = (V::splat(0), V::splat(1), V::splat(i32::MAX));
            let mantissa = V::splat(MANTISSA_BITS);
            // One less than a zero's magnitude wraps around to the largest.
            let (mut largest, mut below_least) = (zero, unsigned);
            for term in 0..panel.depth {
                let magnitude = V::load(panel.values + term * bytes).and(unsigned);
                largest = largest.max(magnitude);
                below_least = below_least.min(magnitude.sub(one).and(unsigned));
            }
            let extremes = [
                round::<V, LEN>(largest.min(V::splat(INFINITY))),
                below_least,
            ];
            let (largest, below_least) = Ptr::at(&extremes)
                .slice::<i32>(2 * V::LANES)
                .split_at(V::LANES);
            let [least, most] = match below_least.iter().fold(i32::MAX, |a, &b| a.min(b)) {
                i32::MAX => [BIAS; 2],
                below => [below + 1, largest.iter().fold(0, |a, &b| a.max(b))]
                    .map(|bits| bits >> MANTISSA_BITS),
            };
            if least == 0 || most == 0xff || most - least > ZERO / 2 || panel.depth > MOST_TERMS {
                return;
            }
            let mut heaviest = zero;
            for group in 0..panel.depth.div_ceil(LEN) {
                let record = panel.records + group * record_len(LEN) * bytes;
                let (values, mut mantissas) = (panel.group::<V, LEN>(group), zero);
                for four in 0..LEN / 4 {
                    let mut depths = zero;
                    for term in 4 * four..4 * four + 4 {
                        let value = round::<V, LEN>(values[term]);
                        value.store(record + term * bytes);
                        mantissas = mantissas.add(value.and(V::splat((1 << MANTISSA_BITS) - 1)));
                        let exponent = value.and(unsigned).shift_right(mantissa);
                        let is_zero = exponent.sub(one).shift_right_signed(V::splat(31));
                        let byte = V::splat(most).sub(exponent).or(is_zero).and(V::splat(ZERO));
                        depths = depths.or(byte.shift_left(V::splat(term as i32 % 4 * 8)));
                    }
                    depths.store(record + (LEN + four) * bytes);
                }
                heaviest = heaviest.max(mantissas);
            }
            found.set(Some(Exponents {
                least,
                most,
                may_overflow: V::splat(MOST_MANTISSAS).sub(heaviest).any_negative(),
            }));
        }
    }
}

/// A tile of ordinary panels. It is left as it is if one of its sums starts too large or too small.
pub struct Attempt {
    pub tile: Tile,
    /// From [`Exponents::top_with`].
    pub top: i32,
    pub is_done: Cell<bool>,
}

pub struct Accumulate<V, const LEN: usize>(PhantomData<V>);

impl<V: Lanes, const LEN: usize> Loop for Accumulate<V, LEN> {
    type Args = Attempt;

    #[inline(always)]
    unsafe fn run(Attempt { tile, top, is_done }: &Attempt) {
        // SAFETY: the tile is as its methods need it, with the records that `Prepare` made.
        unsafe {
            macro_rules! field {
                ($exponent:expr) => {
                    V::splat(($exponent) << MANTISSA_BITS)
                };
            }
            let (mut sums, zero) = (tile.load::<V>(), V::splat(0));
            // Products that are all zero seem to have this exponent, which must not cut a sum.
            let (floor, mut unfit) = (field!((top - ZERO).max(LEAST_EXPONENT)), zero);
            for sum in sums {
                let magnitude = sum.and(V::splat(i32::MAX));
                let is_small = magnitude.sub(floor).and(zero.sub(magnitude));
                unfit = unfit.or(is_small).or(field!(MOST_EXPONENT).sub(magnitude));
            }
            if unfit.any_negative() {
                return;
            }
            for group in 0..tile.b.depth.div_ceil(LEN) {
                let records = tile.records::<V, LEN>(group);
                let (mut to_units, mut units) = ([zero; ROWS], [zero; ROWS]);
                for row in 0..ROWS {
                    let depth = records.least_depth::<V, LEN>(row).shift_right(V::splat(1));
                    let of_products = field!(*top).sub(depth).max(field!(LEAST_EXPONENT));
                    let exponent = of_products.max(sums[row].and(V::splat(INFINITY)));
                    to_units[row] = field!(2 * BIAS + FRACTION_BITS).sub(exponent);
                    units[row] = sums[row].multiply_floats(to_units[row]).truncated();
                }
                records.add_products::<V, LEN>(&mut units, &to_units);
                for row in 0..ROWS {
                    sums[row] = from_units(units[row], to_units[row]);
                }
            }
            tile.store(sums);
            is_done.set(true);
        }
    }
}
