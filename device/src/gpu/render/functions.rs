//! The functions of [`croton_graph::math`] as C, written by running them on variables.

use std::{
    cell::RefCell,
    collections::{BTreeSet, HashMap},
    ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Not, Shl, Shr, Sub},
    sync::LazyLock,
};

use croton_graph::{
    DType,
    math::Real,
    ops::{BinaryOp, UnaryOp},
};

use super::scalar::{literal, type_name};

/// The definitions of the functions that some C names, such as `exp_f32` and `power_f64`.
pub fn definitions_for(sources: &[&str]) -> String {
    static DEFINITIONS: LazyLock<HashMap<String, String>> =
        LazyLock::new(|| define_all::<false>().chain(define_all::<true>()).collect());
    let words = sources
        .iter()
        .flat_map(|source| source.split(|c: char| !c.is_ascii_alphanumeric() && c != '_'));
    let used = BTreeSet::from_iter(words.filter(|&word| DEFINITIONS.contains_key(word)));
    // OpenCL compiles many kernels as one program.
    let guarded = |name: &str| {
        let definition = &DEFINITIONS[name];
        format!("#ifndef HAS_{name}\n#define HAS_{name}\n{definition}#endif\n")
    };
    used.into_iter().map(guarded).collect()
}

fn define_all<const DOUBLE: bool>() -> impl Iterator<Item = (String, String)> {
    let named = |op: &str, arity, body: &dyn Fn([Var<DOUBLE>; 2]) -> Option<Var<DOUBLE>>| {
        let name = format!("{op}_{}", Var::<DOUBLE>::float());
        define("FUNCTION", &name, arity, body).map(|definition| (name, definition))
    };
    let unary = UnaryOp::ALL
        .iter()
        .map(move |op| named(op.name(), 1, &|[x, _]| op.function(x)));
    let binary = BinaryOp::ALL
        .iter()
        .map(move |op| named(op.name(), 2, &|[a, b]| op.function(a, b)));
    unary.chain(binary).flatten()
}

/// The function that is being written.
#[derive(Default)]
struct Function {
    name: String,
    /// The functions that it calls.
    callees: String,
    statements: String,
    /// The C of each variable or constant. The first two are the parameters.
    values: Vec<String>,
}

thread_local! {
    // Operators have no other way to reach it.
    static CURRENT: RefCell<Function> = RefCell::default();
}

fn define<const DOUBLE: bool>(
    qualifier: &str,
    name: &str,
    arity: usize,
    body: &dyn Fn([Var<DOUBLE>; 2]) -> Option<Var<DOUBLE>>,
) -> Option<String> {
    let caller = CURRENT.replace(Function {
        name: name.into(),
        values: vec!["x".into(), "y".into()],
        ..Function::default()
    });
    let result = body([Var(0), Var(1)]);
    let Function {
        callees,
        statements,
        values,
        ..
    } = CURRENT.replace(caller);
    let (ty, result) = (Var::<DOUBLE>::float(), &values[result?.0]);
    let parameters =
        Vec::from_iter(values[..arity].iter().map(|name| format!("{ty} {name}"))).join(", ");
    Some(format!(
        "{callees}{qualifier} {ty} {name}({parameters}) {{\n{statements}    return {result};\n}}\n"
    ))
}

/// A value of the current function: a float, a word or a bool, as `KIND` says.
#[derive(Clone, Copy)]
struct Var<const DOUBLE: bool, const KIND: char = 'f'>(usize);

impl<const DOUBLE: bool, const KIND: char> std::fmt::Display for Var<DOUBLE, KIND> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        CURRENT.with_borrow(|function| f.write_str(&function.values[self.0]))
    }
}

impl<const DOUBLE: bool, const KIND: char> Var<DOUBLE, KIND> {
    const DTYPE: DType = match (KIND, DOUBLE) {
        ('f', false) => DType::Float32,
        ('f', true) => DType::Float64,
        ('u', false) => DType::UInt32,
        ('u', true) => DType::UInt64,
        _ => DType::Bool,
    };

    fn float() -> String {
        type_name(Var::<DOUBLE>::DTYPE)
    }

    fn spelt(text: String) -> Self {
        CURRENT.with_borrow_mut(|function| {
            function.values.push(text);
            Self(function.values.len() - 1)
        })
    }

