"""From what users hand over to what the native module takes."""

from collections.abc import Iterable, Mapping
from typing import Any, SupportsIndex, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt

from . import _croton, _dlpack, _dtypes
from ._errors import count

K = TypeVar("K")
V = TypeVar("V")

Array: TypeAlias = npt.NDArray[Any]
# A tensor is like an array too.
Operand: TypeAlias = npt.ArrayLike
DeviceLike: TypeAlias = _croton.Device | str | int | None
Pairs: TypeAlias = Mapping[K, V] | Iterable[tuple[K, V]]
Shape: TypeAlias = SupportsIndex | Iterable[SupportsIndex]


def native_array(array: Array, borrow: bool = False) -> _croton.Array:
    name = _dtypes.name_of(array.dtype)
    plain = np.asarray(array, array.dtype.newbyteorder("="), order="C")
    if name == "bfloat16":
        plain = plain.view(np.uint16)
    return _croton.Array(plain, name, borrow)


def simplified(value: object) -> object:
    """What the native module takes in place of a value whose type it does not know."""
    if isinstance(handle := getattr(value, "_handle", None), _croton.Tensor):
        return handle
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError("a tensor has no mask; use the masked array's `filled`")
    if isinstance(value, np.ndarray | np.generic):
        return native_array(np.asarray(value))
    for plain in int, float, complex:
        if isinstance(value, plain):
            return plain(value)  # type: ignore[arg-type]
    if isinstance(value, range):
        return list(value)
    if _dlpack.holds_bfloat16(value):
        return _dlpack.imported(value)
    if (array := np.asarray(value)).dtype == object:
        raise TypeError(f"expected numbers, an array or a tensor, not {type(value).__name__}")
    return native_array(array)


def borrowed(value: object, borrow: bool) -> object:
    return native_array(value, borrow=True) if borrow and type(value) is np.ndarray else value


def pairs(given: Pairs[K, V] | None) -> list[tuple[K, V]]:
    if isinstance(given, Mapping):
        return list(given.items())
    return [] if given is None else [(key, value) for key, value in given]


def lengths(shape: Shape) -> list[int]:
    items = shape if np.iterable(shape) else [shape]
    return [count(length, "a length") for length in items]
