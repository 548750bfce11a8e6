//! The manual stays true.

use croton_graph::{Array, registry::Registry};

use crate::harness::Memory;

const OPS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/ops.md");
const JOB_FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/job-file.md");
const REWRITE: &str = "CROTON_WRITE_DOCS=1 cargo test -p croton-graph --test language docs";

#[test]
fn the_op_reference_is_current() {
    let current = format!(
        "# Ops\n\n\
         These are the ops of a [job file](job-file.md)'s graph. `x.sum(0)` is `sum(x, 0)`, for \
         every op.\n\n\
         This page is made from the op registry by `{REWRITE}`.\n{}",
        Registry::standard().reference()
    );
    if std::env::var_os("CROTON_WRITE_DOCS").is_some() {
        std::fs::write(OPS, &current).unwrap();
    }
    assert!(std::fs::read_to_string(OPS).unwrap() == current, "docs/ops.md is stale: {REWRITE}");
}

#[test]
fn the_manuals_first_job_compiles() {
    let manual = std::fs::read_to_string(JOB_FILE).unwrap();
    let text = manual.split("```").nth(1).unwrap().strip_prefix("toml").unwrap();
    let (images, labels) = (Array::new([1, 28, 28], vec![0u8; 784]), Array::vector(vec![0u8]));
    let files = Memory(vec![
        ("train-images-idx3-ubyte.gz", images.clone()),
        ("train-labels-idx1-ubyte.gz", labels.clone()),
        ("t10k-images-idx3-ubyte.gz", images),
        ("t10k-labels-idx1-ubyte.gz", labels),
    ]);
    assert_eq!(files.compile(text).variables[0].ty().to_string(), "float32 [1024, 784]");
}
