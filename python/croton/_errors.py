"""Exceptions, and the checks of arguments that several modules share."""

import operator
import sys
from pathlib import Path
from typing import SupportsIndex, TypeVar

T = TypeVar("T")
_PACKAGE = f"{Path(__file__).parent}/"


class Error(Exception):
    """The base of Croton's own exceptions.

    Shapes, dtypes and indices that do not fit raise `ValueError`, `TypeError` and `IndexError`.
    """


class DataError(Error):
    """A file is missing, malformed or changed."""


class LimitError(Error):
    """A stated limit, or the device's memory, would be exceeded."""


class UnsupportedError(Error):
    """The device, linker or worker cannot do this."""


class NotFoundError(Error):
    """The cluster has no such job or variable."""


class ConflictError(Error):
    """Another user of a variable came first, or a running job has it."""


class ClusterError(Error):
    """The session is closed, or its cluster was lost."""


class CancelledError(Error):
    """The job was cancelled."""


_BY_KIND: dict[str, type[Exception]] = {
    "Shape": ValueError,
    "DType": TypeError,
    "Index": IndexError,
    "Value": ValueError,
    "Data": DataError,
    "Limit": LimitError,
    "Unsupported": UnsupportedError,
    "NotFound": NotFoundError,
    "Conflict": ConflictError,
    "Interrupted": ClusterError,
    "Cancelled": CancelledError,
}


def of_kind(kind: str, message: str) -> Exception:
    return _BY_KIND.get(kind, Error)(message)


def users_line() -> tuple[str, int]:
    """The innermost line of the stack that is not this package's."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno or 0


def expect(value: object, kind: type[T], what: str) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"{what} must be of type {kind.__name__}, not {type(value).__name__}")
    return value


def count(value: SupportsIndex, what: str) -> int:
    if not isinstance(value, SupportsIndex):
        raise TypeError(f"{what} must be an integer, not {value!r}")
    if not 0 <= (number := operator.index(value)) < 2**64:
        raise ValueError(f"{what} must be from 0 to 2**64 - 1, not {number}")
    return number


def optional_count(value: SupportsIndex | None, what: str) -> int | None:
    return None if value is None else count(value, what)
