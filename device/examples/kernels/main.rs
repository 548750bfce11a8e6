//! Croton's side of `benches/run fused products convolutions`.
//!
//!     kernels THREADS ceilings
//!     kernels THREADS CASE… FOLDER
//!
//! A case is as in `benches/kernels.py`. Its inputs are the files `0` and `1` in the folder. It
//! writes `result` there, and prints the median seconds of a run.

mod ceilings;

use std::{
    error::Error,
    fs,
    path::Path,
    time::{Duration, Instant},
};

use croton_device::{Config, Executor, Linker};
use croton_graph::{
    DType, Expr, Graph, TensorType,
    ops::{
        Convolution, ConvolutionForm, Input, Matmul, Movement, Precision, ReduceOp, UnaryOp, Window,
    },
    reference::Alone,
};

const TIMED: Duration = Duration::from_millis(150);
const LEAST_RUNS: usize = 5;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn numbers<const N: usize>(words: &[&str]) -> Result<[usize; N]> {
    let numbers: Vec<_> = words
        .iter()
        .map(|word| word.parse())
        .collect::<std::result::Result<_, _>>()?;
    numbers
        .try_into()
        .map_err(|_| format!("this case takes {N} numbers").into())
}

/// In place of a dtype, `bfloat16` and `tf32` name a precision of float32.
fn case(kind: &str, dtype: &str, words: &[&str]) -> Result<Expr> {
    let (dtype, precision) = match dtype {
        "bfloat16" => (DType::Float32, Precision::BFloat16),
        "tf32" => (DType::Float32, Precision::Tf32),
        name => (name.parse()?, Precision::Float32),
    };
    let input = |index, shape: &[usize]| {
        Expr::input(Input::Parameter(index), TensorType::fixed(dtype, shape))
    };
    if let ("product", [layout, lengths @ ..]) = (kind, words) {
        let (op, [m, k, n]) = (
            Matmul {
                precision,
                ..Matmul::new(layout.starts_with('t'), layout.ends_with('t'))
            },
            numbers(lengths)?,
        );
        let a = input(0, &if op.transpose_a { [k, m] } else { [m, k] })?;
        return Ok(a.matmul_with(
            &input(1, &if op.transpose_b { [n, k] } else { [k, n] })?,
            op,
        )?);
    }
    if kind == "fused" {
        let shape = numbers::<2>(words)?;
        let (a, b) = (input(0, &shape)?, input(1, &shape)?);
        let bell = a.unary(UnaryOp::Neg)?.mul(&a)?.unary(UnaryOp::Exp)?;
        return Ok(a
            .mul(&b)?
            .add(1.0)?
            .unary(UnaryOp::Tanh)?
            .mul(bell)?
            .reduce(ReduceOp::Sum, &[1])?);
    }

    let [n, channels, side, filters, size, stride, padding, groups] = numbers(words)?;
    let window = Window {
        stride: [stride; 2],
        padding: [[padding; 2]; 2],
        ..Window::dense([size; 2])
    };
    let across = (side + 2 * padding - size) / stride + 1;
    let (images, features) = ([n, channels, side, side], [n, filters, across, across]);
    let weights = [filters, channels / groups, size, size];
    let (form, first, second) = match kind {
        "features" => (ConvolutionForm::Features, images, weights),
        "images" => (
            ConvolutionForm::Images([side.into(), side.into()]),
            features,
            weights,
        ),
        "weights" => (ConvolutionForm::Weights, images, features),
        _ => return Err(format!("there is no case `{kind}`").into()),
    };
    let op = Convolution {
        form,
        window,
        groups,
        precision,
    };
    Ok(Expr::apply(op, &[&input(0, &first)?, &input(1, &second)?])?)
}

fn time(executor: &mut Executor, result: &Expr, folder: &Path) -> Result<f64> {
    let mut buffers = Vec::new();
    for name in ["0", "1"] {
        let contents = fs::read(folder.join(name))?;
        let mut buffer = executor.allocate(contents.len())?;
        executor.write(&mut buffer, &mut |bytes| {
            bytes.copy_from_slice(&contents);
            Ok(())
        })?;
        buffers.push(buffer);
    }
    let mut inputs = Vec::from_iter(&mut buffers);
    let mut whole = executor.compile(&Graph::new(std::slice::from_ref(result))?, &[])?;
    fs::write(
        folder.join("result"),
        executor.run(&mut whole, &mut inputs, &mut Alone)?[0].bytes(),
    )?;

    // With one element as its output, the whole is computed but not copied out.
    let corner = (0..result.rank()).try_fold(result.clone(), |x, axis| {
        Expr::apply(Movement::part(axis, 0..1), &[&x])
    })?;
    let mut program = executor.compile(&Graph::new(&[corner])?, &[])?;
    let (began, mut seconds) = (Instant::now(), Vec::new());
    while began.elapsed() < TIMED || seconds.len() < LEAST_RUNS {
        let start = Instant::now();
        executor.run(&mut program, &mut inputs, &mut Alone)?;
        seconds.push(start.elapsed().as_secs_f64());
    }
    seconds.sort_by(f64::total_cmp);
    Ok(seconds[seconds.len() / 2])
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        [threads, "ceilings"] => {
            let threads = threads.parse()?;
            let (flops, bytes) = (ceilings::flops(threads), ceilings::bytes_read(threads));
            println!(r#"{{"flops": {flops}, "bytes_read": {bytes}}}"#);
        }
        [threads, kind, dtype, ref words @ .., folder] => {
            let config = Config {
                threads: threads.parse()?,
                linker: Linker::Fast,
                ..Config::default()
            };
            let result = case(kind, dtype, words)?;
            println!(
                "{}",
                time(&mut Executor::new(&config)?, &result, folder.as_ref())?
            );
        }
        _ => return Err("give THREADS and `ceilings`, or THREADS, a case and a folder".into()),
    }
    Ok(())
}
