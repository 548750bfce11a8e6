"""Wherever PyTorch is finite at an edge, Croton is too, and agrees: in values and in gradients."""

import itertools

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional

import croton as ct

INF = np.inf
FLOATS = ["float32", "float64"]
of = ct.Tensor.from_value


def edges(dtype):
    """Zeros, infinities, and numbers whose squares or whose doubles leave the dtype's range."""
    limits = np.finfo(dtype)
    huge, tiny = float(limits.max) ** 0.52, float(limits.tiny) ** 0.52
    sizes = [0, limits.tiny, tiny, 1e-12, 0.5, 1, 2, 30, 100, 1e4, 1e13, huge, limits.max, INF]
    return np.array(sizes + [-size for size in sizes], dtype)


def weights(shape):
    return 1 - np.arange(np.prod(shape, dtype=int)).reshape(shape) % 3 / 4


def by_croton(function, operands, order):
    inputs = [of(x) for x in operands]
    results = [result := function(*inputs)]
    floats = [x for x in inputs if x.dtype.kind == "f"]
    for _ in range(order):
        results += ct.grad((result * of(weights(result.shape), result.dtype)).sum(), floats)
        result = results[-len(floats)]
    return [own.numpy() for own in results]


def by_torch(function, operands, order):
    inputs = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in operands]
    results = [result := function(*inputs)]
    floats = [x for x in inputs if x.requires_grad]
    for _ in range(order):
        loss = (result * torch.tensor(weights(result.shape), dtype=result.dtype)).sum()
        results += torch.autograd.grad(loss, floats, create_graph=True, materialize_grads=True)
        result = results[-len(floats)]
    return [own.detach().numpy() for own in results]


def check(ours, theirs, operands, order=1, is_defined=lambda value: ~np.isnan(value)):
    """Compares the result, and its derivatives in the rows where PyTorch's result `is_defined`.

    Where PyTorch's own numbers have overflowed or cancelled, those from float64 are right too.
    """
    wide = [x.astype("float64") if x.dtype.kind == "f" else x for x in operands]
    found, narrow = by_croton(ours, operands, order), by_torch(theirs, operands, order)
    rows = is_defined(narrow[0]).reshape(len(operands[0]), -1).all(1)
    rtol, atol = (2e-5, 1e-6) if found[0].itemsize > 2 else (4e-3, 1e-3)
    results, wrong = zip(found, narrow, by_torch(theirs, wide, order), strict=True), []
    for nth, (own, *due) in enumerate(results):
        assert (own.shape, own.dtype) == (due[0].shape, due[0].dtype)
        with np.errstate(all="ignore"):
            near = [np.isclose(own, x.astype(own.dtype), rtol, atol) for x in due]
        for at in map(tuple, np.argwhere(np.isfinite(due[0]) & ~np.any(near, axis=0))):
            if nth == 0 or rows[at[0]]:
                given = [x[at[0]].tolist() for x in operands]
                wrong.append(f"result {nth} of {given} is {own[at]}, not {due[0][at]}")
    assert not wrong, "\n".join(wrong)


def same_name(name, *arguments, **keywords):
    theirs = getattr(functional, name, None) or getattr(torch, name)
    return [lambda *x, op=op: op(*x, *arguments, **keywords) for op in (getattr(ct, name), theirs)]


NAMES = """tan asin acos atan sinh cosh asinh acosh atanh exp2 erfc trunc reciprocal rsqrt
    negative abs sign floor ceil round sqrt square exp expm1 log log1p log2 log10 sin cos
    tanh erf relu leaky_relu elu sigmoid softplus silu gelu"""
