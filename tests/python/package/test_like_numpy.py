"""Ops, promotion and indexing beside NumPy's, over all dtypes, with empty and rank-0 tensors."""

import operator
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_allclose, assert_array_equal

import croton as ct

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
FLOATS = ["float16", "float32", "float64"]
COMPLEX = ["complex64", "complex128"]
WHOLE = ["bool", *INTEGERS]
REAL = WHOLE + FLOATS
ALL = REAL + COMPLEX
SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4)
of = ct.Tensor.from_value


@pytest.fixture(autouse=True)
def _quiet_numpy():
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        yield


@st.composite
def values(draw, dtypes, shapes=SHAPES, moderate=False):
    """`moderate` floats are quarters, whose sums and products are exact in any order."""
    dtype, elements = np.dtype(draw(st.sampled_from(dtypes))), None
    if dtype.kind == "c":
        elements = st.builds(complex, st.integers(-8, 8), st.integers(-8, 8))
    elif moderate and dtype.kind == "f":
        elements = st.integers(-8, 8).map(lambda n: n / 4)
    return draw(arrays.arrays(dtype, shapes, elements=elements))


@st.composite
def pairs(draw, dtypes):
    shapes = arrays.mutually_broadcastable_shapes(num_shapes=2, max_dims=3, min_side=0, max_side=3)
    return [draw(values(dtypes, shape)) for shape in draw(shapes).input_shapes]


def as_float(dtype):
    """Croton's one difference: which float an integer tensor becomes."""
    dtype = np.dtype(dtype)
    return (
        dtype if dtype.kind in "fc" else np.dtype("float32" if dtype.itemsize <= 2 else "float64")
    )


def check(tensor, expected, ulps=0):
    expected = np.asarray(expected)
    assert (tensor.shape, tensor.dtype) == (expected.shape, expected.dtype)
    if ulps and expected.dtype.kind in "fc":
        info = np.finfo(expected.dtype)
        tolerance = {"rtol": ulps * float(info.eps), "atol": ulps * float(info.smallest_subnormal)}
        assert_allclose(tensor.numpy(), expected, **tolerance, strict=True)
    else:
        assert_array_equal(tensor.numpy(), expected, strict=True)


def check_or_refuse(ours, theirs, ulps=0):
    try:
        expected = theirs()
    except (TypeError, ValueError, IndexError) as refusal:
        kind = next(
            error for error in (TypeError, IndexError, ValueError) if isinstance(refusal, error)
        )
        with pytest.raises(kind):
            ours().numpy()
    else:
        check(ours(), expected, ulps)


EXACT_BINARY = {
    **dict.fromkeys(["add", "subtract", "multiply"], ALL),
    **dict.fromkeys(["minimum", "maximum", "logical_and", "logical_or", "logical_xor"], REAL),
    **dict.fromkeys(["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"], REAL),
    **dict.fromkeys(["bitwise_and", "bitwise_or", "bitwise_xor", "floor_divide", "mod"], REAL),
    **dict.fromkeys(["fmod", "bitwise_left_shift", "bitwise_right_shift"], REAL),
}


@pytest.mark.parametrize("op", EXACT_BINARY)
@given(st.data())
def test_binary_ops(op, data):
    a, b = data.draw(pairs(EXACT_BINARY[op]))
    check_or_refuse(lambda: getattr(ct, op)(of(a), of(b)), lambda: getattr(np, op)(a, b))


@given(pairs(REAL))
def test_division(pair):
    a, b = pair
    dtype = as_float(np.result_type(a, b))
    check(of(a) / of(b), a.astype(dtype) / b.astype(dtype))


@given(pairs(COMPLEX))
def test_complex_division(pair):
    a, b = pair[0], np.where(pair[1] == 0, 1, pair[1])
    check(of(a) / of(b), a / b, ulps=4)


