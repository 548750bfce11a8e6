import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import croton as ct

of = ct.Tensor.from_value


@ct.custom_op(
    gradient=lambda node, power: power * node.inputs[0] ** (power - 1) * node.gradients[0],
)
def raised(x, *, power=3):
    """`x ** power`, in place."""
    x **= power
    return x


def test_an_op_computes_differentiates_and_hides_its_overwrites():
    x = of(2.0)
    assert (raised(x) + x).item() == 10
    assert ct.grad(ct.grad(raised(x, power=4), x), x).item() == 48


def test_a_type_rule_works_with_open_lengths():
    @ct.custom_op(
        type_rule=lambda x: [ct.TensorType(x.dtype, (2 * x.shape[0],)), x._replace(dtype=int)]
    )
    def doubled_and_order(x):
        return np.tile(x, 2), np.argsort(x)

    x = ct.input("x", "float32", [None])
    twice, order = ct.function([x], doubled_and_order(x))([3, 1])
    assert (twice.tolist(), order.tolist()) == ([3, 1, 3, 1], [1, 0])


def test_each_use_has_its_own_state():
    @ct.custom_op(state={"total": lambda x: np.zeros(x.shape, x.dtype)})
    def running_sum(x, total):
        return total + x, total + x

    x = ct.input("x", "int64", [])
    add = ct.function([x], [running_sum(x), running_sum(x)])
    assert [add(5), add(2)] == [[5, 5], [7, 7]]


def test_an_op_that_is_defined_again_runs_its_new_code():
    for shift in 1, 2:
        shifted = ct.custom_op(lambda x: x + shift, name="shifted")  # noqa: B023
        assert shifted(of(0)).item() == shift
        x = ct.input("x", "int64", [None])
        assert ct.function([x], shifted(x))([0]) == [shift]


def test_a_saved_job_finds_an_op_that_is_defined_again(tmp_path):
    x = ct.input("x", "int64", [None])
    moved = ct.custom_op(lambda x: x + 1, name="moved")
    ct.Job([ct.Phase({x: [1, 2]}, accumulate={"sum": moved(x).sum()})]).save(tmp_path / "job")
    ct.custom_op(lambda x: x + 10, name="moved")
    assert ct.Session().run(ct.Job.load(tmp_path / "job")).accumulators == {"evaluate.sum": 23}


def test_an_op_hides_a_built_in_one_only_where_it_is_called_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(ct._custom, "_defined", {})
    x = ct.input("x", "int64", [])
    before = pickle.dumps(ct.function([x], ct.add(x, x)))
    add = ct.custom_op(lambda a, b: 10 * a + b, name="add")
    both = pickle.dumps(ct.function([x], [add(x, x), x + x]))
    assert (pickle.loads(before)(1), pickle.loads(both)(1)) == (2, [11, 2])

    np.save(tmp_path / "x.npy", [1])
    phase = "{ data = 'all', accumulate = { own = 'sum(add(x, x))', plus = 'sum(x + x)' } }"
    (tmp_path / "job.toml").write_text(f"data.all.x = 'x.npy'\nphase = [{phase}]")
    outcome = ct.Session().run(ct.Job.load(tmp_path / "job.toml"))
    assert outcome.accumulators == {"all.own": 11, "all.plus": 2}


def test_failures_reach_the_caller_and_change_nothing():
    @ct.custom_op
    def failing(x):
        raise KeyError("mine")

    w = ct.shared(1.0)
    with pytest.raises(KeyError, match="mine"):
        ct.function([], updates={w: failing(w)})()
    with pytest.raises((ValueError, TypeError), match="wrong"):
        ct.custom_op(lambda x: np.zeros(3), name="wrong")(w).numpy()
    with pytest.raises(ct.UnsupportedError, match="cannot read tensors"):
        ct.custom_op(lambda x: w.numpy(), name="reading")(w).numpy()
    with pytest.raises(ct.UnsupportedError, match="raised"):
        ct.function([], raised(w), linker="fast")()
    with pytest.raises(ct.UnsupportedError, match="failing has no gradient"):
        ct.grad(failing(w).sum(), w)
    assert w.item() == 1


def test_ops_run_from_many_threads():
    w = ct.shared(2.0)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda n: (raised(w + n) if n % 2 else w + n).item(), range(100))
        assert list(results) == [(2 + n) ** (3 if n % 2 else 1) for n in range(100)]


def test_jobs_and_networks_have_the_op_but_workers_do_not(scope, cluster, rng):
    x, rows = ct.input("x", "float64", [None]), rng.normal(size=50)
    negated = ct.custom_op(lambda x: -x, name="negated", row_wise=["x"])
    job = ct.Job([ct.Phase({x: rows}, batch=8, accumulate={"sum": negated(raised(x)).sum()})])
    assert_allclose(ct.Session().run(job).accumulators["evaluate.sum"], -(rows**3).sum())
    with pytest.raises(ct.UnsupportedError, match=r"raised|negated"):
        cluster.run(job)

    net = ct.Network()
    out = net.raised(x="a", power=2)
    scope.create_var("a").set_value(3.0)
    net.run()
    assert out.item() == 9
