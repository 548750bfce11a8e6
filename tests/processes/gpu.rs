//! Jobs on a GPU: the one that `CROTON_TEST_DEVICE` names, or else OpenCL's first.

use std::fs;

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{Case, Running, assert_same_result, in_some_run, signal};

fn device() -> String {
    std::env::var("CROTON_TEST_DEVICE").unwrap_or("opencl".into())
}

/// Equal batches and no second phase, which leaves few kernels to compile.
const JOB: &str = r#"
epochs = 30
graph = """
h = dropout(tanh(linear(x, 160, name="fc1")), 0.1)
loss = mean(cross_entropy(linear(h, 5, name="fc2"), y))
"""
data.train = { x = "x.npy", y = "y.npy" }

[[phase]]
data = "train"
batch = 143
shuffle = true
minimize = "loss"
optimizer = { kind = "sgd", lr = 0.2, momentum = 0.5 }
accumulate = { loss = "mean(loss)", rows = "sum(row)" }
"#;

fn case() -> Case {
    let case = Case::mlp();
    fs::write(case.path("job.toml"), JOB).unwrap();
    case
}

fn loss(result: &Value) -> f64 {
    result["accumulators"]["train.loss"].as_f64().unwrap()
}

#[test]
#[ignore = "needs OpenCL or CUDA"]
fn one_digest_on_any_workers_and_through_a_kill() {
    let (case, options) = (case(), format!("--device {} --set shards=3", device()));
    let alone = case.run(&options);
    in_some_run("it recovers", || {
        let mut running = case.start(&format!("{options} --fresh --workers 2"));
        running.wait_for("epoch 2/");
        running
            .child("worker")
            .into_iter()
            .for_each(|pid| _ = signal(pid, Signal::KILL));
        let disturbed = running.finish().succeeded();
        assert_same_result(&disturbed, &alone);
        disturbed["recoveries"] != 0
    });

    let on_the_cpu = case.run("--set shards=3");
    assert!(
        (loss(&alone) / loss(&on_the_cpu) - 1.0).abs() < 1e-4,
        "{alone} and {on_the_cpu}"
    );
    assert_eq!(alone["accumulators"]["train.rows"], 715 * 714 / 2);
}

#[test]
#[ignore = "needs OpenCL or CUDA"]
fn a_job_keeps_to_the_gpu_that_it_began_on() {
    let (case, options) = (case(), format!("--device {} --set epochs=1", device()));
    // One epoch reads each row once, so here the data does not stay on the device.
    let first = case.run(&options);
    assert!((loss(&first) / loss(&case.run("--set epochs=1")) - 1.0).abs() < 1e-4);
    case.start(&options)
        .finish()
        .ended(2, &["holds another job"]);

    assert_same_result(&case.run(&format!("{options} --set shards=1")), &first);
    case.run(&options);
    fs::write(case.path("out/.state/gpu"), "an older card\n").unwrap();
    case.start(&options)
        .finish()
        .ended(2, &["began on an older card", "--any-gpu"]);
    assert_same_result(
        &case
            .start(&format!("{options} --any-gpu"))
            .finish()
            .succeeded(),
        &first,
    );
}

#[test]
fn a_missing_device_is_listed_and_refused_with_its_remedy() {
    let case = case();
    let without_gpus = |arguments: &str| {
        let mut command = case.croton(arguments);
        command
            .env("CUDA_VISIBLE_DEVICES", "")
            .env("OCL_ICD_VENDORS", case.path(""));
        Running::start(command.env_remove("OCL_ICD_FILENAMES")).finish()
    };
    let listed = without_gpus("devices --json").succeeded();
    let usable = listed["devices"]
        .as_array()
        .unwrap()
        .iter()
        .map(|device| (&device["name"], &device["usable"]));
    let usable = Vec::from_iter(usable.map(|(name, usable)| format!("{name} {usable}")));
    assert_eq!(
        usable,
        [r#""cpu" true"#, r#""cuda:0" false"#, r#""opencl:0" false"#]
    );

    without_gpus("run job.toml --json --device cuda")
        .ended(2, &["cannot use cuda:0", "NVIDIA's driver"]);
    without_gpus("run job.toml --json --device opencl:1")
        .ended(2, &["cannot use opencl:1", "PoCL"]);
    without_gpus("run job.toml --json --device tpu").ended(2, &["cpu, cuda or opencl"]);
    without_gpus("check job.toml --json --device cuda").succeeded();
}
