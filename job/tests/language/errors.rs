//! What a user is told about a bad job.

use croton_graph::Array;

use crate::harness::{Memory, job_text};

fn refusal(text: &str, overrides: &[&str]) -> String {
    let files = Memory(vec![
        ("x", Array::new([2, 3], vec![0f32; 6])),
        ("three", Array::vector(vec![0u8; 3])),
        ("empty", Array::vector(Vec::<u8>::new())),
        ("scalar", Array::scalar(0u8)),
    ]);
    files.compile_with(text, overrides).expect_err(text).message
}

const COUNTS: &str = "accumulate.n = 'count()'";

#[test]
fn an_error_shows_its_line() {
    let text = job_text("w = shared(zeros([4, 10]))\nlogits = x @ w", COUNTS);
    let expected = "\
matmul needs the inner lengths to agree, but got [batch, 3] and [4, 10]
 --> job.toml:3:10
  |
3 | logits = x @ w
  |          ^^^^^ `w` is from line 2";
    assert_eq!(refusal(&text, &[]), expected);
}

#[test]
fn an_error_in_an_override_names_it() {
    let expected = "\
`y` is not defined
 --> --set:1:26
  |
1 | phase.0.accumulate.n=sum(y)
  |                          ^";
    assert_eq!(
        refusal(&job_text("", COUNTS), &["phase.0.accumulate.n=sum(y)"]),
        expected
    );
}

