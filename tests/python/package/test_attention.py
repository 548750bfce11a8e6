"""Attention's grouped keys, its dropout, and its blocked form in bfloat16, against PyTorch."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional

import croton as ct

attention = ct.scaled_dot_product_attention
pytestmark = pytest.mark.usefixtures("scope")


def run(function, arrays, precision="float32", batch=None, **settings):
    """What `function` gives in a job, with the arrays as the columns of its batches."""
    inputs = [ct.input(f"x{n}", x.dtype.name, [None, *x.shape[1:]]) for n, x in enumerate(arrays)]
    files = {f"{n}.npy": output for n, output in enumerate(function(*inputs))}
    columns = dict(zip(inputs, arrays, strict=True))
    phase = ct.Phase(columns, batch=batch or len(arrays[0]), write=files)
    outcome = ct.Session().run(ct.Job([phase], precision=precision, **settings))
    return [outcome.written(file) for file in files]


def with_gradients(**options):
    def function(arriving, *operands):
        result = attention(*operands, **options)
        floats = [x for x in operands if x.dtype.kind == "f"]
        return [result, *ct.grad((result * arriving).sum(), floats)]

    return function


def by_torch(function, arriving, *operands, dtype=torch.float64):
    inputs = [torch.tensor(x, dtype=dtype if x.dtype.kind == "f" else None) for x in operands]
    floats = [x.requires_grad_() for x in inputs if x.is_floating_point()]
    result = function(*inputs)
    gradients = torch.autograd.grad(result, floats, torch.tensor(arriving, dtype=dtype))
    return [x.detach().double().numpy() for x in (result, *gradients)]


def draw(rng, *shapes):
    """Numbers that bfloat16 holds exactly, so that all the error is the attention's."""
    return [torch.tensor(rng.normal(size=shape)).bfloat16().float().numpy() for shape in shapes]


def stacks(rng, heads, key_heads, queries, keys, width, value_width):
    query, key = (2, heads, queries), (2, key_heads, keys)
    return draw(rng, (*query, value_width), (*query, width), (*key, width), (*key, value_width))


def errors(found, exact):
    pairs = zip(found, exact, strict=True)
    return np.array([np.linalg.norm(own - due) / np.linalg.norm(due) for own, due in pairs])


@pytest.mark.parametrize(
    ("lengths", "mask", "options"),
    [
        ((2, 2, 200, 200, 64, 64), None, {"is_causal": True}),
        ((2, 2, 70, 130, 20, 7), "bools", {"scale": 0.5}),
        ((3, 3, 65, 90, 32, 32), "floats", {}),
        ((6, 2, 100, 70, 16, 24), None, {"is_causal": True, "enable_gqa": True}),
        ((1, 1, 3, 5000, 256, 8), None, {}),
    ],
)
def test_bfloat16_is_within_two_roundings_of_float64(lengths, mask, options, rng):
    arrays = stacks(rng, *lengths)
    if mask:
        [bias] = draw(rng, (2, 1, *lengths[2:4]))
        arrays.append(bias if mask == "floats" else bias > -0.5)

    def theirs(*x):
        return functional.scaled_dot_product_attention(*x, **options)

    exact = by_torch(theirs, *arrays)
    assert errors(run(with_gradients(**options), arrays, "bfloat16"), exact).max() < 2**-8
    assert errors(run(with_gradients(**options), arrays), exact).max() < 2e-6


@pytest.mark.parametrize("shift", [-1e4, -1e9, np.finfo("float32").min])
def test_a_mask_that_shifts_whole_rows_far_down(shift, rng):
    arrays = stacks(rng, 1, 1, 4, 100, 8, 8)
    bias = np.zeros((2, 1, 4, 100), "float32")
    bias[:, :, :2], bias[:, :, 2, :70] = shift, shift

    def theirs(query, key, value, bias):
        return (query @ key.mT * 8**-0.5 + bias).softmax(-1) @ value

    due = by_torch(theirs, *arrays, bias, dtype=torch.float32)
    assert errors(run(with_gradients(), [*arrays, bias], "bfloat16"), due).max() < 2**-8


