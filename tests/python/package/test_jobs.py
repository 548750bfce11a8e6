import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

import croton as ct

pytestmark = pytest.mark.usefixtures("scope")
RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 3)).astype("float32")
Y = (X @ [1, -2, 0.5] > 0).astype("int64")
x, y = ct.input("x", "float32", [None, 3]), ct.input("y", "int64", [None])


def classifier(**keys):
    hidden = ct.dropout(ct.relu(ct.linear(x, 16, name="fc1")), 0.1)
    logits = ct.linear(hidden, 2, name="fc2")
    loss, guess = ct.cross_entropy(logits, y).mean(), logits.argmax(1)
    data = {x: X, y: Y}
    train = ct.Phase(data, batch=64, shuffle=True, minimize=loss, optimizer=ct.adam(lr=0.05))
    test = ct.Phase(data, accumulate={"accuracy": (guess == y).mean()}, write={"guess.npy": guess})
    return ct.Job([train, test], **{"epochs": 5, "shards": 4} | keys)


def test_one_digest_in_process_on_workers_and_from_the_command(cluster, python, scope):
    job = classifier()
    here, there = ct.Session().run(job), cluster.run(job)
    job.save(python.folder / "job.croton")
    command = python.start("-m", "croton", "run", "job.croton", "--workers", "3", "--json")
    loaded = ct.Session().run(ct.Job.load(python.folder / "job.croton"))
    assert (
        here.digest == there.digest == loaded.digest == json.loads(python.finish(command))["digest"]
    )
    assert here.accumulators["evaluate.accuracy"] == np.mean(here.written("guess.npy") == Y) > 0.9
    assert_array_equal(scope.get_var("fc1.weight").get_value(), here.variables["fc1.weight"])
    assert (here.steps, here.recoveries) == (20, 0)
    assert [(done.phase, done.epoch) for done in here.passes[-2:]] == [
        ("train", 4),
        ("evaluate", 4),
    ]


