//! Times kernels, in milliseconds: the fastest and the median of many runs.
//!
//!     cargo run --release -p croton-device --example kernels -- [THREADS] [PART OF A NAME]

use std::time::{Duration, Instant};

use croton_device::{Config, Executor, InPlace, Linker};
use croton_graph::{
    Array, DType, Expr, Graph, Operand, Result, TensorType, autodiff,
    ops::{
        CompareOp, Convolution, ConvolutionForm, Input, Matmul, Movement, PerShard, Placed,
        Pooling, PoolingForm, Precision, ReduceOp, UnaryOp, Window,
    },
    philox,
    reference::Alone,
};

const TIME_PER_CASE: Duration = Duration::from_millis(700);

struct Case {
    name: String,
    outputs: Vec<Expr>,
    /// How many of the first outputs overwrite the parameter with their own number.
    in_place: usize,
    flops: Option<usize>,
}

impl Case {
    fn new(name: &str, outputs: Vec<Expr>) -> Self {
        Self { name: name.into(), outputs, in_place: 0, flops: None }
    }
}

fn input(index: usize, dtype: DType, shape: &[usize]) -> Result<Expr> {
    Expr::input(Input::Parameter(index), TensorType::fixed(dtype, shape))
}

/// `layout` has `n` for a plain factor and `t` for a transposed one.
fn product(dtype: DType, layout: &str, [m, k, n]: [usize; 3], shards: usize) -> Result<Case> {
    let op = Matmul::new(layout.starts_with('t'), layout.ends_with('t'));
    let a = input(0, dtype, &if op.transpose_a { [k, m] } else { [m, k] })?;
    let b = input(1, dtype, &if op.transpose_b { [n, k] } else { [k, n] })?;
    let [_, k_of_a, k_of_b, _] = op.axes(2);
    let (op, axes) = (Box::new(op.into()), vec![Some(k_of_a), Some(k_of_b)]);
    let cut =
        PerShard { op, axes, rows: k, shard_rows: k.div_ceil(shards), combine: ReduceOp::Sum };
    let name = format!("matmul {dtype} {layout} {m}x{k}x{n} /{shards}");
    let outputs = vec![corner(&Expr::apply(Placed::PerShard(cut), &[&a, &b])?)?];
    Ok(Case { flops: Some(2 * m * k * n), ..Case::new(&name, outputs) })
}

/// One element, so that the whole is computed but not copied out.
fn corner(x: &Expr) -> Result<Expr> {
    Expr::apply(Movement::part(0, 0..1), &[&x.reshape(&[x.ty().count()])?])
}

/// The new weights and moments, from the three inputs that start at `first`.
fn adam(first: usize, weights: &Expr, gradient: &Expr) -> Result<[Expr; 3]> {
    let moment = |index| Expr::input(Input::Parameter(first + index), weights.ty().clone());
    let m = moment(1)?.mul(0.9)?.add(gradient.mul(0.1)?)?;
    let v = moment(2)?.mul(0.999)?.add(gradient.mul(gradient)?.mul(0.001)?)?;
    let step = m.div(0.5)?.mul(1e-3)?.div(v.div(0.25)?.unary(UnaryOp::Sqrt)?.add(1e-8)?)?;
    Ok([weights.sub(step)?, m, v])
}

/// A training step of a 784-1024-512-10 perceptron on 256 rows, in one shard.
fn training_step() -> Result<Case> {
    let mut x = input(usize::MAX, DType::UInt8, &[256, 784])?.cast(DType::Float32)?.div(255.0)?;
    let mut variables = Vec::new();
    for (from, to) in [(784, 1024), (1024, 512), (512, 10)] {
        if !variables.is_empty() {
            x = x.compare(CompareOp::Le, 0.0)?.select(0.0.beside(&x)?, &x)?;
        }
        let weights = input(3 * variables.len(), DType::Float32, &[to, from])?;
        let bias = input(3 * variables.len() + 3, DType::Float32, &[to])?;
        x = x.matmul_with(&weights, Matmul::new(false, true))?;
        x = x.add(bias.broadcast_to(x.shape())?)?;
        variables.extend([weights, bias]);
    }
    let loss = log_sum_exp(&x)?.reduce(ReduceOp::Sum, &[0])?;
    let mut outputs = Vec::new();
    for (variable, gradient) in
        variables.iter().zip(autodiff::gradients(&loss, &variables)?.iter().flatten())
    {
        outputs.extend(adam(outputs.len(), variable, gradient)?);
    }
    Ok(Case { in_place: outputs.len(), ..Case::new("training step", outputs) })
}

