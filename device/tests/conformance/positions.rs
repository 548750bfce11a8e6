//! Sorts, and dynamic slices and updates.

use croton_device::Linker;
use croton_graph::{
    Array, DType,
    ops::{Dynamic, Sort},
};

use crate::{
    case::{Case, executors},
    random::Random,
};

#[test]
fn sorts_are_stable_in_every_dtype() {
    let (executors, mut random) = (&mut executors(Linker::Fast), Random::new(1));
    // On a grid, these take no merge, one with a short run, and several.
    let lengths = [0, 1, 7, 129, 700].into_iter().cycle();
    for (dtype, len) in DType::ALL
        .into_iter()
        .zip(lengths)
        .chain([(DType::Float32, 1100)])
    {
        let mut case = Case::default();
        let x = case.input(random.awkward_array(dtype, &[3, len]));
        for (descending, kept) in [(false, len), (true, len / 3)] {
            let len = kept.into();
            case.output_if_defined(Sort { descending, len }, &[x]);
        }
        case.check(executors);
    }
}

#[test]
fn dynamic_slices_and_updates_clamp_their_starts() {
    let (executors, mut random) = (&mut executors(Linker::Fast), Random::new(2));
    for round in 0..60 {
        let (mut case, dtype) = (Case::default(), DType::ALL[round % DType::ALL.len()]);
        let mut shape = random.shape(1 + round % 3, 20_000);
        let axis = random.below(shape.len());
        let x = case.strided_input(&mut random, dtype, &shape);
        shape[axis] = random.below(shape[axis] + 1);
        let part = case.strided_input(&mut random, dtype, &shape);
        let start = case.input(Array::scalar(random.pick(&[
            i64::MIN,
            -1,
            0,
            1,
            5,
            i64::MAX,
        ])));
        let len = shape[axis].into();
        case.output(Dynamic::Slice { axis, len }, &[x, start]);
        case.output(Dynamic::Update { axis }, &[x, part, start]);
        case.output(Dynamic::Update { axis }, &[x, x, start]);
        if round < 3 {
            case.check(executors);
        } else {
            case.check_if_sampled(executors);
        }
    }
}
