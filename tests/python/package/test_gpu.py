"""The package on the GPU that CROTON_TEST_DEVICE names."""

import os
import pickle
import subprocess
from contextlib import ExitStack

import numpy as np
import pytest
from conftest import BINARY, eventually
from numpy.testing import assert_allclose, assert_array_equal

import croton as ct

GPU = os.environ.get("CROTON_TEST_DEVICE", "cpu")
pytestmark = [
    pytest.mark.skipif(GPU == "cpu", reason="CROTON_TEST_DEVICE names no GPU"),
    pytest.mark.usefixtures("scope"),
]


def test_tensors_compute_on_their_device(rng):
    a = rng.normal(size=(5, 7)).astype("float32")
    x = ct.Tensor.from_value(a, device=GPU)
    y = (x @ x.T)[[3, 0], ::2] - 1
    assert str(y.device) == str(pickle.loads(pickle.dumps(y)).device) == f"{GPU}:0"
    assert_allclose(y.numpy(), (a @ a.T)[[3, 0], ::2] - 1, atol=1e-5)
    assert_array_equal(np.from_dlpack(x), a)
    assert_array_equal(x[x > 0].numpy(), a[a > 0])
    x[1] = 0
    a[1] = 0
    assert_array_equal((x + a).to("cpu").numpy(), 2 * a)
    with pytest.raises(ValueError, match="two devices"):
        (x + ct.Tensor.from_value(a)).numpy()


def test_a_function_and_jobs_on_any_workers_descend_as_numpy_does(rng):
    rows, expected = rng.normal(size=(32, 3)).astype("float32"), np.zeros(3)
    for _ in range(4):
        expected -= 0.1 * 2 * (rows @ expected - 1) @ rows / len(rows)
    x, w = ct.input("x", "float32", [None, 3]), ct.shared(np.zeros(3, "float32"), "w", target=GPU)
    loss = ((x @ w - 1) ** 2).mean()
    phase = ct.Phase({x: rows}, batch=32, minimize=loss, optimizer=ct.sgd(lr=0.1))
    job = ct.Job([phase], epochs=4, shards=2)

    step = ct.function([x], loss, updates={w: w - 0.1 * ct.grad(loss, w)})
    for _ in range(4):
        step(rows)
    assert_allclose(w.get_value(), expected, atol=1e-6)
    here = ct.Session().run(job)
    assert_allclose(here.variables["w"], expected, atol=1e-6)
    with ct.local(workers=2, device=GPU) as session:
        assert session.run(job).digest == here.digest


JOB = """
graph = "loss = mean(linear(x, 1, name='fc') ** 2)"
data.train = { x = "x.npy" }

[[phase]]
data = "train"
batch = 4
minimize = "loss"
optimizer = { kind = "sgd", lr = 0.1 }
"""


def test_submitting_a_job_again_moves_it_to_other_devices(croton, rng, monkeypatch):
    croton.save(x=rng.normal(size=(8, 3)).astype("float32"))
    digest = croton.run(JOB, workers=1).result["digest"]
    cluster = croton.folder / "state/cluster.json"
    monkeypatch.setenv("CROTON_CLUSTER", str(cluster))
    with ExitStack() as stack:
        for command in ["coordinator", "--state=state"], ["worker", f"--device={GPU}"]:
            process = stack.enter_context(subprocess.Popen([BINARY, *command], cwd=croton.folder))
            stack.callback(process.kill)
            eventually(cluster.exists)
        eventually(lambda: croton.report("status")["workers"])
        id = croton.report("submit", "job.toml", "--device=cpu")["id"]
        eventually(lambda: "no worker on cpu" in str(croton.report("logs", id)["messages"]))
        assert croton.report("submit", "job.toml", "--wait")["digest"] == digest
