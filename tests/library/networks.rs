//! Networks and scopes.

use croton::{
    DType, ErrorKind, Job, Network, Phase, Registry, Result, Scope, Session, Tensor, Value, grad,
    input, sgd, shared,
};

use crate::{assert_close, assert_fails, in_each_session, values};

fn set(name: &str, value: impl Into<Value>) {
    Scope::current().create_var(name).set_value(value).unwrap();
}

fn two_layers() -> Result<Network> {
    let mut net = Network::new();
    net.add("add_two", [("X", "a"), ("Y", "b")])?;
    net.add("fc", [("X", "add_two@OUT@0"), ("W", "w"), ("b", "bias")])?;
    Ok(net)
}

#[test]
fn it_prints_a_line_for_each_op_and_its_parts() -> Result<()> {
    let net = two_layers()?;
    assert_eq!(
        net.to_string(),
        "Op(add_two), inputs:(a, b), outputs:(add_two@OUT@0).\n\
         Op(fc), inputs:(add_two@OUT@0, w, bias), outputs:(fc@OUT@1).\n    \
         Op(mul), inputs:(add_two@OUT@0, w), outputs:(fc@TEMP@0).\n    \
         Op(rowwise_add), inputs:(fc@TEMP@0, bias), outputs:(fc@TEMP@1).\n    \
         Op(sigmoid), inputs:(fc@TEMP@1), outputs:(fc@OUT@1).\n"
    );
    assert_eq!(
        (net.inputs(), net.outputs()),
        (
            ["a", "b", "w", "bias"].map(String::from).into(),
            ["add_two@OUT@0", "fc@OUT@1"].map(String::from).into()
        )
    );
    Ok(())
}

#[test]
fn it_is_shape_inferred_and_run_in_the_current_scope() {
    in_each_session(|| {
        let mut net = Network::new();
        let product = net.add("mul", [("X", "x"), ("Y", "w")])?.remove(0);
        net.add(
            "rowwise_add",
            [
                ("X", Value::from(&product)),
                ("b", "b".into()),
                ("Out", "sum".into()),
            ],
        )?;
        let out = net.add("softmax", [("X", "sum"), ("Y", "out")])?.remove(0);
        assert_fails(
            net.infer_shape(),
            ErrorKind::Value,
            &["input `x` has no value"],
        );
        assert_fails(
            net.add("sigmoid", [("X", "out")]),
            ErrorKind::Value,
            &["complete"],
        );
        net.complete_add_op();

        set("x", [[1.0, 2.0]]);
        set("w", [[1.0, 0.0], [0.0, 1.0]]);
        set("b", [1.0, 3f64.ln()]);
        assert_eq!(
            (&net.infer_shape()?["out"], out.shape()?),
            (&vec![1, 2], vec![1, 2])
        );
        net.run(None)?;
        assert_close(&values(&out), &[0.25, 0.75], 1e-15);
        assert_eq!(values(&product), [1.0, 2.0]);

        set("x", [[0.0, 1.0], [0.0, 1.0], [0.0, 1.0]]);
        net.run("cpu")?;
        assert_eq!(Scope::current().get_var("sum").unwrap().shape()?, [3, 2]);
        out.get_value()
    });
}

#[test]
fn generated_names_are_private_to_their_network() -> Result<()> {
    set("a", [1.0]);
    set("b", [2.0]);
    let [(mut first, x), (mut second, y)] = ["a", "b"].map(|name| {
        let mut net = Network::new();
        let out = net
            .add("add_two", [("X", name), ("Y", name)])
            .unwrap()
            .remove(0);
        (net, out)
    });
    first.run(None).and(second.run(None))?;
    assert_eq!(
        (x.name(), values(&x), values(&y)),
        (y.name(), vec![2.0], vec![4.0])
    );
    assert!(Scope::current().get_var("add_two@OUT@0").is_none());
    Ok(())
}

#[test]
fn every_registered_op_is_there_with_its_keywords() -> Result<()> {
    for op in Registry::default().ops() {
        let refusal = Network::new()
            .add(&op.name, [("nonsense", 1)])
            .unwrap_err()
            .to_string();
        assert!(
            refusal.contains(&op.name) && !refusal.contains("no op"),
            "{refusal}"
        );
    }
    let (mut net, given) = (Network::new(), shared([-3.0])?);
    net.add(
        "concat",
        [
            ("arrays", Value::from([Value::from("v"), (&given).into()])),
            ("Out", "all".into()),
        ],
    )?;
    net.add(
        "clip",
        [
            ("x", Value::from("all")),
            ("min", 0.into()),
            ("Out", "all".into()),
        ],
    )?;
    let total = net
        .add(
            "sum",
            [("x", Value::from("all")), ("keepdims", true.into())],
        )?
        .remove(0);
    set("v", [1.0, 2.0]);
    net.run(None)?;
    assert_eq!(
        (total.name(), total.shape()?, values(&total)),
        ("sum@OUT@0".into(), vec![1], vec![3.0])
    );
    Ok(())
}

