//! A model that is cut into stages gives the bits of one that is not.

use croton_graph::{Array, philox};
use serde_json::{Value, json};

use crate::harness::{Case, Running, Signal, assert_same_result, eventually, in_some_run, signal};

const TRAIN_AND_TEST: &str = r#"
[data.train]
x = "x.npy"
y = "y.npy"

[[phase]]
data = "train"
batch = 32
shuffle = true
minimize = "loss"
optimizer = { kind = "adamw", lr = 1e-3, clip_norm = 1 }
accumulate = { loss = "mean(loss)", early = "std(first)" }

[[phase]]
name = "test"
data = "train"
batch = 10
accumulate = { loss = "mean(loss)" }
write = { "logits.npy" = "logits" }
"#;

const CONVNET: &str = r#"
first = max_pool2d(relu(batch_norm(conv2d(x.reshape(-1, 1, 12, 12), 8, 3, name="c1"), name="n1")), 2)
h = relu(batch_norm(conv2d(first, 16, 3, name="c2"), name="n2"))
h = dropout(relu(linear(flatten(h), 64, name="fc1")), 0.2)
logits = linear(h, 5, name="fc2")
loss = mean(cross_entropy(logits, y))
"#;

const GPT_BLOCK: &str = r#"
qkv = linear(layer_norm(h, name="N.ln1"), 96, name="N.qkv").reshape(-1, 8, 3, 2, 16).transpose(2, 0, 3, 1, 4)
a = scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], is_causal=True)
h = h + linear(a.transpose(0, 2, 1, 3).reshape(-1, 8, 32), 32, name="N.proj")
h = h + linear(gelu(linear(layer_norm(h, name="N.ln2"), 64, name="N.up"), "tanh"), 32, name="N.down")
"#;

fn trained(graph: &str, x: Array, y: Array) -> Case {
    let job = format!("epochs = 3\nshards = 8\ngraph = \"\"\"{graph}\"\"\"{TRAIN_AND_TEST}");
    Case::new(&job).with("x.npy", &x).with("y.npy", &y)
}

fn labels(key: u64, shape: &[usize], classes: u32) -> Array {
    let draw = |index| i64::from(philox::block(3, key, index as u64)[0] % classes);
    Array::new(shape, (0..shape.iter().product()).map(draw).collect())
}

fn convnet() -> Case {
    let x = (0..75 * 144)
        .map(|i| philox::uniform_f32(1, 2, i))
        .collect();
    trained(CONVNET, Array::new([75, 144], x), labels(0, &[75], 5))
}

/// Its embedding is also its last layer.
fn gpt() -> Case {
    let graph = format!(
        "tok = shared(normal([256, 32]) * 0.1)\n\
         first = tok[x] + embedding(arange(8), 8, 32, name=\"pos\")\nh = first{}{}\
         logits = layer_norm(h, name=\"ln\") @ tok.T\n\
         loss = mean(cross_entropy(logits, y, axis=-1))\n",
        GPT_BLOCK.replace("N.", "b0."),
        GPT_BLOCK.replace("N.", "b1.")
    );
    trained(&graph, labels(1, &[75, 8], 256), labels(2, &[75, 8], 256))
}

fn variable_bytes(result: &Value) -> Vec<u64> {
    let workers = result["workers"].as_array().unwrap();
    workers
        .iter()
        .map(|worker| worker["variable_bytes"].as_u64().unwrap())
        .collect()
}

fn assert_one_digest_on_every_layout(case: &Case, epochs: usize) {
    let job = format!("--set epochs={epochs} --threads 1");
    let whole = case.run(&job);
    for (workers, stages) in [(2, 2), (3, 3), (4, 2)] {
        let layout = format!("{job} --workers {workers} --stages {stages}");
        let cut = case.run(&layout);
        assert_same_result(&cut, &whole);
        let (held, all) = (variable_bytes(&cut), variable_bytes(&whole)[0]);
        assert!(
            held.iter().all(|&bytes| bytes < all),
            "a worker holds it all: {held:?}"
        );
        assert!(
            workers > stages || held.iter().sum::<u64>() == all,
            "{held:?} are not {all}"
        );

        in_some_run("it recovers", || {
            let mut run = case.start(&format!("--fresh {layout} --commit-interval 0.02"));
            for victim in ["--name=worker-0", "coordinator", "--name=worker-1"] {
                run.catch_up();
                if run.sees("epoch ") {
                    run.child(victim)
                        .into_iter()
                        .for_each(|pid| _ = signal(pid, Signal::KILL));
                }
            }
            let disturbed = run.finish().succeeded();
            assert_same_result(&disturbed, &whole);
            disturbed["recoveries"] != 0
        });
    }
}

