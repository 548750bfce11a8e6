//! Defaults, overrides and a job's identity.

use croton_graph::{Array, DType, Result};
use croton_job as job;
use croton_job::{Column, ColumnSource, DataSource, JobFile, Resolver, Stamp, registry::Registry};

use crate::{
    harness::job_text,
    jobs::{CLASSIFIER, images},
};

/// A folder of files with 5,000 rows, each as wide as the file's name says.
struct Folder {
    path: &'static str,
    stamp: &'static str,
}

impl Resolver for Folder {
    fn describe(&self, DataSource { file: path, .. }: &DataSource) -> Result<Column> {
        let stamp = Stamp(if path == "w" { self.stamp } else { "unchanged" }.into());
        let source = ColumnSource::File {
            path: [self.path, path].iter().collect(),
            stamp,
            reading: Box::default(),
        };
        Ok(Column::new(
            DType::Float32,
            vec![5000, path.parse().unwrap_or(1)],
            source,
        ))
    }

    fn load(&self, _: &Column) -> Result<Array> {
        Ok(Array::scalar(1f32))
    }
}

const HERE: Folder = Folder {
    path: "/here",
    stamp: "1",
};

fn compile(folder: &Folder, text: &str, overrides: &[&str]) -> job::Compiled {
    let overrides: Vec<_> = overrides
        .iter()
        .map(|setting| setting.to_string())
        .collect();
    let file = JobFile {
        name: folder.path,
        text,
        overrides: &overrides,
    };
    job::compile(&file, &Registry::standard(), folder).unwrap_or_else(|error| panic!("{error}"))
}

#[test]
fn the_identity_follows_the_meaning_and_the_files() {
    let text = "seed = 1\ngraph = 'w = load(\"w\")'\n[data.d]\nx = 'x'
        [[phase]]\ndata = 'd'\nshuffle = true\naccumulate = { a = 'sum(x * w)', b = 'min(x)' }";
    let identity = compile(&HERE, text, &[]).identity;
    // Stored runs are found by it, so it must never change.
    assert_eq!(
        identity,
        "01a0217a107053e2c9bf7ebb4c3df1b922e4ef47733199e6ad2222aba9993a3f"
    );

    let rearranged = r#"
        graph = "w = load(\"w\")"  # a comment
        seed = 0x1
        phase = [
            { accumulate.b = "min(x)", accumulate.a = "sum(x * w)", data = "d", shuffle = true },
        ]
        data = { d = { x = "x" } }"#;
    assert_eq!(
        compile(
            &Folder {
                path: "/there",
                ..HERE
            },
            rearranged,
            &[]
        )
        .identity,
        identity
    );
    assert_eq!(
        compile(&HERE, &text.replace("seed = 1", ""), &["seed=1"]).identity,
        identity
    );
    assert_ne!(compile(&HERE, text, &["seed=2"]).identity, identity);
    assert_ne!(
        compile(&Folder { stamp: "2", ..HERE }, text, &[]).identity,
        identity
    );
}

#[test]
fn batches_and_shards_have_defaults() {
    let layout = |phase: &str, overrides: &[&str]| {
        let job = compile(&HERE, &job_text("w = shared(0.0)", phase), overrides).job;
        (
            job.phases[0].batch,
            job.phases[0].batches,
            job.phases[0].shards,
        )
    };
    let (reads, updates) = ("accumulate.a = 'sum(x)'", "update.w = 'w + 1'");
    assert_eq!(layout(reads, &["shards=8"]), (1024, 5, 1));
    assert_eq!(layout(reads, &["data.d.x='1024'"]), (256, 20, 1));
    assert_eq!(
        layout(reads, &["data.d.x='9000000'", "phase.0.steps=7"]),
        (1, 7, 1)
    );
    let per_column = "accumulate.a = 'var(x, axis=0)'";
    assert_eq!(layout(per_column, &["data.d.x='16384'"]), (48, 105, 1));
    assert_eq!(layout(per_column, &["data.d.x='524288'"]), (4, 1250, 1));
    assert_eq!(layout(updates, &["phase.0.batch=256"]), (256, 20, 8));
    assert_eq!(
        layout(updates, &["phase.0.batch=256", "shards=3"]),
        (256, 20, 3)
    );
    assert_eq!(layout(updates, &["phase.0.batch=1000000"]), (5000, 1, 64));
}

#[test]
fn long_rows_get_shards_by_their_work() {
    let shards = |batch: usize, length: usize, precision: &str| {
        let graph = "loss = mean(linear(x.reshape(-1, x.shape[1], 1), 4, name='fc'))";
        let phase = "minimize = 'loss'\noptimizer = { kind = 'sgd', lr = 0.1 }";
        let overrides = [
            format!("phase.0.batch={batch}"),
            format!("data.d.x='{length}'"),
            format!("precision='{precision}'"),
        ];
        let overrides = overrides.each_ref().map(String::as_str);
        compile(&HERE, &job_text(graph, phase), &overrides)
            .job
            .phases[0]
            .shards
    };
    for precision in ["float32", "bfloat16"] {
        assert_eq!(shards(16, 1024, precision), 8);
        assert_eq!(shards(64, 128, precision), 4);
        assert_eq!(shards(2, 65536, precision), 2);
        assert_eq!(shards(64, 1024, precision), 8);
        assert_eq!(shards(256, 1024, precision), 32);
    }
    assert_eq!(shards(256, 2, "float32"), 8);
    assert_eq!(shards(256, 2, "bfloat16"), 1);
}

#[test]
fn overrides_take_toml_or_bare_strings() {
    let settings = [
        "epochs = 3",
        "phase.train.optimizer.kind=sgd",
        "phase.1.write.\"b.npy\"=y == guess",
    ];
    let job = images().compile_with(CLASSIFIER, &settings).unwrap().job;
    assert_eq!(job.epochs, 3);
    assert!(
        job.variables
            .iter()
            .all(|variable| !variable.is_optimizer_state)
    );
    assert_eq!(job.phases[1].writes[0].file, "b.npy");
}
