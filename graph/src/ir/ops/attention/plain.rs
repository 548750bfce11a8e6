//! Attention by plain ops: its definition wherever it is not blocked, and that of its higher derivatives.

use super::{Attention, AttentionForm, Dropout};
use crate::{
    DType, Expr, Len, Result, Scalar,
    ops::{BinaryOp, CompareOp, Composite, Matmul, ReduceOp, UnaryOp},
};

/// Where a query sees a key, under a causal mask.
fn causal_mask(shape: &[Len]) -> Result<Expr> {
    let matrix = &shape[shape.len() - 2..];
    let query = Expr::iota(matrix[0].clone())?.unreduce(&[1], matrix)?;
    let key = Expr::iota(matrix[1].clone())?.broadcast_to(matrix)?;
    key.compare(CompareOp::Le, query)?.broadcast_to(shape)
}

/// The gradient by the scores of a softmax along the last axis.
fn softmax_gradient(weights: &Expr, arriving: &Expr) -> Result<Expr> {
    let last = [weights.rank() - 1];
    let means = arriving.mul(weights)?.reduce(ReduceOp::Sum, &last)?;
    weights.mul(arriving.sub(means.unreduce(&last, weights.shape())?)?)
}

impl Dropout {
    /// Zeros the weights that the seeds of their rows drop, and scales up the others.
    pub fn apply(self, weights: &Expr, seeds: &Expr) -> Result<Expr> {
        let shape = weights.shape();
        let keys = Expr::iota(shape[shape.len() - 1].clone())?.cast(DType::UInt32)?;
        let word = |like: &Expr, word: u32| Expr::full(like.ty(), Scalar::Unsigned(word.into()));
        let multiplier = word(&keys, Self::MULTIPLIER)?;
        let powers = multiplier.binary(BinaryOp::Pow, &keys)?.mul(&multiplier)?;
        let draws = seeds.broadcast_to(shape)?;
        let draws = draws.mul(powers.broadcast_to(shape)?)?;
        let is_kept = word(&draws, self.threshold())?.compare(CompareOp::Le, &draws)?;
        is_kept.select(weights.mul(self.kept_scale())?, 0.0)
    }
}

impl Attention {
    /// Masks scaled products, and takes their softmax. A query that sees no key gets zeros. For any
    /// other the two floors change no bit, since its highest score adds 1 to the total.
    pub fn weights(mut scores: Expr, mask: Option<&Expr>, is_causal: bool) -> Result<Expr> {
        let (shape, last) = (&scores.shape().to_vec(), [scores.rank() - 1]);
        if let Some(mask) = mask.map(|mask| mask.broadcast_to(shape)).transpose()? {
            scores = match mask.dtype() {
                DType::Bool => mask.select(scores, f64::NEG_INFINITY)?,
                _ => scores.add(mask)?,
            };
        }
        if is_causal {
            scores = causal_mask(shape)?.select(scores, f64::NEG_INFINITY)?;
        }
        if shape[last[0]].as_constant() == Some(0) {
            return Ok(scores);
        }
        let lowest = if scores.dtype() == DType::Float64 {
            f64::MIN
        } else {
            f32::MIN.into()
        };
        let at_least = |x: &Expr, op, floor: f64| {
            x.reduce(op, &last)?
                .binary(BinaryOp::Max, floor)?
                .unreduce(&last, shape)
        };
        let softmax = Composite::trace("safe_softmax", &[last[0] as i64], &[&scores], |x| {
            let powers = x[0]
                .sub(at_least(&x[0], ReduceOp::Max, lowest)?)?
                .unary(UnaryOp::Exp)?;
            Ok(vec![powers.div(at_least(&powers, ReduceOp::Sum, 1.0)?)?])
        })?;
        let softmax = softmax.with_gradient(&[&scores], |node| {
            Ok(vec![softmax_gradient(
                &node.outputs[0],
                &node.gradients[0],
            )?])
        })?;
        Expr::apply(softmax, &[&scores])
    }

    pub(super) fn define(self, inputs: &[Expr]) -> Result<Expr> {
        let (query, key, value) = (&inputs[0], &inputs[1], &inputs[2]);
        let (mask, seeds) = self.mask_and_seeds(inputs);
        let (stack, group) = (query.rank() - 2, Self::group(query.ty(), key.ty()));
        // The heads that share their keys are one tall matrix to a product.
        let joined = |x: &Expr| {
            let rows = [x.shape()[stack].clone(), group.into()].iter().product();
            x.reshape(&[&key.shape()[..stack], &[rows, x.shape()[stack + 1].clone()]].concat())
        };
        let product = |a: &Expr, transpose_a, b: &Expr, transpose_b| {
            let op = Matmul {
                transpose_a,
                transpose_b,
                precision: self.precision,
            };
            match (group, transpose_a) {
                (1, _) => a.matmul_with(b, op),
                (_, true) => joined(a)?.matmul_with(&joined(b)?, op),
                (_, false) => {
                    let tall = joined(a)?.matmul_with(b, op)?;
                    tall.reshape(&[&a.shape()[..=stack], &tall.shape()[stack + 1..]].concat())
                }
            }
        };
        let dropped = |x: &Expr| match self.dropout.zip(seeds) {
            Some((dropout, seeds)) => dropout.apply(x, seeds),
            None => Ok(x.clone()),
        };
        let products = product(query, false, key, true)?;
        let scale = Expr::full(products.ty(), Scalar::Float(self.scale()))?;
        let weights = Self::weights(products.mul(&scale)?, mask, self.is_causal)?;
        match self.form {
            AttentionForm::Result => return product(&dropped(&weights)?, false, value, false),
            AttentionForm::Value => return product(&dropped(&weights)?, true, &inputs[3], false),
            _ => {}
        }
        let arriving = dropped(&product(&inputs[3], false, value, true)?)?;
        let mut gradient = softmax_gradient(&weights, &arriving)?;
        if self.is_causal {
            gradient = causal_mask(weights.shape())?.select(gradient, 0.0)?;
        }
        if let Some(mask) = mask.filter(|mask| mask.dtype() == DType::Bool) {
            gradient = mask.select(gradient, 0.0)?;
        }
        match self.form {
            AttentionForm::Query => product(&gradient.mul(scale)?, false, key, false),
            AttentionForm::Key => product(&gradient.mul(scale)?, true, query, false),
            _ => Ok(gradient),
        }
    }
}
