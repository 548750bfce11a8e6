"""An accumulator gives what NumPy gives over the whole pass, however it is batched."""

import statistics
from fractions import Fraction

import numpy as np
import pytest

AXES = {"all": None, "rows": 0, "channel": (0, 2)}
STATISTICS = {
    "sum": ("sum", {}),
    "mean": ("mean", {}),
    "var": ("var", {}),
    "std": ("std", {}),
    "sample_var": ("var", {"ddof": 1}),
    "sample_std": ("std", {"ddof": 1}),
    "min": ("min", {}),
    "max": ("max", {}),
}
DTYPES = ["bool", "uint8", "int16", "int64", "float16", "float32", "float64"]


def job(accumulate, batch, lockstep=False):
    """With `lockstep`, the phase updates a variable, so that the workers share each batch."""
    entries = "\n".join(f'{name} = "{call}"' for name, call in accumulate.items())
    return f"""
{"shards = 4" if lockstep else ""}
graph = "steps_taken = shared(0.0)"

[data.all]
x = "x.npy"

[[phase]]
data = "all"
batch = {batch}
shuffle = true
{'update = { steps_taken = "steps_taken + 1" }' if lockstep else ""}

[phase.accumulate]
{entries}
"""


def sample(rng, dtype, shape):
    match np.dtype(dtype).kind:
        case "b":
            return rng.random(shape) < 0.3
        case "f":
            return rng.normal(3, 2, shape).astype(dtype)
        case _:
            limits = np.iinfo(dtype)
            return rng.integers(max(limits.min, -(2**40)), min(limits.max, 2**54), shape, dtype)


@pytest.mark.parametrize("lockstep", [False, True], ids=["whole-batches", "shards"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_statistics_match_numpy(croton, rng, dtype, lockstep):
    x = sample(rng, dtype, (53, 3, 2))
    wide = x.astype("float64") if x.dtype.kind == "f" else x
    calls, expected = {"count": "count(x)"}, {"count": np.array(x.size)}
    for name, (function, options) in STATISTICS.items():
        for label, axis in AXES.items():
            keywords = options if axis is None else options | {"axis": axis}
            arguments = "".join(f", {key}={value}" for key, value in keywords.items())
            calls[f"{name}_{label}"] = f"{function}(x{arguments})"
            expected[f"{name}_{label}"] = np.asarray(getattr(np, function)(wide, **keywords))

    croton.save(x=x)
    outcome = croton.run(job(calls, batch=10, lockstep=lockstep))

    tolerance = {"float16": 1e-3, "float32": 1e-6}.get(dtype, 1e-12)
    saved = outcome.accumulators
    assert len(saved) == len(expected)
    for name, value in expected.items():
        for found in saved[f"all.{name}"], np.array(outcome.result["accumulators"][f"all.{name}"]):
            assert found.shape == value.shape, name
            if value.dtype.kind == "f":
                np.testing.assert_allclose(found, value, rtol=tolerance, err_msg=name)
            else:
                assert found.tolist() == value.tolist(), name


def test_variance_survives_a_large_mean(croton, rng):
    x = 1e9 + rng.normal(size=1000)
    croton.save(x=x)
    found = croton.run(job({"var": "var(x)"}, batch=7)).result["accumulators"]["all.var"]
    assert found == pytest.approx(x.var(), rel=1e-6)


def test_nan_and_infinity_spread_as_in_numpy(croton):
    x = np.ones((9, 4))
    x[4, :3] = [np.nan, np.inf, -np.inf]
    names = ["sum", "mean", "min", "max"]
    croton.save(x=x)
    outcome = croton.run(job({name: f"{name}(x, axis=0)" for name in names}, batch=2))
    for name in names:
        expected = getattr(np, name)(x, axis=0)
        np.testing.assert_array_equal(outcome.accumulators[f"all.{name}"], expected, err_msg=name)
    assert outcome.result["accumulators"]["all.sum"] == ["NaN", "Infinity", "-Infinity", 9]


@pytest.mark.parametrize("batch", [1, 6])
@pytest.mark.parametrize(("dtype", "large"), [("int64", 17 * 10**17), ("uint64", 2**62)])
def test_a_sum_that_leaves_its_dtype_fails(croton, dtype, large, batch):
    croton.save(x=np.full(6, large, dtype))
    (croton.folder / "job.toml").write_text(job({"total": "sum(x)"}, batch))
    failed = croton.command("run", "job.toml", "--workers", "1")
    assert failed.returncode == 1
    assert f"`all.total`: the sum is {6 * large}, which is out of range" in failed.stderr


@pytest.mark.parametrize(("batch", "lockstep"), [(1, False), (5, True), (12, False)])
def test_64_bit_integers_are_exact_near_their_limits(croton, batch, lockstep):
    offsets = [0, 3, 1, 7, 2, 2, 9, 0, 4, 4, 1, 8]
    columns = {
        "cancels": [(2**63 - 1 - n) * (1 if at < 6 else -1) for at, n in enumerate(offsets)],
        "highest": [2**63 - 1 - n for n in offsets],
        "lowest": [n - 2**63 for n in offsets],
        "times": [17 * 10**17 + 1000 * n for n in offsets],
    }
    croton.save(x=np.array(list(columns.values())).T)
    calls = {"sum": "sum(x[:, 0])", "mean": "mean(x, axis=0)", "var": "var(x, axis=0)"}
    calls["unsigned"] = "var(cast(x[:, 1], 'uint64') * 2)"
    found = croton.run(job(calls, batch, lockstep)).accumulators

    exact = [list(map(Fraction, column)) for column in columns.values()]
    assert found["all.sum"].item() == sum(columns["cancels"])
    assert found["all.mean"].tolist() == [float(statistics.mean(column)) for column in exact]
    variances = [float(statistics.pvariance(column)) for column in exact]
    assert found["all.var"].tolist() == pytest.approx(variances, rel=1e-12)
    assert found["all.unsigned"] == pytest.approx(4 * variances[1], rel=1e-12)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_check_linker_accepts_a_batch_in_which_all_is_missing(croton, dtype):
    croton.save(x=np.array([[np.nan, np.nan]] * 3 + [[1, np.nan], [4, np.nan]], dtype))
    names = ["sum", "mean", "var", "std", "min", "max"]
    calls = {name: f"{name}(x, axis=0, skip_nan=True)" for name in names}
    calls["of_batches"] = "var(max(x[:, 0]), skip_nan=True)"
    (croton.folder / "job.toml").write_text(job(calls, batch=1))
    found = croton.report("run", "job.toml", "--linker", "check", "--workers", "1")["accumulators"]
    assert (found["all.var"], found["all.std"]) == ([2.25, "NaN"], [1.5, "NaN"])
    assert found["all.of_batches"] == 2.25
