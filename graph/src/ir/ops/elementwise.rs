//! Ops in which each output element depends on the same element of each input.

use std::f64::consts::FRAC_2_SQRT_PI;

use serde::{Deserialize, Serialize};

use super::{Backward, BinaryOp, CompareOp, Cut, Rules, UnaryOp, operands, shapes_agree};
use crate::{
    Array, Bool, DType, Element, Expr, Len, Operand, Result, TensorType, ensure, with_element,
};

/// All inputs have one shape and, a condition aside, one dtype.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Elementwise {
    Unary(UnaryOp),
    Binary(BinaryOp),
    Compare(CompareOp),
    /// Takes a condition, the values where it holds, and the values elsewhere.
    Select,
    Cast(DType),
    StopGradient,
}

impl Rules for Elementwise {
    fn name(&self) -> &str {
        match self {
            Self::Unary(op) => op.name(),
            Self::Binary(op) => op.name(),
            Self::Compare(op) => op.name(),
            Self::Select => "where",
            Self::Cast(_) => "cast",
            Self::StopGradient => "stop_gradient",
        }
    }

    fn infer(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        let name = self.name();
        let (a, b) = match self {
            Self::Unary(_) | Self::Cast(_) | Self::StopGradient => {
                operands(name, inputs).map(|[a]| (a, a))?
            }
            Self::Binary(_) | Self::Compare(_) => operands(name, inputs)?.into(),
            Self::Select => {
                let [condition, a, b] = operands(name, inputs)?;
                let dtype = condition.dtype;
                ensure!(
                    dtype == DType::Bool,
                    DType,
                    "where needs a bool condition, but got {dtype}"
                );
                (a, b)
            }
        };
        ensure!(
            a.dtype == b.dtype,
            DType,
            "{name} needs one dtype, but got {a} and {b}"
        );
        for other in inputs {
            let agree = shapes_agree(&a.shape, &other.shape);
            ensure!(
                agree,
                Shape,
                "{name} needs one shape, but got {a} and {other}"
            );
        }
        let (accepted, dtype) = match *self {
            Self::Unary(op) => (op.accepts(a.dtype), a.dtype),
            Self::Binary(op) => (op.accepts(a.dtype), a.dtype),
            Self::Compare(op) => (op.accepts(a.dtype), DType::Bool),
            Self::Cast(dtype) => (true, dtype),
            Self::Select | Self::StopGradient => (true, a.dtype),
        };
        ensure!(
            accepted,
            DType,
            "{name} is not defined on {}; cast it first",
            a.dtype
        );
        Ok(vec![a.with_dtype(dtype)])
    }

    fn gradient(&self, node: &Backward<'_>, input: usize) -> Result<Option<Expr>> {
        let (x, y, g) = (&node.inputs[input], &node.outputs[0], &node.gradients[0]);
        match *self {
            Self::Unary(op) => unary_gradient(op, x, y, g),
            Self::Binary(op) => binary_gradient(op, node, input),
            Self::Select if input == 1 => node.inputs[0].select(g, 0.0).map(Some),
            Self::Select => node.inputs[0].select(0.0.beside(g)?, g).map(Some),
            Self::Cast(_) => g.cast(x.dtype()).map(Some),
            Self::Compare(_) | Self::StopGradient => Ok(None),
        }
    }

    fn cuts(&self, inputs: &[&TensorType], outputs: &[TensorType]) -> Vec<Cut> {
        (0..outputs[0].rank())
            .map(|axis| Cut::along(vec![Some(axis); inputs.len()], axis))
            .collect()
    }

    fn evaluate(&self, inputs: &[&Array], _: &[TensorType]) -> Result<Vec<Array>> {
        Ok(vec![
            with_element!(inputs[inputs.len() - 1].dtype(), T => self.map::<T>(inputs)),
        ])
    }

    fn lengths_mut(&mut self) -> Vec<&mut Len> {
        Vec::new()
    }
}

impl Elementwise {
    fn map<T: Element>(self, inputs: &[&Array]) -> Array {
        let shape = inputs[0].shape();
        let each = |input: usize| inputs[input].elements::<T>().iter().copied();
        match self {
            Self::Unary(op) => Array::new(shape, each(0).map(|x| x.unary(op)).collect()),
            Self::Binary(op) => Array::new(
                shape,
                each(0).zip(each(1)).map(|(a, b)| a.binary(op, b)).collect(),
            ),
            Self::Compare(op) => {
                let results = each(0)
                    .zip(each(1))
                    .map(|(a, b)| Bool::from(a.compare(op, b)));
                Array::new(shape, results.collect())
            }
            Self::Select => {
                let choices = inputs[0]
                    .elements::<Bool>()
                    .iter()
                    .zip(each(1).zip(each(2)));
                Array::new(
                    shape,
                    choices
                        .map(|(holds, (a, b))| if holds.0 != 0 { a } else { b })
                        .collect(),
                )
            }
            Self::Cast(dtype) => inputs[0].cast(dtype),
            Self::StopGradient => inputs[0].clone(),
        }
    }
}

