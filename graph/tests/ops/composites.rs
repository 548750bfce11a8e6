//! Composites, and graphs of many nodes.

use std::{slice, thread};

use croton_graph::{
    Array, DType, Expr, Graph,
    autodiff::gradients,
    math,
    ops::{Composite, UnaryOp},
};

use crate::{
    draw::{Draw, Placement},
    gradient::{Point, sum},
};

fn apply(inputs: &[&Expr], body: impl FnOnce(&[Expr]) -> Vec<Expr>) -> Vec<Expr> {
    let op = Composite::trace("test", &[], inputs, |x| Ok(body(x))).unwrap();
    Expr::apply_all(op, inputs).unwrap()
}

fn gradient(loss: &Expr, x: &Expr) -> Option<Expr> {
    gradients(loss, slice::from_ref(x)).unwrap().remove(0)
}

#[test]
fn composites_nest_and_take_one_value_twice() {
    let mut point = Point::default();
    let x = point.parameter(Array::vector(vec![0.7, -1.3]));
    let outer = apply(&[&x, &x], |outer| {
        let inner = apply(&[&outer[1], &outer[0]], |inner| {
            let sine = inner[0].unary(UnaryOp::Sin).unwrap();
            vec![sine.mul(&inner[1]).unwrap(), sine.clone(), sine]
        });
        vec![inner[0].mul(&inner[2]).unwrap(), inner[1].clone()]
    });
    let expected = [0.7f64, -1.3].map(|x| math::sin(x) * x * math::sin(x));
    assert_eq!(point.evaluate(&outer[0]).elements::<f64>(), expected);
    let loss = sum(&outer[0].mul(&outer[1]).unwrap());
    point.check_derivatives(&loss, 3, &mut Draw::new(0, Placement::Small));
}

#[test]
fn unused_outputs_and_inputs_add_nothing() {
    let mut point = Point::default();
    let [x, unused] = [3.0, 5.0].map(|value| point.parameter(Array::scalar(value)));
    let outputs = apply(&[&x, &unused], |x| {
        vec![
            x[0].cast(DType::Int32).unwrap(),
            x[0].mul(10.0).unwrap(),
            x[0].mul(&x[0]).unwrap(),
        ]
    });
    assert_eq!(
        point.evaluate(&gradient(&outputs[2], &x).unwrap()),
        Array::scalar(6.0)
    );
    assert!(gradient(&outputs[2], &unused).is_none());
}

#[test]
fn a_rule_of_its_own_replaces_the_bodys_gradient() {
    let mut point = Point::default();
    let x = point.parameter(Array::scalar(2.4));
    let straight_through = Composite::trace("round", &[], &[&x], |x| {
        Ok(vec![x[0].unary(UnaryOp::Round)?])
    })
    .and_then(|op| op.with_gradient(&[&x], |node| Ok(node.gradients.to_vec())));
    let y = Expr::apply(straight_through.unwrap(), &[&x]).unwrap();
    assert_eq!(
        point.evaluate(&gradient(&y.mul(&y).unwrap(), &x).unwrap()),
        Array::scalar(4.0)
    );
}

#[test]
fn a_chain_of_100_000_nodes_needs_no_stack() {
    let chain = || {
        let mut point = Point::default();
        let x = point.parameter(Array::scalar(0.5));
        let y = (0..100_000).fold(x.clone(), |y, _| y.add(&x).unwrap());
        let slope = gradient(&y, &x).unwrap();
        assert_eq!(point.evaluate(&y), Array::scalar(50_000.5));
        assert_eq!(point.evaluate(&slope), Array::scalar(100_001.0));
        let graph = Graph::new(&[y, slope]).unwrap().pruned();
        assert!(graph.nodes().len() > 200_000);
        assert_eq!(
            Graph::new(&graph.instantiate(&|_| None).unwrap()).unwrap(),
            graph
        );
    };
    thread::Builder::new()
        .stack_size(256 << 10)
        .spawn(chain)
        .unwrap()
        .join()
        .unwrap();
}
