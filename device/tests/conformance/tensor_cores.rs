//! Products and convolutions in bfloat16 and TF32, at sizes that reach each way of tiling and loading.

use std::thread;

use croton_device::{Config, Executor, Linker};
use croton_graph::{
    Array, DType,
    ops::{
        BinaryOp, Convolution, ConvolutionForm, Elementwise, Matmul, Movement, Op, PerShard,
        Placed, Precision, ReduceOp, UnaryOp, Window,
    },
    tensor_core::hard_factors,
};

use crate::{
    case::{Case, device, executors, lengths},
    random::Random,
};

const NARROW: [Precision; 2] = [Precision::BFloat16, Precision::Tf32];

fn product(transpose_a: bool, transpose_b: bool, precision: Precision) -> Matmul {
    Matmul {
        transpose_a,
        transpose_b,
        precision,
    }
}

fn in_shards(op: impl Into<Op>, rows: usize, shard_rows: usize) -> Placed {
    let (op, axes, combine) = (Box::new(op.into()), vec![Some(0); 2], ReduceOp::Sum);
    Placed::PerShard(PerShard {
        op,
        axes,
        rows,
        shard_rows,
        combine,
    })
}

/// Every hard row of one set by every row of another, over three groups of terms.
fn check_hard_sums(precision: Precision, first_row: u64, side: usize) {
    let (mut case, len) = (Case::default(), 3 * precision.group_len());
    let [a, b] = [0, side as u64].map(|skipped| {
        let rows = (first_row + skipped..).take(side);
        let elements = rows.flat_map(|row| hard_factors(precision, row, len));
        case.input(Array::new([side, len], elements.collect()))
    });
    case.output(product(false, true, precision), &[a, b]);
    case.check(&mut executors(Linker::Fast));
}

#[test]
fn hard_sums() {
    NARROW
        .into_iter()
        .for_each(|precision| check_hard_sums(precision, 0, 200));
}

#[test]
#[ignore = "takes minutes of CPU time; scripts/gpu runs it"]
fn a_hundred_million_hard_sums_in_each_precision() {
    const SIDE: usize = 2500;
    for precision in NARROW {
        thread::scope(|scope| {
            for part in 0..16 {
                scope.spawn(move || check_hard_sums(precision, part * 2 * SIDE as u64, SIDE));
            }
        });
    }
}

#[test]
fn products_in_every_layout() {
    let (executors, random) = (&mut executors(Linker::Fast), &mut Random::new(21));
    let shapes = [
        [1, 136, 72, 200],
        [3, 70, 40, 24],
        [1, 33, 261, 263],
        [2, 7, 13, 5],
        [1, 8, 17_000, 16],
    ];
    for ([batch, m, k, n], precision) in shapes
        .into_iter()
        .flat_map(|shape| NARROW.map(|p| (shape, p)))
    {
        for [a_turned, b_turned] in [[false, false], [false, true], [true, false], [true, true]] {
            let mut case = Case::default();
            let [a, b] =
                [([m, k], a_turned), ([k, n], b_turned)].map(|([rows, columns], is_turned)| {
                    let shape = if is_turned {
                        [batch, columns, rows]
                    } else {
                        [batch, rows, columns]
                    };
                    case.input(random.array(DType::Float32, &shape))
                });
            case.output(product(a_turned, b_turned, precision), &[a, b]);
            case.check_if_sampled(executors);
        }
    }
}

#[test]
fn shards_cut_the_terms_anywhere() {
    let (executors, random) = (&mut executors(Linker::Fast), &mut Random::new(22));
    // The larger results have too many tiles to be split, so their blocks walk the trees themselves.
    let large = if device().kind.name() == "cuda" {
        [1408, 1536]
    } else {
        [24, 40]
    };
    for (rows, shard_rows, [m, n]) in [
        (512, 64, [72, 40]),
        (200, 40, [72, 40]),
        (190, 28, [16, 264]),
        (61, 9, [5, 3]),
        (50_000, 17_000, [8, 8]),
        (80, 16, large),
        (53, 8, large),
    ] {
        for precision in NARROW {
            let mut case = Case::default();
            let [x, g] =
                [m, n].map(|width| case.input(random.array(DType::Float32, &[rows, width])));
            case.output(
                in_shards(product(true, false, precision), rows, shard_rows),
                &[x, g],
            );
            case.check_if_sampled(executors);
        }
    }
}