/// The three forms of a convolution, with a square window over square images, in four shards.
fn convolutions([n, channels, side]: [usize; 3], filters: usize, size: usize) -> Result<[Case; 3]> {
    let x = input(0, DType::Float32, &[n, channels, side, side])?;
    let w = input(1, DType::Float32, &[filters, channels, size, size])?;
    let (window, precision) = (Window::dense([size; 2]), Precision::Float32);
    let op = |form| Convolution { form, window, groups: 1, precision };
    let features = Expr::apply(op(ConvolutionForm::Features), &[&x, &w])?;
    let g = Expr::input(Input::Parameter(2), features.ty().clone())?;
    let images = Expr::apply(op(ConvolutionForm::Images([side.into(), side.into()])), &[&g, &w])?;
    let (op, axes) = (Box::new(op(ConvolutionForm::Weights).into()), vec![Some(0); 2]);
    let cut = PerShard { op, axes, rows: n, shard_rows: n.div_ceil(4), combine: ReduceOp::Sum };
    let weights = Expr::apply(Placed::PerShard(cut), &[&x, &g])?;
    let flops = Some(2 * features.ty().count().fixed()? * channels * size * size);
    let case = |form: &str, result: &Expr| -> Result<Case> {
        let name = format!("conv {form} {n}x{channels}x{side}x{side} {filters}x{size}x{size}");
        Ok(Case { flops, ..Case::new(&name, vec![corner(result)?]) })
    };
    Ok([case("features", &features)?, case("images", &images)?, case("weights", &weights)?])
}

fn max_pooling(shape: [usize; 4]) -> Result<[Case; 2]> {
    let x = input(0, DType::Float32, &shape)?;
    let window = Window { stride: [2; 2], ..Window::dense([2; 2]) };
    let pooled = x.window_max(window)?;
    let g = Expr::input(Input::Parameter(1), pooled.ty().clone())?;
    let routed = Expr::apply(Pooling { form: PoolingForm::Route, window }, &[&x, &g])?;
    Ok([
        Case::new(&format!("pool max {shape:?}"), vec![corner(&pooled)?]),
        Case::new(&format!("pool route {shape:?}"), vec![corner(&routed)?]),
    ])
}

fn log_sum_exp(x: &Expr) -> Result<Expr> {
    let largest = x.reduce(ReduceOp::Max, &[1])?.stop_gradient()?;
    let shifted = x.sub(largest.unreduce(&[1], x.shape())?)?;
    shifted.unary(UnaryOp::Exp)?.reduce(ReduceOp::Sum, &[1])?.unary(UnaryOp::Log)?.add(largest)
}

