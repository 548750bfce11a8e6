"""Arithmetic, comparisons, and functions of one element."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ... import _ops as ct
from ..._tensor import Tensor
from .._program import Moved, Site, Value
from .._sizes import is_symbolic
from .._table import as_dtype, rule, wide

Formula = Callable[..., Any]


def formula(names: str, function: Formula) -> None:
    """Its tensors are first cast to the dtype that the result is computed in."""

    @rule(names)
    def build(at: Site, *args: Any, **kwargs: Any) -> Any:
        return function(*(as_dtype(arg, wide(at.dtype)) for arg in args), **kwargs)


def as_given(names: str, function: Formula) -> None:
    rule(names)(lambda _, *args: function(*args))


def _like(operand: Any) -> Any:
    """All that PyTorch's promotion looks at."""
    if isinstance(operand, Value):
        return torch.empty([0] * len(operand.shape), dtype=getattr(torch, operand.dtype))
    return (0 if operand.is_integer else 0.0) if is_symbolic(operand) else operand


def comparison(name: str, function: Formula) -> None:
    @rule(f"{name}.Tensor {name}.Scalar prims::{name}")
    def build(at: Site, a: Any, b: Any) -> Any:
        dtype = str(torch.result_type(*map(_like, at.step.args))).removeprefix("torch.")
        return function(as_dtype(a, dtype), as_dtype(b, dtype))


def _scaled(x: Any, alpha: Any) -> Any:
    return x if not isinstance(alpha, Tensor) and alpha == 1 else x * alpha


@rule("add.Tensor add.Scalar prims::add")
def add(at: Site, a: Any, b: Any, alpha: Any = 1) -> Any:
    is_counter = isinstance(a, Tensor) and not a.ndim and at.dtype == str(a.dtype) == "int64"
    if is_counter and type(b) is int and type(alpha) is int:
        return Moved(a, 1, ct.full([], b * alpha))
    return ct.add(as_dtype(a, wide(at.dtype)), _scaled(as_dtype(b, wide(at.dtype)), alpha))


def _truncated_quotient(a: Any, b: Any) -> Any:
    if (a if isinstance(a, Tensor) else b).dtype.kind == "f":
        return ct.trunc(a / b)
    return (a - ct.fmod(a, b)) // b


