//! Whole jobs: phases, batches, updates and written rows.

use croton_graph::{Array, job::Role};

use crate::harness::{Memory, Outcome, run};

pub const CLASSIFIER: &str = r#"
seed = 0
epochs = 5

graph = """
h = flatten(x) / 255
h = relu(linear(h, 32, name="fc1"))
logits = linear(h, 4, name="fc2")
loss = mean(cross_entropy(logits, y))
guess = argmax(logits, axis=1)
"""

[data.train]
x = "images"
y = "labels"

[data.test]
x = "images"
y = "labels"

[[phase]]
data = "train"
batch = 64
shuffle = true
minimize = "loss"
optimizer = { kind = "adam", lr = 3e-2 }
accumulate = { loss = "mean(loss)" }

[[phase]]
data = "test"
accumulate = { accuracy = "mean(guess == y)" }
write = { "guesses.npy" = "guess" }
"#;

/// Images of four pixels, of which the label names the bright one.
pub fn images() -> Memory {
    let pixel = |at: usize| if at % 4 == at / 4 % 4 { 200 } else { (at * 7 % 50) as u8 };
    Memory(vec![
        ("images", Array::new([150, 2, 2], (0..600).map(pixel).collect())),
        ("labels", Array::vector((0..150u8).map(|row| row % 4).collect())),
    ])
}

#[test]
fn a_classifier_learns() {
    let compiled = images().compile_with(CLASSIFIER, &[]).unwrap();
    let values: Vec<_> = compiled.values.iter().map(|(name, ty)| format!("{name}: {ty}")).collect();
    assert_eq!(
        values,
        [
            "h: float32 [batch, 32]",
            "logits: float32 [batch, 4]",
            "loss: float32 []",
            "guess: int64 [batch]"
        ]
    );
    let [train, test] = &compiled.job.phases[..] else { panic!("two phases") };
    assert_eq!((train.batch, train.batches, train.shards), (64, 3, 2));
    assert_eq!((test.batch, test.batches, test.shards), (150, 1, 1));
    assert!(train.roles.contains(&Role::Loss) && !test.is_lockstep());

    let outcome = run(&compiled.job).unwrap();
    assert_eq!((outcome.steps, outcome.numbers("test.accuracy")), (15, vec![1.0]));
    assert_eq!(outcome.numbers("guesses.npy")[..6], [0.0, 1.0, 2.0, 3.0, 0.0, 1.0]);
}

/// A dataset `d` with one float64 column `x`, and the job `rest` over it.
pub fn over(x: &[f64], top: &str, phase: &str) -> Outcome {
    let files = Memory(vec![("x", Array::vector(x.to_vec()))]);
    files.run(&format!("{top}\n[data.d]\nx = 'x'\n[[phase]]\ndata = 'd'\n{phase}"))
}

#[test]
fn updates_all_see_the_old_values() {
    let graph = "graph = 'a = shared(1); b = shared(2); c = shared(5.0); d = shared(6.0)'";
    let outcome =
        over(&[0.0], graph, "batch = 1\nupdate = { a = 'a', b = 'b + 1', c = 'd', d = 'c' }");
    assert_eq!(["a", "b", "c", "d"].map(|name| outcome.numbers(name)[0]), [1.0, 3.0, 6.0, 5.0]);
}

#[test]
fn a_short_last_batch_divides_by_its_own_rows() {
    let phase = "batch = 2\nupdate.w = 'w + grad(mean(w * x), w)'\naccumulate.m = 'mean(mean(x))'";
    let outcome = over(&[1.0, 3.0, 8.0], "graph = 'w = shared(0.0)'", phase);
    assert_eq!(outcome.steps, 2);
    outcome.assert_close("w", &[2.0 + 8.0], 0.0);
    outcome.assert_close("d.m", &[4.0], 0.0);
}
