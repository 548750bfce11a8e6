//! The public library, used as a program outside the project would use it.

mod accumulators;
mod cluster;
mod custom_ops;
mod data;
mod examples;
mod functions;
mod gpu;
mod jobs;
mod kills;
mod models;
mod networks;
mod sessions;
mod tensors;
mod variables;

use std::fmt::Debug;

use croton::{Array, DType, ErrorKind, Linker, LocalBuilder, Result, Session, Tensor};

const CROTON: &str = env!("CARGO_BIN_EXE_croton");

fn local(workers: usize) -> Session {
    LocalBuilder::new(workers)
        .threads(1)
        .program(CROTON)
        .start()
        .unwrap()
}

/// Does the same work in this process and on two workers, and expects the same bits. With a linker
/// named, the workers also get the calls that the coordinator would compute itself.
fn in_each_session<T: PartialEq + Debug>(work: impl Fn() -> Result<T>) -> T {
    let linked = LocalBuilder::new(2)
        .threads(1)
        .program(CROTON)
        .linker(Linker::Auto);
    let [here, there, on_workers] =
        [Session::default(), local(2), linked.start().unwrap()].map(|session| {
            croton::seed(0);
            let _scope = croton::Scope::new().enter();
            session.within(&work).unwrap()
        });
    assert_eq!([&here, &here], [&there, &on_workers]);
    here
}

fn floats(array: &Array) -> Vec<f64> {
    array.cast(DType::Float64).as_slice().unwrap().to_vec()
}

#[track_caller]
fn values(tensor: &Tensor) -> Vec<f64> {
    floats(&tensor.to_array().unwrap())
}

#[track_caller]
fn assert_close(found: &[f64], expected: &[f64], tolerance: f64) {
    let close = found
        .iter()
        .zip(expected)
        .all(|(a, b)| (a - b).abs() <= tolerance);
    assert!(
        close && found.len() == expected.len(),
        "{found:?} is not {expected:?}"
    );
}

#[track_caller]
fn assert_fails<T: Debug>(result: Result<T>, kind: ErrorKind, words: &[&str]) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert!(
        words.iter().all(|word| error.to_string().contains(word)),
        "{error}"
    );
}

#[test]
fn handles_cross_threads() {
    fn check<T: Send + Sync>() {}
    check::<(
        Tensor,
        Array,
        Session,
        croton::Shared,
        croton::Function,
        croton::Accumulator,
    )>();
    check::<(
        croton::Job,
        croton::Phase,
        croton::Outcome,
        croton::RunningJob,
        croton::Error,
    )>();
    check::<(
        croton::Network,
        croton::Scope,
        croton::Registry,
        croton::Device,
        croton::Buffer,
    )>();
}
