//! Scaled dot-product attention, and its gradients. In bfloat16 it is defined block by block, as a
//! kernel computes it, and otherwise by plain ops.

mod blocked;
mod dropout;
mod plain;

use std::sync::Arc;

pub use blocked::BlockedSoftmax;
pub use dropout::Dropout;
use serde::{Deserialize, Serialize};

use super::{Backward, Composite, Cut, Precision, Rules, composite::parameters, shapes_agree};
use crate::{Array, DType, Expr, Graph, Len, Result, TensorType, ensure};

/// Takes a query `[stack…, L, E]`, a key `[stack…, S, E]` and a value `[stack…, S, V]`; then, for a
/// gradient, that of the result `[stack…, L, V]`; then any mask `[stack…, L, S]`; and then, with
/// dropout, uint32 seeds `[stack…, L, 1]`. A mask holds bools that say which keys each query sees, or
/// floats that are added to the scores. The last axis of the stack may be several times shorter in the
/// key and the value, and a group of neighbouring heads then shares each of those.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Attention {
    pub form: AttentionForm,
    /// Whether query `i` sees only keys up to `i`.
    pub is_causal: bool,
    /// Those of the float64 that the products are multiplied by, once it is cast to their dtype.
    pub scale_bits: u64,
    pub dropout: Option<Dropout>,
    pub precision: Precision,
}

/// The result, or the gradient by one input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AttentionForm {
    Result,
    Query,
    Key,
    Value,
    Mask,
}

impl AttentionForm {
    const GRADIENTS: [Self; 4] = [Self::Query, Self::Key, Self::Value, Self::Mask];

    /// Among the inputs of [`Self::Result`], the one that this is the gradient by.
    pub fn differentiated_input(self) -> Option<usize> {
        Self::GRADIENTS.iter().position(|&form| form == self)
    }

    pub fn inputs_before_mask(self) -> usize {
        if self == Self::Result { 3 } else { 4 }
    }
}

impl Attention {
    pub fn scale(self) -> f64 {
        f64::from_bits(self.scale_bits)
    }

    pub fn mask_and_seeds<T>(self, inputs: &[T]) -> (Option<&T>, Option<&T>) {
        let mut rest = inputs.iter().skip(self.form.inputs_before_mask());
        let seeds = self.dropout.and_then(|_| rest.next_back());
        (rest.next(), seeds)
    }

    /// How many of a query's heads share each of a key's.
    pub fn group(query: &TensorType, key: &TensorType) -> usize {
        let heads = |ty: &TensorType| ty.shape[ty.rank().checked_sub(3)?].fixed().ok();
        match (heads(query), heads(key)) {
            (Some(all @ 1..), Some(shared)) if all.is_multiple_of(shared) => all / shared,
            _ => 1,
        }
    }

    /// Whether [`BlockedSoftmax`] defines it, for inputs that [`super::Op::infer`] has accepted.
    pub fn is_blocked(self, inputs: &[&TensorType]) -> bool {
        let fits = |ty: &&TensorType| {
            let width = ty.shape[ty.rank() - 1].fixed();
            width.is_ok_and(|width| (1..=BlockedSoftmax::WIDEST).contains(&width))
        };
        self.precision.of(inputs[0].dtype) == Precision::BFloat16
            && BlockedSoftmax::SCALES.contains(&self.scale())
            && inputs[..3].iter().all(fits)
    }

    /// Its plain ops, on parameters of these types, which [`super::Op::infer`] has accepted.
    pub fn definition(self, inputs: &[&TensorType]) -> Result<Graph> {
        // With no -0 in it, a kernel may leave out the terms that a causal mask makes zero.
        Graph::new(&[self
            .define(&parameters(inputs.iter().copied())?)?
            .add(0.0)?])
    }

    pub(super) fn composite(self, inputs: &[&TensorType]) -> Result<Composite> {
        let (name, body) = (self.name().into(), Arc::new(self.definition(inputs)?));
        Ok(Composite {
            name,
            attributes: Vec::new(),
            body,
            gradient: None,
        })
    }
}