@pytest.mark.parametrize(
    ("name", "peer", "settings"),
    [
        ("sgd", "SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        ("adam", "Adam", {}),
        ("adam", "Adam", {"betas": (0.8, 0.9), "eps": 1e-3}),
        ("adamw", "AdamW", {}),
    ],
)
def test_optimizers_follow_pytorch(name, peer, settings):
    w, twin = ct.shared(np.ones(3)), torch.ones(3, dtype=torch.float64, requires_grad=True)
    loss, optimizer = ((x @ w - 1) ** 2).mean(), getattr(ct, name)(0.1, **settings)
    ct.Session().run(ct.Job([ct.Phase({x: X}, batch=50, minimize=loss, optimizer=optimizer)]))
    theirs = getattr(torch.optim, peer)([twin], lr=0.1, **settings)
    for batch in torch.tensor(X).double().split(50):
        theirs.zero_grad()
        ((batch @ twin - 1) ** 2).mean().backward()
        theirs.step()
    assert_allclose(w.get_value(), twin.detach(), rtol=1e-10)


def test_updates_schedules_and_what_follows_a_pass(session):
    centre, total, frozen = ct.shared(np.zeros(3)), ct.shared(0), ct.shared(1.0, name="frozen")
    w, seen = ct.shared(0.0, name="w"), ct.accumulator("max", name="seen")
    stats = ct.Phase({x: X}, name="stats", when="start", accumulate={"mean": x.mean(0), seen: x})
    stats.after[centre] = stats.accumulated("mean")
    train = ct.Phase(
        {x: X},
        batch=10,
        steps=3,
        minimize=w * frozen,
        optimizer=ct.sgd(lr=1 + ct.step()),
        variables=[w],
        update={total: total + ct.row().sum()},
    )
    session.run(ct.Job([stats, train]))
    assert_allclose(centre.get_value(), X.mean(0, dtype="float64"))
    assert_array_equal(seen.get_value(), X.max(0))
    assert (w.item(), frozen.item(), total.item()) == (-6, 1, sum(range(30)))


def test_stop_and_keep():
    n = ct.shared(0.0, name="n")
    count = ct.Phase({x: X}, batch=200, update={n: n + 1})
    score = ct.Phase({x: X}, accumulate={"gap": abs(n - 2).mean()})
    job = ct.Job(
        [count, score], epochs=9, stop="evaluate.gap > 1", keep={"min": score.accumulated("gap")}
    )
    assert (ct.Session().run(job).steps, n.item()) == (4, 2)


def test_a_jobs_id_follows_its_meaning_and_not_where_it_was_written(python):
    def id_of(name, comment, factor):
        source = f"""{comment}
import croton as ct
x, w = ct.input("x", "float32", [None, 2]), ct.shared(1.0)
loss = (ct.softmax(ct.linear(ct.dropout(x, 0.1), 2, name="fc"), 1) * w * {factor}).mean()
ct.Job([ct.Phase({{x: [[1, 2]]}}, batch=1, minimize=loss, optimizer=ct.adam())]).save("{name}")
"""
        (python.folder / f"{name}.py").write_text(source)
        python.finish(python.start(f"{name}.py"))
        python.finish(python.start("-m", "croton", "run", name, "--out", f"{name}-out"))
        return (python.folder / f"{name}-out/.state/job").read_text()

    assert id_of("first", "", 2) == id_of("moved", "#\n#", 2) != id_of("changed", "", 3)


def test_phases_get_distinct_names():
    phases = [ct.Phase({y: Y}, name=name, accumulate={"n": y.sum()}) for name in [None, "evaluate"]]
    assert list(ct.Session().run(ct.Job(phases)).accumulators) == ["evaluate.n", "evaluate2.n"]


def test_init_and_saved_results(tmp_path):
    save_file({"w": np.arange(3.0), "b": np.array(9.0)}, tmp_path / "start.safetensors")
    w, b = ct.shared(np.zeros(3), name="w"), ct.shared(1.0, name="b")
    phase = ct.Phase({x: X}, write={"p.csv": {"id": ct.row(), "p": x @ w + b}})
    job = ct.Job([phase], init={"file": tmp_path / "start.safetensors", "skip": ["b"]})
    outcome = ct.Session().run(job)
    outcome.save(tmp_path / "out")
    table = pd.read_csv(tmp_path / "out/p.csv")
    assert_array_equal(table["id"], range(200))
    assert_allclose(table["p"], X @ np.arange(3.0) + 1)
    assert load_file(tmp_path / "out/variables.safetensors")["b"] == 1
    assert json.loads(outcome.to_json())["digest"] == outcome.digest


def test_files_and_tables_give_the_arrays_digest(tmp_path):
    def digest(rows, labels):
        phase = ct.Phase({x: rows, y: labels}, write={"z.npy": x * y[:, None]})
        return ct.Session().run(ct.Job([phase])).digest

    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", Y)
    frame = pd.DataFrame(X.astype("float64"), columns=["a", "b", "c"]).assign(y=Y)
    table = pa.Table.from_pandas(frame)
    assert {
        digest(tmp_path / "x.npy", str(tmp_path / "y.npy")),
        digest(frame[["a", "b", "c"]], frame["y"].astype("Int32")),
        digest(frame.drop(columns="y"), frame[["y"]]),
        digest(table.select(["a", "b", "c"]), table["y"]),
        digest(pa.table({"x": X.tolist()}), pa.array(Y)),
        digest(torch.tensor(X), Y.tolist()),
    } == {digest(X, Y)}


def test_text_in_a_table_is_read_as_in_a_file(tmp_path):
    frame = pd.DataFrame({"a": [0.5, 1, 2, 3], "kind": ["é", "b", None, "b"], "c": [*"zyxz"]})
    frame.to_csv(tmp_path / "t.csv", index=False)
    table = pa.Table.from_pandas(frame)

    def run(rows, kinds):
        first = ct.Phase({x: rows, y: kinds}, write={"x.npy": x, "y.csv": {"kind": y, "n": y + 0}})
        other = ct.Phase({y: np.array(["a", "é"])}, write={"other.npy": y + 0})
        return ct.Session().run(ct.Job([first, other]))

    file = tmp_path / "t.csv"
    expected = run(ct.Column(file, dtype="float32"), ct.Column(file, columns="kind"))
    assert_array_equal(expected.written("x.npy")[:, 1:].T, [[2, 1, 0, 1], [2, 1, 0, 2]])
    assert_array_equal(expected.written("other.npy"), [1, 3])
    for rows, kinds in [
        (frame, frame["kind"]),
        (frame.astype({"c": "category"}), frame["kind"].astype("string")),
        (table, table["kind"]),
    ]:
        outcome = run(rows, kinds)
        assert outcome.digest == expected.digest
        outcome.save(tmp_path / "out")
        assert (tmp_path / "out/y.csv").read_text() == 'kind,n\né,3\nb,2\n"",0\nb,2\n'
    # A dictionary states its order, as a Parquet file's categories do.
    run(table, table["kind"].dictionary_encode()).save(tmp_path / "out")
    assert (tmp_path / "out/y.csv").read_text() == 'kind,n\né,0\nb,1\n"",2\nb,1\n'
    assert ct.Dataset({"c": frame["c"]})["c"].labels == ["x", "y", "z"]


def test_a_job_file_with_changed_keys(tmp_path):
    np.save(tmp_path / "x.npy", X)
    (tmp_path / "job.toml").write_text('[data.all]\nx = "gone.npy"\n[[phase]]\ndata = "all"\n')
    keys = {"data.all.x": Path("x.npy"), "phase.0.accumulate": {"top": "max(x)"}, "epochs": 2}
    outcome = ct.Session().run(ct.Job.load(tmp_path / "job.toml", set=keys))
    assert (outcome.accumulators["all.top"], len(outcome.passes)) == (X.max(), 2)


def job_over(data, **keys):
    return ct.Job([ct.Phase(data, accumulate={"n": next(iter(data)).sum()}, **keys)])


@pytest.mark.parametrize(
    ("mistake", "kind", "words"),
    [
        (lambda: job_over({x: "missing.npy"}), ct.DataError, "missing.npy"),
        (lambda: job_over({x: X.astype("float64")}), TypeError, "cast it first"),
        (lambda: job_over({x: X[:, :2]}), ValueError, "`x`"),
        (lambda: job_over({y: pd.Series(["a", 1], name="city")}), TypeError, "city.*1 in row 1"),
        (lambda: job_over({y: pd.to_datetime(["2020"]).rename("day")}), TypeError, "day"),
        (lambda: job_over({y: pa.array([1, None])}), TypeError, "int64"),
        (lambda: job_over({x: X}, batch=-1), ValueError, "`batch`"),
        (lambda: job_over({x: X}, batch=0), ValueError, "batch"),
        (lambda: job_over({x: X}, when="never"), ValueError, "never"),
        (lambda: job_over({x: X}, minimize=x.sum()), ValueError, "optimizer"),
        (lambda: job_over({x: X}, bach=3), TypeError, "bach"),
        (lambda: ct.Job([ct.Phase({"x": X})]), TypeError, "must be a tensor"),
        (lambda: ct.Job([]), ValueError, "needs a phase"),
        (lambda: classifier(keep={"best": "x"}), ValueError, "keep"),
        (lambda: classifier(precision="half"), ValueError, "half"),
        (lambda: ct.Job.load("missing.toml"), ct.DataError, "missing.toml"),
        (lambda: ct.local(workers=0), ValueError, "workers"),
    ],
)
def test_mistakes(mistake, kind, words):
    with pytest.raises(kind, match=words):
        mistake()


def test_a_bad_label_fails_the_job(session):
    phase = ct.Phase({x: X, y: Y + 7}, accumulate={"loss": ct.cross_entropy(x, y).mean()})
    with pytest.raises(IndexError, match="cross_entropy"):
        session.run(ct.Job([phase]))


def test_a_submitted_job_owns_its_variables_until_it_is_cancelled(session):
    n = ct.shared(0)
    running = session.submit(ct.Job([ct.Phase({x: X}, batch=1, update={n: n + 1})], epochs=10**6))
    while running.progress.steps == 0:
        with pytest.raises(TimeoutError):
            running.wait(0.05)
    with pytest.raises(ct.ConflictError):
        n.set_value(5)
    assert not running.done
    running.cancel()
    with pytest.raises(ct.CancelledError):
        running.wait()
    assert (running.done, n.item()) == (True, 0)
    n.set_value(5)


def test_a_model_built_in_a_loop_is_cut_between_its_layers(tmp_path):
    def train():
        rng = np.random.default_rng(0)
        x = h = ct.input("x", "float32", [None, 100])
        for layer in range(4):
            h = ct.tanh(h @ ct.shared(rng.normal(size=(100, 100)).astype("f4"), name=f"w{layer}"))
        data = {x: rng.normal(size=(256, 100)).astype("f4")}
        return ct.Job([ct.Phase(data=data, batch=128, minimize=h.mean(), optimizer=ct.adam())])

    with ct.local(workers=2, stages=2) as session:
        cut = session.run(train())
    assert cut.digest == ct.Session().run(train()).digest
    train().save(tmp_path / "job.croton")
    check = [
        sys.executable,
        "-m",
        "croton",
        "check",
        tmp_path / "job.croton",
        "--stages=2",
        "--json",
    ]
    environment = {**os.environ, "PYTHONPATH": str(Path(ct.__file__).parent.parent)}
    report = json.loads(subprocess.check_output(check, env=environment))
    (phase,) = report["phases"].values()
    assert [stage["variables"] for stage in phase["stages"]] == [["w0", "w1"], ["w2", "w3"]]

    with ct.local(memory=10**6) as session, pytest.raises(ct.LimitError, match="at most 1"):
        session.run(train())
    with pytest.raises(ValueError, match="each needs a worker"):
        ct.local(workers=2, stages=3)


def test_workers_fetch_the_rows_of_a_dataset_too_large_for_a_message(cluster):
    rows = np.arange(33 << 20, dtype="int64").reshape(-1, 1024)
    row = ct.input("row_of_numbers", "int64", [None, 1024])
    phase = ct.Phase({row: rows}, batch=64, steps=20, accumulate={"total": row.sum()})
    [total] = cluster.run(ct.Job([phase])).accumulators.values()
    assert total == rows[: 64 * 20].sum()
