//! What random cases cannot show: exact orders of summation, kinks, and refusals.

use std::slice;

use croton_graph::{
    Array, Complex128, DType, ErrorKind, Expr, Graph, Len, Result, TensorType,
    autodiff::gradients,
    ops::{BinaryOp, Cut, Indexing, Input, Op, Part, Pieces, ReduceOp, Source, Stride, UnaryOp},
    reference::{self, Alone, value_of},
};

use crate::{
    draw::{Domain, Draw, Placement},
    gradient::{Point, sum},
};

fn constant<T: croton_graph::Element>(shape: &[usize], elements: &[T]) -> Expr {
    Expr::constant(Array::new(shape, elements.to_vec())).unwrap()
}

fn float32s(shape: &[usize]) -> Array {
    let mut draw = Draw::new(shape.iter().sum::<usize>() as u64, Placement::Small);
    draw.smooth(&TensorType::fixed(DType::Float32, shape), &Domain::Any)
}

fn slope(at: &[f64], function: impl Fn(&Expr) -> Result<Expr>) -> Vec<f64> {
    let x = constant(&[at.len()], at);
    let gradient = gradients(&sum(&function(&x).unwrap()), slice::from_ref(&x))
        .unwrap()
        .remove(0);
    value_of(&gradient.unwrap()).unwrap().elements().to_vec()
}

pub fn inputs_are_checked_and_cut_by_row() {
    let rows = TensorType::new(DType::Int64, [Len::batch()]);
    let cuts =
        |input| Op::from(Source::Input(input, rows.clone())).cuts(&[], slice::from_ref(&rows));
    let by_row = [Cut {
        inputs: vec![],
        outputs: vec![Pieces::Along(0)],
    }];
    assert_eq!(cuts(Input::Column("x".into())), by_row);
    assert_eq!(cuts(Input::Row), by_row);
    assert_eq!(cuts(Input::Variable("w".into())), []);

    let part = Op::from(Source::Input(Input::Row, rows)).restricted(&Part {
        axis: 0,
        range: 3..5,
    });
    let graph = Graph::new(&[Expr::apply(part, &[]).unwrap()]).unwrap();
    let run = |given: &[Array]| reference::evaluate(&graph, given, &mut Alone);
    let given = [Array::vector(vec![3i64, 4])];
    assert_eq!(run(&given).unwrap(), given);
    assert_eq!(
        run(&[Array::vector(vec![3i64])]).unwrap_err().kind,
        ErrorKind::Shape
    );
    assert_eq!(run(&[]).unwrap_err().kind, ErrorKind::Value);
}

/// Leaves of `len` elements, added in the fixed tree.
fn tree_sum(elements: &[f32], len: usize, leaf: fn(&[f32]) -> f32) -> f32 {
    if elements.len() <= len {
        return leaf(elements);
    }
    let (left, right) = elements.split_at(elements.len().next_power_of_two() / 2);
    tree_sum(left, len, leaf) + tree_sum(right, len, leaf)
}

/// Folding in halves ends by adding the even elements' total to the odd ones'.
fn folded(elements: &[f32]) -> f32 {
    let part = |first| Vec::from_iter(elements.iter().copied().skip(first).step_by(2));
    match elements {
        [only] => *only,
        _ => folded(&part(0)) + folded(&part(1)),
    }
}

#[test]
fn sums_follow_the_documented_order() {
    for length in [1, 15, 17, 33, 768, 1024, 1025, 1543, 5600] {
        let x = float32s(&[length]);
        let elements = x.elements::<f32>();
        let summed = |shape: &[usize]| {
            let total = constant(shape, elements)
                .reduce(ReduceOp::Sum, &[0])
                .unwrap();
            value_of(&total).unwrap().elements::<f32>()[0]
        };
        let chain = |leaf: &[f32]| leaf.iter().fold(0.0, |sum, x| sum + x);
        assert_eq!(summed(&[length, 1]), tree_sum(elements, 32, chain));
        assert_eq!(summed(&[length]), tree_sum(elements, 1024, folded));
    }
}

