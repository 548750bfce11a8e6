"""Tensors that get their values in a function or a job, gradients, and the seed."""

from collections.abc import Iterable, Sequence
from typing import overload

from . import _croton, _dtypes
from ._errors import count, expect, optional_count
from ._tensor import Tensor, handle_of, wrap


def input(name: str, dtype: _dtypes.DTypeLike, shape: Iterable[int | None]) -> Tensor:
    """An argument of a `function`, or a column of a `Phase`. A length of None is left open."""
    lengths = [optional_count(length, "a length that is not None") for length in shape]
    name = expect(name, str, "an input's name")
    return wrap(_croton.Tensor.input(name, _dtypes.name_of(dtype), lengths))


@overload
def grad(loss: Tensor, x: Tensor) -> Tensor: ...
@overload
def grad(loss: Tensor, x: Sequence[Tensor]) -> list[Tensor]: ...
def grad(loss: Tensor, x: Tensor | Sequence[Tensor]) -> Tensor | list[Tensor]:
    """The gradient of the scalar `loss` with respect to a float tensor, or to each of a list.

    It is zero where `loss` does not depend on the tensor, and can itself be differentiated.
    """
    if isinstance(x, Tensor):
        return grad(loss, [x])[0]
    targets = [handle_of(target, "what a gradient is taken by") for target in x]
    return [wrap(found) for found in _croton.grads(handle_of(loss, "the loss"), targets)]


def seed(seed: int) -> None:
    """Starts this thread's random numbers anew. Each thread begins with seed 0.

    It decides the random tensors, layers and functions made from now on. A job has its own seed.
    """
    _croton.seed(count(seed, "the seed"))


def step() -> Tensor:
    """In a job, the updates so far."""
    return wrap(_croton.Tensor.symbol("step"))


def total_steps() -> Tensor:
    """In a job, the updates that it makes in all."""
    return wrap(_croton.Tensor.symbol("total_steps"))


def epoch() -> Tensor:
    """In a job, the epoch, from 0."""
    return wrap(_croton.Tensor.symbol("epoch"))


def training() -> Tensor:
    """Whether the phase or the function trains. By default, one does if it has updates."""
    return wrap(_croton.Tensor.symbol("training"))


def row() -> Tensor:
    """In a job, each row's index in its source."""
    return wrap(_croton.Tensor.symbol("row"))
