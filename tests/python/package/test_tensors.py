import copy
import gc
import pickle
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import croton as ct

A = np.arange(6, dtype="float32").reshape(2, 3)
of = ct.Tensor.from_value


def test_an_expression_reads_as_numpys():
    result = (1 - of(A).T[::2]).std(axis=0).numpy()
    assert_array_equal(result, (1 - A.T[::2]).std(axis=0), strict=True)


@pytest.mark.parametrize("dtype", ["int16", np.int16, np.dtype(">i2"), "i2"])
def test_a_dtype_has_many_spellings(dtype):
    assert ct.Tensor([2], dtype).dtype == of(A, dtype).dtype == of(A).cast(dtype).dtype == np.int16


@pytest.mark.parametrize("value", [1, 2.5, 1j, True, [1, 2.5], range(3), [], np.uint8(3), A.T])
def test_from_value_gives_numpys_dtype(value):
    assert_array_equal(of(value).numpy(), np.array(value), strict=True)


def test_foreign_layouts_are_read_by_value():
    unaligned = np.frombuffer(b"\0" + A.tobytes(), "float32", offset=1).reshape(2, 3)
    for array in A.astype(">f4"), np.asfortranarray(A), np.repeat(A, 2, 1)[:, ::2], unaligned:
        assert_array_equal(of(array).numpy(), A, strict=True)


def test_initializers():
    assert_array_equal(ct.Tensor([2, 3]).numpy(), np.zeros((2, 3), "float32"), strict=True)
    assert_array_equal(ct.Tensor([2, 3], initializer=ct.Initializer.range()), A)
    assert ct.Tensor(2, "int8", "cpu", 7).tolist() == [7, 7]
    assert ct.Tensor(2, "int8", 0, ct.Initializer.constant(7)).tolist() == [7, 7]
    normal = ct.Tensor(10_000, initializer=ct.Initializer.normal(3, 2)).numpy()
    assert_allclose([normal.mean(), normal.std()], [3, 2], atol=0.1)
    uniform = ct.Tensor(10_000, initializer=ct.Initializer.uniform(2, 4)).numpy()
    assert_allclose([uniform.min(), uniform.max()], [2, 4], atol=0.01)


def test_an_initializer_runs_once_when_it_is_needed():
    calls = []
    t = ct.Tensor([2, 3], "int32", None, lambda *given: calls.append(given) or A)
    doubled = t * 2
    assert calls == []
    assert_array_equal(doubled, A * 2)
    assert_array_equal(t, A)
    assert calls == [((2, 3), np.int32)]
    with pytest.raises(ZeroDivisionError):
        ct.Tensor([1], initializer=lambda *_: 1 / 0).numpy()


def test_the_seed_decides_random_tensors():
    def draw(seed):
        ct.seed(seed)
        return ct.normal([4]).tolist()

    assert draw(5) == draw(5) != draw(6)


def test_set_converts_and_fills():
    t = ct.Tensor([3, 2], "int32")
    assert t.set(A + 0.5) is t
    assert t.tolist() == [[0, 1], [2, 3], [4, 5]]
    assert t.set(9).tolist() == [[9, 9]] * 3
    with pytest.raises(ValueError, match="6 elements"):
        t.set([1, 2])


def test_reading_into_an_array():
    out = np.zeros_like(A)
    assert of(A).np(out=out) is out
    assert_array_equal(out, A)
    with pytest.raises(TypeError, match="float32"):
        of(A).numpy(out=np.zeros((2, 3)))
    with pytest.raises(ValueError, match="shape"):
        of(A[0]).numpy(out=out)


def test_only_as_shape_shares_storage():
    source = A.copy()
    a = of(source)
    later, twin, row, view = a + 1, a.copy(), a[0], a.as_shape([6])
    source[:] = a.numpy()[:] = -1
    view[1] = 50
    assert a.tolist() == [[0, 50, 2], [3, 4, 5]]
    assert a.buffer == view.buffer != twin.buffer
    assert_array_equal(later, A + 1)
    assert_array_equal(twin, A)
    assert_array_equal(row, A[0])


def test_shapes_and_axes():
    t = of(A)
    assert t.reshape(-1, 2).shape == t.reshape((3, -1)).shape == t.transpose(1, 0).shape == (3, 2)
    assert t.reshape(shape=(3, 2)).shape == t.transpose(order=(1, 0)).shape == (3, 2)
    assert_array_equal(t.transpose([1, 0], "int8"), A.T.astype("int8"), strict=True)
    assert_array_equal(t.sum(axes=(0, 1), keepdims=True), [[15]])
    assert_array_equal(t.max(np.int64(1)), [2, 5])
    assert (len(t), t.ndim, t.size, t.mT.shape) == (2, 2, 6, (3, 2))
    assert [row.tolist() for row in t] == A.tolist()
    with pytest.raises(TypeError, match="give one"):
        t.sum(axis=0, axes=0)


def test_identity():
    a, b = of(1), of(1)
    assert a.seq_id < b.seq_id
    assert a.name == f"#{a.seq_id}"
    assert len({a: 0, b: 0}) == 2