#[test]
fn a_matrix_product_is_one_chain_of_fused_multiply_adds() {
    let (a, b) = (float32s(&[1, 700]), float32s(&[700, 2]));
    let pairs = a
        .elements::<f32>()
        .iter()
        .zip(b.elements::<f32>().iter().step_by(2));
    let chain = pairs.fold(0.0, |sum, (a, b)| a.mul_add(*b, sum));
    let product = Expr::constant(a)
        .unwrap()
        .matmul(&Expr::constant(b).unwrap())
        .unwrap();
    assert_eq!(value_of(&product).unwrap().elements::<f32>()[0], chain);
}

#[test]
fn sixteen_bit_floats_are_summed_in_float32() {
    let ones = constant(&[1, 3000], &[1.0; 3000])
        .cast(DType::Float16)
        .unwrap();
    let first = constant(&[3000], &[0i64; 3000]);
    let column = ones.permute(&[1, 0]).unwrap();
    let indexing = Indexing {
        batch_axes: 0,
        wraps: false,
    };
    for total in [
        ones.cumsum(1),
        ones.matmul(&column),
        column.scatter_add(&first, indexing, 1.into()),
    ] {
        assert_eq!(
            value_of(&total.unwrap()).unwrap().to_vec::<f64>().last(),
            Some(&3000.0)
        );
    }
}

#[test]
fn ties_share_a_gradient() {
    assert_eq!(
        slope(&[2.0, 1.0, 2.0], |x| x.reduce(ReduceOp::Max, &[0])),
        [0.5, 0.0, 0.5]
    );
    assert_eq!(
        slope(&[0.0, 1.0, 2.0], |x| x.binary(BinaryOp::Min, 1.0)),
        [1.0, 0.5, 0.0]
    );
    assert_eq!(slope(&[3.0], |x| x.binary(BinaryOp::Max, x)), [1.0]);
    assert_eq!(slope(&[-1.0, 0.0], |x| x.unary(UnaryOp::Abs)), [-1.0, 0.0]);
}

#[test]
fn a_gradient_passes_through_a_narrower_float() {
    assert_eq!(slope(&[1.1], |x| x.cast(DType::BFloat16)?.mul(3.0)), [3.0]);
}

#[test]
fn a_gradient_passes_through_complex_values() {
    let mut point = Point::default();
    let x = point.parameter(Array::vector(vec![0.7, -1.3]));
    let offset = constant(
        &[2],
        &[Complex128::new(0.5, 2.0), Complex128::new(-1.0, 0.25)],
    );
    let z = x
        .cast(DType::Complex128)
        .and_then(|z| z.mul(&offset)?.div(z.add(&offset)?))
        .unwrap();
    let real_part = z
        .reduce(ReduceOp::Prod, &[0])
        .and_then(|z| z.cast(DType::Float64))
        .unwrap();
    point.check_derivatives(&real_part, 2, &mut Draw::new(0, Placement::Small));
}

#[test]
fn powers_of_zero_have_finite_gradients() {
    assert_eq!(
        slope(&[0.0, -2.0], |x| x.binary(BinaryOp::Pow, 0.0)),
        [0.0, 0.0]
    );
    assert_eq!(
        slope(&[0.0, -2.0], |x| x.binary(BinaryOp::Pow, 1.0)),
        [1.0, 1.0]
    );
    assert_eq!(
        slope(&[0.0, -2.0], |x| x.binary(BinaryOp::Pow, 2.0)),
        [0.0, -4.0]
    );
    assert_eq!(
        slope(&[0.0, 2.0], |x| constant(&[2], &[0.0; 2])
            .binary(BinaryOp::Pow, x)),
        [0.0; 2]
    );
}

#[test]
fn a_product_with_zeros_has_two_right_derivatives() {
    for zeros in 0..=3 {
        let mut point = Point::default();
        let elements = (0..4).map(|i| if i < zeros { 0.0 } else { f64::from(i) - 1.5 });
        let x = point.parameter(Array::vector(elements.collect()));
        let product = x.reduce(ReduceOp::Prod, &[0]).unwrap();
        point.check_derivatives(&product, 2, &mut Draw::new(0, Placement::Small));
    }
}

