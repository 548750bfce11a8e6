//! Vectors of 32-bit lanes, which hold integers or the bits of float32s.

use crate::cpu::{memory::Ptr, vector::Unaligned};

/// Every method needs a processor that has these registers, and valid, perhaps unaligned, pointers.
pub trait Lanes: Copy {
    const LANES: usize = size_of::<Self>() / 4;

    #[inline(always)]
    unsafe fn load(from: Ptr) -> Self {
        // SAFETY: the caller gives a readable vector, which `Unaligned` lets lie anywhere.
        unsafe { from.cast::<Unaligned<Self>>().read().0 }
    }

    #[inline(always)]
    unsafe fn store(self, to: Ptr) {
        // SAFETY: the caller gives room for a vector, which `Unaligned` lets lie anywhere.
        unsafe { to.cast::<Unaligned<Self>>().write(Unaligned(self)) }
    }

    unsafe fn splat(lane: i32) -> Self;
    unsafe fn add(self, other: Self) -> Self;
    unsafe fn sub(self, other: Self) -> Self;
    unsafe fn min(self, other: Self) -> Self;
    unsafe fn max(self, other: Self) -> Self;
    unsafe fn and(self, other: Self) -> Self;
    unsafe fn or(self, other: Self) -> Self;
    /// The bits of `other` that it lacks.
    unsafe fn clear_from(self, other: Self) -> Self;
    /// Of each unsigned byte.
    unsafe fn min_bytes(self, other: Self) -> Self;
    unsafe fn shift_left(self, by: Self) -> Self;
    unsafe fn shift_right(self, by: Self) -> Self;
    unsafe fn shift_right_signed(self, by: Self) -> Self;
    unsafe fn abs(self) -> Self;
    unsafe fn any_negative(self) -> bool;
    unsafe fn multiply_floats(self, other: Self) -> Self;
    /// From floats, toward zero. One that is out of range gives any integer.
    unsafe fn truncated(self) -> Self;
    /// From integers, to the nearest.
    unsafe fn to_floats(self) -> Self;

    /// From integers, toward zero.
    #[inline(always)]
    unsafe fn to_floats_toward_zero(self) -> Self {
        // SAFETY: the caller's processor has these registers.
        unsafe {
            // Without the bit that follows its first 24, a magnitude rounds down.
            let magnitude = self.abs();
            let cut = magnitude.shift_right(Self::splat(24)).clear_from(magnitude);
            cut.to_floats().or(self.and(Self::splat(i32::MIN)))
        }
    }
}

macro_rules! each_lane {
    ($($name:ident: |$a:ident, $b:ident| $lane:expr;)+) => {$(
        #[inline(always)]
        unsafe fn $name(self, other: Self) -> Self {
            std::array::from_fn(|lane| {
                let ($a, $b) = (self[lane], other[lane]);
                $lane
            })
        }
    )+};
}

#[inline(always)]
fn float(bits: i32) -> f32 {
    f32::from_bits(bits as u32)
}

/// Left to the compiler, which vectorises it as far as its target allows.
impl Lanes for [i32; 4] {
    each_lane! {
        add: |a, b| a.wrapping_add(b);
        sub: |a, b| a.wrapping_sub(b);
        min: |a, b| Ord::min(a, b);
        max: |a, b| Ord::max(a, b);
        and: |a, b| a & b;
        or: |a, b| a | b;
        clear_from: |a, b| !a & b;
        shift_left: |a, b| a << b;
        shift_right: |a, b| (a as u32 >> b) as i32;
        shift_right_signed: |a, b| a >> b;
        multiply_floats: |a, b| (float(a) * float(b)).to_bits() as i32;
    }

    #[inline(always)]
    unsafe fn splat(lane: i32) -> Self {
        [lane; 4]
    }

    #[inline(always)]
    unsafe fn min_bytes(self, other: Self) -> Self {
        let [a, b]: [[u8; 16]; 2] = bytemuck::cast([self, other]);
        bytemuck::cast::<[u8; 16], _>(std::array::from_fn(|byte| a[byte].min(b[byte])))
    }

