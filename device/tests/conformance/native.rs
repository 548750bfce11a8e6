//! Long runs of the simple ops that the CPU makes machine code of, on tensors large enough for that.

use croton_device::Linker;
use croton_graph::{
    DType::{Bool, Float32},
    Value,
    ops::{BinaryOp, CompareOp, Elementwise, Movement, ReduceOp, Reduction, UnaryOp},
};

use crate::{
    case::{Case, executors, lengths},
    random::Random,
};

/// Operands are drawn from the last `reach` values, so a long one runs out of registers.
fn random_case(seed: u64, shape: [usize; 2], nodes: usize, reach: usize) -> Case {
    use {BinaryOp::*, CompareOp::*, Elementwise::*, UnaryOp::*};
    let (mut case, mut random) = (Case::default(), Random::new(seed));
    let [mut floats, mut bools] = [Float32, Bool].map(|dtype| {
        let row = case.input(random.array(dtype, &[1, shape[1]]));
        let mut values = vec![
            case.apply(Movement::Broadcast(lengths(&shape)), &[row]),
            case.full(random.array(dtype, &[]), &shape),
        ];
        values.extend(
            [Random::array, Random::awkward_array, Random::array]
                .map(|draw| case.input(draw(&mut random, dtype, &shape))),
        );
        values
    });
    for _ in 0..nodes {
        let mut recent = |values: &[Value]| match random.one_in(4) {
            true => random.pick(&values[..5]),
            false => random.pick(&values[values.len().saturating_sub(reach)..]),
        };
        let [x, y, p, q, r] = [&floats, &floats, &bools, &bools, &bools].map(|own| recent(own));
        let (op, operands) = match random.below(16) {
            0 | 1 => (Unary(random.pick(&[Neg, Abs, Sqrt, Tanh])), vec![x]),
            2 | 3 => (Compare(random.pick(&[Eq, Ne, Lt, Le])), vec![x, y]),
            4 | 5 => (Select, vec![p, x, y]),
            6 => (Select, vec![p, q, r]),
            7 => (Binary(random.pick(&[And, Or, Xor])), vec![p, q]),
            8 => (random.pick(&[Unary(Not), Cast(Float32)]), vec![p]),
            _ => (Binary(random.pick(&[Add, Sub, Mul, Div])), vec![x, y]),
        };
        let value = case.apply(op, &operands);
        if case.dtype(value) == Bool { &mut bools } else { &mut floats }.push(value);
    }
    // One kernel ends in a sum of many values, so that they are all alive before it.
    let add = |case: &mut Case, x, y| case.apply(Binary(Add), &[x, y]);
    let last =
        floats.iter().rev().take(reach).copied().reduce(|x, y| add(&mut case, x, y)).unwrap();
    match random.below(3) {
        0 => case
            .output(Reduction::Reduce { op: ReduceOp::Max, axes: vec![random.below(2)] }, &[last]),
        1 => case.outputs.push(last),
        _ => case.overwrite(floats[2], last),
    }
    case.overwrite(floats[3], random.pick(&floats));
    case.overwrite(bools[3], random.pick(&bools));
    case.outputs.extend([random.pick(&floats), random.pick(&bools)]);
    case
}

#[test]
fn runs_of_simple_ops() {
    let mut executors = executors(Linker::Fast);
    for seed in 0..240 {
        let shape = [[64, 64], [9, 1024], [67, 67], [520, 8]][seed as usize % 4];
        let (nodes, reach) = [(4, 2), (16, 3), (30, 24)][seed as usize % 3];
        random_case(seed, shape, nodes, reach).check_if_sampled(&mut executors);
    }
}
