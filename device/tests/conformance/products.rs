//! The order of long sums, and the tensor cores' sum on values of every size.

use croton_compiler::{Action, Execution, Target, compile};
use croton_device::Linker;
use croton_graph::{
    Array, DType, Result, Value,
    ops::{
        Convolution, ConvolutionForm, Matmul, Op, PerShard, Placed, Precision, ReduceOp, Window,
    },
};

use crate::{
    case::{Case, executors},
    fusion::{CORES, products},
    random::Random,
};

const ROUNDING: [Precision; 2] = [Precision::BFloat16, Precision::Tf32];
/// Its factors both have their terms first, as those of a weight's gradient do.
const BY_WEIGHTS: Matmul = Matmul::new(true, false);

fn in_shards(op: impl Into<Op>, rows: usize, shard_rows: usize) -> Placed {
    Placed::PerShard(PerShard {
        op: Box::new(op.into()),
        axes: vec![Some(0); 2],
        rows,
        shard_rows,
        combine: ReduceOp::Sum,
    })
}

fn convolution(form: ConvolutionForm, window: Window, precision: Precision) -> Convolution {
    Convolution {
        form,
        window,
        groups: 1,
        precision,
    }
}

/// Outputs a convolution in every form, given its images, weights and features.
fn all_forms(case: &mut Case, op: &Convolution, shard_rows: usize, [x, w, g]: [Value; 3]) {
    let (shape, of) = (case.shape(x), |form| Convolution { form, ..op.clone() });
    let plane = [shape[2].into(), shape[3].into()];
    case.output(of(ConvolutionForm::Features), &[x, w]);
    case.output(of(ConvolutionForm::Images(plane)), &[g, w]);
    let by_weights = of(ConvolutionForm::Weights);
    case.output(in_shards(by_weights, shape[0], shard_rows), &[x, g]);
}

/// Shards of one block, of a few with spare slots between them, and of a few terms; results that a
/// GPU splits, and that it does not.
#[test]
fn long_sums_follow_the_tree_over_blocks_and_then_over_shards() {
    let (executors, random) = (&mut executors(Linker::Fast), &mut Random::new(41));
    for (dtype, [m, k, n], shard_rows) in [
        (DType::Float32, [20, 5000, 36], 5000),
        (DType::Float32, [3, 7000, 70], 2100),
        (DType::Float32, [33, 5500, 17], 1100),
        (DType::Float32, [4, 43_000, 8], 2200),
        (DType::Float32, [16, 300, 12], 7),
        (DType::Float64, [9, 6500, 20], 3000),
        (DType::Int16, [5, 2500, 6], 1200),
    ] {
        let mut case = Case::default();
        let factors = [m, n].map(|len| case.input(random.array(dtype, &[k, len])));
        case.output(in_shards(BY_WEIGHTS, k, shard_rows), &factors);
        case.check(executors);
    }
}

/// A GPU picks its tiles by the size of the result, and its loads by the factors' strides.
#[test]
fn results_of_every_size_keep_their_shards_apart() {
    let (executors, random) = (&mut executors(Linker::Fast), &mut Random::new(42));
    for [m, n] in [
        [1400, 1530],
        [1020, 1020],
        [260, 1000],
        [28, 8000],
        [380, 332],
        [150, 180],
        [50, 44],
    ] {
        let (mut case, k) = (Case::default(), 76);
        let factors = [m, n].map(|len| case.input(random.array(DType::Float32, &[k, len])));
        case.output(in_shards(BY_WEIGHTS, k, 32), &factors);
        let factors = [m, n].map(|len| case.input(random.array(DType::Float32, &[len, k])));
        case.output(Matmul::new(false, true), &factors);
        case.check_if_sampled(executors);
    }
}

/// Padding with 0, or adding to it, would turn these into 0.
#[test]
fn sums_that_underflow_keep_their_sign() {
    let executors = &mut executors(Linker::Fast);
    let tiny = |case: &mut Case, sign: f32, shape: &[usize]| {
        case.input(Array::new(
            shape,
            vec![sign * 1e-30; shape.iter().product()],
        ))
    };
    for (k, shard_rows) in [(13, 13), (50, 3), (4700, 2100)] {
        let mut case = Case::default();
        let factors = [-1.0, 1.0].map(|sign| tiny(&mut case, sign, &[k, 5]));
        case.output(in_shards(BY_WEIGHTS, k, shard_rows), &factors);
        let sums = case.expected().unwrap().returned[0].to_vec::<f32>();
        assert_eq!(sums[0].to_bits(), (-0f32).to_bits());
        case.check(executors);
    }
    for (size, stride, side) in [(1, 1, 12), (1, 2, 6), (3, 1, 10)] {
        let (mut case, window) = (Case::default(), Window::dense([size; 2]));
        let stride = [stride; 2];
        let x = tiny(&mut case, 1.0, &[3, 9, 12, 12]);
        let w = tiny(&mut case, 1.0, &[10, 9, size, size]);
        let g = tiny(&mut case, -1.0, &[3, 10, side, side]);
        let window = Window { stride, ..window };
        let op = convolution(ConvolutionForm::Features, window, Precision::Float32);
        all_forms(&mut case, &op, 2, [x, w, g]);
        case.check(executors);
    }
}

