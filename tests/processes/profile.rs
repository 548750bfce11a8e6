//! `croton run --profile`.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::harness::Case;

#[test]
fn a_profile_shows_each_process_at_work_and_changes_no_bit() {
    let case = Case::mlp();
    let run = case.start("--workers 2 --profile trace.json").finish();
    run.ended(0, &["trace.json"]);
    assert_eq!(run.json()["digest"], case.run("")["digest"]);

    let trace: Value =
        serde_json::from_slice(&std::fs::read(case.path("trace.json")).unwrap()).unwrap();
    let all = trace["traceEvents"].as_array().unwrap();
    let mut costs = BTreeMap::<String, f64>::new();
    for event in all.iter().filter(|event| event["ph"] == "X") {
        let [kind, name] = ["cat", "name"].map(|key| event[key].as_str().unwrap());
        *costs.entry(format!("{kind}: {name}")).or_default() += event["dur"].as_f64().unwrap();
    }
    assert!(
        costs.keys().any(|name| name.starts_with("kernel: matmul")),
        "{costs:?}"
    );
    let mut costs = Vec::from_iter(&costs);
    costs.sort_by(|a, b| b.1.total_cmp(a.1));
    run.ended(
        0,
        &Vec::from_iter(costs[..10].iter().map(|cost| cost.0.as_str())),
    );

    let of = |process: &str| {
        let pid = &all
            .iter()
            .find(|event| event["args"]["name"] == process)
            .unwrap()["pid"];
        Vec::from_iter(
            all.iter()
                .filter(|event| event["pid"] == *pid && event["ph"] == "X"),
        )
    };
    assert!(
        of("coordinator")
            .iter()
            .any(|event| event["cat"] == "commit")
    );
    for worker in ["worker-0", "worker-1"].map(of) {
        let kinds = BTreeSet::from_iter(worker.iter().map(|event| event["cat"].as_str().unwrap()));
        assert_eq!(
            kinds,
            ["commit", "compile", "data", "exchange", "kernel"].into()
        );
        // One thread does it all, so each piece of work ends before the next begins.
        let time = |event: &Value, key: &str| event[key].as_f64().unwrap();
        let follows = |pair: &[&Value]| {
            time(pair[0], "ts") + time(pair[0], "dur") <= time(pair[1], "ts") + 0.01
        };
        assert!(worker.windows(2).all(follows));
    }
}

#[test]
fn a_profile_that_could_not_be_written_is_refused_before_the_run() {
    let case = Case::mlp();
    case.start("--profile missing/trace.json")
        .finish()
        .ended(2, &["missing/trace.json"]);
    case.start("--profile x.npy").finish().ended(2, &["x.npy"]);
    assert_eq!(case.read("x.npy").shape(), [715, 64]);
}
