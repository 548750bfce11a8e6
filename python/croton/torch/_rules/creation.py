"""New tensors, and random ones. Those draw Croton's numbers, which are not PyTorch's."""

from typing import Any

from ... import _ops as ct
from ..._errors import UnsupportedError
from ..._tensor import Tensor
from .._program import Site
from .._sizes import lengths
from .._table import as_dtype, rule, wide


def filled(at: Site, value: Any) -> Tensor:
    if at.dtype == "bool" and not isinstance(value, Tensor):
        value = bool(value)
    return ct.full(at.shape, value, at.dtype)


rule(
    """zeros zeros_like new_zeros zero empty.memory_format empty_like new_empty empty_strided
    new_empty_strided empty_permuted prims::empty_strided prims::empty_permuted"""
)(lambda at, *_, **__: filled(at, 0))
rule("ones ones_like new_ones")(lambda at, *_: filled(at, 1))
rule("full full_like new_full scalar_tensor fill.Scalar fill.Tensor prims::fill")(
    lambda at, *args: filled(at, args[-1])
)
rule("eye eye.m")(lambda at, *_: ct.eye(at.shape[0], at.shape[1], dtype=at.dtype))


def _progression(at: Site, start: Any, step: Any) -> Tensor:
    x = ct.arange(at.shape[0], dtype="float64" if "float" in at.dtype else "int64")
    if isinstance(step, Tensor) or step != 1:
        x = x * step
    return x + start if isinstance(start, Tensor) or start != 0 else x


rule("arange")(lambda at, _: _progression(at, 0, 1))
rule("arange.start arange.start_step")(lambda at, start, _, step=1: _progression(at, start, step))
rule("prims::iota")(lambda at, _, start, step, **__: _progression(at, start, step))


@rule("linspace linspace.Tensor_Tensor linspace.Tensor_Scalar linspace.Scalar_Tensor")
def linspace(at: Site, start: Any, end: Any, count: Any) -> Tensor:
    """As in PyTorch, each half counts from its own end."""
    start, end = (ct.cast(ct.cast(x, at.dtype), "float64") for x in (start, end))
    step, nth = (end - start) / ct.maximum(count - 1, 1), ct.arange(count)
    is_early = nth < ct.maximum(count // 2, 1)
    return ct.stop_gradient(ct.where(is_early, start + step * nth, end - step * (count - 1 - nth)))


def unit(at: Site) -> Tensor:
    return ct.uniform(at.shape, dtype="float64" if at.dtype == "float64" else "float32")


@rule("rand rand_like uniform")
def uniform(at: Site, _: Any, low: float = 0.0, high: float = 1.0) -> Tensor:
    return ct.uniform(at.shape, low, high, at.dtype)


@rule("normal.float_float normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor")
def normal(at: Site, mean: Any = 0.0, std: Any = 1.0, *_: Any) -> Tensor:
    return ct.stop_gradient(ct.normal(at.shape, dtype=wide(at.dtype)) * std + mean)


rule("randn randn_like")(lambda at, _: normal(at))
rule("normal_ normal_functional")(lambda at, _, mean, std: normal(at, mean, std))
rule("prims::uniform")(lambda at, _, low, high, **__: uniform(at, None, low, high))
rule("prims::normal")(lambda at, _, mean, std, **__: normal(at, mean, std))
rule("bernoulli")(lambda at, p: unit(at) < p)
rule("bernoulli.p bernoulli.Tensor bernoulli_.float")(lambda at, _, p: unit(at) < p)
rule("randperm")(lambda at, _: ct.argsort(ct.uniform(at.shape, dtype="float64")))


def _integers(at: Site, low: Any, high: Any) -> Tensor:
    return ct.add(ct.floor(ct.uniform(at.shape, dtype="float64") * (high - low)).cast("int64"), low)


rule("randint")(lambda at, high, _: _integers(at, 0, high))
rule("randint.low")(lambda at, low, high, _: _integers(at, low, high))
rule("randint_like")(lambda at, _, high: _integers(at, 0, high))
rule("randint_like.low_dtype")(lambda at, _, low, high: _integers(at, low, high))


@rule("multinomial")
def multinomial(at: Site, weights: Tensor, count: int, replacement: bool) -> Tensor:
    logits = ct.log(as_dtype(weights, wide(weights.dtype)))
    if replacement or count == 1:
        return ct.categorical(
            ct.broadcast_to(logits[..., None, :], [*at.shape, lengths(logits)[-1]])
        )
    # The largest under Gumbel noise are a draw without replacement.
    noise = -ct.log(-ct.log1p(-ct.uniform(lengths(logits), dtype="float64")))
    return ct.topk(logits + noise, count)[1]


# Its result is a view only where it drops nothing.
@rule("dropout", keeps_order=True)
def dropout(_: Site, x: Tensor, p: Any, training: bool) -> Tensor:
    if isinstance(p, Tensor):
        raise UnsupportedError("its probability is computed")
    return ct.dropout(x, p, training=True) if training and p else x
