"""PyTorch's symbolic numbers, as SymPy expressions, and their values as Croton's lengths."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import sympy
import torch

from .. import _ops as ct
from .._errors import UnsupportedError
from .._tensor import Tensor

# A plain number, or a SymPy expression.
Size: TypeAlias = Any
Length: TypeAlias = int | Tensor

BATCH = sympy.Symbol("batch", integer=True, positive=True)
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def plain(expression: Any) -> Size:
    if expression.free_symbols:
        return expression
    if expression.is_Boolean:
        return bool(expression)
    return int(expression) if expression.is_Integer else float(expression)


def is_symbolic(size: Size) -> bool:
    return isinstance(size, sympy.Basic)


def lengths(x: Tensor) -> list[Length]:
    return [x.length(axis) if n is None else n for axis, n in enumerate(x.shape)]


def _either(of_numbers: Callable[..., Any], of_tensors: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *xs: (of_tensors if any(isinstance(x, Tensor) for x in xs) else of_numbers)(*xs)


def _folded(combine: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *xs: functools.reduce(combine, xs)


def _remainder(a: Any, b: Any) -> Any:
    """Unlike `%`, this gives a length again."""
    return a - a // b * b


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": _folded(operator.add),
    "Mul": _folded(operator.mul),
    "Max": _folded(_either(max, ct.maximum)),
    "Min": _folded(_either(min, ct.minimum)),
    "And": _folded(operator.and_),
    "Or": _folded(operator.or_),
    "Not": _either(operator.not_, ct.logical_not),
    "Abs": abs,
    "Identity": lambda x: x,
    "ToFloat": lambda x: x * 1.0,
    "TruncToInt": _either(int, lambda x: x.cast("int64")),
    "FloorToInt": _either(math.floor, lambda x: ct.floor(x).cast("int64")),
    "CeilToInt": _either(math.ceil, lambda x: ct.ceil(x).cast("int64")),
    "OpaqueUnaryFn_sqrt": _either(math.sqrt, ct.sqrt),
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    **dict.fromkeys(["Pow", "PowByNatural", "FloatPow"], operator.pow),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], operator.floordiv),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], operator.truediv),
    **dict.fromkeys(["Mod", "PythonMod"], _remainder),
}


def evaluate(size: Size, symbols: Mapping[Any, Any]) -> Any:
    """A plain number, or a tensor where a symbol that it uses is one."""
    if not is_symbolic(size):
        return size
    if size in symbols:
        return symbols[size]
    if not size.free_symbols:
        return plain(size)
    if size.is_Symbol:
        raise UnsupportedError("a shape depends on values")
    if (function := _FUNCTIONS.get(type(size).__name__)) is None:
        raise UnsupportedError(f"the length {size} cannot be computed")
    return function(*(evaluate(part, symbols) for part in size.args))