fn cases() -> Result<Vec<Case>> {
    use DType::{Float32, Float64, UInt8, UInt64};
    let (a, b) = (input(0, Float32, &[4096, 4096])?, input(1, Float32, &[4096, 4096])?);
    let bell = a.unary(UnaryOp::Neg)?.mul(&a)?.unary(UnaryOp::Exp)?;
    let fused =
        a.mul(&b)?.add(1.0)?.unary(UnaryOp::Tanh)?.mul(bell)?.reduce(ReduceOp::Sum, &[1])?;

    let pixels = input(0, UInt8, &[1024, 18432])?;
    let wide = pixels.cast(Float64)?;
    let mean = wide.reduce(ReduceOp::Sum, &[0])?.div(1024.0)?;
    let deviation = wide.sub(mean.broadcast_to(wide.shape())?)?;
    let squares = deviation.mul(&deviation)?.reduce(ReduceOp::Sum, &[0])?;

    let (weights, gradient) = (input(0, Float32, &[1_333_770])?, input(3, Float32, &[1_333_770])?);
    let update = adam(0, &weights, &gradient)?.to_vec();
    let square = input(0, Float32, &[2048, 2048])?;
    let mut cases = vec![
        product(Float32, "nt", [256, 784, 1024], 1)?,
        product(Float32, "nt", [256, 1024, 512], 1)?,
        product(Float32, "nt", [256, 512, 10], 1)?,
        product(Float32, "nn", [256, 512, 1024], 1)?,
        product(Float32, "nn", [256, 10, 512], 1)?,
        product(Float32, "tn", [1024, 256, 784], 8)?,
        product(Float32, "tn", [512, 256, 1024], 8)?,
        product(Float32, "tn", [10, 256, 512], 8)?,
        product(Float32, "nn", [2048, 2048, 2048], 1)?,
        product(Float64, "nn", [1000, 1000, 1000], 1)?,
        product(Float32, "nn", [2048, 2048, 1], 1)?,
        product(Float32, "nn", [1, 2048, 2048], 1)?,
        Case { in_place: 3, ..Case::new("adam 1333770", update) },
        training_step()?,
        Case::new("fused 4096x4096", vec![fused]),
        Case::new("moments 1024x18432", vec![mean, squares]),
        Case::new(
            "integer sum 1024x18432",
            vec![pixels.cast(UInt64)?.reduce(ReduceOp::Sum, &[0])?],
        ),
        Case::new("log-sum-exp 65536x10", vec![log_sum_exp(&input(0, Float32, &[65536, 10])?)?]),
        Case::new("transpose 2048x2048", vec![corner(&square.permute(&[1, 0])?)?]),
        Case::new("uniform 2048x2048", vec![corner(&Expr::uniform(0, square.ty().clone())?)?]),
    ];
    cases.extend(convolutions([128, 1, 28], 32, 5)?);
    cases.extend(convolutions([128, 32, 12], 64, 5)?);
    cases.extend(convolutions([16, 128, 30], 128, 3)?);
    cases.extend(max_pooling([128, 32, 24, 24])?);
    Ok(cases)
}

fn time(executor: &mut Executor, case: &Case) -> Result<()> {
    let graph = Graph::new(&case.outputs)?;
    let in_place =
        Vec::from_iter(graph.inputs().enumerate().filter_map(|(input, named)| match *named.0 {
            Input::Parameter(output) if output < case.in_place => Some(InPlace { output, input }),
            _ => None,
        }));
    let mut program = executor.compile(&graph, &in_place)?;
    let mut buffers = Vec::new();
    for (key, (_, ty)) in (0..).zip(graph.inputs()) {
        let numbers =
            (0..ty.count().fixed()? as u64).map(|index| philox::uniform_f32(0, key, index % 4099));
        let array = Array::vector(numbers.collect()).cast(ty.dtype);
        let mut buffer = executor.allocate(ty.bytes()?)?;
        executor.write(&mut buffer, &mut |bytes| {
            bytes.copy_from_slice(array.bytes());
            Ok(())
        })?;
        buffers.push(buffer);
    }
    let (began, mut seconds) = (Instant::now(), Vec::new());
    while began.elapsed() < TIME_PER_CASE {
        let start = Instant::now();
        executor.run(&mut program, &mut Vec::from_iter(&mut buffers), &mut Alone)?;
        seconds.push(start.elapsed().as_secs_f64());
    }
    seconds.sort_by(f64::total_cmp);
    let (fastest, median) = (seconds[0], seconds[seconds.len() / 2]);
    let rate = case
        .flops
        .map_or(String::new(), |flops| format!("{:8.1} GFLOP/s", flops as f64 / fastest / 1e9));
    println!("{:40}{:9.3}{:9.3}{rate}", case.name, fastest * 1e3, median * 1e3);
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let threads = arguments.next().map_or(Ok(Config::default().threads), |text| text.parse())?;
    let wanted = arguments.next().unwrap_or_default();
    let mut executor =
        Executor::new(&Config { threads, linker: Linker::Fast, ..Config::default() })?;
    println!("{:40}{:>9}{:>9}", executor.describe().detail, "fastest", "median");
    for case in cases()?.iter().filter(|case| case.name.contains(&wanted)) {
        time(&mut executor, case)?;
    }
    Ok(())
}
