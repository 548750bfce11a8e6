"""A pickled object goes on exactly as the original does, and apart from it."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import croton as ct

X = np.random.default_rng(0).normal(size=(12, 4)).astype("float32")
x = ct.input("x", "float32", [None, 4])


def again(value):
    return pickle.loads(pickle.dumps(value))


def test_an_accumulator_keeps_its_rows_and_settings(session):
    seen = ct.accumulator("var", "seen", ddof=1)
    assert again(seen).count == 0
    ct.function([x], accumulate={seen: x})(X[:5])
    twin = again(seen)
    ct.function([x], accumulate={twin: x})(X[5:])
    assert (twin.name, twin.count, seen.count) == ("seen", 12, 5)
    np.testing.assert_allclose(twin.get_value(), X.var(0, ddof=1, dtype="float64"))


def trainer(scope):
    """It has layers, random numbers, state, a gradient, givens and every kind of index."""
    hidden = ct.dropout(ct.batch_norm(ct.linear(x, 6, name="fc"), name="norm"), 0.5)
    rate, scale = ct.input("rate", "float32", []), ct.shared(np.float32(2))
    loss = (hidden[..., None, ::2][:, 0, [2, 0]].copy() * scale).square().sum() / x.length(0)
    weight, seen = scope.get_var("fc.weight"), ct.accumulator("sum")
    step = ct.function(
        [x],
        [loss, ct.example_wise_mean(loss), ct.training()],
        {weight: weight - rate * ct.grad(loss, weight), scale: scale * 0.9},
        {rate: 0.1},
        accumulate={seen: hidden},
    )
    return step, weight, scale, seen


@pytest.mark.parametrize("duplicate", [again, copy.deepcopy])
@pytest.mark.parametrize("calls", [0, 2])
def test_a_function_goes_on_with_the_same_bits(session, scope, duplicate, calls):
    def go_on(step, weight, scale, seen):
        results = [*step(X), *step(x=X[:7])]
        return [*results, weight.get_value(), scale.get_value(), seen.get_value()]

    original = trainer(scope)
    for _ in range(calls):
        original[0](X)
    twin, names = duplicate(original), set(scope.variables)
    for ours, theirs in zip(go_on(*twin), go_on(*original), strict=True):
        assert_array_equal(ours, theirs, strict=True)
    assert twin[-1].count == original[-1].count == 12 * calls + 19
    assert set(scope.variables) == names


def test_a_function_runs_in_another_interpreter(python, scope):
    step, *_ = trainer(scope)
    (python.folder / "step.pickle").write_bytes(pickle.dumps((step, X)))
    code = "import pickle\nstep, x = pickle.load(open('step.pickle', 'rb'))\nprint(step(x)[0])"
    assert python.finish(python.script(code)) == f"{step(X)[0]!s}\n"


def test_a_custom_op_is_found_by_its_name(python):
    @ct.custom_op
    def halved(x):
        return x / 2

    saved = pickle.dumps(ct.function([x], halved(x)))
    assert_array_equal(pickle.loads(saved)(X), X / 2)
    code = f"""
import pickle, croton as ct
try:
    pickle.loads({saved!r})
except ct.UnsupportedError as error:
    print(error)
"""
    assert "custom op `halved`" in python.finish(python.script(code))


def test_a_job_sets_the_variables_that_were_pickled_with_it(session):
    w, seen = ct.shared(np.zeros(4, "float32")), ct.accumulator("max")
    loss = ((x @ w - 1) ** 2).mean()
    phase = ct.Phase({x: X}, batch=4, minimize=loss, optimizer=ct.adam(), accumulate={seen: x})
    job = ct.Job([phase])
    twin, its_w, its_seen = again((job, w, seen))
    digest = session.run(twin).digest
    assert (w.get_value().any(), seen.count) == (False, 0)
    assert session.run(job).digest == digest
    assert_array_equal(its_w.get_value(), w.get_value())
    assert_array_equal(its_seen.get_value(), X.max(0))


def test_a_pickle_from_another_release_or_a_damaged_one_is_refused():
    restore, ((packed, *rest), *others) = ct.function([x], x + 1).__reduce__()
    release = ct.__version__.encode()
    with pytest.raises(ct.UnsupportedError, match="only that release"):
        restore((packed.replace(release, b"9" * len(release)), *rest), *others)
    with pytest.raises(ct.DataError, match="damaged"):
        restore((packed[:-9], *rest), *others)