@rule("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode true_divide.Tensor prims::div")
def divide(at: Site, a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    a, b = as_dtype(a, wide(at.dtype)), as_dtype(b, wide(at.dtype))
    if rounding_mode == "floor":
        return ct.floor_divide(a, b)
    is_exact = rounding_mode is None and ("float" in at.dtype or "complex" in at.dtype)
    return ct.divide(a, b) if is_exact else _truncated_quotient(a, b)


def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    y = ct.clip(x, low, high)
    for bound in low, high:
        if isinstance(bound, Tensor) and bound.dtype.kind == "f":
            y = ct.where(ct.isnan(bound), bound, y)
    return y


def _hardtanh(x: Tensor, low: Any, high: Any) -> Tensor:
    """Unlike a clamp, it has no gradient at its bounds."""
    if x.dtype.kind != "f":
        low, high = int(low), int(high)
    return ct.where(x <= low, low, ct.where(x >= high, high, x))


def _elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Any:
    return _scaled(ct.where(x > 0, x, ct.elu(_scaled(x, input_scale), alpha)), scale)


def _softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    return ct.where(_scaled(x, beta) > threshold, x, ct.softplus(_scaled(x, beta)) / beta)


def _whole(function: Formula) -> Formula:
    return lambda x: function(x) if x.dtype.kind == "f" else x


@rule("where.self where.ScalarOther where.ScalarSelf where.Scalar prims::where")
def where(at: Site, condition: Any, a: Any, b: Any) -> Tensor:
    if not isinstance(a, Tensor):
        a = ct.full([], a, at.dtype)
    if not isinstance(b, Tensor):
        b = ct.full([], b, at.dtype)
    return ct.where(condition, as_dtype(a, at.dtype), as_dtype(b, at.dtype))


rule("masked_fill.Scalar masked_fill.Tensor")(lambda at, x, mask, v: where(at, mask, v, x))

formula("sub.Tensor sub.Scalar prims::sub", lambda a, b, alpha=1: a - _scaled(b, alpha))
formula("rsub.Tensor rsub.Scalar", lambda a, b, alpha=1: b - _scaled(a, alpha))
formula("mul.Tensor mul.Scalar prims::mul", ct.multiply)
formula("floor_divide floor_divide.Scalar", ct.floor_divide)
formula("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor prims::remainder", ct.mod)
formula("fmod.Tensor fmod.Scalar prims::fmod", lambda a, b: ct.fmod(a, b))
formula("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar prims::pow", ct.power)
formula("maximum max.other prims::maximum", ct.maximum)
formula("minimum min.other prims::minimum", ct.minimum)
formula("fmax prims::fmax", lambda a, b: ct.where((a >= b) | ct.isnan(b), a, b))
formula("fmin prims::fmin", lambda a, b: ct.where((a <= b) | ct.isnan(b), a, b))
formula("clamp clamp.Tensor clamp_min clamp_min.Tensor", _clamp)
formula("clamp_max clamp_max.Tensor", lambda x, high: _clamp(x, None, high))
formula("copysign.Tensor copysign.Scalar", lambda a, b: ct.copysign(a, b))
formula("bitwise_not prims::bitwise_not", ct.invert)
formula("neg prims::neg", ct.negative)
formula("sign sgn prims::sign", lambda x: x if x.dtype.kind == "b" else ct.sign(x))
formula("round prims::round", _whole(ct.round))
formula("round.decimals", lambda x, decimals: ct.round(x, decimals))
as_given("abs prims::abs", ct.abs)

for _name in "and", "or", "xor":
    _spellings = "bitwise_{0}.Tensor bitwise_{0}.Scalar __{0}__.Tensor __{0}__.Scalar"
    formula(f"{_spellings.format(_name)} prims::bitwise_{_name}", getattr(ct, f"bitwise_{_name}"))
    as_given(f"logical_{_name}", getattr(ct, f"logical_{_name}"))
for _name in "left", "right":
    _spellings = "bitwise_{0}_shift.Tensor bitwise_{0}_shift.Tensor_Scalar __{1}shift__.Tensor"
    formula(
        f"{_spellings} __{{1}}shift__.Scalar".format(_name, _name[0]),
        getattr(ct, f"bitwise_{_name}_shift"),
    )
for _name in "floor", "ceil", "trunc":
    formula(f"{_name} prims::{_name}", _whole(getattr(ct, _name)))
for _name in """acos acosh asin asinh atan atan2 atanh cos cosh erf erfc exp exp2 expm1 hypot log
log10 log1p log2 reciprocal rsqrt sin sinh sqrt tan tanh""".split():  # noqa: SIM905
    formula(f"{_name} prims::{_name}", getattr(ct, _name))
for _name in "logaddexp", "relu", "sigmoid", "silu", "leaky_relu", "gelu":
    formula(_name, getattr(ct, _name))
for _name in "isnan", "isinf", "isfinite", "logical_not", "signbit":
    as_given(_name, getattr(ct, _name))

comparison("eq", ct.equal)
comparison("ne", ct.not_equal)
comparison("lt", ct.less)
comparison("le", ct.less_equal)
comparison("gt", ct.greater)
comparison("ge", ct.greater_equal)

formula("elu", _elu)
formula("softplus", _softplus)
formula("hardtanh", _hardtanh)
formula("relu6", lambda x: _hardtanh(x, 0, 6))
formula("hardsigmoid", lambda x: _hardtanh(x + 3, 0, 6) / 6)
formula("hardswish", lambda x: x * _hardtanh(x + 3, 0, 6) / 6)
formula("log_sigmoid", lambda x: -ct.softplus(-x))
formula("mish", lambda x: x * ct.tanh(_softplus(x, 1, math.inf)))
