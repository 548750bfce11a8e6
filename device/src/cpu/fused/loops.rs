//! One loop for each elementwise op and dtype, over the same [`Element`] functions as the reference.
//!
//! To keep them few, signed integers borrow the unsigned loops where the bits are the same, and
//! 16-bit floats go through float32.

use std::marker::PhantomData;

use croton_graph::{
    Bool, DType, Element, bf16, f16,
    ops::{BinaryOp, CompareOp, Elementwise, UnaryOp},
};
use half::slice::HalfFloatSliceExt;

use crate::cpu::{
    memory::Ptr,
    simd::{Loop, LoopFn, Simd},
};

/// `len` elements at each pointer that the op uses. The result overlaps no operand.
pub struct Tiles {
    pub result: Ptr,
    pub operands: [Ptr; 3],
    pub len: usize,
}

/// What a loop does to one element.
pub trait Formula {
    /// The operands' types; `()` for those that it lacks.
    type A: Copy;
    type B: Copy;
    type C: Copy;
    type Result;
    const WIDEST: Simd;

    fn apply(a: Self::A, b: Self::B, c: Self::C) -> Self::Result;
}

pub struct Each<F>(PhantomData<F>);

impl<F: Formula> Loop for Each<F> {
    type Args = Tiles;
    const WIDEST: Simd = F::WIDEST;

    #[inline(always)]
    unsafe fn run(&Tiles { result, operands: [a, b, c], len }: &Tiles) {
        // As parameters, the slices are known not to overlap.
        #[inline(always)]
        fn each<F: Formula>(result: &mut [F::Result], a: &[F::A], b: &[F::B], c: &[F::C]) {
            for i in 0..result.len() {
                result[i] = F::apply(a[i], b[i], c[i]);
            }
        }
        // SAFETY: the contract of `Tiles`; an unused operand is an empty type, at a valid address.
        unsafe { each::<F>(result.slice_mut(len), a.slice(len), b.slice(len), c.slice(len)) }
    }
}

/// Keeps one operand of a binary op, which is the same throughout, in a register.
struct WithUniform<F, const FIRST: bool>(PhantomData<F>);

impl<T: Copy, F: Formula<A = T, B = T, C = ()>, const FIRST: bool> Loop for WithUniform<F, FIRST> {
    type Args = Tiles;
    const WIDEST: Simd = F::WIDEST;

    #[inline(always)]
    unsafe fn run(&Tiles { result, operands: [a, b, _], len }: &Tiles) {
        #[inline(always)]
        fn each<T: Copy, R>(results: &mut [R], operands: &[T], apply: impl Fn(T) -> R) {
            for i in 0..results.len() {
                results[i] = apply(operands[i]);
            }
        }
        let (uniform, varying) = if FIRST { (a, b) } else { (b, a) };
        // SAFETY: the contract of `Tiles`, which are never empty.
        unsafe {
            let uniform = uniform.cast::<T>().read();
            each(result.slice_mut(len), varying.slice(len), |x| {
                if FIRST { F::apply(uniform, x, ()) } else { F::apply(x, uniform, ()) }
            });
        }
    }
}

/// Integer loops wait for memory long before they fill AVX2.
pub const fn widest_for(dtype: DType) -> Simd {
    if dtype.is_float() { Simd::Avx512 } else { Simd::Avx2 }
}

struct Unary<T, const OP: usize>(PhantomData<T>);

impl<T: Element, const OP: usize> Formula for Unary<T, OP> {
    type A = T;
    type B = ();
    type C = ();
    type Result = T;
    const WIDEST: Simd = match (UnaryOp::ALL[OP], T::DTYPE) {
        (UnaryOp::Expm1 | UnaryOp::Log1p | UnaryOp::Sin | UnaryOp::Cos | UnaryOp::Erf, _)
        | (UnaryOp::Exp | UnaryOp::Log | UnaryOp::Tanh, DType::Float64) => Simd::Scalar,
        _ => widest_for(T::DTYPE),
    };

    #[inline(always)]
    fn apply(a: T, (): (), (): ()) -> T {
        a.unary(const { UnaryOp::ALL[OP] })
    }
}

struct Binary<T, const OP: usize>(PhantomData<T>);

impl<T: Element, const OP: usize> Formula for Binary<T, OP> {
    type A = T;
    type B = T;
    type C = ();
    type Result = T;
    const WIDEST: Simd = match BinaryOp::ALL[OP] {
        BinaryOp::FloorDiv | BinaryOp::Mod | BinaryOp::Pow => Simd::Scalar,
        _ => widest_for(T::DTYPE),
    };

    #[inline(always)]
    fn apply(a: T, b: T, (): ()) -> T {
        a.binary(const { BinaryOp::ALL[OP] }, b)
    }
}