#[test]
fn an_mlp_gives_one_digest_in_any_stages_and_through_kills() {
    assert_one_digest_on_every_layout(&Case::mlp(), 15);
}

#[test]
fn so_does_a_convnet_with_batch_norm() {
    assert_one_digest_on_every_layout(&convnet(), 25);
}

#[test]
fn so_does_a_gpt_with_tied_embeddings() {
    assert_one_digest_on_every_layout(&gpt(), 15);
}

fn checked(case: &Case, options: &str) -> Value {
    Running::start(&mut case.croton(&format!("check job.toml --json {options}")))
        .finish()
        .succeeded()
}

fn assert_close(found: &Value, expected: &[f64]) {
    let rows = found
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|row| row.as_array().unwrap());
    let found = Vec::from_iter(rows.map(|number| number.as_f64().unwrap()));
    let close = found
        .iter()
        .zip(expected)
        .all(|(a, b)| (a - b).abs() < 1e-6);
    assert!(
        close && found.len() == expected.len(),
        "{found:?} is not {expected:?}"
    );
}

#[test]
fn a_weight_that_two_stages_use_gets_both_gradients() {
    let case = Case::over(
        Array::new([1, 2], vec![1.1, -0.7]),
        "graph = \"\"\"\nw = shared(load(\"w.npy\"))\nloss = sum(x @ w @ w)\ng = grad(loss, w)\n\"\"\"",
        "batch = 1\nupdate = { w = \"w - g\" }\naccumulate = { loss = \"sum(loss)\", g = \"sum(g)\" }",
    )
    .with("w.npy", &Array::new([2, 2], vec![0.4, -0.2, 0.7, 0.3]));
    let stages = &checked(&case, "--stages 2")["phases"]["d"]["stages"];
    assert!(
        stages[0]["bytes_sent"].as_u64() >= Some(48),
        "x @ w and w must cross: {stages}"
    );
    let result = case.run("--stages 2");
    assert_close(&json!([[result["accumulators"]["d.loss"]]]), &[-0.44]);
    assert_close(&result["accumulators"]["d.g"], &[0.17, 1.05, -0.57, -1.13]);
    assert_eq!(result["digest"], case.run("")["digest"]);
}

#[test]
fn clipping_takes_the_norm_over_all_stages() {
    // The gradients are b = 3 and a = 4.
    let case = Case::over(
        Array::new([1, 1], vec![1.0f32]),
        "graph = \"\"\"\na = shared(ones([1, 1]) * 4)\nb = shared(ones([1, 1]) * 3)\nloss = sum(x @ a @ b)\n\"\"\"",
        "batch = 1\nminimize = \"loss\"\noptimizer = { kind = \"sgd\", lr = 1, clip_norm = 1 }\n\
         [[phase]]\ndata = \"d\"\nname = \"then\"\naccumulate = { steps = \"sum(concat([4 - a, 3 - b]))\" }",
    );
    let stages = &checked(&case, "--stages 2")["phases"]["d"]["stages"];
    assert_eq!(
        [&stages[0]["variables"], &stages[1]["variables"]],
        [&json!(["a"]), &json!(["b"])]
    );
    let result = case.run("--stages 2");
    assert_close(&result["accumulators"]["then.steps"], &[0.6, 0.8]);
    assert_eq!(result["digest"], case.run("")["digest"]);
}

