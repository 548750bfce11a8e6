"""Shared variables, functions and accumulators, in this process and on workers."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import croton as ct


@pytest.mark.parametrize("value", [1, 1.5, 1j, np.float32(1), np.zeros((2, 0), "uint8")])
def test_a_variable_keeps_its_values_type(session, value):
    assert_array_equal(ct.shared(value).get_value(), np.array(value), strict=True)


@pytest.mark.parametrize(
    ("dtype", "value", "settings", "is_accepted"),
    [
        ("float32", np.float32(0.1), {"strict": True}, True),
        ("float32", 0.5, {"strict": True, "allow_downcast": True}, False),
        ("float32", np.float16(0.5), {"strict": True}, False),
        ("int32", 2.5, {"allow_downcast": True}, True),
        ("float32", np.array([1], "int16"), {}, True),
        ("float32", np.array([0.5]), {}, False),
        ("float32", np.float64(0.5), {}, False),
        ("float32", 0.1, {}, True),
        ("float32", 0.1, {"allow_downcast": False}, False),
        ("float32", 0.5, {"allow_downcast": False}, True),
        ("float32", 16777217, {}, False),
        ("float32", [0.1, np.nan], {}, False),
        ("int32", 2.0, {}, True),
        ("int32", 2.5, {}, False),
    ],
)
def test_what_variables_and_arguments_accept(dtype, value, settings, is_accepted):
    variable = ct.shared(np.zeros(np.shape(value), dtype), **settings)
    x = ct.input("x", dtype, np.shape(value))
    for take in (
        lambda: variable.set_value(value) or variable.get_value(),
        lambda: ct.function([x], x, **settings)(value),
    ):
        if is_accepted:
            assert_array_equal(take(), np.asarray(value).astype(dtype), strict=True)
        else:
            with pytest.raises(TypeError, match=dtype):
                take()


def test_lengths_change_but_rank_and_broadcastable_axes_do_not(session):
    w = ct.shared(np.zeros((1, 2)), broadcastable=[True, False])
    later = w + 1
    w.set_value(np.ones((1, 3)))
    assert later.tolist() == [[2, 2, 2]]
    assert w.broadcastable == (True, False)
    for value in np.ones(3), np.ones((2, 3)):
        with pytest.raises(ValueError, match="variable"):
            w.set_value(value)


def test_only_borrow_aliases():
    source = np.zeros(4)
    copied, lent = ct.shared(source), ct.shared(source, borrow=True)
    assert np.shares_memory(lent.get_value(borrow=True), source)
    assert not lent.get_value(borrow=True).flags.writeable
    assert not np.shares_memory(lent.get_value(), source)
    assert not np.shares_memory(copied.get_value(borrow=True), source)
    ct.function([], updates={lent: lent + 1})()
    assert (source.tolist(), lent.tolist()) == ([0] * 4, [1] * 4)
    copied.set_value(np.arange(4.0), borrow=True)
    assert copied.get_value(borrow=True).tolist() == [0, 1, 2, 3]


def test_an_unknown_target_or_keyword_is_refused():
    with pytest.raises(ValueError, match="abacus"):
        ct.shared(1, target="abacus")
    with pytest.raises(TypeError, match="stric"):
        ct.shared(1, stric=True)


def test_a_pickled_variable_is_a_new_one_with_the_same_settings(session):
    w = ct.shared(np.ones(2, "float32"), name="w", strict=True)
    ct.function([], updates={w: w * 3})()
    twin, again = pickle.loads(pickle.dumps([w, w]))
    w.set_value(np.zeros(2, "float32"))
    assert twin is again
    assert (twin.name, twin.get_value().tolist()) == ("w", [3, 3])
    with pytest.raises(TypeError, match="strict"):
        twin.set_value([1, 2])


def test_a_constructor_for_a_type_of_ones_own():
    @ct.shared_constructor
    def of_fraction(value, **settings):
        if not isinstance(value, Fraction):
            raise TypeError
        return ct.shared([value.numerator, value.denominator], **settings)

    try:
        half = ct.shared(Fraction(1, 2), name="half")
        assert (half.name, half.tolist(), ct.shared(3).item()) == ("half", [1, 2], 3)
    finally:
        ct.shared_constructor(of_fraction, remove=True)
    with pytest.raises(TypeError, match="Fraction"):
        ct.shared(Fraction(1, 2))


def test_compare_and_set(session):
    w = ct.shared(1)
    value, version = w.get_versioned()
    w.compare_and_set(version, value + 1)
    with pytest.raises(ct.ConflictError):
        w.compare_and_set(version, 7)
    assert w.item() == 2


def test_training_follows_numpy(session, rng):
    rows, expected = rng.normal(size=(4, 3)), np.zeros(3)
    w, x = ct.shared(np.zeros(3), name="w"), ct.input("x", "float64", [None, 3])
    loss = ((x @ w - 1) ** 2).mean()
    train = ct.function([x], loss, updates={w: w - 0.1 * ct.grad(loss, w)})
    for _ in range(3):
        errors = rows @ expected - 1
        assert_allclose(train(rows), np.mean(errors**2), rtol=1e-14)
        expected -= 0.1 * 2 * rows.T @ errors / 4
    assert_allclose(w.get_value(), expected, rtol=1e-14)


def test_updates_see_the_old_values_and_apply_together(session):
    a, b, i = ct.shared(1), ct.shared(2), ct.input("i", "int64", [])
    swap = ct.function([i], [a, ct.arange(3)[i]], updates=[(a, b), (b, a)])
    assert swap(i=2) == [1, 2]
    with pytest.raises(IndexError, match="3"):
        swap(3)
    assert (a.item(), b.item()) == (2, 1)


@pytest.mark.parametrize("linker", ["auto", "fast", "reference", "check", "py", "c", "c|py"])
def test_givens_and_linkers(linker):
    w, x = ct.shared(2.0), ct.input("x", "float64", [])
    assert ct.function([x], w * w, givens={w: x + 1}, linker=linker)(4) == 25


def test_what_a_function_refuses():
    w, x = ct.shared(1.0), ct.input("x", "float64", [])
    y = ct.input("y", "float64", [])
    for kind, words, make in [
        (ValueError, "twice", lambda: ct.function([], updates=[(w, w), (w, w + 1)])),
        (TypeError, "float32", lambda: ct.function([], updates={w: w.cast("float32")})),
        (ValueError, "update", lambda: ct.function([], updates={w: w[None]})),
        (ValueError, "`x`", lambda: ct.function([], x)),
        (ValueError, "another given", lambda: ct.function([], x + y, givens={x: y, y: w})),
        (TypeError, "shared variable", lambda: ct.function([x], updates={x: w})),
        (TypeError, "brackets", lambda: ct.function(x, x)),
        (ValueError, "linker", lambda: ct.function([x], x, linker="jit")),
        (TypeError, "one argument for each", lambda: ct.function([x], x)()),
        (TypeError, "'z'", lambda: ct.function([x], x)(z=1)),
        (ValueError, "`x`", lambda: ct.function([x], x)([1.0])),
    ]:
        with pytest.raises(kind, match=words):
            make()


def test_calls_from_threads_are_serializable(session):
    n = ct.shared(0)
    count = ct.function([], n, updates={n: n + 1})
    count()
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda _: int(count()), range(60))) == list(range(1, 61))


def test_example_wise_mean(session):
    v = ct.input("v", "float64", [None])
    running_mean = ct.function([v], ct.example_wise_mean(v))
    rows = np.random.RandomState(666).rand(10, 2)
    for k, row in enumerate(rows, 1):
        assert_allclose(running_mean(row), rows[:k].mean(0), rtol=0, atol=1e-15)
        with pytest.raises(ValueError, match="example_wise_mean"):
            running_mean([1, 2, 3])


@pytest.mark.parametrize("kind", ["sum", "mean", "var", "std", "min", "max"])
def test_accumulators_follow_numpy(session, rng, kind):
    x, seen = ct.input("x", "float64", [None, 3]), ct.accumulator(kind, name="seen")
    feed, rows = ct.function([x], [], accumulate={seen: x}), rng.normal(size=(9, 3))
    assert feed(rows[:4]) == feed(rows[4:]) == []
    assert_allclose(seen.get_value(), getattr(np, kind)(rows, axis=0), rtol=1e-13)
    assert seen.count == 9
    seen.reset()
    assert seen.count == 0


def test_accumulators_with_settings():
    x, y = ct.input("x", "float64", [None]), ct.input("y", "int64", [None])
    spread = ct.accumulator("var", ddof=1, skip_nan=True)
    bins = ct.accumulator("histogram", bins=2, low=0, high=4)
    table = ct.accumulator("confusion", classes=2)
    feed = ct.function([x, y], accumulate={spread: x, bins: y * 3, table: (y, 1 - y)})
    feed([1, np.nan, 3], [0, 1, 1])
    assert spread.get_value() == 2
    assert (bins.get_value().tolist(), table.get_value().tolist()) == ([1, 2], [[0, 1], [2, 0]])
    with pytest.raises(ValueError, match="median"):
        ct.accumulator("median")


def test_text_is_no_value():
    with pytest.raises(TypeError, match='expected numbers, but got the text "a"'):
        ct.shared("a")


def test_a_plain_number_is_given_for_an_input(session):
    x = ct.input("x", "float32", [2])
    assert_array_equal(
        ct.function([], x * 3, givens={x: 0.5})(), np.float32([1.5, 1.5]), strict=True
    )