struct Compare<T, const OP: usize>(PhantomData<T>);

impl<T: Element, const OP: usize> Formula for Compare<T, OP> {
    type A = T;
    type B = T;
    type C = ();
    type Result = Bool;
    const WIDEST: Simd = widest_for(T::DTYPE);

    #[inline(always)]
    fn apply(a: T, b: T, (): ()) -> Bool {
        a.compare(const { CompareOp::ALL[OP] }, b).into()
    }
}

struct Select<T>(PhantomData<T>);

impl<T: Copy> Formula for Select<T> {
    type A = Bool;
    type B = T;
    type C = T;
    type Result = T;
    const WIDEST: Simd = Simd::Avx512;

    #[inline(always)]
    fn apply(condition: Bool, then: T, otherwise: T) -> T {
        std::hint::select_unpredictable(condition.0 != 0, then, otherwise)
    }
}

struct Cast<From, To>(PhantomData<(From, To)>);

impl<From: Element, To: Element> Formula for Cast<From, To> {
    type A = From;
    type B = ();
    type C = ();
    type Result = To;
    const WIDEST: Simd = widest_for(To::DTYPE);

    #[inline(always)]
    fn apply(a: From, (): (), (): ()) -> To {
        a.cast()
    }
}

/// Converts between float32 and a 16-bit float, with the processor's instructions for that.
struct Half<T, const WIDEN: bool>(PhantomData<T>);

impl<T, const WIDEN: bool> Loop for Half<T, WIDEN>
where
    [T]: HalfFloatSliceExt,
{
    type Args = Tiles;

    #[inline(always)]
    unsafe fn run(&Tiles { result, operands: [a, ..], len }: &Tiles) {
        // SAFETY: the contract of `Tiles`.
        unsafe {
            if WIDEN {
                a.slice::<T>(len).convert_to_f32_slice(result.slice_mut(len));
            } else {
                result.slice_mut::<T>(len).convert_from_f32_slice(a.slice(len));
            }
        }
    }
}

/// Evaluates `$body` with `$T` naming the element type of `$dtype`, if that is among those listed.
macro_rules! for_dtypes {
    ($dtype:expr, [$($element:ty),+], $T:ident => $body:expr) => {
        match $dtype {
            $(<$element as croton_graph::Element>::DTYPE => {
                type $T = $element;
                $body
            })+
            _ => None,
        }
    };
}
pub(super) use for_dtypes;

/// The loop of `$op`, if it and `$dtype` are among those listed.
macro_rules! table {
    ($simd:expr, $Formula:ident, $op:expr, $Op:ident::{$($variant:ident),+}, $dtype:expr, $elements:tt) => {
        match $op {
            $($Op::$variant => for_dtypes!($dtype, $elements, T => {
                Some($simd.compile::<Each<$Formula<T, { $Op::$variant as usize }>>>())
            }),)+
            #[allow(unreachable_patterns)]
            _ => None,
        }
    };
}

/// The unsigned dtype of a signed one's width. Wrapping arithmetic cannot tell them apart.
pub fn unsigned(dtype: DType) -> DType {
    match dtype {
        DType::Int8 => DType::UInt8,
        DType::Int16 => DType::UInt16,
        DType::Int32 => DType::UInt32,
        DType::Int64 => DType::UInt64,
        other => other,
    }
}

/// The loop for `op`, whose last operand has `dtype`. A 16-bit float has only selects and casts.
pub fn find(op: Elementwise, dtype: DType, simd: Simd) -> Option<LoopFn<Tiles>> {
    match op {
        Elementwise::Unary(op) => unary(op, dtype, simd),
        Elementwise::Binary(op) => binary(op, dtype, simd),
        Elementwise::Compare(op) => compare(op, dtype, simd),
        Elementwise::Cast(to) => cast(dtype, to, simd),
        Elementwise::StopGradient => None,
        Elementwise::Select => Some(match dtype.size() {
            1 => simd.compile::<Each<Select<u8>>>(),
            2 => simd.compile::<Each<Select<u16>>>(),
            4 => simd.compile::<Each<Select<u32>>>(),
            8 => simd.compile::<Each<Select<u64>>>(),
            _ => simd.compile::<Each<Select<[u64; 2]>>>(),
        }),
    }
}

/// A faster loop for the commonest ops, where the `first` operand, or else the second, is uniform.
pub fn find_with_uniform(
    op: Elementwise,
    dtype: DType,
    first: bool,
    simd: Simd,
) -> Option<LoopFn<Tiles>> {
    macro_rules! loops {
        ($($variant:ident),+) => {
            match op {
                $(Elementwise::Binary(BinaryOp::$variant) => for_dtypes!(dtype, [f32, f64], T => {
                    type Op = Binary<T, { BinaryOp::$variant as usize }>;
                    Some(match first {
                        true => simd.compile::<WithUniform<Op, true>>(),
                        false => simd.compile::<WithUniform<Op, false>>(),
                    })
                }),)+
                _ => None,
            }
        };
    }
    loops!(Add, Sub, Mul, Div)
}

