"""Accumulators."""

from collections.abc import Sequence
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

from . import _calls, _croton
from ._errors import count, expect, optional_count
from ._tensor import Tensor, handle_of
from ._values import Array

Fed: TypeAlias = Tensor | Sequence[Tensor]

# One object for each accumulator, so that a pickle holds each once.
_known: "WeakValueDictionary[int, Accumulator]" = WeakValueDictionary()


class Accumulator:
    """A statistic over all the rows that functions and jobs have fed it; see `accumulator`."""

    def __init__(self, handle: _croton.Accumulator) -> None:
        self._accumulator, (number, self._kind, self._name) = handle, handle.describe()
        _known[number] = self

    @property
    def kind(self) -> str:
        """Such as "mean"."""
        return self._kind

    @property
    def name(self) -> str | None:
        """Its name in messages and in a job's results."""
        return self._name

    @property
    def count(self) -> int:
        """The rows that it has been fed."""
        return self._accumulator.count()

    def get_value(self) -> Array:
        """The statistic so far. With no rows, totals are 0 and the others NaN."""
        return self._accumulator.get().copy()

    def reset(self) -> None:
        """Forgets all rows, and their shape."""
        self._accumulator.reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._accumulator.pack(),)

    def __repr__(self) -> str:
        name = "" if self._name is None else f", name={self._name!r}"
        return f"Accumulator({self._kind!r}{name})"


def _restore(parts: "_croton.Parts") -> Accumulator:
    return Accumulator(_croton.Accumulator.unpack(parts, _calls.STANDARD))


def wrap(handle: _croton.Accumulator) -> Accumulator:
    """For an accumulator that a function or a job holds."""
    return _known.get(handle.describe()[0]) or Accumulator(handle)


def accumulator(
    kind: str,
    name: str | None = None,
    *,
    ddof: int | None = None,
    skip_nan: bool = False,
    bins: int | None = None,
    low: float | None = None,
    high: float | None = None,
    classes: int | None = None,
) -> Accumulator:
    """An accumulator that reduces over the first axis of what it is fed.

    The kinds are "count", "sum", "mean", "var", "std", "min", "max" and "cov"; "histogram", which
    needs `bins`, `low` and `high`; and "confusion", which needs `classes`, and is fed a pair of
    labels and guesses. Floats accumulate in float64, and integers exactly.
    """
    edges = None
    if bins is not None and low is not None and high is not None:
        edges = count(bins, "`bins`"), low, high
    elif (bins, low, high) != (None, None, None):
        raise TypeError("`bins`, `low` and `high` go together; give all three")
    ddof, classes = optional_count(ddof, "`ddof`"), optional_count(classes, "`classes`")
    return Accumulator(_croton.Accumulator(kind, name, ddof, bool(skip_nan), edges, classes))


def feed(target: object, fed: Fed) -> tuple[_croton.Accumulator, list[_croton.Tensor]]:
    handle = expect(target, Accumulator, "a key of `accumulate`")._accumulator
    tensors = fed if isinstance(fed, list | tuple) else [fed]
    return handle, [handle_of(tensor, "what an accumulator is fed") for tensor in tensors]