#[test]
fn a_convolution_s_long_sums_are_cut_into_blocks() {
    let (executors, random) = (&mut executors(Linker::Fast), &mut Random::new(43));
    for (precision, [images, side], shard_rows) in [
        (Precision::Float32, [23, 20], 5),
        (Precision::Float32, [7, 36], 3),
        (Precision::BFloat16, [23, 33], 19),
    ] {
        let mut case = Case::default();
        let shapes = [
            [images, 2, side, side],
            [9, 2, 2, 2],
            [images, 9, side - 1, side - 1],
        ];
        let tensors = shapes.map(|shape| case.input(random.array(DType::Float32, &shape)));
        let op = convolution(ConvolutionForm::Features, Window::dense([2, 2]), precision);
        all_forms(&mut case, &op, shard_rows, tensors);
        case.check(executors);
    }
}

#[test]
fn a_grid_makes_all_shards_of_a_product_in_one_kernel() -> Result<()> {
    let grid = Target {
        execution: Execution::Grid,
        ..CORES
    };
    let (mut case, random) = (Case::default(), &mut Random::new(44));
    let factors = [1024, 784].map(|len| case.input(random.array(DType::Float32, &[256, len])));
    case.output(in_shards(BY_WEIGHTS, 256, 4), &factors);
    let steps = compile(&case.graph(), &[], &grid)?.steps;
    let launches = (steps.iter()).filter(|step| matches!(step.action, Action::Launch(..)));
    assert_eq!((launches.count(), products(&case, &grid)?.len()), (1, 1));
    Ok(())
}

/// Exponents within a random spread below a random top, with any share of zeros. Some have only large
/// positive significands, whose sum outgrows 31 bits, and some an infinity or a NaN.
fn hard_array(random: &mut Random, shape: &[usize]) -> Array {
    let tops = [127, 64 + random.below(128), random.below(255)];
    let (top, spread) = (random.pick(&tops), random.pick(&[1, 1, 4, 30, 70, 255]));
    let zeros = random.pick(&[0, 0, 50, 90]);
    let (is_large, has_extremes) = (random.one_in(4), random.one_in(6));
    let mut value = || {
        let (bits, exponent) = (
            random.bits() as u32,
            top.saturating_sub(random.below(spread)),
        );
        let rest = match is_large {
            true => 0x7e_0000 | bits & 0xffff,
            false => bits & 0x807f_ffff,
        };
        if random.below(100) < zeros {
            f32::from_bits(bits & 1 << 31)
        } else if has_extremes && random.one_in(200) {
            random.pick(&[f32::INFINITY, f32::MIN, f32::from_bits(u32::MAX)])
        } else {
            f32::from_bits((exponent as u32) << 23 | rest)
        }
    };
    let values = (0..shape.iter().product()).map(|_: usize| value());
    Array::new(shape, values.collect())
}

#[test]
fn rounded_products_of_values_of_every_size() {
    let (executors, random) = (&mut executors(Linker::Fast), &mut Random::new(45));
    for precision in ROUNDING {
        for [m, k, n] in [[19, 70, 37], [8, 300, 16]] {
            let (mut case, stack) = (Case::default(), 80);
            let factors = [m, n].map(|len| {
                let each = (0..stack).flat_map(|_| hard_array(random, &[len, k]).to_vec::<f32>());
                case.input(Array::new([stack, len, k], each.collect()))
            });
            let op = Matmul::new(false, true);
            case.output(Matmul { precision, ..op }, &factors);
            case.check(executors);
        }
    }
}

#[test]
fn rounded_products_across_blocks_and_shards() {
    let (executors, random) = (&mut executors(Linker::Fast), &mut Random::new(46));
    for precision in ROUNDING {
        for ([m, k, n], shard_rows) in [([5, 45_000, 9], 17_001), ([270, 40, 290], 19)] {
            let (mut case, op) = (
                Case::default(),
                Matmul {
                    precision,
                    ..BY_WEIGHTS
                },
            );
            let factors = [m, n].map(|len| case.input(random.array(DType::Float32, &[k, len])));
            case.output(in_shards(op, k, shard_rows), &factors);
            case.check_if_sampled(executors);
        }
    }
}