    #[inline(always)]
    unsafe fn abs(self) -> Self {
        self.map(i32::wrapping_abs)
    }

    #[inline(always)]
    unsafe fn any_negative(self) -> bool {
        (self[0] | self[1] | self[2] | self[3]) < 0
    }

    #[inline(always)]
    unsafe fn truncated(self) -> Self {
        self.map(|lane| float(lane) as i32)
    }

    #[inline(always)]
    unsafe fn to_floats(self) -> Self {
        self.map(|lane| (lane as f32).to_bits() as i32)
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::Lanes;

    macro_rules! methods {
        ($($name:ident($($argument:ident: $ty:ty),*) -> $result:ty = $body:expr;)+) => {$(
            #[inline(always)]
            unsafe fn $name($($argument: $ty),*) -> $result {
                // SAFETY: `Simd::widest` has found these vectors on this processor.
                unsafe { $body }
            }
        )+};
    }

    macro_rules! of_two {
        ($($name:ident: $intrinsic:ident,)+) => {
            methods! { $($name(self: Self, other: Self) -> Self = $intrinsic(self, other);)+ }
        };
    }

    impl Lanes for __m256i {
        of_two! {
            add: _mm256_add_epi32,
            sub: _mm256_sub_epi32,
            min: _mm256_min_epi32,
            max: _mm256_max_epi32,
            and: _mm256_and_si256,
            or: _mm256_or_si256,
            clear_from: _mm256_andnot_si256,
            min_bytes: _mm256_min_epu8,
            shift_left: _mm256_sllv_epi32,
            shift_right: _mm256_srlv_epi32,
            shift_right_signed: _mm256_srav_epi32,
        }
        methods! {
            splat(lane: i32) -> Self = _mm256_set1_epi32(lane);
            abs(self: Self) -> Self = _mm256_abs_epi32(self);
            any_negative(self: Self) -> bool = _mm256_movemask_ps(_mm256_castsi256_ps(self)) != 0;
            truncated(self: Self) -> Self = _mm256_cvttps_epi32(_mm256_castsi256_ps(self));
            to_floats(self: Self) -> Self = _mm256_castps_si256(_mm256_cvtepi32_ps(self));
            multiply_floats(self: Self, other: Self) -> Self = _mm256_castps_si256(
                _mm256_mul_ps(_mm256_castsi256_ps(self), _mm256_castsi256_ps(other))
            );
        }
    }

    impl Lanes for __m512i {
        of_two! {
            add: _mm512_add_epi32,
            sub: _mm512_sub_epi32,
            min: _mm512_min_epi32,
            max: _mm512_max_epi32,
            and: _mm512_and_si512,
            or: _mm512_or_si512,
            clear_from: _mm512_andnot_si512,
            min_bytes: _mm512_min_epu8,
            shift_left: _mm512_sllv_epi32,
            shift_right: _mm512_srlv_epi32,
            shift_right_signed: _mm512_srav_epi32,
        }
        methods! {
            splat(lane: i32) -> Self = _mm512_set1_epi32(lane);
            abs(self: Self) -> Self = _mm512_abs_epi32(self);
            any_negative(self: Self) -> bool = _mm512_movepi32_mask(self) != 0;
            truncated(self: Self) -> Self = _mm512_cvttps_epi32(_mm512_castsi512_ps(self));
            to_floats(self: Self) -> Self = _mm512_castps_si512(_mm512_cvtepi32_ps(self));
            to_floats_toward_zero(self: Self) -> Self = _mm512_castps_si512(
                _mm512_cvt_roundepi32_ps::<{ _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC }>(self)
            );
            multiply_floats(self: Self, other: Self) -> Self = _mm512_castps_si512(
                _mm512_mul_ps(_mm512_castsi512_ps(self), _mm512_castsi512_ps(other))
            );
        }
    }
}