impl Rules for Attention {
    fn name(&self) -> &str {
        "scaled_dot_product_attention"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        let (fixed, count) = (self.form.inputs_before_mask(), inputs.len());
        let least = fixed + usize::from(self.dropout.is_some());
        let is_complete = count == least + 1 || count == least && self.form != AttentionForm::Mask;
        ensure!(
            is_complete,
            Value,
            "attention takes {least} inputs and a mask, but got {count}"
        );
        self.dropout.map(Dropout::check).transpose()?;
        let (query, key, value) = (inputs[0], inputs[1], inputs[2]);
        let (dtype, rank) = (query.dtype, query.rank());
        let is_summable = matches!(dtype, DType::Float32 | DType::Float64);
        ensure!(
            is_summable,
            DType,
            "attention is not defined on {dtype}; cast it first"
        );
        for (at, other) in inputs.iter().enumerate() {
            let may_choose = at == fixed && self.form != AttentionForm::Mask;
            let agree = match self.dropout {
                Some(_) if at == count - 1 => other.dtype == DType::UInt32,
                _ => other.dtype == dtype || may_choose && other.dtype == DType::Bool,
            };
            ensure!(
                agree,
                DType,
                "attention needs one dtype, but got {query} and {other}"
            );
            let agree = rank >= 2 && other.rank() == rank;
            ensure!(
                agree,
                Shape,
                "attention needs stacks of matrices, but got {query} and {other}"
            );
        }
        let (stack, [queries, width]) = (
            &query.shape[..rank - 2],
            [2, 1].map(|i| &query.shape[rank - i]),
        );
        let (keys, value_width) = (&key.shape[rank - 2], &value.shape[rank - 1]);
        let matrices =
            |rows: &Len, columns: &Len| [stack, &[rows.clone(), columns.clone()]].concat();
        let (result, scores) = (matrices(queries, value_width), matrices(queries, keys));
        let shared = |columns: &Len| {
            let mut shape = matrices(keys, columns);
            if Self::group(query, key) > 1 {
                shape[rank - 3] = key.shape[rank - 3].clone();
            }
            shape
        };
        let mut shapes = vec![
            query.shape.clone(),
            shared(width),
            shared(value_width),
            result.clone(),
        ];
        shapes.truncate(fixed);
        shapes.extend((count > least).then_some(scores));
        shapes.push(matrices(queries, &Len::new(1)));
        for (input, shape) in inputs.iter().zip(&shapes) {
            let (agree, shape) = (shapes_agree(&input.shape, shape), crate::show_shape(shape));
            ensure!(
                agree,
                Shape,
                "attention with a query {query} needs {shape}, but got {input}"
            );
        }
        Ok(vec![match self.form {
            AttentionForm::Result => TensorType::new(dtype, result),
            AttentionForm::Query => query.clone(),
            AttentionForm::Key => key.clone(),
            AttentionForm::Value => value.clone(),
            AttentionForm::Mask => inputs[fixed].clone(),
        }])
    }

    /// That of the result. A gradient's own is that of its plain ops.
    fn gradient(&self, node: &Backward<'_>, input: usize) -> Result<Option<Expr>> {
        let (factors, rest) = node.inputs.split_at(3);
        let inputs = Vec::from_iter(factors.iter().chain(node.gradients).chain(rest));
        Expr::apply(
            Self {
                form: AttentionForm::GRADIENTS[input],
                ..*self
            },
            &inputs,
        )
        .map(Some)
    }

    fn cuts(&self, inputs: &[&TensorType], _: &[TensorType]) -> Vec<Cut> {
        let along = |axis: usize| Cut::along(vec![Some(axis); inputs.len()], axis);
        (0..inputs[0].rank() - 2).map(along).collect()
    }

    fn evaluate(&self, inputs: &[&Array], outputs: &[TensorType]) -> Result<Vec<Array>> {
        let types = Vec::from_iter(inputs.iter().map(|input| input.ty()));
        let types = Vec::from_iter(&types);
        if self.is_blocked(&types) {
            let elements = blocked::evaluate(*self, inputs)?;
            return Ok(vec![Array::new(outputs[0].fixed_shape()?, elements)]);
        }
        self.composite(&types)?.evaluate(inputs, outputs)
    }

    fn lengths_mut(&mut self) -> Vec<&mut Len> {
        Vec::new()
    }
}
