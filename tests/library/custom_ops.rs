//! Users' own ops, in this process. `examples` runs one on workers.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc::channel,
    },
    time::Duration,
};

use croton::{
    Array, CustomOp, DType::*, Device, Error, ErrorKind, Job, Linker, Network, Phase, Registry,
    Result, Scope, Session, Shared, Tensor, TensorType, function, grad, input, op, shared,
};

use crate::{assert_fails, floats, local, values};

/// `x + by`, whose fast form adds `error` as well.
fn shift(error: f64, fast_runs: Arc<AtomicUsize>) -> CustomOp {
    portable_shift()
        .native(move |_, outputs, attributes| {
            fast_runs.fetch_add(1, Relaxed);
            let by = attributes.float("by")? + error;
            outputs[0]
                .as_mut_slice::<f64>()?
                .iter_mut()
                .for_each(|x| *x += by);
            Ok(())
        })
        .destroys(0, "x")
}

fn portable_shift() -> CustomOp {
    CustomOp::new(
        "shift",
        &["x"],
        |types, _| match types[0].dtype {
            Float64 => Ok(types.to_vec()),
            other => Err(Error::new(
                ErrorKind::DType,
                format!("it needs float64, not {other}"),
            )),
        },
        |x, attributes| {
            Ok(vec![
                (&x[0].view::<f64>()? + attributes.float("by")?).into(),
            ])
        },
    )
    .attribute("by", Some(1.into()))
}

fn run(op: CustomOp, linker: Linker) -> Result<Vec<f64>> {
    let (ops, x) = (Registry::default().with(op)?, input("x", Float64, &[None]));
    let f = function(&[&x], &[&op!(ops => shift(&x * 2, by = 10))])
        .linker(linker)
        .build()?;
    Ok(floats(&f.call([[1.0, 2.0]])?[0]))
}

#[test]
fn the_linker_chooses_the_form() -> Result<()> {
    let runs = Arc::new(AtomicUsize::new(0));
    for (linker, fast) in [
        (Linker::Reference, 0),
        (Linker::Fast, 1),
        (Linker::Auto, 1),
        (Linker::Check, 1),
    ] {
        assert_eq!(
            (
                run(shift(0.0, runs.clone()), linker)?,
                runs.swap(0, Relaxed)
            ),
            (vec![12.0, 14.0], fast)
        );
    }
    assert_eq!(run(portable_shift(), Linker::Auto)?, [12.0, 14.0]);
    assert_fails(
        run(portable_shift(), Linker::Fast),
        ErrorKind::Unsupported,
        &["shift", "no fast kernel"],
    );
    assert_fails(
        run(shift(0.5, runs), Linker::Check),
        ErrorKind::Value,
        &["shift at", "12.5", "12.0"],
    );
    Ok(())
}

#[test]
fn no_overwrite_is_ever_visible() -> Result<()> {
    let (ops, w) = (
        Registry::default().with(shift(0.0, Arc::default()))?,
        shared([1.0, 2.0])?,
    );
    let doubled = &w * 2;
    let outputs = [
        &op!(ops => shift(&w)),
        &op!(ops => shift(&doubled)),
        &(&doubled + 0),
        &w,
    ];
    let found = function(&[], &outputs)
        .linker(Linker::Fast)
        .build()?
        .run()?;
    assert_eq!(
        Vec::from_iter(found.iter().flat_map(floats)),
        [2.0, 3.0, 3.0, 5.0, 2.0, 4.0, 1.0, 2.0]
    );
    assert_eq!(values(&w), [1.0, 2.0]);
    Ok(())
}

#[test]
fn misuse_and_faulty_ops_are_errors() -> Result<()> {
    let (ops, x) = (
        Registry::default().with(portable_shift())?,
        Tensor::from_value([1.0]),
    );
    assert_fails(
        op!(ops => shift([1])).check(),
        ErrorKind::DType,
        &["shift", "int64"],
    );
    assert_fails(op!(shift(&x)).check(), ErrorKind::Value, &["no op `shift`"]);
    assert_fails(
        op!(ops => shift(&x, by = "a")).to_array(),
        ErrorKind::Value,
        &["`by`", "number"],
    );
    assert_fails(
        grad(&op!(ops => shift(&x)).sum(..), &x).check(),
        ErrorKind::Unsupported,
        &["shift", "no gradient"],
    );
    let open = input("open", Float64, &[None]);
    let shifted = op!(ops => shift(&open));
    assert_fails(
        grad(&shifted.sum(..), &open).check(),
        ErrorKind::Unsupported,
        &["no gradient"],
    );
    grad(&(op!(stop_gradient(&shifted)) * &open).sum(..), &open).check()?;
    grad(&(&shifted * &x).sum(..), &x).check()?;
    assert_fails(
        ops.clone().with(portable_shift()),
        ErrorKind::Value,
        &["already"],
    );
    assert_fails(
        Registry::default().with(portable_shift().destroys(0, "y")),
        ErrorKind::Value,
        &["`y`"],
    );
    let listed = ops
        .ops()
        .into_iter()
        .find(|op| op.name == "shift")
        .unwrap()
        .parameters;
    let listed = Vec::from_iter(
        listed
            .iter()
            .map(|parameter| (&*parameter.name, parameter.default.as_deref())),
    );
    assert_eq!(listed, [("x", None), ("by", Some("1"))]);

    let faulty = |portable: fn(&[Array]) -> Result<Vec<Array>>| {
        let op = CustomOp::new(
            "bad",
            &["x"],
            |types, _| Ok(types.to_vec()),
            move |x, _| portable(x),
        );
        op!(Registry::default().with(op)? => bad(&x)).to_array()
    };
    assert_fails(
        faulty(|x| Ok(vec![x[0].cast(Int8)])),
        ErrorKind::Shape,
        &["bad at", "float64 [1]", "int8 [1]"],
    );
    assert_fails(
        faulty(|_| panic!("oops")),
        ErrorKind::Value,
        &["bad at", "oops"],
    );
    let reads_a_tensor = |x: &[Array]| Ok(vec![(Tensor::from_value(&x[0]) + 1).to_array()?]);
    assert_fails(
        faulty(reads_a_tensor),
        ErrorKind::Unsupported,
        &["cannot read tensors"],
    );
    assert_eq!(values(&(&x + 1)), [2.0]);
    Ok(())
}

