//! Where the mixed-precision pass rounds, seen in the values.

use croton_graph::{
    Array, DType, Expr, Graph, Len, Result, Symbol, TensorType, autodiff, bf16,
    ops::{Input, Precision, ReduceOp},
    plan::{mixed_precision, simplify},
    reference,
};

/// With its square, it needs more bits than bfloat16 has, though it has none too many itself.
const X: f32 = 1.0 + 1.0 / 128.0;

fn rounded(x: f32) -> f32 {
    bf16::from_f32(x).to_f32()
}

/// The first element of each output, where the batch is one row `[X]` and the weight is `[[X]]`.
fn run(
    precision: Precision,
    model: impl Fn(&Expr, &Expr) -> Result<Vec<Expr>>,
) -> Result<Vec<f32>> {
    let matrix = |index, rows: Len| {
        Expr::input(
            Input::Parameter(index),
            TensorType::new(DType::Float32, [rows, Len::new(1)]),
        )
    };
    let outputs = model(&matrix(0, Len::batch())?, &matrix(1, Len::new(1))?)?;
    let graph = mixed_precision(simplify(&Graph::new(&outputs)?.with_precision(precision))?)?;
    let graph = graph.bind(&|symbol| (*symbol == Symbol::Batch).then(|| Len::new(1)))?;
    let inputs = vec![Array::new([1, 1], vec![X]); graph.inputs().count()];
    let outputs = reference::evaluate(&graph, &inputs, &mut reference::Alone)?;
    Ok(outputs.iter().map(|own| own.elements::<f32>()[0]).collect())
}

#[test]
fn a_product_is_rounded_after_its_bias_unless_it_sums_over_the_batch() -> Result<()> {
    let model = |x: &Expr, w: &Expr| {
        Ok(vec![
            x.matmul(w)?.sub(1.01)?,
            x.permute(&[1, 0])?.matmul(x)?,
        ])
    };
    assert_eq!(
        run(Precision::BFloat16, model)?,
        [rounded(X * X - 1.01), X * X]
    );
    assert_eq!(run(Precision::Tf32, model)?, [X * X - 1.01, X * X]);
    Ok(())
}

#[test]
fn a_sum_with_data_keeps_its_bits_and_one_with_an_activation_is_rounded_once() -> Result<()> {
    let with_data = run(Precision::BFloat16, |x, w| {
        Ok(vec![x.matmul(w)?.add(x.mul(0.1)?)?])
    })?;
    assert_eq!(with_data, [rounded(X * X) + X * 0.1]);
    let residual = run(Precision::BFloat16, |x, w| {
        let h = x.matmul(w)?;
        Ok(vec![h.matmul(w)?.sub(&h)?])
    })?;
    let h = rounded(X * X);
    assert_eq!(residual, [rounded(h * X - h)]);
    Ok(())
}

#[test]
fn a_sum_shares_a_factor_and_other_readers_do_not() -> Result<()> {
    let beside_a_product = |reader: fn(&Expr) -> Result<Expr>| {
        let outputs = run(Precision::BFloat16, |x, w| {
            let a = x.matmul(w)?.mul(0.1)?;
            Ok(vec![reader(&a)?, a.matmul(w)?])
        });
        outputs.map(|outputs| outputs[0])
    };
    let a = rounded(X * X) * 0.1;
    assert_eq!(
        beside_a_product(|a| a.reduce(ReduceOp::Sum, &[0]))?,
        rounded(a)
    );
    assert_eq!(beside_a_product(|a| a.reduce(ReduceOp::Max, &[0]))?, a);
    Ok(())
}

#[test]
fn a_maximum_that_is_a_factor_still_finds_its_element() -> Result<()> {
    let gradient = run(Precision::BFloat16, |x, w| {
        let a = x.matmul(w)?.mul(0.1)?;
        let largest = a.reduce(ReduceOp::Max, &[1])?.reshape(a.shape())?;
        let loss = largest.matmul(w)?.reduce(ReduceOp::Sum, &[0, 1])?;
        autodiff::gradients_or_zeros(&loss, &[a])
    })?;
    assert_eq!(gradient, [X]);
    Ok(())
}