/// Four equal layers, of 12 MB each with their optimizer's state.
fn four_layers() -> Case {
    let layer = |n: usize| format!("h = tanh(linear(h, 1000, name=\"fc{n}\"))\n");
    let x = (0..16 * 1000)
        .map(|i| philox::uniform_f32(1, 2, i))
        .collect();
    Case::over(
        Array::new([16, 1000], x),
        &format!(
            "shards = 4\ngraph = \"\"\"\nh = x\n{}\"\"\"",
            String::from_iter((0..4).map(layer))
        ),
        "batch = 8\nminimize = \"mean(h * h)\"\noptimizer = { kind = \"adam\" }",
    )
}

#[test]
fn the_fewest_stages_that_fit_are_taken() {
    let case = four_layers();
    let needs = |stages| {
        checked(&case, &format!("--stages {stages}"))["worker_bytes"]
            .as_u64()
            .unwrap()
    };
    let layers = |report: &Value| {
        let stages = report["phases"]["d"]["stages"].as_array().unwrap();
        Vec::from_iter(
            stages
                .iter()
                .map(|stage| stage["variables"].as_array().unwrap().len()),
        )
    };
    assert_eq!(layers(&checked(&case, "--stages 4")), [2, 2, 2, 2]);
    assert_eq!(
        layers(&checked(
            &case,
            &format!("--workers 3 --memory {}", needs(2))
        )),
        [4, 4]
    );
    assert_eq!(
        checked(&case, &format!("--workers 4 --memory {}", needs(1)))["stages"],
        1
    );

    let cut = case
        .start(&format!("--workers 4 --memory {}", needs(4)))
        .finish();
    cut.ended(0, &["the model runs in 4 stages"]);
    assert!(
        variable_bytes(&cut.json())
            .iter()
            .all(|bytes| (12_000_000..12_100_000).contains(bytes))
    );
    assert_eq!(cut.json()["digest"], case.run("")["digest"]);

    for (options, saying) in [
        (
            format!("--workers 2 --memory {}", needs(4)),
            "4 such workers would hold it",
        ),
        (
            "--workers 2 --memory 1MiB".into(),
            "has at most 1.05 MB; use more memory",
        ),
        (
            format!("--stages 2 --memory {}", needs(4)),
            "use more stages",
        ),
        ("--workers 2 --stages 3".into(), "raise --workers"),
        ("--memory plenty".into(), "such as 600MB"),
    ] {
        case.start(&format!("--fresh {options}"))
            .finish()
            .ended(2, &[saying]);
    }
}

#[test]
fn a_cluster_cuts_again_as_workers_come_and_go() {
    let case = Case::mlp();
    let mut coordinator =
        Running::start(&mut case.croton("coordinator --state state --commit-interval 0.02"));
    coordinator.wait_for("listening on");
    let on = |command: &str| {
        Running::start(&mut case.croton(&format!("{command} --cluster state/cluster.json")))
    };
    let first = on("worker --threads 1");
    let mut job = on("submit job.toml --wait --stages 3 --set epochs=1000000000");
    job.wait_for("epoch 2/");
    let _second = on("worker --threads 1");
    job.wait_for("in 2 stages");
    let _third = on("worker --threads 1");
    job.wait_for("in 3 stages");
    job.wait_for("epoch ");
    drop(first);
    job.wait_for("in 2 stages");

    // The sum of all logits, in an epoch that is still to come, depends on every bit of every weight.
    let ask = |command: &str| on(&format!("{command} --json")).finish().succeeded();
    let listed = &ask("status")["jobs"][0];
    let pass = eventually("it goes on", || {
        let log = ask(&format!("logs {}", listed["id"].as_str()?));
        let is_later = |pass: &&Value| pass["step"].as_u64() > listed["steps"].as_u64();
        log["passes"]
            .as_array()?
            .iter()
            .filter(is_later)
            .rfind(|pass| pass["phase"] == "test")
            .cloned()
    });
    drop(coordinator);
    let alone = Case::mlp().run(&format!(
        "--set epochs={}",
        pass["epoch"].as_u64().unwrap() + 1
    ));
    assert_eq!(
        alone["accumulators"]["test.total"],
        pass["accumulators"]["total"]
    );
    assert_eq!(alone["steps"], pass["step"]);
}

