//! Tensors that have values. Expected values are NumPy's, or worked by hand.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use croton::{
    Array, Axes, Call, Complex, DType,
    DType::*,
    Device, ErrorKind, Index, Initializer, Registry, Result, Tensor, Value, grad, index, input,
    ndarray::{Array2, array, s},
    op, shared,
};

use crate::{assert_close, assert_fails, values};

const ALL: [DType; 15] = [
    Bool, Int8, Int16, Int32, Int64, UInt8, UInt16, UInt32, UInt64, Float16, BFloat16, Float32,
    Float64, Complex64, Complex128,
];

fn counting(shape: &[usize]) -> Tensor {
    Tensor::new(shape, Float64, None, Initializer::range(0.0, 1.0))
}

#[test]
fn every_dtype_is_stored_moved_and_summed() -> Result<()> {
    for dtype in ALL {
        assert_eq!(dtype.to_string().parse(), Ok(dtype));
        let t = Tensor::from_value_with([[1, 0], [1, 1]], dtype, None);
        assert_eq!(
            (t.t().dtype()?, values(&t.t())),
            (dtype, vec![1.0, 1.0, 0.0, 1.0])
        );
        assert_eq!(values(&t.sum(0)), [2.0, 1.0], "{dtype}");
        assert_eq!(values(&Tensor::new(&[2], dtype, None, None)), [0.0, 0.0]);
    }
    Ok(())
}

#[test]
fn complex_values_do_arithmetic_and_nothing_else() -> Result<()> {
    let z = Tensor::from_value([Complex::new(1.0, 2.0), Complex::new(0.0, -1.0)]);
    let found = ((&z * &z - 1) / Complex::new(0.0, 2.0) + &z).sum(..);
    assert_eq!(found.item::<Complex<f64>>()?, Complex::new(3.0, 4.0));
    assert_eq!(
        (Tensor::from_value(1f32) * Complex::new(0.0, 1.0)).dtype()?,
        Complex64
    );
    for refused in [op!(exp(&z)), z.max(..), z.less(&z)] {
        assert_fails(refused.to_array(), ErrorKind::DType, &["complex128"]);
    }
    Ok(())
}

#[test]
fn promotion_is_numpys_but_for_small_integers_that_become_floats() -> Result<()> {
    let of = |dtype| Tensor::new(&[2], dtype, None, Initializer::constant(1));
    for (found, expected) in [
        (of(UInt8) + 1, UInt8),
        (2.5 * of(Float16), Float16),
        (of(UInt8) + of(Int8), Int16),
        (of(Int32) * of(Float32), Float64),
        (of(Float16) + 1f32, Float32),
        (of(Int16) / 2, Float32),
        (of(Bool).mean(..), Float32),
        (op!(sqrt(of(UInt8))), Float32),
        (of(Int8) + 0.5, Float32),
        (of(Int32) / 2, Float64),
        (of(Int8).sum(..), Int64),
        (of(UInt16).sum(..), UInt64),
        (of(UInt64) + u64::MAX, UInt64),
    ] {
        assert_eq!(found.to_array()?.dtype(), expected, "{found:?}");
    }
    assert_fails(
        (of(UInt8) + 300).check(),
        ErrorKind::Value,
        &["300", "uint8"],
    );
    Ok(())
}

#[test]
fn broadcasting_covers_rank_0_and_empty_tensors() -> Result<()> {
    let sum = counting(&[2, 1]) * 10 + counting(&[3]) - Tensor::from_value(1.0);
    assert_eq!(
        sum.to_ndarray::<f64>()?,
        array![[-1.0, 0.0, 1.0], [9.0, 10.0, 11.0]].into_dyn()
    );
    let empty = counting(&[0, 3]) + counting(&[3]);
    assert_eq!(
        (empty.to_array()?.shape(), values(&empty.sum(0))),
        (&[0, 3][..], vec![0.0; 3])
    );
    assert_eq!(values(&(1 - -counting(&[2]) / 4)), [1.0, 1.25]);
    assert_eq!(values(&(6.0 / (counting(&[2]) + 2))), [3.0, 2.0]);
    Ok(())
}

