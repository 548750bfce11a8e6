//! The ops that a GPU may round otherwise than the reference evaluator does, and by how much. Every
//! other op gives the reference's bits.

use croton_graph::{
    Array, DType, Node, Result,
    ops::{Elementwise, Op, Placed, UnaryOp},
};

#[derive(Clone, Copy)]
pub enum Tolerance {
    /// A sum in another order. Its error is relative to the sum of its terms' magnitudes.
    Sum,
}

impl Tolerance {
    pub fn of(node: &Node) -> Option<Self> {
        node.types
            .first()
            .map(|ty| ty.dtype)
            .filter(|dtype| dtype.is_float())?;
        let op = match &node.op {
            Op::Placed(Placed::PerShard(cut)) => &cut.op,
            op => op,
        };
        match op {
            Op::Matmul(_) | Op::Convolution(_) => Some(Self::Sum),
            _ => None,
        }
    }

    /// The first element of `own` that is too far from `exact`.
    pub fn first_excess(
        self,
        node: &Node,
        operands: &[&Array],
        own: &Array,
        exact: &Array,
    ) -> Result<Option<usize>> {
        // The gap above 1, and the smallest normal number.
        let (gap, smallest) = match exact.dtype() {
            DType::Float16 => (2f64.powi(-10), 2f64.powi(-14)),
            DType::BFloat16 => (2f64.powi(-7), f32::MIN_POSITIVE.into()),
            DType::Float32 => (f32::EPSILON.into(), f32::MIN_POSITIVE.into()),
            _ => (f64::EPSILON, f64::MIN_POSITIVE),
        };
        let (scales, gaps) = match self {
            Self::Sum => {
                let magnitude = |&operand: &&Array| match operand.dtype().is_float() {
                    true => Op::from(Elementwise::Unary(UnaryOp::Abs)).evaluate_one(&[operand]),
                    false => Ok(operand.clone()),
                };
                let magnitudes = operands.iter().map(magnitude).collect::<Result<Vec<_>>>()?;
                (node.op.evaluate_one(&Vec::from_iter(&magnitudes))?, 128.0)
            }
        };
        let [own, exact, scales] = [own, exact, &scales].map(Array::to_vec::<f64>);
        Ok((0..own.len()).find(|&at| {
            let (own, exact, scale) = (own[at], exact[at], scales[at].abs());
            let is_near = match (own.is_finite(), exact.is_finite(), self) {
                (true, true, _) => (own - exact).abs() <= gaps * gap * scale.max(smallest),
                // Whether a sum overflows, and which way, depends on its order.
                (false, _, Self::Sum) => !scale.is_finite(),
                _ => own == exact || own.is_nan() && exact.is_nan(),
            };
            !is_near
        }))
    }
}

#[cfg(test)]
mod tests {
    use croton_graph::{Expr, Graph};

    use super::*;

    #[test]
    fn a_product_may_lose_a_rounding_but_not_a_term_or_its_precision() -> Result<()> {
        let row = Array::new([1, 1000], vec![1.001f32; 1000]);
        let column = Array::new(
            [1000, 1],
            (0..1000)
                .map(|i| if i < 500 { 1f32 } else { -1.0 })
                .collect(),
        );
        let graph =
            Graph::new(&[Expr::constant(row.clone())?.matmul(&Expr::constant(column.clone())?)?])?;
        let node = &graph.nodes()[2];
        let excess = |own: f32| {
            let [own, exact] = [own, 0.0].map(|x| Array::new([1, 1], vec![x]));
            Tolerance::of(node)
                .unwrap()
                .first_excess(node, &[&row, &column], &own, &exact)
                .unwrap()
        };
        assert_eq!(
            [1e-4, 0.1, 1.001, f32::NAN].map(excess),
            [None, Some(0), Some(0), Some(0)]
        );
        Ok(())
    }
}
