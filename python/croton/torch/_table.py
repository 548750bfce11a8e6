"""The table from an ATen op to a rule, and what the rules share.

A rule takes a `Site` and then the op's arguments, with defaults filled in, and gives an expression
for each result. Its results are cast to the dtypes that PyTorch found. An op with no rule is taken
apart by a decomposition: one of `DECOMPOSITIONS`, or else PyTorch's own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch

from .._tensor import Tensor

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])

# Keywords that change no value, or that the results' types already tell.
IGNORED_KEYWORDS = {
    "device", "dtype", "generator", "implicit", "layout", "memory_format", "non_blocking",
    "pin_memory",
}  # fmt: skip


@dataclass(frozen=True)
class Rule:
    build: Callable[..., Any]
    # Whether it serves for these arguments, whose tensors are `Value`s.
    when: Callable[..., bool] | None = None
    # The positions of the arguments that it changes. Their new values follow its results.
    writes: Callable[..., Sequence[int]] | None = None
    # Whether the elements keep their order, so that a reshape undoes it.
    keeps_order: bool = False
    # More keywords, from how its first argument lies in PyTorch's memory.
    layout: Callable[[Any], dict[str, Any]] | None = None


# Ops of the importer's own, which only a trace ever calls.
LIBRARY = torch.library.Library("croton", "DEF")
RULES: dict[str, Rule] = {}
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}


def qualified(name: str) -> str:
    """From "add.Tensor", "relu" or "prims::neg" to the name that the op prints as."""
    space, _, name = name.rpartition("::")
    return f"{space or 'aten'}.{name if '.' in name else f'{name}.default'}"


def rule(names: str, **details: Any) -> Callable[[Function], Function]:
    def register(build: Function) -> Function:
        RULES.update(dict.fromkeys(map(qualified, names.split()), Rule(build, **details)))
        return build

    return register


def decomposition(names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        DECOMPOSITIONS.update(dict.fromkeys(map(qualified, names.split()), function))
        return function

    return register


def wide(dtype: Any) -> str:
    """PyTorch computes on 16-bit floats in float32."""
    return "float32" if str(dtype) in ("float16", "bfloat16") else str(dtype)


def as_dtype(x: T, dtype: Any) -> T:
    """Plain numbers and None stay as they are."""
    return cast(T, x.cast(dtype)) if isinstance(x, Tensor) and str(x.dtype) != str(dtype) else x


def sliced(x: Tensor, axis: int, item: Any) -> Tensor:
    return x[(slice(None),) * (axis % x.ndim) + (item,)]


def at_least_1d(x: Tensor) -> Tensor:
    """PyTorch lets a scalar have an axis 0."""
    return x if x.ndim else x.reshape([1])