#[test]
fn an_initializer_runs_once_when_the_value_is_first_needed() -> Result<()> {
    let runs = Arc::new(AtomicUsize::new(0));
    let counter = runs.clone();
    let custom = Initializer::from_fn(move |shape, _| {
        counter.fetch_add(1, Relaxed);
        Ok(vec![7; shape.iter().product()])
    });
    let t = Tensor::new(&[2, 2], Float32, None, custom);
    let doubled = &t + &t;
    assert_eq!((doubled.shape()?, runs.load(Relaxed)), (vec![2, 2], 0));
    assert_eq!(
        (doubled.to_vec::<f32>()?, values(&t)),
        (vec![14.0; 4], vec![7.0; 4])
    );
    assert_eq!(runs.load(Relaxed), 1);

    let short = Tensor::new(&[3], Int8, None, Initializer::from_fn(|_, _| Ok([1, 2])));
    assert_fails(short.to_array(), ErrorKind::Shape, &["[3]", "[2]"]);
    assert_eq!(
        values(&Tensor::new(
            &[3],
            Int8,
            None,
            Initializer::range(5.0, -2.0)
        )),
        [5.0, 3.0, 1.0]
    );
    Ok(())
}

#[test]
fn random_initializers_follow_their_distributions_and_the_seed() -> Result<()> {
    let draw = |how| Tensor::new(&[40_000], Float64, None, how);
    croton::seed(3);
    let (even, bell) = (
        draw(Initializer::uniform(2.0, 6.0)),
        draw(Initializer::normal(-1.0, 3.0)),
    );
    let found = [
        even.min(..),
        even.max(..),
        even.mean(..),
        bell.mean(..),
        bell.std(..),
    ];
    assert_close(
        &found.map(|t| values(&t)[0]),
        &[2.0, 6.0, 4.0, -1.0, 3.0],
        0.05,
    );
    assert_ne!(
        draw(Initializer::uniform(2.0, 6.0)).to_array()?,
        even.to_array()?
    );
    croton::seed(3);
    assert_eq!(
        draw(Initializer::uniform(2.0, 6.0)).to_array()?,
        even.to_array()?
    );
    let noise = op!(normal([4]));
    assert_eq!(values(&(&noise * 1)), values(&noise));
    assert_ne!(values(&op!(normal([4]))), values(&noise));
    Ok(())
}

#[test]
fn devices_are_named_four_ways_and_do_not_mix() -> Result<()> {
    let cpu = Device::default();
    for found in [
        Device::get(None),
        Device::get(0),
        Device::get("cpu"),
        Device::get(&cpu),
    ] {
        assert_eq!(found?, cpu);
    }
    assert_fails(Device::get(99), ErrorKind::Value, &["99", "cpu"]);
    assert_fails(
        Tensor::new(&[1], Bool, "tpu", None).check(),
        ErrorKind::Value,
        &["tpu"],
    );

    let other = Device::cpu(1)?;
    let (here, there) = (
        counting(&[2]),
        Tensor::from_value_with([5.0, 5.0], None, &other),
    );
    assert_fails(
        (&here + &there).check(),
        ErrorKind::Value,
        &["two devices", "`to`"],
    );
    let sum = here.to(&other) + &there;
    assert_eq!((values(&sum), sum.device()), (vec![5.0, 6.0], other));
    Ok(())
}

#[test]
fn a_device_counts_its_live_buffers() -> Result<()> {
    let device = Device::cpu(1)?;
    let live = || (device.live_buffers(), device.live_bytes());
    let a = Tensor::new(&[100], Float32, &device, None);
    let b = a.cast(Float64) + 1;
    assert_eq!(live(), (0, 0));
    assert_eq!((b.buffer()?.size(), b.buffer()?.device()), (800, &device));
    assert_eq!(live(), (2, 1200));
    drop((a, b));
    assert_eq!(live(), (0, 0));
    Ok(())
}