#[test]
fn a_part_of_a_part_is_the_same_numbers() {
    let whole = TensorType::fixed(DType::Float32, &[9]);
    let stream = Array::scalar(7u64);
    for (op, inputs) in [
        (
            Source::Iota {
                start: 0,
                len: 9.into(),
            },
            vec![],
        ),
        (
            Source::Random {
                key: 1,
                whole,
                part: None,
            },
            vec![&stream],
        ),
    ] {
        let part = |op: &Op, range| op.restricted(&Part { axis: 0, range });
        let op = Op::from(op);
        let twice = part(&part(&op, 3..8), 1..3);
        assert_eq!(twice.evaluate(&inputs), part(&op, 4..6).evaluate(&inputs));
    }
}

#[test]
fn a_step_beyond_the_axis_takes_one_element() {
    let x = constant(&[3, 2], &[0u8, 1, 2, 3, 4, 5]);
    for step in [i64::MAX, i64::MIN] {
        let stride = Stride {
            axis: 0,
            start: 1.into(),
            step,
        };
        let row = x.slice(stride.clone(), 1.into()).unwrap();
        assert_eq!(value_of(&row).unwrap().elements::<u8>(), [2, 3]);
        let padded = row.pad(stride.clone(), 3.into()).unwrap();
        assert_eq!(
            value_of(&padded).unwrap().elements::<u8>(),
            [0, 0, 2, 3, 0, 0]
        );
        assert_eq!(
            x.slice(stride, 2.into()).unwrap_err().kind,
            ErrorKind::Index
        );
    }
}

#[test]
fn an_index_out_of_range_names_the_op_and_the_value() {
    let values = constant(&[3], &[1.0, 2.0, 3.0]);
    for (index, wraps) in [
        (3, true),
        (-4, true),
        (-1, false),
        (i64::MIN, true),
        (i64::MAX, true),
    ] {
        let (indices, indexing) = (
            constant(&[3], &[0, index, 0]),
            Indexing {
                batch_axes: 0,
                wraps,
            },
        );
        for lookup in [
            values.gather(&indices, indexing),
            values.scatter_add(&indices, indexing, 3.into()),
        ] {
            let lookup = lookup.unwrap();
            let refusal = value_of(&lookup).unwrap_err();
            assert_eq!(refusal.kind, ErrorKind::Index);
            assert!(
                refusal
                    .message
                    .starts_with(&format!("{}: index {index} ", lookup.op().name()))
            );
        }
    }
}

#[test]
fn shapes_that_do_not_fit_are_refused() {
    let zeros = |shape: &[usize]| constant(shape, &vec![0.0; shape.iter().product()]);
    let (x, lens) = (zeros(&[2, 3]), |shape: &[usize]| {
        Vec::from_iter(shape.iter().map(|&n| Len::from(n)))
    });
    let indices = constant(&[3], &[0i64; 3]);
    let indexing = |batch_axes| Indexing {
        batch_axes,
        wraps: true,
    };
    let rows = Expr::input(Input::Row, TensorType::new(DType::Int64, [Len::batch()])).unwrap();
    for (at, refused) in [
        x.add(zeros(&[3, 2])),
        rows.add(&indices),
        x.reshape(&lens(&[5])),
        x.reshape(&[Len::new(-2), Len::new(-3)]),
        x.permute(&[1, 1]),
        x.broadcast_to(&lens(&[4, 3])),
        x.broadcast_to(&lens(&[3])),
        x.flip(2),
        Expr::concat(&[&x, &zeros(&[3, 2])], 0),
        Expr::concat(&[&x, &zeros(&[2])], 1),
        x.reduce(ReduceOp::Sum, &[2]),
        zeros(&[0, 2]).reduce(ReduceOp::Max, &[0]),
        zeros(&[2, 0]).arg_extreme(true, 1),
        x.cumsum(2),
        x.matmul(&x),
        zeros(&[3]).matmul(&zeros(&[3])),
        x.gather(&indices, indexing(1)),
        x.gather(&indices, indexing(usize::MAX)),
        x.scatter_add(&indices, indexing(0), 4.into()),
    ]
    .into_iter()
    .enumerate()
    {
        assert_eq!(refused.unwrap_err().kind, ErrorKind::Shape, "case {at}");
    }
}
