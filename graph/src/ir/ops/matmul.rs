//! The matrix product. Each output adds up its terms in index order, as its [`Precision`] says.

use serde::{Deserialize, Serialize};

use super::{Backward, Cut, Movement, Op, Precision, ReduceOp, Rules, operands, shapes_agree};
use crate::{
    Array, Element, Expr, Kind, Len, Result, TensorType, ensure, show_shape, with_element,
};

/// `[batch…, m, k]` times `[batch…, k, n]`. A transposed input has its last two axes swapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Matmul {
    pub transpose_a: bool,
    pub transpose_b: bool,
    #[serde(default, skip_serializing_if = "Precision::is_full")]
    pub precision: Precision,
}

/// The order that swaps the last two axes.
pub fn swapped(rank: usize) -> Vec<usize> {
    (0..rank - 2).chain([rank - 1, rank - 2]).collect()
}

impl Matmul {
    pub const fn new(transpose_a: bool, transpose_b: bool) -> Self {
        Self {
            transpose_a,
            transpose_b,
            precision: Precision::Float32,
        }
    }

    /// The axes that hold `m` and `k` in the first input, and `k` and `n` in the second.
    pub fn axes(self, rank: usize) -> [usize; 4] {
        let (a, b) = (usize::from(self.transpose_a), usize::from(self.transpose_b));
        [rank - 2 + a, rank - 1 - a, rank - 2 + b, rank - 1 - b]
    }

    fn multiply<T: Element>(self, inputs: &[&Array], shape: Vec<usize>) -> Result<Array> {
        let rank = shape.len();
        let upright = |input: Array, transposed: bool| match transposed {
            true => Op::from(Movement::Permute(swapped(rank))).evaluate_one(&[&input]),
            false => Ok(input),
        };
        let [a, b] = [0, 1].map(|input| self.precision.rounded(inputs[input]));
        let (a, b) = (
            upright(a, self.transpose_a)?,
            upright(b, !self.transpose_b)?,
        );
        let (m, k, n) = (shape[rank - 2], a.shape()[rank - 1], shape[rank - 1]);
        let (rows, columns) = (a.elements::<T>(), b.elements::<T>());
        let element = |at: usize| {
            let (row, column) = (at / n, at / (m * n) * n + at % n);
            self.precision
                .dot(&rows[row * k..][..k], &columns[column * k..][..k])
        };
        let product = (0..shape.iter().product()).map(element).collect();
        Ok(Array::new(shape, product))
    }
}

impl Rules for Matmul {
    fn name(&self) -> &str {
        "matmul"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        let [a, b] = operands("matmul", inputs)?;
        let (dtype, rank) = (a.dtype, a.rank());
        ensure!(
            dtype == b.dtype,
            DType,
            "matmul needs one dtype, but got {a} and {b}"
        );
        let real = !matches!(dtype.kind(), Kind::Bool | Kind::Complex) && dtype == dtype.for_sums();
        ensure!(
            real,
            DType,
            "matmul is not defined on {dtype}; cast it first"
        );
        let stacked = rank >= 2
            && b.rank() == rank
            && shapes_agree(&a.shape[..rank - 2], &b.shape[..rank - 2]);
        ensure!(
            stacked,
            Shape,
            "matmul needs equal stacks of matrices, but got {a} and {b}"
        );
        let [m, k_of_a, k_of_b, n] = self.axes(rank);
        let stack_of = |rows: &Len, columns: &Len| {
            [&a.shape[..rank - 2], &[rows.clone(), columns.clone()]].concat()
        };
        ensure!(
            a.shape[k_of_a].may_equal(&b.shape[k_of_b]),
            Shape,
            "matmul needs the inner lengths to agree, but got {} and {}",
            show_shape(&stack_of(&a.shape[m], &a.shape[k_of_a])),
            show_shape(&stack_of(&b.shape[k_of_b], &b.shape[n]))
        );
        Ok(vec![TensorType::new(
            dtype,
            stack_of(&a.shape[m], &b.shape[n]),
        )])
    }

    /// Each gradient comes out in its input's layout, so that no transpose follows it.
    fn gradient(&self, node: &Backward<'_>, input: usize) -> Result<Option<Expr>> {
        let (a, b, g) = (&node.inputs[0], &node.inputs[1], &node.gradients[0]);
        let (left, transpose_a, right, transpose_b) =
            match (input, self.transpose_a, self.transpose_b) {
                (0, false, b_transposed) => (g, false, b, !b_transposed),
                (0, true, b_transposed) => (b, b_transposed, g, true),
                (_, a_transposed, false) => (a, !a_transposed, g, false),
                (_, a_transposed, true) => (g, true, a, a_transposed),
            };
        Expr::apply(
            Self {
                transpose_a,
                transpose_b,
                ..*self
            },
            &[left, right],
        )
        .map(Some)
    }

    fn cuts(&self, inputs: &[&TensorType], _: &[TensorType]) -> Vec<Cut> {
        let rank = inputs[0].rank();
        let [m, k_of_a, k_of_b, n] = self.axes(rank);
        let stacks = (0..rank - 2).map(|axis| Cut::along([Some(axis); 2], axis));
        let matrices = [
            Cut::along([Some(m), None], rank - 2),
            Cut::along([None, Some(n)], rank - 1),
            Cut::partial([Some(k_of_a), Some(k_of_b)], ReduceOp::Sum),
        ];
        stacks.chain(matrices).collect()
    }

    fn evaluate(&self, inputs: &[&Array], outputs: &[TensorType]) -> Result<Vec<Array>> {
        let shape = outputs[0].fixed_shape()?;
        Ok(vec![
            with_element!(inputs[0].dtype(), T => self.multiply::<T>(inputs, shape))?,
        ])
    }

    fn lengths_mut(&mut self) -> Vec<&mut Len> {
        Vec::new()
    }
}

impl Expr {
    /// The product of two equal stacks of matrices. 16-bit floats are summed in float32.
    ///
    /// It keeps any transpose of its inputs as a node of its own, so that `grad` can be taken with
    /// respect to one; the planner folds those in.
    pub fn matmul(&self, other: &Self) -> Result<Self> {
        self.matmul_with(other, Matmul::new(false, false))
    }

    pub fn matmul_with(&self, other: &Self, op: Matmul) -> Result<Self> {
        let wide = |matrix: &Self| matrix.cast(matrix.dtype().for_sums());
        Self::apply(op, &[&wide(self)?, &wide(other)?])?.cast(self.dtype())
    }
}
