"""Dtypes are NumPy's, but for bfloat16, which NumPy lacks."""

from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt


class BFloat16(str):
    """The dtype "bfloat16", with the commonest attributes of a NumPy dtype."""

    name = "bfloat16"
    kind = "f"
    itemsize = 2

    def __repr__(self) -> str:
        return "croton.bfloat16"


bfloat16 = BFloat16("bfloat16")

DType: TypeAlias = np.dtype[Any] | BFloat16
DTypeLike: TypeAlias = npt.DTypeLike | str

_NUMPY_NAMES = """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64
complex64 complex128"""
BY_NAME: dict[str, DType] = {name: np.dtype(name) for name in _NUMPY_NAMES.split()}
BY_NAME["bfloat16"] = bfloat16


def name_of(dtype: DTypeLike) -> str:
    if isinstance(dtype, str) and dtype in BY_NAME:
        return str(dtype)
    try:
        name = None if dtype is None else np.dtype(dtype).name
    except TypeError:
        name = None
    if name not in BY_NAME:
        raise TypeError(f"Croton has no dtype {dtype!r}; it has {', '.join(BY_NAME)}")
    return name