fn unary_gradient(op: UnaryOp, x: &Expr, y: &Expr, g: &Expr) -> Result<Option<Expr>> {
    use UnaryOp::*;
    Ok(Some(match op {
        Neg => g.unary(Neg)?,
        Abs => g.mul(x.unary(Sign)?)?,
        Sqrt => g.div(y.mul(2.0)?)?,
        Exp => g.mul(y)?,
        Expm1 => g.mul(x.unary(Exp)?)?,
        Log => g.div(x)?,
        Log1p => g.div(x.add(1.0)?)?,
        Tanh => g.mul(1.0.beside(y)?.sub(y.mul(y)?)?)?,
        Sin => g.mul(x.unary(Cos)?)?,
        Cos => g.mul(x.unary(Sin)?)?.unary(Neg)?,
        Erf => g.mul(x.mul(x)?.unary(Neg)?.unary(Exp)?.mul(FRAC_2_SQRT_PI)?)?,
        Erfc => g.mul(x.mul(x)?.unary(Neg)?.unary(Exp)?.mul(-FRAC_2_SQRT_PI)?)?,
        Sign | Not | Floor | Ceil | Round => return Ok(None),
    }))
}

fn binary_gradient(op: BinaryOp, node: &Backward<'_>, input: usize) -> Result<Option<Expr>> {
    use BinaryOp::*;
    let (a, b, y, g) = (
        &node.inputs[0],
        &node.inputs[1],
        &node.outputs[0],
        &node.gradients[0],
    );
    Ok(Some(match (op, input) {
        (Add, _) | (Sub | Mod, 0) => g.clone(),
        (Sub, _) => g.unary(UnaryOp::Neg)?,
        (Mul, _) => g.mul(&node.inputs[1 - input])?,
        (Div, 0) => g.div(b)?,
        (Div, _) => g.mul(y.div(b)?)?.unary(UnaryOp::Neg)?,
        (Mod, _) => g.mul(a.binary(FloorDiv, b)?)?.unary(UnaryOp::Neg)?,
        (Pow, 0) => g.mul(slope_of_power(a, b)?)?,
        (Pow, _) => {
            // A zero base would otherwise give zero times infinity.
            let base = a.compare(CompareOp::Eq, 0.0)?.select(1.0.beside(a)?, a)?;
            g.mul(y.mul(base.unary(UnaryOp::Log)?)?)?
        }
        (Atan2, 0) => g.mul(slope_of_angle(b, a)?)?,
        (Atan2, _) => g.mul(slope_of_angle(a, b)?)?.unary(UnaryOp::Neg)?,
        (Min | Max, _) => {
            let share = a.compare(CompareOp::Eq, b)?.select(g.mul(0.5)?, g)?;
            node.inputs[input]
                .compare(CompareOp::Eq, y)?
                .select(share, 0.0)?
        }
        (FloorDiv | And | Or | Xor, _) => return Ok(None),
    }))
}

/// `b * a ** (b - 1)`. Where that would be zero times infinity it is a constant 0, and nowhere else,
/// or its derivative by `b` would be wrong.
fn slope_of_power(a: &Expr, b: &Expr) -> Result<Expr> {
    let inverse = 1.0.beside(a)?.div(a)?.unary(UnaryOp::Abs)?;
    let is_finite = inverse.compare(CompareOp::Lt, f64::INFINITY)?;
    let is_regular = is_finite.binary(BinaryOp::Or, b.compare(CompareOp::Ne, 0.0)?)?;
    let power = a.binary(BinaryOp::Pow, is_regular.select(b.sub(1.0)?, 0.0)?)?;
    is_regular.select(b, 0.0)?.mul(power)
}

/// `a / (a² + b²)`, and 0 at the origin.
fn slope_of_angle(a: &Expr, b: &Expr) -> Result<Expr> {
    let norm = a.mul(a)?.add(b.mul(b)?)?;
    let is_origin = norm.compare(CompareOp::Eq, 0.0)?;
    a.div(is_origin.select(1.0.beside(a)?, norm)?)
}

impl Expr {
    pub fn unary(&self, op: UnaryOp) -> Result<Self> {
        Self::apply(Elementwise::Unary(op), &[self])
    }

    pub fn binary(&self, op: BinaryOp, other: impl Operand) -> Result<Self> {
        Self::apply(Elementwise::Binary(op), &[self, &other.beside(self)?])
    }

    pub fn add(&self, other: impl Operand) -> Result<Self> {
        self.binary(BinaryOp::Add, other)
    }

    pub fn sub(&self, other: impl Operand) -> Result<Self> {
        self.binary(BinaryOp::Sub, other)
    }

    pub fn mul(&self, other: impl Operand) -> Result<Self> {
        self.binary(BinaryOp::Mul, other)
    }

    pub fn div(&self, other: impl Operand) -> Result<Self> {
        self.binary(BinaryOp::Div, other)
    }

    pub fn compare(&self, op: CompareOp, other: impl Operand) -> Result<Self> {
        Self::apply(Elementwise::Compare(op), &[self, &other.beside(self)?])
    }

    /// `then` where this condition holds, and `otherwise` elsewhere.
    pub fn select(
        &self,
        then: impl std::borrow::Borrow<Self>,
        otherwise: impl Operand,
    ) -> Result<Self> {
        let then = then.borrow();
        Self::apply(Elementwise::Select, &[self, then, &otherwise.beside(then)?])
    }

    pub fn cast(&self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype() {
            return Ok(self.clone());
        }
        Self::apply(Elementwise::Cast(dtype), &[self])
    }

    pub fn stop_gradient(&self) -> Result<Self> {
        Self::apply(Elementwise::StopGradient, &[self])
    }
}