def test_devices():
    other = ct.Device.cpu(1)
    assert ct.Device() == ct.Device("cpu") == ct.Device(0) == of(A).device != other
    moved = of(A).to(other)
    assert (other.live_buffers, other.live_bytes, moved.buffer.size) == (1, 24, 24)
    assert moved[[1]].device == (moved + A).device == other
    with pytest.raises(ValueError, match="don't mix"):
        moved + of(A)
    del moved
    gc.collect()
    assert other.live_buffers == 0
    with pytest.raises(ValueError, match="abacus"):
        ct.Tensor([1], device="abacus")


def test_a_long_loop_collapses_and_grad_says_so():
    start = x = of(0.0)
    for _ in range(6000):
        x = x + 1
    assert float(x) == 6000
    with pytest.raises(ValueError, match="forgotten"):
        ct.grad(x, start)


def test_grad_nests():
    x, y = of(3.0), of(2.0)
    by_x, by_y = ct.grad(x**3 * y, [x, y])
    assert (by_x.item(), by_y.item(), ct.grad(by_x, x).item()) == (54, 27, 36)


def test_numpy_takes_tensors():
    t = of(A)
    assert isinstance(A + t, ct.Tensor)
    assert isinstance(np.float32(2) * t, ct.Tensor)
    assert_array_equal(np.asarray(t), A, strict=True)
    assert_array_equal(np.concatenate([t, t]), np.concatenate([A, A]), strict=True)
    assert (np.sum(t), np.mean(t), np.exp(t)[0, 0]) == (15, 2.5, 1)
    assert (f"{t.mean():.2f}", [7, 8][of(1)], 4 in t, t == "text") == ("2.50", 8, True, False)
    with pytest.raises(ValueError, match="ambiguous"):
        bool(t)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "bfloat16", "complex64"])
def test_dlpack_both_ways(dtype):
    source = torch.tensor(A).to(getattr(torch, dtype)).T
    for t in ct.from_dlpack(source), of(source):
        assert t.dtype == dtype
        back = torch.from_dlpack(t)
        assert back.dtype == source.dtype
        assert torch.equal(back, source)
        back.zero_()
        assert torch.equal(torch.from_dlpack(t), source)


def test_bfloat16_reads_as_float32():
    t = of([1.00390625, 3.14159], ct.bfloat16)
    expected = torch.tensor([1.00390625, 3.14159]).bfloat16().float().numpy()
    assert_array_equal(t.numpy(), expected, strict=True)


@pytest.mark.parametrize("dtype", ["uint64", "bfloat16", "complex128"])
def test_pickling(dtype):
    t = of(A, dtype)
    for twin in pickle.loads(pickle.dumps(t)), copy.deepcopy(t):
        assert twin.dtype == dtype
        assert_array_equal(twin, A)


def test_reprs():
    assert repr(of(A)) == "Tensor([[0., 1., 2.],\n        [3., 4., 5.]], dtype=float32)"
    assert repr(ct.input("x", "int8", [None, 3])) == "Tensor(x, shape=(None, 3), dtype=int8)"
    assert repr(ct.shared(2, name="n")) == "Shared(2, dtype=int64, name='n')"
    assert "shape=(2000,)" in repr(ct.Tensor(2000))


def cyclic():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("mistake", "kind", "words"),
    [
        (lambda t: t @ t, ValueError, "inner lengths"),
        (lambda t: t & t, TypeError, "float32"),
        (lambda t: t[2], IndexError, "2"),
        (lambda t: t[0, 0, 0], IndexError, ""),
        (lambda t: t[10**30], IndexError, ""),
        (lambda t: t[0.5], IndexError, "0.5"),
        (lambda t: t[::0], ValueError, "step"),
        (lambda t: t[[0, 5]].numpy(), IndexError, "5"),
        (lambda t: t + "1", TypeError, "unsupported operand"),
        (lambda t: t + 10**60, OverflowError, "make it a float"),
        (lambda t: t.cast("float128"), TypeError, "no dtype"),
        (lambda t: t.reshape(4), ValueError, "4"),
        (lambda t: ct.sum(t, dim=0), TypeError, "dim"),
        (lambda t: ct.exp(t.cast("complex64")), TypeError, "complex64"),
        (lambda _: of([[1], [1, 2]]), ValueError, "one length"),
        (lambda _: of(cyclic()), ValueError, "nested"),
        (lambda _: of({}), TypeError, "dict"),
        (lambda _: of(np.array(["a"])), TypeError, "no dtype"),
        (lambda _: of(np.ma.array([1], mask=[True])), TypeError, "filled"),
        (lambda _: ct.Tensor([-1]), ValueError, "a length"),
        (lambda _: ct.Tensor(A), TypeError, "from_value"),
        (lambda _: ct.Tensor([2**40, 2**40]), ct.LimitError, ""),
        (lambda _: ct.input("x", "float32", [2]).numpy(), ValueError, "`x`"),
    ],
)
def test_mistakes_raise_ordinary_exceptions(mistake, kind, words):
    with pytest.raises(kind, match=words or None):
        mistake(of(A))


def test_a_late_error_names_the_line_that_built_the_op():
    a, b = ct.input("a", "float64", [None]), ct.input("b", "float64", [None])
    total, line = a + b, sys._getframe().f_lineno
    with pytest.raises(ValueError, match=rf"add at {__file__}:{line}\b"):
        ct.function([a, b], total)([1, 2], [1, 2, 3])
