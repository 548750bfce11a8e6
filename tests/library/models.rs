//! Models and their files.

use croton::{DType, ErrorKind, Model, Result, function, grad, input, shared};

use crate::assert_fails;

#[test]
fn a_saved_model_is_called_differentiated_and_saved_again() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("m.croton");
    let (w, x) = (
        shared([1.0, 2.0])?,
        input("x", DType::Float64, &[None, Some(2)]),
    );
    let score = x.matmul(&w);
    let outputs = [("total", score.sum(..)), ("score", score)];
    Model::new(&[("rows", &x)], outputs, &[("w", &w), ("tied", &w)])?.save(&path)?;
    w.set_value([0.0, 0.0])?;

    let model = Model::load(&path)?;
    let [("w", w), ("tied", tied)] = model.variables()[..] else {
        panic!("{:?}", model.variables());
    };
    assert_eq!(w, tied);
    let total = model.call([("rows", &x)])?.get("total");
    let descend = function(&[&x], &[&total]).update(w, w - grad(&total, w));
    let totals = descend.build()?.call([[[3.0, 4.0], [1.0, 0.0]]])?;
    assert_eq!(totals[0].item::<f64>()?, 12.0);

    model.save(&path)?;
    let outputs = Model::load(&path)?.call([("rows", [[1.0, 10.0]])])?;
    assert_eq!(outputs.get("score").to_vec::<f64>()?, [-23.0]);
    assert_fails(
        outputs.get("scores").check(),
        ErrorKind::Value,
        &["did you mean `score`?"],
    );
    assert_fails(
        model.call([("row", &x)]),
        ErrorKind::Value,
        &["did you mean `rows`?"],
    );
    assert_fails(
        model.call([("rows", [[1.0]])]),
        ErrorKind::Shape,
        &["must be float64 [1, 2]"],
    );
    Ok(())
}