#[test]
fn values_go_in_and_come_out() -> Result<()> {
    let source = array![[1i16, 2, 3], [4, 5, 6]];
    let t = Tensor::from_value(source.slice(s![.., ..;-2]));
    assert_eq!(t.to_ndarray::<i16>()?, array![[3, 1], [6, 4]].into_dyn());
    let mut out = Array2::<i16>::zeros((2, 2));
    t.t().read_into(&mut out)?;
    assert_eq!(out, array![[3, 6], [1, 4]]);
    assert_fails(
        t.read_into(&mut Array2::<i16>::zeros((1, 4))),
        ErrorKind::Shape,
        &["[1, 4]"],
    );
    assert_fails(t.to_vec::<f32>(), ErrorKind::DType, &["int16", "float32"]);
    assert_eq!(
        Array::from(source.slice_move(s![1.., ..])).as_slice::<i16>()?,
        [4, 5, 6]
    );

    let dtypes = [
        Value::from(1),
        1.0.into(),
        true.into(),
        [1f32].into(),
        vec![Value::from(1), 0.5.into()].into(),
    ];
    assert_eq!(
        dtypes.map(|value| Tensor::from_value(value).dtype().unwrap()),
        [Int64, Float64, Bool, Float32, Float64]
    );
    assert_eq!(
        Tensor::from_value_with(&t, Float32, None).to_vec::<f32>()?,
        [3.0, 1.0, 6.0, 4.0]
    );
    assert_fails(
        Tensor::from_value(vec![vec![1], vec![]]).check(),
        ErrorKind::Shape,
        &["one length"],
    );

    let later = t.copy();
    assert!(later.seq_id() > t.seq_id());
    assert_eq!((t.name(), t.ndim()?), (format!("#{}", t.seq_id()), 2));
    Ok(())
}

#[test]
fn set_converts_and_leaves_other_tensors_alone() -> Result<()> {
    let a = Tensor::new(&[2, 2], Int32, None, Initializer::constant(1));
    let (b, clone, copy) = (&a + 1, a.clone(), a.copy());
    assert_eq!(
        a.set([1.9, -2.9, 3.0, 4.0])?.to_vec::<i32>()?,
        [1, -2, 3, 4]
    );
    assert_eq!(
        (values(&b), values(&clone), values(&copy)),
        (vec![2.0; 4], vec![1.0; 4], vec![1.0; 4])
    );
    assert_eq!((a.set(7)?.shape()?, values(&a)), (vec![2, 2], vec![7.0; 4]));
    assert_eq!(values(a.set(counting(&[4, 1]))?), [0.0, 1.0, 2.0, 3.0]);
    assert_fails(a.set([1, 2]), ErrorKind::Shape, &["4 elements", "got 2"]);
    assert_fails(shared([1])?.set(2), ErrorKind::Value, &["set_value"]);
    Ok(())
}