    fn computed(expression: String) -> Self {
        let ty = if KIND == 'b' {
            "bool".into()
        } else {
            type_name(Self::DTYPE)
        };
        Self::spelt(CURRENT.with_borrow_mut(|function| {
            let name = format!("v{}", function.values.len());
            function.statements += &format!("    const {ty} {name} = {expression};\n");
            name
        }))
    }
}

macro_rules! operators {
    ($($Trait:ident::$method:ident($Other:ty) = $symbol:literal),+) => {$(
        impl<const DOUBLE: bool, const KIND: char> $Trait<$Other> for Var<DOUBLE, KIND> {
            type Output = Self;

            fn $method(self, other: $Other) -> Self {
                Self::computed(format!("{self} {} {other}", $symbol))
            }
        }
    )+};
}

operators! {
    Add::add(Self) = "+", Sub::sub(Self) = "-", Mul::mul(Self) = "*", Div::div(Self) = "/",
    BitAnd::bitand(Self) = "&", BitOr::bitor(Self) = "|", BitXor::bitxor(Self) = "^",
    Shl::shl(usize) = "<<", Shr::shr(usize) = ">>"
}

impl<const DOUBLE: bool> Neg for Var<DOUBLE> {
    type Output = Self;

    fn neg(self) -> Self {
        Self::computed(format!("-{self}"))
    }
}

impl<const DOUBLE: bool> Not for Var<DOUBLE, 'b'> {
    type Output = Self;

    fn not(self) -> Self {
        Self::computed(format!("!{self}"))
    }
}

impl<const DOUBLE: bool> Real for Var<DOUBLE> {
    type Bits = Var<DOUBLE, 'u'>;
    type Mask = Var<DOUBLE, 'b'>;
    const IS_DOUBLE: bool = DOUBLE;

    fn of(value: f64) -> Self {
        let bits = if DOUBLE {
            value.to_bits()
        } else {
            (value as f32).to_bits().into()
        };
        Self::spelt(literal(Self::DTYPE, bits))
    }

    fn integer(value: u64) -> Self::Bits {
        Var::spelt(literal(Var::<DOUBLE, 'u'>::DTYPE, value))
    }

    fn bits(self) -> Self::Bits {
        let ty = if DOUBLE { "double" } else { "float" };
        Var::computed(format!("{ty}_bits({self})"))
    }

    fn with_bits(bits: Self::Bits) -> Self {
        let ty = if DOUBLE { "double" } else { "float" };
        Self::computed(format!("{ty}_from_bits({bits})"))
    }

    fn is_odd(bits: Self::Bits) -> Self::Mask {
        Var::computed(format!("({bits} & 1) != 0"))
    }

    fn fma(self, factor: Self, addend: Self) -> Self {
        Self::computed(format!("fma({self}, {factor}, {addend})"))
    }

    fn magnitude(self) -> Self {
        Self::computed(format!("fabs({self})"))
    }

    fn with_sign_of(self, other: Self) -> Self {
        Self::computed(format!("copysign({self}, {other})"))
    }

    fn rint(self) -> Self {
        Self::computed(format!("round_{}({self})", Self::float()))
    }

    fn at_least(self, bound: f64) -> Self {
        let bound = Self::of(bound);
        Self::computed(format!("max_{}({self}, {bound})", Self::float()))
    }

    fn at_most(self, bound: f64) -> Self {
        let bound = Self::of(bound);
        Self::computed(format!("min_{}({self}, {bound})", Self::float()))
    }

    fn is_below(self, other: Self) -> Self::Mask {
        Var::computed(format!("{self} < {other}"))
    }

    fn equals(self, other: Self) -> Self::Mask {
        Var::computed(format!("{self} == {other}"))
    }

    fn select(condition: Self::Mask, then: Self, otherwise: Self) -> Self {
        Self::computed(format!("{condition} ? {then} : {otherwise}"))
    }

    fn rarely(self, condition: Self::Mask, rare: impl Fn(Self) -> Self, usual: Self) -> Self {
        let name = CURRENT.with_borrow(|caller| format!("{}_{}", caller.name, caller.values.len()));
        let callee = define::<DOUBLE>("RARE_FUNCTION", &name, 1, &|[x, _]| Some(rare(x)));
        CURRENT.with_borrow_mut(|caller| caller.callees.extend(callee));
        Self::computed(format!("{condition} ? {name}({self}) : {usual}"))
    }
}