/// Gives the largest element so far, and how many calls there have been.
fn record() -> CustomOp {
    let scalar = |dtype| TensorType {
        dtype,
        shape: Vec::new(),
    };
    CustomOp::new(
        "record",
        &["x"],
        move |_, _| Ok(vec![scalar(Float64), scalar(Int64)]),
        |inputs, _| {
            let best = floats(&inputs[0])
                .into_iter()
                .fold(inputs[1].item()?, f64::max);
            let both = [
                Array::scalar(best),
                Array::scalar(inputs[2].item::<i64>()? + 1),
            ];
            Ok([both.clone(), both].concat())
        },
    )
    .state(|_, _| Ok(vec![Array::scalar(f64::NEG_INFINITY), Array::scalar(0i64)]))
}

#[test]
fn declared_state_carries_over_calls_and_into_jobs() -> Result<()> {
    let (ops, x) = (
        Registry::default().with(record())?,
        input("x", Float64, &[None]),
    );
    let both = ops.call("record").arg(&x).apply_all()?;
    let f = function(&[&x], &[&both[0], &both[1]]).build()?;
    f.call([[1.0, 5.0]])?;
    assert_eq!(
        Vec::from_iter(f.call([[2.0]])?.iter().flat_map(floats)),
        [5.0, 2.0]
    );

    let phase = Phase::new("p")
        .data(&x, [3.0, 9.0, 4.0])
        .batch(2)
        .accumulate("calls", &both[1].max(..));
    let outcome = Session::default().run(&Job::builder([phase]).shards(2).build()?)?;
    assert_eq!(floats(&outcome.accumulators()["p.calls"]), [4.0]);
    assert_eq!(
        Vec::from_iter(f.call([[0.0]])?.iter().flat_map(floats)),
        [9.0, 5.0]
    );
    assert_fails(
        op!(ops => record(&x)).check(),
        ErrorKind::Value,
        &["2 results", "apply_all"],
    );
    Ok(())
}

#[test]
fn a_call_holds_up_only_its_own_variables() -> Result<()> {
    let ((entered, has_entered), (release, is_released)) = (channel(), channel::<()>());
    let is_released = Mutex::new(is_released);
    let waits = CustomOp::new(
        "waits",
        &["x"],
        |types, _| Ok(types.to_vec()),
        move |x, _| {
            entered.send(()).unwrap();
            is_released
                .lock()
                .unwrap()
                .recv_timeout(Duration::from_secs(60))
                .unwrap();
            Ok(x.to_vec())
        },
    );
    let (ops, other) = (Registry::default().with(waits)?, shared(1.0)?);
    let w = Shared::builder().target(Device::cpu(1)?).build(1.0)?;
    let slow = function(&[], &[])
        .update(&w, op!(ops => waits(&w)) + 1)
        .build()?;
    let call = std::thread::spawn(move || slow.run());
    has_entered.recv().unwrap();
    function(&[], &[])
        .update(&other, &other * 5)
        .build()?
        .run()?;
    release.send(()).unwrap();
    call.join().unwrap()?;
    assert_eq!((values(&w), values(&other)), (vec![2.0], vec![5.0]));
    Ok(())
}

#[test]
fn a_network_has_its_registrys_ops() -> Result<()> {
    let mut net = Network::with_registry(&Registry::default().with(portable_shift())?);
    let out = net.add("shift", [("x", "a")])?.remove(0);
    Scope::current().create_var("a").set_value([1.0])?;
    net.run(None)?;
    assert_eq!(values(&out), [2.0]);
    Ok(())
}

#[test]
fn a_worker_that_lacks_an_op_is_named_before_anything_runs() -> Result<()> {
    let (ops, x) = (
        Registry::default().with(portable_shift())?,
        input("x", Float64, &[None]),
    );
    let (y, session) = (op!(ops => shift(&x)), local(1));
    let words = ["worker-0 lacks the op `shift` version 1"];
    let job =
        Job::builder([Phase::new("p").data(&x, [1.0]).accumulate("y", &y.sum(..))]).build()?;
    assert_fails(session.run(&job), ErrorKind::Unsupported, &words);
    assert_fails(
        session.within(|| function(&[&x], &[&y]).build()?.call([[1.0]])),
        ErrorKind::Unsupported,
        &words,
    );
    assert_eq!(
        floats(&Session::default().run(&job)?.accumulators()["p.y"]),
        [2.0]
    );
    Ok(())
}
