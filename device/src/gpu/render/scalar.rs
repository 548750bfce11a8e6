//! Elementwise ops as C expressions. 16-bit floats are held as their bits, and so are complex
//! numbers, which kernels only move.

use croton_compiler::ir::{Formula, Term};
use croton_graph::{
    Array, DType, Kind,
    ops::{BinaryOp, CompareOp, Elementwise, Precision, ReduceOp, UnaryOp},
    with_element,
};

pub fn type_name(dtype: DType) -> String {
    let letter = match dtype.kind() {
        Kind::Signed => 'i',
        Kind::Float if !is_narrow(dtype) => 'f',
        _ => 'u',
    };
    format!("{letter}{}", 8 * dtype.size())
}

fn is_narrow(dtype: DType) -> bool {
    dtype != dtype.for_sums()
}

pub fn literal(dtype: DType, bits: u64) -> String {
    match dtype {
        DType::Float32 => format!("float_from_bits({bits:#x}u)"),
        DType::Float64 => format!("(f64)double_from_bits({bits:#x}ul)"),
        _ => format!("({}){bits:#x}ul", type_name(dtype)),
    }
}

pub fn identity(op: ReduceOp, dtype: DType) -> String {
    let mut bytes = [0; 8];
    let value = with_element!(dtype, T => Array::scalar(op.identity::<T>()));
    bytes[..dtype.size()].copy_from_slice(value.bytes());
    literal(dtype, u64::from_le_bytes(bytes))
}

/// A 16-bit float as a float32, and anything else as it is.
pub fn widened(dtype: DType, x: &str) -> String {
    match dtype {
        DType::Float16 => format!("widen_f16({x})"),
        DType::BFloat16 => format!("widen_bf16({x})"),
        _ => x.into(),
    }
}

fn narrowed(dtype: DType, x: &str) -> String {
    match dtype {
        DType::Float16 => format!("narrow_f16({x})"),
        DType::BFloat16 => format!("narrow_bf16({x})"),
        _ => format!("({})({x})", type_name(dtype)),
    }
}

/// The value of a term that is no load, reduction or product. `name` spells another's.
pub fn formula(terms: &[Term], index: usize, name: impl Fn(usize) -> String) -> String {
    let (Term { formula, dtype, .. }, operands) = (terms[index], terms[index].operands());
    let (x, from) = (|at: usize| name(operands[at]), || terms[operands[0]].dtype);
    match formula {
        Formula::Literal(bits) => literal(dtype, bits),
        Formula::Round(Precision::Tf32) => format!("round_to_tf32({})", x(0)),
        Formula::Round(_) => format!("widen_bf16(narrow_bf16({}))", x(0)),
        Formula::Apply(Elementwise::Unary(op)) => unary(op, dtype, &x(0)),
        Formula::Apply(Elementwise::Binary(op)) => binary(op, dtype, &x(0), &x(1)),
        Formula::Apply(Elementwise::Compare(op)) => compare(op, from(), &x(0), &x(1)),
        Formula::Apply(Elementwise::Select) => format!("{} ? {} : {}", x(0), x(1), x(2)),
        Formula::Apply(Elementwise::Cast(_)) => cast(from(), dtype, &x(0)),
        Formula::Apply(Elementwise::StopGradient) => x(0),
        Formula::Load(_) | Formula::Index { .. } | Formula::Reduce(_) | Formula::Product => {
            unreachable!("the loops around it write these")
        }
    }
}

/// The unsigned type in which an integer's arithmetic wraps, as C allows no signed overflow.
fn wrapping(dtype: DType) -> &'static str {
    if dtype.size() == 8 { "u64" } else { "u32" }
}

fn unary(op: UnaryOp, dtype: DType, x: &str) -> String {
    use UnaryOp::*;
    let (x, unsigned) = (widened(dtype, x), wrapping(dtype));
    let wide = type_name(dtype.for_sums());
    let value = match (op, dtype.kind()) {
        (Neg, Kind::Float) => format!("-{x}"),
        (Abs, Kind::Float) => format!("fabs({x})"),
        (Sign, Kind::Float) => format!("sign_{wide}({x})"),
        (Floor | Ceil | Sqrt, Kind::Float) => format!("{}({x})", op.name()),
        (_, Kind::Float) => format!("{}_{wide}({x})", op.name()),
        (Neg, _) => format!("0 - ({unsigned}){x}"),
        (Abs, Kind::Signed) => format!("{x} < 0 ? 0 - ({unsigned}){x} : ({unsigned}){x}"),
        (Sign, Kind::Signed) => format!("({x} > 0) - ({x} < 0)"),
        (Sign, _) => format!("{x} != 0"),
        (Not, Kind::Bool) => format!("{x} ^ 1"),
        (Not, _) => format!("~{x}"),
        _ => x,
    };
    narrowed(dtype, &value)
}

/// It names each operand once, so that it can be nested.
pub fn binary(op: BinaryOp, dtype: DType, a: &str, b: &str) -> String {
    use BinaryOp::*;
    let (a, b, kind) = (widened(dtype, a), widened(dtype, b), dtype.kind());
    let infix = |symbol: char| match kind {
        Kind::Float => format!("{a} {symbol} {b}"),
        _ => format!("({0}){a} {symbol} ({0}){b}", wrapping(dtype)),
    };
    let call = |name: &str, least_size: usize| {
        let (wide, bits) = (
            type_name(dtype.for_sums()),
            8 * dtype.size().max(least_size),
        );
        let suffix = if kind == Kind::Float {
            wide
        } else {
            format!("{}{bits}", &wide[..1])
        };
        format!("{name}_{suffix}({a}, {b})")
    };
    let value = match op {
        Add if kind == Kind::Bool => infix('|'),
        Add => infix('+'),
        Sub => infix('-'),
        Mul => infix('*'),
        Div => infix('/'),
        And => infix('&'),
        Or => infix('|'),
        Xor => infix('^'),
        Min => call("min", 4),
        Max => call("max", 4),
        _ => call(op.name(), 8),
    };
    narrowed(dtype, &value)
}

pub fn compare(op: CompareOp, dtype: DType, a: &str, b: &str) -> String {
    let symbol = match op {
        CompareOp::Eq => "==",
        CompareOp::Ne => "!=",
        CompareOp::Lt => "<",
        CompareOp::Le => "<=",
    };
    format!("({} {symbol} {})", widened(dtype, a), widened(dtype, b))
}

fn cast(from: DType, to: DType, x: &str) -> String {
    let (x, ty) = (widened(from, x), type_name(to));
    match to.kind() {
        Kind::Bool => format!("{x} != 0"),
        Kind::Float if !is_narrow(to) => format!("({ty}){x}"),
        Kind::Float if from.size() <= 2 || from == DType::Float32 => {
            narrowed(to, &format!("(f32){x}"))
        }
        Kind::Float => narrowed(to, &format!("round_to_odd((f64){x})")),
        // C leaves a float that is out of range undefined, where Croton saturates.
        _ if from.is_float() => {
            let (low, high) = (identity(ReduceOp::Max, to), identity(ReduceOp::Min, to));
            let wide = type_name(from.for_sums());
            format!(
                "{x} != {x} ? ({ty})0 : {x} <= ({wide}){low} ? {low} : {x} >= ({wide}){high} ? {high} : ({ty}){x}"
            )
        }
        _ => format!("({ty}){x}"),
    }
}