fn unary(op: UnaryOp, dtype: DType, simd: Simd) -> Option<LoopFn<Tiles>> {
    table!(simd, Unary, op, UnaryOp::{Neg, Abs, Sign, Floor, Ceil, Round, Sqrt}, dtype, [f32, f64])
        .or(table!(simd, Unary, op, UnaryOp::{Exp, Expm1, Log, Log1p}, dtype, [f32, f64]))
        .or(table!(simd, Unary, op, UnaryOp::{Tanh, Sin, Cos, Erf}, dtype, [f32, f64]))
        .or(table!(simd, Unary, op, UnaryOp::{Neg, Not}, unsigned(dtype), [u8, u16, u32, u64]))
        .or(table!(simd, Unary, op, UnaryOp::{Abs, Sign}, dtype, [i8, i16, i32, i64]))
        .or(table!(simd, Unary, op, UnaryOp::{Sign}, dtype, [u8, u16, u32, u64]))
        .or(table!(simd, Unary, op, UnaryOp::{Not}, dtype, [Bool]))
        .or_else(|| {
            // Whole numbers are already rounded, and unsigned ones are their own magnitude.
            let keeps =
                matches!(op, UnaryOp::Abs | UnaryOp::Floor | UnaryOp::Ceil | UnaryOp::Round);
            cast(dtype, dtype, simd).filter(|_| keeps)
        })
}

fn binary(op: BinaryOp, dtype: DType, simd: Simd) -> Option<LoopFn<Tiles>> {
    let bits = unsigned(dtype);
    table!(simd, Binary, op, BinaryOp::{Add, Sub, Mul, Div}, dtype, [f32, f64])
        .or(table!(simd, Binary, op, BinaryOp::{Add, Sub, Mul, And, Or, Xor}, bits, [u8, u16, u32, u64]))
        .or(table!(simd, Binary, op, BinaryOp::{Add, Mul, Min, Max, And, Or, Xor}, dtype, [Bool]))
        .or(table!(
            simd, Binary, op, BinaryOp::{FloorDiv, Mod, Pow, Min, Max},
            dtype, [u8, u16, u32, u64, i8, i16, i32, i64, f32, f64]
        ))
}

/// A bool compares and converts as the byte that holds it.
fn numeric(dtype: DType) -> DType {
    if dtype == DType::Bool { DType::UInt8 } else { dtype }
}

fn compare(op: CompareOp, dtype: DType, simd: Simd) -> Option<LoopFn<Tiles>> {
    let dtype = numeric(dtype);
    table!(simd, Compare, op, CompareOp::{Eq, Ne}, unsigned(dtype), [u8, u16, u32, u64, f32, f64])
        .or(table!(simd, Compare, op, CompareOp::{Lt, Le}, dtype, [u8, u16, u32, u64, i8, i16, i32, i64, f32, f64]))
}

fn cast(from: DType, to: DType, simd: Simd) -> Option<LoopFn<Tiles>> {
    macro_rules! casts {
        ($from:expr, $sources:tt, $to:expr, $targets:tt) => {
            for_dtypes!($from, $sources, From => {
                for_dtypes!($to, $targets, To => Some(simd.compile::<Each<Cast<From, To>>>()))
            })
        };
    }
    match (numeric(from), to) {
        (DType::Float16, DType::Float32) => Some(simd.compile::<Half<f16, true>>()),
        (DType::Float32, DType::Float16) => Some(simd.compile::<Half<f16, false>>()),
        (DType::BFloat16, DType::Float32) => Some(simd.compile::<Half<bf16, true>>()),
        (DType::Float32, DType::BFloat16) => Some(simd.compile::<Half<bf16, false>>()),
        (DType::Float64, DType::Float16 | DType::BFloat16) => casts!(from, [f64], to, [f16, bf16]),
        (DType::Float32 | DType::Float64, _) => {
            casts!(from, [f32, f64], to, [Bool, u8, u16, u32, u64, i8, i16, i32, i64, f32, f64])
        }
        // Only an integer that grows, or becomes a float, depends on its sign.
        (from, _) if from.is_integer() && !to.is_float() && to.size() <= from.size() => {
            casts!(unsigned(from), [u8, u16, u32, u64], unsigned(to), [Bool, u8, u16, u32, u64])
        }
        (from, _) => casts!(from, [u8, u16, u32, i8, i16, i32], unsigned(to), [u16, u32, u64])
            .or(casts!(from, [u8, u16, u32, u64, i8, i16, i32, i64], to, [f32, f64])),
    }
}