OF_ONE = {name: same_name(name) for name in NAMES.split()} | {
    "gelu-tanh": same_name("gelu", approximate="tanh"),
    "leaky_relu-0": same_name("leaky_relu", 0.0),
    "round-3": same_name("round", decimals=3),
    "clip": same_name("clip", -1.5, 3.0),
    "log-sigmoid": [lambda x: ct.log(ct.sigmoid(x)), functional.logsigmoid],
    **{
        f"power{n}": [lambda x, n=n: x**n] * 2
        for n in [-4, -3, -2, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 5]
    },
    **{f"base{n}": [lambda x, n=n: n**x] * 2 for n in [0.0, 0.5, 1.0, 2.0]},
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", OF_ONE)
def test_functions_of_one_element(op, dtype):
    check(*OF_ONE[op], [edges(dtype)])


def test_rounding_float16s_that_overflow_once_scaled():
    check(*OF_ONE["round-3"], [np.array([0.12345, 70.06, 300, -65504], "float16")])


NAMES = "add subtract multiply divide pow minimum maximum atan2 hypot logaddexp fmod copysign"
OF_TWO = {
    **{name: same_name(name) for name in NAMES.split()},
    "mod": [ct.mod, torch.remainder],
    **{name: same_name(name, reduction="none") for name in ["mse_loss", "l1_loss", "huber_loss"]},
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", OF_TWO)
def test_functions_of_two_elements(op, dtype):
    check(*OF_TWO[op], [x.ravel() for x in np.meshgrid(edges(dtype), edges(dtype))])


@pytest.mark.parametrize("dtype", FLOATS)
def test_binary_cross_entropy(dtype):
    pairs = np.meshgrid(edges(dtype), np.array([0, 0.25, 1], dtype))
    ops = same_name("binary_cross_entropy_with_logits", reduction="none")
    check(*ops, [x.ravel() for x in pairs])


def test_second_derivatives_of_powers_at_zero():
    exponents = np.array([0.0, 0.5, 1.0, 2.0, 2.5, 3.0])
    check(ct.pow, torch.pow, [np.zeros_like(exponents), exponents], order=2)


def triples(dtype, large=(1e20, -1e20, 3e38)):
    sizes = [0, 1e-20, 0.1, 1, -1, 1000, *large, INF, -INF]
    return np.array(list(itertools.combinations_with_replacement(sizes, 3)), dtype)


def pooling(name):
    return [lambda x, op=op: op(x[:, None, None])[:, 0, 0] for op in same_name(name, (1, 2), 1)]


def shifted_logsumexp(x):
    """Without the shift, each of several huge and equal elements gets PyTorch's whole gradient."""
    largest = x.detach().amax(1, keepdim=True)
    return (x - largest).logsumexp(1) + largest[:, 0]


NAMES = "sum prod mean cumsum softmax log_softmax"
OF_ROWS = {name: same_name(name, 1) for name in NAMES.split()} | {
    "logsumexp": [lambda x: ct.logsumexp(x, 1), shifted_logsumexp],
    "min": [lambda x: x.min(1), lambda x: x.amin(1)],
    "max": [lambda x: x.max(1), lambda x: x.amax(1)],
    "var": [lambda x: x.var(1), lambda x: x.var(1, correction=0)],
    "std": [lambda x: x.std(1, ddof=1), lambda x: x.std(1)],
    "max_pool2d": pooling("max_pool2d"),
    "avg_pool2d": pooling("avg_pool2d"),
    "tril": same_name("tril", -200),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", OF_ROWS)
def test_functions_of_rows(op, dtype):
    x = triples(dtype)
    if dtype == "float64" and op in ("var", "std"):
        # Three equal numbers have a variance of 0 only if their mean is exact.
        x = x.astype("float32").astype(dtype)
    # PyTorch's gradient of a product takes another way if any row has a zero.
    for rows in x[x.all(1)], x[~x.all(1)]:
        check(*OF_ROWS[op], [rows], is_defined=np.isfinite)


NORMS = {
    "layer": [lambda x: ct.layer_norm(x, name="n"), lambda x: functional.layer_norm(x, [3])],
    "batch": [
        lambda x: ct.batch_norm(x.T, name="n", training=True).T,
        lambda x: functional.batch_norm(x.T, None, None, training=True).T,
    ],
}


@pytest.mark.parametrize("op", NORMS)
def test_norms_of_rows_whose_squares_are_in_range(op, scope):
    check(*NORMS[op], [triples("float32", large=[2.0**60, -(2.0**60)])])


def test_batch_norm_of_rows_whose_squares_overflow(scope):
    check(*NORMS["batch"], [triples("float32", large=[2.0**67, -(2.0**67)])])


@pytest.mark.parametrize("dtype", FLOATS)
def test_logsumexp_gives_no_gradient_to_what_is_beside_an_infinity(dtype):
    x = np.array([[INF, 1e3, 0], [INF, INF, 1e30], [-INF, np.finfo(dtype).max, INF]], dtype)
    check(*same_name("logsumexp", 1), [x])


@pytest.mark.parametrize("op", ["softmax", "log_softmax", "logsumexp", "sum", "prod", "cumsum"])
def test_rows_of_no_elements(op):
    ours, theirs = same_name(op, 1)
    assert_array_equal(ours(ct.zeros([2, 0])).numpy(), theirs(torch.zeros(2, 0)), strict=True)


def test_a_long_cumsum_and_its_gradient_do_not_drift():
    tenths = of(np.full(200_000, 0.1, "float32"))
    sums = tenths.cumsum()
    assert_allclose(sums.numpy(), np.arange(1, 200_001) / 10, rtol=1e-7)
    gradient = ct.grad((sums * 0.1).sum(), tenths)
    assert_allclose(gradient.numpy(), np.arange(200_000, 0, -1) / 10, rtol=1e-7)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("label", [0, 2, [0, 1, 0], [0.5, 0.5, 0]], ids=str)
def test_cross_entropy(label, dtype):
    x = triples(dtype)
    labels = np.array([label] * len(x), "int64" if isinstance(label, int) else dtype)
    check(*same_name("cross_entropy", reduction="none"), [x, labels])


def test_a_class_that_is_ruled_out_and_has_no_weight_costs_nothing():
    logits, label = of([[-INF, 0, 1]], "float32"), of([[0, 1, 0]], "float32")
    loss = ct.cross_entropy(logits, label, reduction="sum")
    assert loss.item() == pytest.approx(np.log(1 + np.e))
    p = np.e / (1 + np.e)
    assert_allclose(ct.grad(loss, logits).numpy(), [[0, -p, p]], rtol=1e-6)

    logits = of([-INF, INF], "float32")
    loss = ct.binary_cross_entropy_with_logits(logits, [0, 1])
    assert (loss.item(), ct.grad(loss, logits).numpy().tolist()) == (0, [0, 0])


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("ignored", [-100, 1])
def test_ignored_labels(ignored, reduction, rng):
    ops = same_name("cross_entropy", reduction=reduction, ignore_index=ignored)
    operands = [rng.normal(size=(4, 3)), np.array([2, ignored, 0, ignored])]
    for own, due in zip(by_croton(ops[0], operands, 1), by_torch(ops[1], operands, 1), strict=True):
        assert_allclose(own, due, rtol=1e-12)
    operands[1][:] = ignored
    assert not any(own.any() for own in by_croton(ops[0], operands, 1))


@pytest.mark.parametrize("dtype", ["float16", *FLOATS])
@pytest.mark.parametrize("additive", [False, True], ids=["bools", "floats"])
def test_attention_under_every_mask(additive, dtype, rng):
    sees = np.array(list(itertools.product([False, True], repeat=6))).reshape(-1, 2, 3)
    mask = np.where(sees, 0, -INF).astype(dtype) if additive else sees
    operands = [rng.normal(size=(len(mask), rows, 4)).astype(dtype) for rows in (2, 3, 3)]

    def theirs(*x):
        own = torch.tensor(mask, dtype=x[0].dtype if additive else None)
        return functional.scaled_dot_product_attention(*x, own)

    check(lambda *x: ct.scaled_dot_product_attention(*x, of(mask)), theirs, operands)


def test_left_padding_leaves_the_other_tokens_gradients_alone():
    x, mask = of([[1, 2], [3, 4]], "float32"), of([[False, False], [False, True]])
    y = ct.scaled_dot_product_attention(x, x, x, mask)
    assert y.numpy().tolist() == [[0, 0], [3, 4]]
    assert ct.grad(y[1].sum(), x).numpy().tolist() == [[0, 0], [1, 1]]


def test_float16_attention_whose_products_overflow():
    x = np.full((1, 2, 64), 40, "float16")
    check(*same_name("scaled_dot_product_attention"), [x, x, x])