#[test]
fn positions_are_right_in_every_kind_of_string() {
    for (graph, place) in [
        (r#""a = oops""#, "1:14"),
        (r#"'a = "\n" == oops'"#, "1:22"),
        (r#""é = \"\u00e9\U0001F600\"\n\tb = oops""#, "1:42"),
        ("\"\"\"\na = 1 + \\\n\n    oops\"\"\"", "4:5"),
        ("'''\r\na = 1\r\nb = oops\r\n'''", "3:5"),
        ("\"\"\"a = 1\r\nb = oops\"\"\"", "2:5"),
    ] {
        let message = refusal(
            &format!("graph = {graph}\ndata.d.x = 'x'\nphase = [{{ data = 'd' }}]"),
            &[],
        );
        assert!(
            message.contains(&format!("--> job.toml:{place}\n")),
            "{message}"
        );
        assert!(message.ends_with(" ^^^^"), "{message}");
    }
}

/// Each line of `table` is a case, then ` => `, then a part of the first line of its error.
fn check(table: &str, refuse: impl Fn(&str) -> String) {
    let wrong = table.trim().lines().filter_map(|line| {
        let (case, expected) = line.trim().split_once(" => ").unwrap();
        let message = refuse(case);
        let first = message.lines().next().unwrap();
        (!first.contains(expected) || !message.contains("-->"))
            .then(|| format!("{case}\n{message}"))
    });
    let wrong: Vec<_> = wrong.collect();
    assert!(wrong.is_empty(), "{}", wrong.join("\n\n"));
}

#[test]
fn mistakes_in_the_graph_come_with_a_remedy() {
    let table = r#"
        y = sofmax(x) => there is no op `sofmax`; did you mean `softmax`?
        y = sum(x, dim=1) => sum has no parameter `dim`; did you mean `axis`?
        y = sum(x, 1, axis=1) => sum got `axis` twice
        y = sum(axis=1, x) => since an earlier argument has one
        y = sum(x, axis=2) => axis 2 is out of range for a tensor of rank 2
        y = sum(x, axis=0.5) => `axis` of sum: expected an integer, but got 0.5
        y = relu(x, 1) => relu got 2 arguments, but it is `relu(x)`
        y = linear(x, 4) => linear needs `name`
        y = linear(x[:, 0], 4, "a") => cannot depend on the batch's length
        y = linear(linear(x, 4, "a"), 4, "a") => `a.weight` is already float32 [4, 3]
        y = linear(x, 4, "a"); z = a.wieght => did you mean `a.weight`?
        y = x[:, :1] - x[:, 0] => would pair every row with every other
        y = mse_loss(x[:, :1], row) => would pair every row with every other
        y = x + ones(2) => add cannot broadcast [batch, 3] and [2]
        y = reshape(x, [2, -1]) => the batch's length varies
        y = x[x > 0] => use `where`
        y = x[:, 3] => index 3 is out of range for an axis of length 3
        y = x[0, 0, 0] => 3 indices are too many
        y = x[::0] => a step other than 0
        y = x.shap => did you mean `shape`?
        y = x.sum => call it as `.sum()`
        y = cast(x, "uint8") + 256 => 256 is out of range for uint8
        y = cast(x, "float") => there is no dtype `float`
        y = row ** -1 => write the exponent as -1.0
        y = 2 ** 64 => out of range for int64
        y = 1 // 0 => cannot be divided by zero
        y = cross_entropy(x[:, None], row) => needs `axis=`
        y = cross_entropy(x, x[:, 0]) => needs integers
        y = grad(x, x) => reduce it with mean or sum
        y = shared(mean(x)) => cannot depend on column `x`
        y = shared(x.shape[0]) => cannot depend on the batch's length
        y = shared(1) + 1 => a variable needs a name
        y = shared(1); y = shared(2) => there is already a variable `y`
        y = shared(1, name="d/step") => cannot name a variable
        y = load("nothing") => there is no file
        y = array([[1], [2, 3]]) => must all have one length
        y = [1] * 3 => a list cannot be repeated
        y = 0 < x < 1 => comparisons cannot be chained
        y = x > 0 and x < 1 => write `(a) & (b)`
        y = 1 if x else 2 => write `where(condition, a, b)`
        y = true => did you mean `True`?
        y = (x + 1 => this bracket is never closed
        y = "x => this string is never closed
        y = 2x => `2x` is not a number
        y = x $ 1 => '$' has no meaning here
        y = 1,, => expected an expression
        (a, b = 1, 2) => expected `,` or `)`
        a, b = x => expected a list of 2
        y = mse_loss(x, cast(x, "complex64")) => mse_loss is not defined on complex64
        y = mean(x, dtype="complex64") => mean is not defined on complex64
        y = x == [cast(x[0, 0], "complex128")] => equal is not defined on complex128
        y = mse_loss(x, x, "avg") => there is no reduction `avg`
        y = clip(x, 0, min=1) => `a_min` or `min`, not both
        y = pad(x, 1, 7) => `mode` of pad: expected a string
        y = pad(x, 1, "reflected") => did you mean `reflect`?
        y = pad(x, 1, "edge", 7) => only in the mode `constant`
        y = pad(x[:, :0], 1, "wrap") => is empty, so pad it with a constant
        y = load("a\w.npy") => a backslash in a string is written
        y = load("\ud800") => a backslash in a string is written
        y = "x\" => this string is never closed
        y = 0x => `0x` is not a number
        y = 0x8000_0000_0000_0000 => out of range for int64
        y = round(x, 400) => `decimals` is from -22 to 22
        y += 1 => `y` is not defined
        y + 1 => expected `=`
        a, b, c = x.shape => expected a list of 3"#;
    check(table, |graph| refusal(&job_text(graph, COUNTS), &[]));
}

#[test]
fn mistakes_in_the_keys_come_with_a_remedy() {
    let table = r#"
        epoch=2 => a job has no key `epoch`; did you mean `epochs`?
        epochs=0 => `epochs` must be at least 1
        epochs=-1 => must be a whole number that is not negative, but is -1
        epochs=many => but is a string
        epochs => takes KEY=VALUE
        shards=0 => `shards` must be from 1 to 4096
        version=2 && novelty=1 => the job is in version 2
        phase=[] => `[[phase]]`
        phase.1.batch=1 => `phase` has no item `1`
        phase.other.batch=1 => or named as the phases are
        graph.x=1 => `graph` is not a table
        data.d.y=three => `y` has 3 and `x` has 2
        data.d.x=empty => the dataset `d` has no rows
        data.d.x=scalar => column `x` is a single number
        data.d={} => has no columns
        data.d.x={ path = "x" } => a column has no key `path`
        data.e.y=three && phase.0.accumulate.n=sum(y) => `y`, which the dataset `d` lacks
        phase.0.data=train => there is no dataset `train`; the choices are `d`
        phase=[{ data = "d" }] => this phase does nothing
        phase=[{ data = "d" }, { data = "d" }] => another phase is named `d`
        phase.0.name=a.b => cannot name a phase
        phase.0.batch_size=1 => did you mean `batch`?
        phase.0.batch=0 => `batch` must be at least 1
        phase.0.when=ende => did you mean `end`?
        phase.0.update.w=w => needs `batch`
        phase.0.update.v=w => there is no variable `v`
        phase.0.update.w=x => reduce it over the rows
        phase.0.update.w=w * shared(1.0, "k") => write `cast(…, "float32")`
        phase.0.minimize=sum(w) => needs an optimizer
        phase.0.optimizer.kind=sgd => needs `minimize`
        TRAINS && phase.0.minimize=w => needs one float, but got float32 [3]
        TRAINS && phase.0.minimize=sum(x) => no gradient
        TRAINS && phase.0.optimizer.kind=adan => did you mean `adam`?
        TRAINS && phase.0.optimizer.betas=[0, 0] => the sgd optimizer has no key `betas`
        TRAINS && phase.0.optimizer.lr=-1 => `lr` must be finite and at least 0
        TRAINS && phase.0.optimizer.lr=w => `lr` must be one number
        TRAINS && phase.0.variables=["head.*"] => matches no variable
        TRAINS && phase.0.variables=["w"] && phase.0.update.w=w => `w` is updated twice
        phase.0.accumulate.n=x => expected a call, such as `mean(…)`
        phase.0.accumulate.n=sqrt(mean(x)) => `sqrt` is none; the choices are `count`
        phase.0.accumulate.n=mean(x, axis=1) => use `write`
        phase.0.accumulate.n=mean(w, axis=0) => has no row axis
        phase.0.write."a.npy"=w => needs the batch's rows on the first axis
        phase.0.write."a.npy"=x @ x.T => rows of one length
        phase.0.write."a.npy"=x && phase.0.steps=1 => cannot go with `steps`
        phase.0.write."a.txt"=x => makes `.npy`, `.csv` and `.parquet` files
        phase.0.write."../a.npy"=x => outside the job's folder
        phase.0.write."/a.npy"=x => outside the job's folder
        phase.0.write.".a.npy"=x => no leading dot
        phase.0.write."result.json/a.npy"=x => the job's own result files
        phase.0.write={ "a.npy" = "x", "A.npy" = "x" } => collides with another file
        phase.0.after.w=x[0] => column `x` has no value between passes
        phase.0.after.w=w / x.shape[0] => there is no batch between passes
        stop=d.m > 1 => did you mean `d.n`?
        stop=d.n => `stop` must be one bool
        stop=d.n > 1 && phase.0.when=end => its phase runs later
        keep={} => needs either `min` or `max`
        keep.max=w => compares one number"#;
    check(table, |settings| {
        let trains = "phase.0.batch=1 && phase.0.minimize=sum(w) && phase.0.optimizer.kind=sgd";
        let settings = settings.replace("TRAINS", trains);
        refusal(
            &job_text("w = shared(zeros(3))", COUNTS),
            &Vec::from_iter(settings.split(" && ")),
        )
    });
}

#[test]
fn a_refused_key_is_shown_where_it_was_written() {
    let message = refusal(&job_text("", &format!("{COUNTS}\nbatch = 0")), &[]);
    assert!(
        message.ends_with("9 | batch = 0\n  | ^^^^^^^^^"),
        "{message}"
    );
    assert!(refusal("seed = = 1", &[]).contains("not valid TOML"));
    assert!(refusal("seed =\u{a0}1", &[]).contains("in place of U+00A0"));
}