@pytest.mark.parametrize("left", ALL)
def test_promotion_of_every_pair(left):
    for right in ALL:
        a, b = np.ones(2, left), np.ones((), right)
        check(of(a) * of(b), a * b)
        check(of(a) * b[()], a * b[()])


@pytest.mark.parametrize("dtype", ALL)
@pytest.mark.parametrize("number", [True, 3, 2.5, 2j])
def test_plain_numbers_take_the_tensors_dtype(dtype, number):
    a = np.array([0, 1], dtype)
    twin = a.astype(as_float(dtype)) if isinstance(number, float) else a
    for apply in operator.add, operator.mul:
        check(apply(of(a), number), apply(twin, number))
        check(apply(number, of(a)), apply(number, twin))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "uint8", "int8", "bool"])
@given(st.data())
def test_bfloat16_follows_pytorch(dtype, data):
    a = torch.tensor(data.draw(values(["float32"]))).bfloat16()
    b = data.draw(values(["float32" if dtype == "bfloat16" else dtype], tuple(a.shape)))
    b = torch.tensor(b).to(getattr(torch, dtype))
    for apply in operator.add, operator.mul, operator.truediv, operator.lt:
        ours = torch.from_dlpack(apply(of(a), of(b)))
        torch.testing.assert_close(ours, apply(a, b), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("op", ["floor_divide", "mod", "power"])
def test_arithmetic_on_bools_alone(op):
    a, b = np.array([[False], [True]]), np.array([False, True])
    for other in b, True:
        check(getattr(ct, op)(a, other), getattr(np, op)(a, other))


EXACT_UNARY = "negative invert abs sign floor ceil trunc square isnan isinf isfinite logical_not"


@pytest.mark.parametrize("op", EXACT_UNARY.split())
@given(values(REAL))
def test_exact_unary_ops(op, a):
    check_or_refuse(lambda: getattr(ct, op)(of(a)), lambda: getattr(np, op)(a))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_shifts_by_every_count(dtype):
    info = np.iinfo(dtype)
    x = np.array([[info.min], [info.max], [0], [1], [info.min + 77]], dtype)
    counts = np.arange(-2, 70).astype(dtype)
    for op in "bitwise_left_shift", "bitwise_right_shift":
        check(getattr(ct, op)(of(x), of(counts)), getattr(np, op)(x, counts))


@pytest.mark.parametrize("dtype", FLOATS)
def test_signs_of_zeros(dtype):
    x = np.array([-np.inf, -4, -0.5, -0.0, 0.0, 0.5, 4, np.inf], dtype)
    a, b = x[1:-1, None], x[None, :]
    check(ct.signbit(of(x)), np.signbit(x))
    check(ct.signbit(ct.trunc(of(x))), np.signbit(x))
    check(ct.signbit(ct.fmod(of(a), 2)), np.signbit(a))
    assert ct.copysign(of(a), of(b)).numpy().tobytes() == np.copysign(a, b).tobytes()


FUNCTIONS = """sqrt exp exp2 expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh tanh
    asinh acosh atanh reciprocal"""


@pytest.mark.parametrize("op", FUNCTIONS.split())
@given(values(REAL))
def test_functions_of_floats(op, a):
    dtype = as_float(a.dtype)
    exact = getattr(np, op)(a.astype(dtype).astype(np.longdouble))
    check(getattr(ct, op)(of(a)), exact.astype(dtype), ulps=4)


@st.composite
def with_axes(draw, dtypes):
    a = draw(values(dtypes, moderate=True))
    one = st.integers(-a.ndim, a.ndim - 1) if a.ndim else st.nothing()
    return a, draw(st.none() | one | arrays.valid_tuple_axes(a.ndim)), draw(st.booleans())


@pytest.mark.parametrize("op", ["sum", "min", "max", "any", "all"])
@given(st.data())
def test_reductions(op, data):
    a, axis, keepdims = data.draw(with_axes(ALL if op == "sum" else REAL))
    check_or_refuse(
        lambda: getattr(of(a), op)(axis=axis, keepdims=keepdims),
        lambda: getattr(a, op)(axis=axis, keepdims=keepdims),
    )


@pytest.mark.parametrize("op", ["mean", "var", "std"])
@given(with_axes(["bool", "int8", "uint8", *FLOATS]))
def test_moments(op, case):
    a, axis, keepdims = case
    exact = getattr(a.astype("float64"), op)(axis=axis, keepdims=keepdims)
    check(getattr(of(a), op)(axis=axis, keepdims=keepdims), exact.astype(as_float(a.dtype)), ulps=8)


@pytest.mark.parametrize("op", ["argmin", "argmax", "cumsum"])
@given(with_axes(REAL))
def test_ops_along_one_axis(op, case):
    a, axis = case[0], case[1] if isinstance(case[1], int) else None
    check_or_refuse(lambda: getattr(of(a), op)(axis), lambda: getattr(a, op)(axis))


@given(st.data())
def test_matmul(data):
    shapes = arrays.mutually_broadcastable_shapes(
        signature=np.matmul.signature, max_dims=1, min_side=0, max_side=3
    )
    dtypes = data.draw(st.sampled_from([INTEGERS[:4], INTEGERS[4:], FLOATS]))
    a, b = (
        data.draw(values(dtypes, shape, moderate=True)) for shape in data.draw(shapes).input_shapes
    )
    check(of(a) @ of(b), a @ b)


@given(values(REAL, moderate=True), st.sampled_from(ALL))
def test_casts(a, dtype):
    # NumPy leaves a negative float in an unsigned integer undefined.
    a = abs(a) if a.dtype.kind == "f" and dtype.startswith("u") else a
    check(of(a).cast(dtype), a.astype(dtype))


@given(st.data())
def test_moving_elements(data):
    a = data.draw(values(ALL))
    order = data.draw(st.permutations(range(a.ndim)))
    check(of(a).T, a.T)
    check(of(a).transpose(order), a.transpose(order))
    check(of(a).reshape(-1), a.reshape(-1))
    check(ct.stack([of(a), a], axis=-1), np.stack([a, a], axis=-1))
    check(ct.flip(a), np.flip(a))


@st.composite
def subscripts(draw, shape):
    options = [arrays.basic_indices(shape, allow_newaxis=True), arrays.arrays(bool, shape[:1] or 1)]
    if shape and 0 not in shape:
        picks = arrays.integer_array_indices(shape, result_shape=SHAPES)
        slices = st.tuples(*(st.none() | st.slices(length) for length in shape))
        mixed = st.tuples(picks, slices).map(
            lambda both: tuple(given or pick for pick, given in zip(*both, strict=True))
        )
        options += [picks, mixed, arrays.arrays(bool, shape)]
    return draw(st.one_of(options))


@pytest.mark.parametrize("dtype", ALL)
@given(st.data())
def test_reading_and_writing_subscripts(dtype, data):
    a = data.draw(values([dtype]))
    t, subscript = of(a), data.draw(subscripts(a.shape))
    check_or_refuse(lambda: t[subscript], lambda: a[subscript])
    if a.ndim or not isinstance(subscript, np.ndarray):
        shape = np.shape(a[subscript])
        new = data.draw(values([dtype], shape[data.draw(st.integers(0, len(shape))) :]))
        t[subscript] = a[subscript] = new
        check(t, a)


def test_spellings_of_the_array_api_standard():
    x = np.array([[5, 1], [-8, 3]], "int8")
    t = ct.Tensor.from_value(x)
    for found, due in [
        (t << 2, x << 2),
        (t >> abs(t), x >> abs(x)),
        (64 >> abs(t), 64 >> abs(x)),
        (ct.concat([t, t[0]], None), np.concat([x, x[0]], None)),
        (ct.argsort(t, stable=True), np.argsort(x, stable=True)),
        (ct.zeros(2, None), np.zeros(2, "float32")),
    ]:
        np.testing.assert_array_equal(found.numpy(), due, strict=True)