#[test]
fn state_gradients_and_files_are_ops_like_any_other() -> Result<()> {
    let (_scope, folder) = (Scope::new().enter(), tempfile::tempdir().unwrap());
    let path = folder.path().join("w.npy");
    croton::Array::from(vec![2.0, 3.0]).save(&path)?;
    let mut net = Network::new();
    net.add("load", [("path", path.to_str().unwrap()), ("Out", "w")])?;
    net.add("dot", [("a", "w"), ("b", "x"), ("Out", "y")])?;
    let slope = net.add("grad", [("loss", "y"), ("x", "x")])?.remove(0);
    let mean = net.add("example_wise_mean", [("x", "y")])?.remove(0);
    for (x, expected) in [([1.0, 0.0], 2.0), ([0.0, 2.0], 4.0)] {
        Scope::current().create_var("x").set_value(x)?;
        net.run(None)?;
        assert_eq!(
            (values(&slope), values(&mean)),
            (vec![2.0, 3.0], vec![expected])
        );
    }
    Ok(())
}

#[test]
fn misuse_names_the_op_and_the_keyword() -> Result<()> {
    let mut net = Network::new();
    assert_fails(
        net.add("add_two", [("X", Value::from("a")), ("Y", 3.into())]),
        ErrorKind::Value,
        &["`Y` of add_two"],
    );
    assert_fails(
        net.add("relu", [("x", Tensor::from_value(1.0))]),
        ErrorKind::Value,
        &["`x` of relu"],
    );
    assert_fails(
        net.add("mul", [("X", "a"), ("Y", "b"), ("Z", "c")]),
        ErrorKind::Value,
        &["no keyword `Z`"],
    );
    assert_fails(
        net.add("mul", [("X", "a")]),
        ErrorKind::Value,
        &["needs `Y`"],
    );
    assert_fails(
        net.add("add_too", [("X", "a")]),
        ErrorKind::Value,
        &["add_two"],
    );
    assert_fails(
        net.add("fc", [("X", "a"), ("W", "w"), ("activation", "relo")]),
        ErrorKind::Value,
        &["relu"],
    );
    assert_fails(
        croton::op!(add_two(1, 2)).check(),
        ErrorKind::Value,
        &["no op"],
    );
    assert_eq!(
        net.add("add_two", [("X", "a"), ("Y", "b")])?[0].name(),
        "add_two@OUT@0"
    );
    set("a", [1.0, 2.0]);
    set("b", [1.0]);
    assert_fails(
        net.run(None),
        ErrorKind::Shape,
        &["inputs:(a, b)", "equal shapes", "[2]", "[1]"],
    );
    Ok(())
}

#[test]
fn a_network_differentiates_and_trains() {
    in_each_session(|| {
        let mut net = two_layers()?;
        set("b", [[0.0, 0.0]]);
        set("w", [[0.0], [0.0]]);
        set("bias", [0.0]);
        let w = Scope::current().create_var("w");
        let row = Tensor::from_value([[1.0, 2.0]]);
        let out = &net.tensors(&[("a", &row)])?["fc@OUT@1"];
        assert_eq!(values(&grad(&out.sum(..), &w)), [0.25, 0.5]);

        let x = input("x", DType::Float64, &[None, Some(2)]);
        let loss = net.tensors(&[("a", &x), ("b", &x)])?["fc@OUT@1"].mean(..);
        let phase = Phase::new("p")
            .data(&x, [[1.0, 2.0], [1.0, 2.0]])
            .batch(2)
            .minimize(&loss, sgd(1.0));
        let outcome = Session::current().run(&Job::builder([phase]).shards(2).build()?)?;
        assert_eq!(values(&w), [-0.5, -1.0]);
        Ok(outcome.digest().to_owned())
    });
}

#[test]
fn scopes_nest_and_belong_to_their_thread() {
    let root = Scope::current();
    let a = root.create_var("a");
    let child = root.new_child();
    let entered = child.enter();
    let b = Scope::current().create_var("b");
    assert_eq!(
        (Scope::current().create_var("a"), Scope::current().parent()),
        (a, Some(&root))
    );
    assert!(
        std::thread::spawn(|| Scope::current().get_var("a").is_none())
            .join()
            .unwrap()
    );
    drop(entered);
    assert_eq!(
        (Scope::current(), root.get_var("b"), child.get_var("b")),
        (root, None, Some(b.clone()))
    );
    assert_fails(b.get_value(), ErrorKind::Value, &["`b` has no value"]);
    assert_fails((&b + 1).check(), ErrorKind::Value, &["`b` has no value"]);
}