#[test]
fn as_shape_shares_its_storage() -> Result<()> {
    let a = counting(&[2, 3]);
    let (flat, reshaped) = (a.as_shape(&[6]), a.reshape([-1]));
    flat.set_at(index![4], 40)?;
    a.set_at(index![0, ..2], [7, 8])?;
    assert_eq!(
        (a.shape()?, values(&a)),
        (vec![2, 3], vec![7.0, 8.0, 2.0, 3.0, 40.0, 5.0])
    );
    assert_eq!(((&flat * 1).shape()?, values(&flat)), (vec![6], values(&a)));
    assert_eq!(flat.buffer()?, a.buffer()?);
    assert_eq!(values(&reshaped), [0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
    assert_eq!(values(&grad(&(&flat * 3).sum(..), &flat)), [3.0; 6]);
    assert_fails(
        a.as_shape(&[4]).check(),
        ErrorKind::Shape,
        &["[2, 3]", "[4]"],
    );
    Ok(())
}

#[test]
fn slices_are_read_and_written_as_in_numpy() -> Result<()> {
    let t = counting(&[2, 3, 4]);
    let backwards = Index::Slice {
        start: Some(-1),
        stop: Some(0),
        step: -2,
    };
    let picked = t
        .get(index![Index::Ellipsis, Index::NewAxis, backwards.clone()])
        .get(index![1]);
    assert_eq!(picked.shape()?, [3, 1, 2]);
    assert_eq!(values(&picked), [15.0, 13.0, 19.0, 17.0, 23.0, 21.0]);
    assert_eq!(t.get(index![5.., 0]).to_array()?.shape(), [0, 4]);
    let (rows, mask) = (
        Tensor::from_value([2, 0]),
        Tensor::from_value([[true, false, false], [false, false, true]]),
    );
    assert_eq!(values(&t.get(index![1, &rows, -1])), [23.0, 15.0]);
    assert_eq!(values(&t.get(index![&mask, 1..3])), [1.0, 2.0, 21.0, 22.0]);

    t.set_at(index![Index::Ellipsis, backwards], [[-1, -2]])?
        .set_at(index![&mask], 0)?;
    assert_eq!(
        values(&t.get(index![0, ..2])),
        [0.0, 0.0, 0.0, 0.0, 4.0, -2.0, 6.0, -1.0]
    );
    assert_fails(
        t.get(index![2]).check(),
        ErrorKind::Index,
        &["index 2", "length 2"],
    );
    assert_fails(t.get(index![&rows]).to_array(), ErrorKind::Index, &["2"]);
    assert_fails(
        t.get(index![.., &mask]).check(),
        ErrorKind::Index,
        &["[2, 3]", "[3, 4]"],
    );
    assert_fails(t.set_at(index![0], [1, 2, 3]), ErrorKind::Shape, &["3"]);
    let open = input("m", Bool, &[None]);
    assert_fails(
        t.get(index![&open]).check(),
        ErrorKind::DType,
        &["mask", "where"],
    );
    Ok(())
}

#[test]
fn shapes_change_and_axes_reduce() -> Result<()> {
    let t = counting(&[2, 3, 2]);
    assert_eq!(
        (t.reshape([-1, 4]).shape()?, t.t().shape()?),
        (vec![3, 4], vec![2, 3, 2])
    );
    let moved = t.transpose(&[1, 2, 0], UInt8);
    assert_eq!(
        moved.to_vec::<u8>()?,
        [0, 6, 1, 7, 2, 8, 3, 9, 4, 10, 5, 11]
    );
    assert_eq!(
        (values(&t.sum([0, 2])), values(&t.mean(..))),
        (vec![14.0, 22.0, 30.0], vec![5.5])
    );
    assert_eq!(
        (values(&t.min(-1))[5], values(&t.max([0, 1]))),
        (10.0, vec![10.0, 11.0])
    );
    assert_eq!(
        (t.std(Axes::keepdims(0)).shape()?, values(&t.std(0))),
        (vec![1, 3, 2], vec![3.0; 6])
    );
    assert_eq!(t.sum(Axes::keepdims(..)).shape()?, [1, 1, 1]);
    Ok(())
}

#[test]
fn statistics_are_ops_too() {
    let x = Tensor::from_value([[1, 4], [2, -2], [6, 4]]);
    assert_close(&values(&op!(cov(&x))), &[7.0, 3.0, 3.0, 12.0], 1e-14);
    assert_close(
        &values(&op!(cov(x.get(index![.., 1]), ddof = 0))),
        &[8.0],
        1e-14,
    );
    assert_eq!(values(&op!(histogram(&x, 2, 0, 6))), [2.0, 3.0]);
    assert_eq!(
        values(&op!(confusion([0, 1, 1], [1, 1, 1], 2))),
        [0.0, 1.0, 0.0, 2.0]
    );
}

#[test]
fn a_bad_op_carries_its_error_and_its_line() {
    let (wrong, line) = (counting(&[2, 3]).matmul(counting(&[2, 3])), line!());
    let later = op!(relu(wrong.sum(0) + 1));
    let place = format!("tensors.rs:{line}:");
    assert_fails(
        later.to_array(),
        ErrorKind::Shape,
        &["matmul", "[2, 3]", &place],
    );
    assert_fails(later.shape(), ErrorKind::Shape, &[&place]);
    assert_fails(op!(rleu(1)).check(), ErrorKind::Value, &["rleu", "relu"]);
    assert_fails(
        op!(sum(&counting(&[1]), dim = 0)).check(),
        ErrorKind::Value,
        &["dim", "axis"],
    );
    let (label, line) = (op!(cross_entropy(counting(&[1, 3]), [7])), line!());
    assert_fails(
        label.to_array(),
        ErrorKind::Index,
        &["cross_entropy", "7", &format!(":{line}:")],
    );
    assert_fails(
        input("x", Bool, &[]).to_array(),
        ErrorKind::Value,
        &["`x` has no value"],
    );
    assert_fails(
        croton::step().to_array(),
        ErrorKind::Value,
        &["only in a job"],
    );
    let vast = Tensor::new(&[1 << 44], Float32, None, None);
    assert_eq!(vast.to_array().unwrap_err().kind(), ErrorKind::Limit);
}

#[test]
fn no_op_panics_whatever_it_is_given() {
    let open = input("x", Float32, &[None, Some(2)]);
    let junk: Vec<Value> = vec![
        Value::None,
        (-1).into(),
        0.into(),
        2.into(),
        i64::MIN.into(),
        f64::NAN.into(),
        "a".into(),
        true.into(),
        Vec::<i64>::new().into(),
        [0, 0].into(),
        counting(&[]).into(),
        counting(&[2, 2]).into(),
        counting(&[0]).into(),
        counting(&[1, 1, 2, 2]).into(),
        Tensor::from_value([1, 0]).into(),
        Complex::new(1.0, 1.0).into(),
        open.into(),
    ];
    let (mut state, mut computed) = (1u64, 0);
    let mut roll = |sides: usize| {
        state = state
            .wrapping_mul(6364136223846793005)
            .wrapping_add(1442695040888963407);
        (state >> 33) as usize % sides
    };
    for op in Registry::default().ops() {
        for _ in 0..40 {
            let _scope = croton::Scope::new().enter();
            let needed = op
                .parameters
                .iter()
                .filter(|parameter| parameter.default.is_none())
                .count();
            let given = (0..needed + roll(2)).map(|_| junk[roll(junk.len())].clone());
            computed += usize::from(
                given
                    .fold(Call::new(&op.name), Call::arg)
                    .apply()
                    .to_array()
                    .is_ok(),
            );
        }
    }
    assert!(
        computed > 500,
        "only {computed} calls got as far as a value"
    );
}

#[test]
fn long_histories_collapse_and_grad_says_so() -> Result<()> {
    let device = Device::cpu(1)?;
    let start = Tensor::from_value_with([0.0, 1.0], None, &device);
    let (other, mut x) = (start.copy(), start.clone());
    for step in 0..100_000 {
        x = x + 1;
        if step == 1000 {
            assert_eq!(values(&grad(&x.sum(..), &start)), [1.0, 1.0]);
        }
    }
    assert_eq!(values(&x), [100_000.0, 100_001.0]);
    assert!(device.live_buffers() <= 4, "{}", device.live_buffers());
    assert_fails(
        grad(&x.sum(..), &start).check(),
        ErrorKind::Value,
        &["forgotten"],
    );
    assert_eq!(values(&grad(&(&x * &other).sum(..), &other)), values(&x));

    let written = start.copy();
    written.set_at(index![0], 5)?;
    assert_fails(
        grad(&written.sum(..), &start).check(),
        ErrorKind::Value,
        &["forgotten"],
    );
    Ok(())
}

#[test]
fn a_history_over_a_variable_stays_and_drops_without_recursion() -> Result<()> {
    let w = shared(1.0)?;
    let deep = (0..30_000).fold(&w * 1, |x, _| x + 1);
    w.set_value(2.0)?;
    assert_eq!(values(&deep), [30_002.0]);
    Ok(())
}

#[test]
fn a_logarithm_stays_stable_however_its_operand_was_picked_and_read() {
    let probabilities = op!(softmax(Tensor::from_value([0f32, 1000.0])));
    let picked = (0..8).fold(probabilities, |p, _| {
        let flipped = op!(flip(&p));
        flipped.to_array().unwrap();
        flipped
    });
    assert_eq!(
        (values(&picked), values(&op!(log(&picked)))),
        (vec![0.0, 1.0], vec![-1000.0, 0.0])
    );
}

#[test]
fn gradients_nest_and_reading_changes_no_bit() -> Result<()> {
    let logits = Tensor::from_value([0f32, 1000.0]);
    let probabilities = op!(softmax(&logits));
    assert_eq!(values(&probabilities), [0.0, 1.0]);
    let loss = -op!(log(&probabilities)).get(index![0]);
    assert_eq!(
        (values(&loss), values(&grad(&loss, &logits))),
        (vec![1000.0], vec![-1.0, 1.0])
    );

    let x = Tensor::from_value(0.5);
    let slope = grad(&op!(sin(&x)), &x);
    assert_close(
        &values(&grad(&grad(&slope, &x), &x)),
        &[-(0.5f64.cos())],
        1e-15,
    );
    let same = x.copy();
    assert_eq!(values(&grad(&(&x * 2 + &same * 5), &same)), [5.0]);
    assert_eq!(values(&grad(&slope, &counting(&[2]))), [0.0, 0.0]);
    assert_fails(
        grad(&logits, &logits).check(),
        ErrorKind::Shape,
        &["one float"],
    );
    Ok(())
}