/// The reference would take minutes, so the CPU's kernels stand in for it.
#[test]
fn products_that_pairs_of_blocks_load_together() {
    if device().kind.name() != "cuda" {
        return;
    }
    let random = &mut Random::new(25);
    let mut case = Case::default();
    let [x, g] = [2200, 1544].map(|width| case.input(random.array(DType::Float32, &[2048, width])));
    let op = product(true, false, Precision::BFloat16);
    case.output(op, &[x, g]);
    case.output(in_shards(op, 2048, 512), &[x, g]);
    let on_the_cpu = case.run(&mut Executor::new(&Config::default()).unwrap());
    assert!(case.run(&mut executors(Linker::Fast)[0]).unwrap() == on_the_cpu.unwrap());
}

#[test]
fn an_epilogue_joins_its_product() {
    let (executors, random) = (&mut executors(Linker::Fast), &mut Random::new(23));
    // Enough rows that a block makes several tiles.
    let tall = if device().kind.name() == "cuda" {
        40_000
    } else {
        70
    };
    for ([m, k, n], is_long) in [
        ([tall, 16, 192], false),
        ([tall, 16, 192], true),
        ([130, 80, 259], true),
        ([9, 24, 12], false),
    ] {
        let mut case = Case::default();
        let [x, w, bias, residual] = [[m, k], [k, n], [1, n], [m, n]]
            .map(|shape| case.input(random.array(DType::Float32, &shape)));
        let bias = case.apply(Movement::Broadcast(lengths(&[m, n])), &[bias]);
        let sums = case.apply(product(false, false, Precision::BFloat16), &[x, w]);
        let mut value = case.apply(Elementwise::Binary(BinaryOp::Add), &[sums, bias]);
        if is_long {
            value = case.apply(Elementwise::Unary(UnaryOp::Tanh), &[value]);
        }
        case.output(Elementwise::Cast(DType::BFloat16), &[value]);
        case.output(Elementwise::Binary(BinaryOp::Mul), &[value, residual]);
        case.check(executors);
    }
}

#[test]
fn convolutions_in_every_form() {
    let (executors, random) = (&mut executors(Linker::Fast), &mut Random::new(24));
    let square = |size, stride, dilation, padding| Window {
        size: [size; 2],
        stride: [stride; 2],
        dilation: [dilation; 2],
        padding: [[padding; 2]; 2],
    };
    let wide = Window {
        padding: [[0; 2], [2; 2]],
        stride: [1, 2],
        ..Window::dense([1, 5])
    };
    for (window, plane, [images, groups, channels, filters]) in [
        (square(3, 1, 1, 1), [9, 8], [3, 1, 16, 72]),
        (square(3, 2, 1, 1), [9, 8], [3, 1, 24, 16]),
        (square(1, 1, 1, 0), [7, 7], [4, 1, 40, 24]),
        (square(1, 2, 1, 0), [8, 8], [4, 1, 16, 32]),
        (square(7, 2, 1, 3), [16, 15], [2, 1, 3, 16]),
        (square(4, 4, 1, 0), [13, 12], [2, 1, 3, 8]),
        (square(3, 3, 2, 2), [11, 10], [2, 2, 8, 8]),
        (square(3, 2, 1, 1), [8, 8], [3, 12, 1, 1]),
        (wide, [1, 5000], [2, 1, 8, 8]),
    ] {
        for precision in NARROW {
            let mut case = Case::default();
            let op = |form| Convolution {
                form,
                window,
                groups,
                precision,
            };
            let x = case.input(random.array(
                DType::Float32,
                &[images, groups * channels, plane[0], plane[1]],
            ));
            let w = case.input(random.array(
                DType::Float32,
                &[groups * filters, channels, window.size[0], window.size[1]],
            ));
            case.output(op(ConvolutionForm::Features), &[x, w]);
            let g = case.input(random.array(DType::Float32, &case.shape(case.outputs[0])));
            case.output(op(ConvolutionForm::Images(plane.map(Into::into))), &[g, w]);
            case.output(op(ConvolutionForm::Weights), &[x, g]);
            case.output(in_shards(op(ConvolutionForm::Weights), images, 1), &[x, g]);
            case.check_if_sampled(executors);
        }
    }
}
