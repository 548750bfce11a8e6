//! The same bits on every layout.

use crate::harness::{Case, Running, assert_same_result};

#[test]
fn one_digest_on_any_workers_threads_and_linker() {
    let case = Case::mlp();
    let first = case.run("--workers 1 --threads 1");
    assert_eq!(
        (&first["steps"], &first["accumulators"]["train.rows"]),
        (&24.into(), &715.into())
    );
    for workers in [1, 2, 3, 5] {
        for threads in [1, 2] {
            let result = case.run(&format!("--workers {workers} --threads {threads}"));
            assert_same_result(&result, &first);
            let rows: Vec<_> = result["workers"]
                .as_array()
                .unwrap()
                .iter()
                .map(|worker| worker["rows"].as_u64().unwrap())
                .collect();
            assert_eq!((rows.len(), rows.iter().sum::<u64>()), (workers, 4 * 715));
            assert!(!rows.contains(&0), "a worker had no part: {rows:?}");
        }
    }
    for linker in ["reference", "fast", "check"] {
        assert_same_result(&case.run(&format!("--workers 2 --linker {linker}")), &first);
    }
    assert_ne!(case.run("--set seed=1")["digest"], first["digest"]);
}

#[test]
fn one_digest_at_every_vector_width() {
    let case = Case::mlp();
    let at = |level| {
        Running::start(
            case.command("--fresh --workers 2")
                .env("CROTON_SIMD", level),
        )
        .finish()
        .succeeded()
    };
    let scalar = at("scalar");
    assert_same_result(&at("avx2"), &scalar);
    assert_same_result(&at("avx512"), &scalar);
}

#[test]
fn spans_of_any_length_give_one_digest() {
    let case = Case::mlp();
    assert_same_result(
        &case.run("--workers 3 --commit-interval 0.001"),
        &case.run(""),
    );
}

#[test]
fn verify_compares_layouts_and_kills() {
    let case = Case::mlp();
    let report = Running::start(&mut case.croton("verify job.toml --json --set epochs=40"))
        .finish()
        .succeeded();
    let runs = report["runs"].as_array().unwrap();
    assert_eq!(
        (&report["status"], runs.len(), &runs[4]["kills"]),
        (&"same".into(), 5, &5.into())
    );
    assert_eq!(runs[3]["stages"], 2);
    assert_eq!(runs[4]["digest"], case.run("--set epochs=40")["digest"]);
}

#[test]
fn two_runs_at_once_keep_apart() {
    let case = Case::mlp();
    let start = |seed| {
        Running::start(&mut case.croton(&format!(
            "run job.toml --json --workers 2 --set epochs=10 --set seed={seed}"
        )))
    };
    // The first and the last share a folder, so one of them waits.
    let results = [start(1), start(2), start(1)].map(|run| run.finish().succeeded());
    for (result, seed) in results.iter().zip([1, 2, 1]) {
        assert_same_result(
            result,
            &case.run(&format!("--set epochs=10 --set seed={seed}")),
        );
        assert_eq!(result["workers"].as_array().unwrap().len(), 2);
    }
}