@pytest.mark.parametrize(("key", "value"), [((2, 2), (2, 2)), ((2,), (1, 3)), ((2, 1), (2, 6))])
@pytest.mark.parametrize("size", [None, 4], ids=["any width", "fixed width"])
def test_grouped_keys_are_repeated_keys(key, value, size, rng):
    arrays = [rng.normal(size=(*stack, 5, 4)) for stack in [(2, 6), key, value]]
    inputs = [ct.input(f"x{n}", "float64", [*x.shape[:-1], size]) for n, x in enumerate(arrays)]
    found = ct.function(inputs, attention(*inputs, enable_gqa=True))(*arrays)
    repeated = [torch.tensor(x.repeat(6 // x.shape[-3], axis=-3)) for x in arrays]
    assert_allclose(found, functional.scaled_dot_product_attention(*repeated), rtol=1e-10)


def test_mistakes():
    query, key = ct.zeros([2, 6, 5, 4]), ct.zeros([2, 4, 5, 4])
    with pytest.raises(ValueError, match="must divide the query's"):
        attention(query, key, key, enable_gqa=True)
    with pytest.raises(ValueError, match="dropout_p from 0 to 1"):
        attention(query, query, query, dropout_p=1.5)


def kept(shape, precision, p=0.3, training=True, **settings):
    """Even weights times an identity show which are kept."""
    keys = shape[-1]
    zeros = np.zeros((*shape[:-1], 8), "float32"), np.zeros((*shape[:-2], keys, 8), "float32")
    identity = np.broadcast_to(np.eye(keys, dtype="float32"), (*shape[:-2], keys, keys)).copy()

    def function(*x):
        return [attention(*x, dropout_p=p, training=training)]

    return run(function, [*zeros, identity], precision, **settings)[0] > 0


def test_dropout_is_even_and_uncorrelated():
    marks = kept((4, 4, 256, 256), "float32")
    scores = (marks - 0.7) / np.sqrt(0.7 * 0.3)
    assert abs(scores.mean()) < 4 / np.sqrt(scores.size)
    for axis, shift in [(0, 1), (1, 1), (2, 1), *((3, lag) for lag in (1, 2, 3, 8, 64, 127))]:
        assert abs((scores * np.roll(scores, shift, axis)).mean()) < 4 / np.sqrt(scores.size)
    for axis in (2, 3):
        assert 0.93 < (scores.sum(axis) / 16).var() < 1.07


def test_dropout_follows_the_seed_and_the_phase_and_nothing_else():
    shape = (6, 2, 70, 80)
    marks = kept(shape, "float32", shards=1)
    assert_array_equal(kept(shape, "bfloat16", shards=3), marks)
    assert (kept(shape, "float32", seed=1) != marks).mean() > 0.4
    assert kept(shape, "float32", training=None).all()
    assert not kept(shape, "bfloat16", p=1.0).any()


@pytest.mark.parametrize(("precision", "bound"), [("float32", 2e-6), ("bfloat16", 2**-8)])
def test_gradients_drop_what_the_result_dropped(precision, bound, rng):
    arrays = stacks(rng, 2, 2, 70, 80, 16, 80)
    arrays[3][:] = np.eye(80)
    found = run(with_gradients(dropout_p=0.3, training=True), arrays, precision)

    def theirs(query, key, value):
        return (query @ key.mT / 4).softmax(-1) * torch.tensor(found[0] > 0) / 0.7 @ value

    assert 0.68 < (found[0] > 0).mean() < 0.72
    assert errors(found, by_torch(theirs, *arrays)).max() < bound


def test_a_rows_bits_do_not_depend_on_its_batch(rng):
    arrays = stacks(rng, 2, 1, 70, 70, 16, 16)
    function = with_gradients(is_causal=True)
    together, apart = (run(function, arrays, "bfloat16", batch=rows) for rows in (2, 1))
    for whole, rows in zip(together, apart, strict=True):
        assert_array_equal(whole, rows)
