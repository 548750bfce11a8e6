//! Loops, against their bodies written out, and against finite differences.

use std::collections::HashSet;

use croton_graph::{
    Array, DType, Expr, Graph, Len, Result, TensorType, autodiff,
    ops::{Input, Loop, Op, ReduceOp, Stride, UnaryOp},
    plan::simplify,
    reference::{self, Alone},
};

use crate::{
    draw::{Domain, Draw, Placement},
    gradient::{Point, sum},
};

/// A state, a cache with a slot for each iteration, and a counter.
fn body(carries: &[Expr], x: &Expr, w: &Expr) -> Result<(Vec<Expr>, Expr)> {
    let [h, cache, count] = [0, 1, 2].map(|at| &carries[at]);
    let next = h.matmul(w)?.add(x)?.mul(h.matmul(&w.permute(&[1, 0])?)?)?;
    let next = next.unary(UnaryOp::Tanh)?;
    let column = next.reduce(ReduceOp::Sum, &[1])?;
    let column = column.reshape(&[h.shape()[0].clone(), Len::new(1)])?;
    let cache = cache.dynamic_update(1, &column, count)?;
    let y = cache.mul(&cache)?.reduce(ReduceOp::Sum, &[0])?;
    Ok((vec![next, cache, count.add(1.0)?], y))
}

fn looped(firsts: &[Expr], xs: &Expr, w: &Expr, reverse: bool) -> Result<Vec<Expr>> {
    let mut steps = Loop::new(xs.shape()[0].clone(), reverse)?;
    let carries = firsts.iter().map(|first| steps.carry(first));
    let carries = carries.collect::<Result<Vec<_>>>()?;
    let (next, y) = body(&carries, &steps.slice(xs)?, w)?;
    steps.finish(&next, &[y])
}

fn unrolled(firsts: &[Expr], xs: &Expr, w: &Expr, reverse: bool) -> Result<Vec<Expr>> {
    let (mut carries, length) = (firsts.to_vec(), xs.shape()[0].fixed()?);
    let width = firsts[1].shape()[1].clone();
    let zeros = Array::new(
        [length, width.fixed()?],
        vec![0f64; length * width.fixed()?],
    );
    let mut ys = Expr::constant(zeros)?;
    for step in 0..length {
        let start = Len::from(if reverse { length - 1 - step } else { step });
        let (axis, step) = (0, 1);
        let at = Stride { axis, start, step };
        let x = xs
            .slice(at.clone(), Len::new(1))?
            .reshape(&xs.shape()[1..])?;
        let y;
        (carries, y) = body(&carries, &x, w)?;
        ys = ys.add(
            y.reshape(&[Len::new(1), width.clone()])?
                .pad(at, length.into())?,
        )?;
    }
    carries.push(ys);
    Ok(carries)
}

fn counter() -> Expr {
    Expr::constant(Array::scalar(0i64)).unwrap()
}

fn squares(results: &[Expr]) -> Expr {
    let floats = results.iter().filter(|y| y.dtype().is_float());
    let terms = floats.map(|y| sum(&y.mul(y).unwrap()));
    terms.reduce(|a, b| a.add(b).unwrap()).unwrap()
}

pub fn loops_equal_their_unrolled_bodies() {
    for (length, reverse) in [(0, false), (1, true), (3, false), (4, true)] {
        let (mut draw, mut point) = (Draw::new(length as u64, Placement::Small), Point::default());
        let [h, cache, xs, w] = [&[2, 3][..], &[2, 4], &[length, 2, 3], &[3, 3]].map(|shape| {
            point.parameter(draw.smooth(&TensorType::fixed(DType::Float64, shape), &Domain::Any))
        });
        let firsts = [h, cache, counter()];
        let found = looped(&firsts, &xs, &w, reverse).unwrap();
        let expected = unrolled(&firsts, &xs, &w, reverse).unwrap();
        assert_eq!(found.len(), expected.len());
        for (found, expected) in found.iter().zip(&expected) {
            assert_eq!(point.evaluate(found), point.evaluate(expected));
        }
        point.check_derivatives(&squares(&found).mul(0.01).unwrap(), 2, &mut draw);
    }
}

#[test]
fn a_loop_and_its_gradient_keep_their_size_and_are_cut_by_row() -> Result<()> {
    let graph_of = |length: i64| {
        let (rows, [length, width]) = (Len::batch(), [length, 3].map(Len::new));
        let shapes = [
            vec![rows.clone(), width.clone()],
            vec![rows.clone(), length.clone()],
            vec![length, rows, width.clone()],
            vec![width; 2],
        ];
        let input = |at: usize| {
            let ty = TensorType::new(DType::Float64, shapes[at].clone());
            Expr::input(Input::Parameter(at), ty).unwrap()
        };
        let [h, cache, xs, w] = [0, 1, 2, 3].map(input);
        let loss = squares(&looped(&[h.clone(), cache, counter()], &xs, &w, false)?);
        let gradients = autodiff::gradients_or_zeros(&loss, &[h, xs, w])?;
        simplify(&Graph::new(&[vec![loss], gradients].concat())?)
    };
    let graph = graph_of(1000)?;
    assert_eq!(graph.nodes().len(), graph_of(5)?.nodes().len());
    let loops = graph
        .nodes()
        .iter()
        .filter(|node| matches!(node.op, Op::Scan(_)));
    let with_rows =
        Vec::from_iter(loops.filter(|node| node.types.iter().any(TensorType::has_rows)));
    assert_eq!(
        with_rows.len(),
        2,
        "one forward and one backward, in\n{graph}"
    );
    for node in with_rows {
        assert_eq!(node.op.cuts(&graph.input_types(node), &node.types).len(), 1);
    }
    Ok(())
}

#[test]
fn draws_in_a_body_differ_in_each_iteration_of_each_loop() -> Result<()> {
    let draw = || Expr::uniform(1, TensorType::fixed(DType::Float64, &[]));
    let before = draw()?;
    let outer = Loop::new(Len::new(5), false)?;
    let inner = Loop::new(Len::new(5), false)?;
    let stacks = inner.finish(&[], &[draw()?, before])?;
    let graph = Graph::new(&outer.finish(&[], &stacks)?)?;
    let streams = vec![Array::scalar(3u64); graph.inputs().count()];
    let distinct = |array: &Array| {
        HashSet::<_>::from_iter(array.elements::<f64>().iter().map(|x| x.to_bits())).len()
    };
    let stacks = reference::evaluate(&graph, &streams, &mut Alone)?;
    assert_eq!([distinct(&stacks[0]), distinct(&stacks[1])], [25, 1]);
    Ok(())
}
