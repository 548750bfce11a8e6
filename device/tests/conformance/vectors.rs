//! Maps and reductions that are large enough for a GPU's wide loads, at each way of dealing them out.

use croton_device::Linker;
use croton_graph::{
    DType,
    ops::{BinaryOp, Elementwise, Movement, PerShard, Placed, ReduceOp, Reduction},
};

use crate::{
    case::{Case, executors, lengths},
    random::Random,
};

/// Reduces an input of `dtype` in float32, in shards of so many of its rows.
fn reduce(case: &mut Case, dtype: DType, shape: &[usize], axes: &[usize], shard_rows: usize) {
    let x = case.input(Random::new(11).array(dtype, shape));
    let x = case.apply(Elementwise::Cast(DType::Float32), &[x]);
    for op in [ReduceOp::Sum, ReduceOp::Max] {
        let axes = axes.to_vec();
        if shard_rows == shape[0] {
            case.output(Reduction::Reduce { op, axes }, &[x]);
            continue;
        }
        let per_shard = PerShard {
            op: Box::new(Reduction::Reduce { op, axes }.into()),
            axes: vec![Some(0)],
            rows: shape[0],
            shard_rows,
            combine: op,
        };
        case.output(Placed::PerShard(per_shard), &[x]);
    }
}

#[test]
fn rows_of_every_size_of_team() {
    let mut case = Case::default();
    for shape in [
        [4100, 8],
        [1370, 24],
        [131, 264],
        [43, 768],
        [17, 2056],
        [64, 17_400],
        [2, 70_001],
    ] {
        reduce(&mut case, DType::BFloat16, &shape, &[1], shape[0]);
    }
    reduce(&mut case, DType::Float32, &[33, 1004], &[1], 33);
    case.check(&mut executors(Linker::Fast));
}

#[test]
fn columns_in_vectors() {
    let mut case = Case::default();
    reduce(&mut case, DType::BFloat16, &[70_003, 256], &[0], 70_003);
    reduce(&mut case, DType::Float32, &[700, 3100], &[0], 700);
    case.check(&mut executors(Linker::Fast));
}

#[test]
fn shards_inside_one_kernel() {
    let mut case = Case::default();
    reduce(&mut case, DType::BFloat16, &[23, 100, 1000], &[0, 1], 5);
    reduce(&mut case, DType::BFloat16, &[23, 3, 712], &[0, 2], 5);
    reduce(&mut case, DType::Float32, &[23, 70, 20], &[0, 2], 3);
    reduce(&mut case, DType::Float32, &[50, 7], &[0], 3);
    case.check(&mut executors(Linker::Fast));
}

#[test]
fn maps_with_tails_narrow_elements_and_shared_rows() {
    let (mut case, random) = (Case::default(), &mut Random::new(12));
    for dtype in [DType::Int8, DType::Float16, DType::Float64] {
        let [a, b] = [(); 2].map(|()| case.input(random.array(dtype, &[32_771 + dtype.size()])));
        case.output(Elementwise::Binary(BinaryOp::Sub), &[a, b]);
    }
    for shape in [[4100, 256], [132, 259]] {
        let x = case.input(random.array(DType::Float32, &shape));
        let bias = case.input(random.array(DType::Float32, &[1, shape[1]]));
        let bias = case.apply(Movement::Broadcast(lengths(&shape)), &[bias]);
        let sum = case.apply(Elementwise::Binary(BinaryOp::Add), &[x, bias]);
        case.output(Elementwise::Cast(DType::BFloat16), &[sum]);
    }
    case.check(&mut executors(Linker::Fast));
}
