"""DLPack, by way of NumPy's. A bfloat16 array crosses as uint16, with its type code changed."""

import ctypes
from typing import Any

import numpy as np

from . import _croton

CPU = (1, 0)
_UNSIGNED, _BFLOAT = 1, 4


class _Head(ctypes.Structure):
    """The start of a `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


def _relabel(capsule: object, code: int) -> object:
    """Takes a capsule with no version, which begins with its `DLTensor`."""
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    get_pointer = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
    _Head.from_address(get_pointer(capsule, b"dltensor")).code = code
    return capsule


def exported(array: _croton.Array, is_bfloat16: bool, **options: Any) -> object:
    copy = np.array(array)
    if is_bfloat16:
        return _relabel(copy.__dlpack__(**options | {"max_version": None}), _BFLOAT)
    return copy.__dlpack__(**options)


def holds_bfloat16(source: object) -> bool:
    return hasattr(source, "__dlpack__") and str(getattr(source, "dtype", "")).endswith("bfloat16")


class _AsUnsigned:
    def __init__(self, source: Any) -> None:
        self._source = source

    def __dlpack__(self, **_: object) -> Any:
        return _relabel(self._source.__dlpack__(), _UNSIGNED)


def imported(source: Any) -> _croton.Array:
    if holds_bfloat16(source):
        bits = np.from_dlpack(_AsUnsigned(source))
        return _croton.Array(np.asarray(bits, order="C"), "bfloat16", False)
    array = np.from_dlpack(source)
    return _croton.Array(np.asarray(array, order="C"), array.dtype.name, False)
