//! The programs and job files in `examples/`.

use std::{path::Path, process::Command};

use serde_json::Value;

use crate::CROTON;

/// What a program prints. `cargo test` builds the examples beside the command.
fn output(program: &str, arguments: &str) -> Result<String, String> {
    let example = Path::new(CROTON).with_file_name("examples").join(program);
    let out = tempfile::tempdir().unwrap();
    let mut command = Command::new(if program == "croton" {
        CROTON.into()
    } else {
        example
    });
    command
        .args(arguments.split_whitespace())
        .current_dir(env!("CARGO_MANIFEST_DIR"));
    if arguments.starts_with("run") {
        command.arg("--json").arg("--out").arg(out.path());
    }
    let run = command
        .output()
        .expect("run `cargo build --examples` first");
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if run.status.success() {
        Ok(text(run.stdout))
    } else {
        Err(text(run.stderr))
    }
}

fn json(program: &str, arguments: &str) -> Value {
    serde_json::from_str(&output(program, arguments).unwrap()).unwrap()
}

#[test]
fn the_running_mean() {
    assert!(
        output("running_mean", "")
            .unwrap()
            .ends_with("the mean is [3.0, 30.0]\n")
    );
}

#[test]
fn logistic_regression_learns_the_same_on_its_own_workers() {
    let here = output("logistic_regression", "").unwrap();
    assert_eq!(output("logistic_regression", "2").unwrap(), here);
    assert!(here.starts_with("step 0: loss 0.6931"), "{here}");
    assert!(
        here.rsplit_once("accuracy ")
            .unwrap()
            .1
            .trim()
            .parse::<f64>()
            .unwrap()
            > 0.97,
        "{here}"
    );
}

#[test]
fn the_network_is_printed_shape_inferred_and_run() {
    let printed = output("network", "").unwrap();
    for line in [
        "Op(add_two), inputs:(a, b), outputs:(add_two@OUT@0).",
        "\"fc@OUT@1\": [1, 2]",
        "[0.5, 0.5]",
    ] {
        assert!(printed.contains(line), "{printed}");
    }
}

#[test]
fn a_users_own_command_runs_its_op_on_two_workers() {
    let two = json(
        "custom_op",
        "run examples/softsign.toml --workers 2 --heartbeat-timeout 100",
    );
    assert!(
        two["accumulators"]["train.accuracy"].as_f64().unwrap() > 0.7,
        "{two}"
    );
    assert!(
        two["workers"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|worker| worker["rows"] != 0)
            .count()
            == 2,
        "{two}"
    );
    assert_eq!(
        json("custom_op", "run examples/softsign.toml --linker fast")["digest"],
        two["digest"]
    );
    assert!(
        output("croton", "run examples/softsign.toml")
            .unwrap_err()
            .contains("no op `softsign`")
    );
}

#[test]
fn k_means_tightens_its_clusters() {
    let [first, last] = [1, 6].map(|epochs| {
        json(
            "croton",
            &format!("run examples/kmeans.toml --workers 2 --set epochs={epochs}"),
        )
    });
    let inertia = |result: &Value| result["accumulators"]["assign.inertia"].as_f64().unwrap();
    assert!(inertia(&last) < 0.5 * inertia(&first), "{first} {last}");
    let sizes = last["accumulators"]["assign.sizes"].as_array().unwrap();
    assert_eq!(
        sizes.iter().map(|size| size.as_f64().unwrap()).sum::<f64>(),
        3000.0
    );
}

#[test]
fn the_gpt_has_its_size_and_learns() {
    let shapes = json("croton", "check examples/gpt.toml --json");
    let count = |variable: &Value| {
        variable["shape"]
            .as_array()
            .unwrap()
            .iter()
            .map(|len| len.as_u64().unwrap())
            .product::<u64>()
    };
    assert_eq!(
        shapes["variables"]
            .as_object()
            .unwrap()
            .values()
            .map(count)
            .sum::<u64>(),
        10_942_720
    );

    let small =
        "--set data.text.t.window=17 --set phase.0.batch=4 --set phase.0.steps=4 --set epochs=2";
    let result = json("croton", &format!("run examples/gpt.toml {small}"));
    // Guessing among 256 bytes costs 5.55.
    assert!(
        result["accumulators"]["text.loss"].as_f64().unwrap() < 4.5,
        "{result}"
    );
}
