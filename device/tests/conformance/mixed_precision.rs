//! Layers after the mixed-precision pass: their bits, and what a GPU stores between their products.

use croton_device::{DeviceKind, Linker, list_kernels};
use croton_graph::{
    Array, DType, Expr, Graph, Len, Result, Symbol, TensorType, autodiff,
    ops::{Input, Movement, Precision, ReduceOp, UnaryOp, Window},
    plan::{mixed_precision, simplify},
};
use croton_job::{Term, functions, model::Model};

use crate::{
    case::{Case, executors, lengths},
    functions::call,
    random::Random,
};

/// The gradients of what `loss` makes of `rows` examples of this shape, by each trainable variable.
fn step(
    rows: usize,
    shape: &[usize],
    loss: impl Fn(&mut Model, &Expr) -> Result<Expr>,
) -> Result<Case> {
    let shape = [vec![Len::batch()], lengths(shape)].concat();
    let x = Expr::input(Input::Parameter(0), TensorType::new(DType::Float32, shape))?;
    let loss = loss(&mut Model::default(), &x)?;
    let loss = loss.reduce(ReduceOp::Sum, &Vec::from_iter(0..loss.rank()))?;
    let history = Expr::history(std::slice::from_ref(&loss)).into_iter();
    let variables = history.filter(|node| {
        matches!(node.op.as_input(), Some(Input::Variable(name)) if !name.contains("running"))
    });
    let variables = Vec::from_iter(variables.flat_map(Expr::outputs_of));
    let gradients = autodiff::gradients_or_zeros(&loss, &variables)?;
    let graph = Graph::new(&[vec![loss], gradients].concat())?.with_precision(Precision::BFloat16);
    let graph = mixed_precision(simplify(&graph)?)?;
    let graph = graph.bind(&|symbol| (*symbol == Symbol::Batch).then(|| rows.into()))?;
    Ok(Case::of(graph, &mut Random::new(13)))
}

/// Checks the bits, and that a GPU's maps and reductions move no float32s of an activation's size.
#[track_caller]
fn check(case: &Case, activation: usize) {
    case.check(&mut executors(Linker::Fast));
    let kernels = list_kernels(DeviceKind::Cuda, &case.graph(), &[]).unwrap();
    let mut large = kernels.iter().map(|kernel| &kernel.cost).filter(|cost| {
        cost.flops == 0 && cost.bytes >= 4 * activation as u64 && !cost.title.starts_with("gather")
    });
    let titles = Vec::from_iter(kernels.iter().map(|kernel| &kernel.cost.title));
    let is_narrow = |title: &str| title.contains("bfloat16") && !title.contains("float32");
    assert!(large.clone().count() > 0, "{titles:#?}");
    assert!(large.all(|cost| is_narrow(&cost.title)), "{titles:#?}");
}

#[test]
fn a_residual_block_with_a_norm() -> Result<()> {
    let case = step(1100, &[8], |model, x| {
        let h = functions::linear(model, "in", x, 136, true)?;
        let a = functions::layer_norm(model, "norm", &h, None, 1e-5, true)?;
        let a = functions::gelu_tanh(&functions::linear(model, "up", &a, 8, true)?)?;
        let h = h.add(functions::linear(model, "down", &a, 136, true)?)?;
        functions::linear(model, "out", &h, 1, false)?.unary(UnaryOp::Sin)
    })?;
    check(&case, 1100 * 136);
    Ok(())
}

#[test]
fn a_cross_entropy_over_an_odd_number_of_classes() -> Result<()> {
    for classes in [1003, 17_001] {
        let case = step(128, &[2], |model, x| {
            let labels = Expr::iota(Len::batch())?.mul(7.0)?;
            let logits = functions::linear(model, "head", x, classes, false)?;
            call("cross_entropy", &[logits, labels])
        })?;
        check(&case, 128 * classes);
        let kernels = list_kernels(DeviceKind::Cuda, &case.graph(), &[])?;
        let over_logits = kernels.iter().filter(|kernel| {
            let (cost, is_gather) = (&kernel.cost, kernel.name.starts_with("gather"));
            cost.flops == 0 && cost.bytes >= 2 * 128 * classes as u64 && !is_gather
        });
        assert_eq!(
            over_logits.count(),
            1,
            "the loss and its gradient share a kernel"
        );
    }
    Ok(())
}

#[test]
fn batch_norm_and_pooling_between_convolutions() -> Result<()> {
    let convolve = |x: &Expr, name: &str, filters: usize| {
        let shape = [filters.into(), x.shape()[1].clone(), 1.into(), 1.into()];
        let weight = Expr::input(
            Input::Variable(name.into()),
            TensorType::new(DType::Float32, shape),
        )?;
        x.convolve(&weight, Window::dense([1, 1]), 1)
    };
    let case = step(9, &[1, 21, 22], |model, x| {
        let training = Term::Bool(true);
        let h = functions::batch_norm(
            model,
            "norm",
            &convolve(x, "stem", 16)?,
            1e-5,
            0.1,
            Some(&training),
        )?;
        let h = functions::relu(&h)?.window_max(Window {
            stride: [2; 2],
            padding: [[1; 2]; 2],
            ..Window::dense([3, 3])
        })?;
        convolve(&h, "head", 1)?.unary(UnaryOp::Sin)
    })?;
    case.check(&mut executors(Linker::Fast));
    let kernels = list_kernels(DeviceKind::Cuda, &case.graph(), &[])?;
    let over_features = kernels.iter().filter(|kernel| {
        kernel.name.starts_with("reduce_columns") && kernel.cost.bytes >= 2 * 9 * 16 * 21 * 22
    });
    assert_eq!(
        over_features.count(),
        2,
        "one for the moments, and one for their gradient"
    );
    Ok(())
}

#[test]
fn a_rotary_embedding() -> Result<()> {
    let case = step(600, &[4], |model, x| {
        let q = functions::linear(model, "q", x, 64, false)?;
        let half = |at: usize| Expr::apply(Movement::part(1, at..at + 32), &[&q]);
        let turned = Expr::apply(
            Movement::Concat { axis: 1 },
            &[&half(32)?.unary(UnaryOp::Neg)?, &half(0)?],
        )?;
        let angles = Expr::constant(Array::vector((0..64).map(|at| at as f32 / 8.0).collect()))?;
        let table = |op| angles.unary(op)?.broadcast_to(q.shape());
        let q = q
            .mul(table(UnaryOp::Cos)?)?
            .add(turned.mul(table(UnaryOp::Sin)?)?)?;
        functions::linear(model, "out", &q, 1, false)?.unary(UnaryOp::Sin)
    })?;
    check(&case, 600 * 64);
    Ok(())
}