#[test]
fn a_cluster_waits_for_enough_workers_but_refuses_what_none_could_hold() {
    let case = four_layers();
    let half = checked(&case, "--stages 2")["worker_bytes"]
        .as_u64()
        .unwrap();
    let mut coordinator = Running::start(&mut case.croton("coordinator --state state"));
    coordinator.wait_for("listening on");
    let on = |command: &str| {
        Running::start(&mut case.croton(&format!("{command} --cluster state/cluster.json")))
    };
    let _tiny = on("worker --memory 1MB");
    on("submit job.toml --wait")
        .finish()
        .ended(1, &["needs about", "at most 1.00 MB"]);

    let mut first = on(&format!("worker --memory {half}"));
    first.wait_for("joined");
    let mut job = on("submit job.toml --wait --json");
    job.wait_for("2 such workers would hold it. The job waits");
    let _second = on(&format!("worker --memory {half}"));
    let result = job.finish().succeeded();
    assert_eq!(
        variable_bytes(&result)
            .iter()
            .filter(|&&bytes| bytes > 0)
            .count(),
        2
    );
    assert_eq!(result["digest"], four_layers().run("")["digest"]);
}

#[test]
fn a_large_model_streams_through_the_coordinator_and_its_restart() {
    const COUNT: usize = 34_000_000;
    let case = Case::over(
        Array::vector(vec![1i32, 2]),
        &format!(
            "epochs = 3\nshards = 2\ngraph = \"\"\"\na = shared(cast(arange({COUNT}), \"int32\"))\n\
             b = shared(zeros([{COUNT}], dtype=\"int32\"))\n\"\"\""
        ),
        "batch = 2\nupdate = { a = \"a + max(x)\", b = \"b + a\" }",
    );
    let mut run = case.start("--workers 2 --commit-interval 0.01");
    run.wait_for("epoch 2/");
    run.signal_child("coordinator", Signal::KILL);
    run.finish().succeeded();
    let file = std::fs::read(case.path("out/variables.safetensors")).unwrap();
    let (numbers, _) = file[file.len() - 8 * COUNT..].as_chunks();
    let expected = (0..COUNT as i32)
        .map(|i| i + 6)
        .chain((0..COUNT as i32).map(|i| 3 * i + 6));
    assert!(
        numbers
            .iter()
            .map(|&bytes| i32::from_le_bytes(bytes))
            .eq(expected)
    );
}

#[test]
fn each_stage_gets_whole_layers() {
    let stages = &checked(&convnet(), "--stages 4")["phases"]["train"]["stages"];
    for (stage, layer) in ["c1", "c2", "fc1", "fc2"].into_iter().enumerate() {
        let held = stages[stage]["variables"].as_array().unwrap();
        assert!(
            ["weight", "bias"]
                .iter()
                .all(|part| held.contains(&json!(format!("{layer}.{part}")))),
            "{stages}"
        );
    }
}

#[test]
fn check_shows_and_draws_the_cut() {
    let case = four_layers();
    let shown = |options: &str| {
        let check =
            Running::start(&mut case.croton(&format!("check job.toml --stages 2 {options}")))
                .finish();
        check.ended(0, &[]);
        check.stdout
    };
    // Eight rows of a thousand float32s go up, and their gradient comes down.
    let text = shown("");
    assert!(
        text.contains("stage 2    fc2.weight, fc2.bias, fc3.weight, fc3.bias"),
        "{text}"
    );
    assert!(text.contains("moves      64.0"), "{text}");
    let drawing = shown("--dot");
    let colour_of = |label: &str| {
        let line = drawing
            .lines()
            .find(|line| line.contains(&format!("\"{label}")))
            .unwrap();
        line.split("fillcolor=")
            .nth(1)
            .unwrap()
            .split(',')
            .next()
            .unwrap()
    };
    assert_eq!(["fc1.weight", "fc2.weight"].map(colour_of), ["1", "2"]);
    assert!(drawing.starts_with("digraph") && drawing.contains("gradient of linear"));
}
