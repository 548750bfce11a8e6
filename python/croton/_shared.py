"""Shared variables."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from . import _croton, _dtypes, _values
from ._tensor import Tensor
from ._values import Array, DeviceLike, Operand

Constructor = TypeVar("Constructor", bound=Callable[..., Any])

_constructors: list[Callable[..., Any]] = []
# One object for each variable, so that `is` and dictionaries tell variables apart.
_known: "WeakValueDictionary[int, Shared]" = WeakValueDictionary()
_known_lock = threading.RLock()


class Shared(Tensor):
    """A variable that keeps its value between calls; `shared` makes one.

    It works as a tensor in any expression, and is read when that is computed. Its lengths may
    change at any write; its rank and dtype never do.
    """

    __slots__ = ("_settings", "_variable")
    _variable: _croton.Shared
    _settings: tuple[str | None, bool, bool | None, list[bool] | None]

    def __init__(
        self,
        value: Operand,
        name: str | None = None,
        strict: bool = False,
        allow_downcast: bool | None = None,
        borrow: bool = False,
        broadcastable: Sequence[bool] | None = None,
        target: DeviceLike = None,
        trainable: bool = True,
    ) -> None:
        flags = None if broadcastable is None else [bool(flag) for flag in broadcastable]
        self._settings = (name, bool(strict), optional_flag(allow_downcast), flags)
        first = _values.borrowed(value, borrow)
        self._hold(_croton.Shared(first, self._settings, target, bool(trainable)))

    def _hold(self, variable: _croton.Shared) -> None:
        self._variable, self._handle = variable, variable.tensor()
        _known[variable.id()] = self

    @property
    def broadcastable(self) -> tuple[bool, ...]:
        """For each axis, whether it must stay of length 1."""
        return tuple(self._settings[3] or [False] * self.ndim)

    @property
    def trainable(self) -> bool:
        """Whether an optimizer may change it."""
        return self._variable.is_trainable()

    def get_value(self, borrow: bool = False) -> Array:
        """A copy of its value. With `borrow`, a read-only array, which may save that copy."""
        value, _ = self._variable.get()
        return np.asarray(value) if borrow and self.dtype is not _dtypes.bfloat16 else value.copy()

    def set_value(self, value: Operand, borrow: bool = False) -> None:
        """Replaces its value. With `borrow` it may keep your array, which must then not change."""
        self._variable.set(_values.borrowed(value, borrow), None)

    def get_versioned(self) -> tuple[Array, int]:
        """Its value, and a version that rises with each change."""
        value, version = self._variable.get()
        return value.copy(), version

    def compare_and_set(self, version: int, value: Operand) -> None:
        """`set_value`, if the variable is still at that version; if not, a `ConflictError`."""
        self._variable.set(value, version)

    def __reduce__(self) -> tuple[Any, ...]:
        value = Tensor.from_value(self)
        arguments = type(self), value, *self._settings, self._variable.schema(), self.trainable
        return _restore_shared, arguments, getattr(self, "__dict__", None)

    def __repr__(self) -> str:
        name = self._settings[0]
        return self._shown("Shared", *([] if name is None else [f"name={name!r}"]))


def _restore_shared(
    kind: type[Shared],
    value: Tensor,
    name: str | None,
    strict: bool,
    allow_downcast: bool | None,
    broadcastable: list[bool] | None,
    schema: str | None = None,
    trainable: bool = True,
) -> Shared:
    variable = object.__new__(kind)
    Shared.__init__(
        variable, value, name, strict, allow_downcast, False, broadcastable, trainable=trainable
    )
    if schema is not None:
        variable._variable.restore_schema(schema)
    return variable


def optional_flag(flag: object) -> bool | None:
    return None if flag is None else bool(flag)


def wrap(variable: _croton.Shared) -> Shared:
    """For a variable that a scope, a network, a function or a job holds."""
    with _known_lock:
        if (known := _known.get(variable.id())) is None:
            known, name = object.__new__(Shared), variable.tensor().name()
            known._settings = (None if name.startswith("#") else name, False, None, None)
            known._hold(variable)
    return known


def variable_of(variable: object, what: str) -> _croton.Shared:
    if not isinstance(variable, Shared):
        raise TypeError(f"{what} must be a shared variable, not {type(variable).__name__}")
    return variable._variable


def shared(
    value: Any,
    name: str | None = None,
    strict: bool = False,
    allow_downcast: bool | None = None,
    borrow: bool = False,
    broadcastable: Sequence[bool] | None = None,
    target: DeviceLike = None,
    *,
    trainable: bool = True,
    **others: Any,
) -> Shared:
    """A shared variable. An array keeps its dtype; plain numbers give int64, float64 or complex128.

    `strict` has `set_value` take only arrays of exactly that dtype, and `allow_downcast` has it
    convert values that the dtype cannot hold. With `borrow` the variable may keep your array, which
    must then not change. A `broadcastable` axis must stay of length 1, and `target` is a device.
    No optimizer changes one that is not `trainable`. Other keywords are for a `shared_constructor`.
    """
    rare: dict[str, Any]
    rare = {"borrow": borrow or None, "broadcastable": broadcastable, "target": target}
    rare["trainable"] = None if trainable else False
    keywords = {key: given for key, given in rare.items() if given is not None} | others
    for construct in reversed(_constructors):
        with suppress(TypeError):
            made: Shared = construct(
                value, name=name, strict=strict, allow_downcast=allow_downcast, **keywords
            )
            return made
    return Shared(value, name, strict, allow_downcast, **keywords)


def shared_constructor(constructor: Constructor, remove: bool = False) -> Constructor:
    """Has `shared` try this function first, for values of a type of your own.

    It gets the value, `name`, `strict`, `allow_downcast` and any other keyword that was given. It
    returns a variable, or raises `TypeError` to pass the value on. `remove` takes it out again.
    """
    if remove:
        _constructors.remove(constructor)
    else:
        _constructors.append(constructor)
    return constructor
