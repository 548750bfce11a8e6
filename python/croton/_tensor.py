"""Tensors."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from . import _calls, _croton, _dlpack, _dtypes, _initializer, _ops, _subscripts, _values
from ._dtypes import DType, DTypeLike
from ._errors import Error
from ._values import Array, DeviceLike, Operand, Shape

_Operator = Callable[["Tensor", Operand], "Tensor"]


def _operator(op: str, reflected: bool = False) -> _Operator:
    def apply(self: "Tensor", other: Operand) -> "Tensor":
        if not isinstance(other, _OPERANDS) and not hasattr(other, "__array__"):
            return NotImplemented  # type: ignore[no-any-return]
        return _calls.call(op, other, self) if reflected else _calls.call(op, self, other)

    return apply


def _operators(op: str) -> tuple[_Operator, _Operator]:
    return _operator(op), _operator(op, reflected=True)


class Tensor:
    """A value on a device, or an expression that is computed when it is read.

    Broadcasting, indexing and promotion are NumPy's. Tensors are values: a slice is no view, and
    `a += 1` makes a new tensor. Only `as_shape` gives a second handle on one storage.

    The initializer runs once, when the value is first needed. It is an `Initializer`, a number, or
    a function from the shape and dtype to an array. With none, the tensor holds zeros.
    """

    __slots__ = ("__weakref__", "_handle")
    # So that `array + tensor` is a tensor.
    __array_priority__ = 1000.0

    def __init__(
        self,
        shape: Shape,
        dtype: DTypeLike = "float32",
        device: DeviceLike = None,
        initializer: _initializer.InitializerLike = None,
    ) -> None:
        if isinstance(shape, np.ndarray | Tensor):
            raise TypeError("`Tensor` takes a shape; for a value, use `Tensor.from_value`")
        lengths, name = _values.lengths(shape), _dtypes.name_of(dtype)
        first = _initializer.native(initializer, tuple(lengths), _dtypes.BY_NAME[name])
        self._handle = _croton.Tensor(lengths, name, device, first)

    @staticmethod
    def from_value(
        value: Operand, dtype: DTypeLike | None = None, device: DeviceLike = None
    ) -> "Tensor":
        """A copy of an array, a tensor, a list or a number. Plain floats give float64."""
        return wrap(_croton.Tensor.from_value(value, _calls.dtype(dtype), device))

    @property
    def shape(self) -> tuple[Any, ...]:
        """The length of each axis, or None where that follows from an input's open length."""
        return tuple(self._handle.describe()[1])

    @property
    def ndim(self) -> int:
        """The number of its axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of its elements."""
        return math.prod(self._known_shape())

    @property
    def dtype(self) -> DType:
        """A NumPy dtype, or `croton.bfloat16`."""
        return _dtypes.BY_NAME[self._handle.describe()[0]]

    @property
    def device(self) -> _croton.Device:
        """Where it is computed."""
        return self._handle.device()

    @property
    def seq_id(self) -> int:
        """Rises with each tensor that the process makes."""
        return self._handle.seq_id()

    @property
    def name(self) -> str:
        """The name of an input or a named variable, and otherwise `#` and the `seq_id`."""
        return self._handle.name()

    @property
    def buffer(self) -> _croton.Buffer:
        """The memory that holds its value, which is computed for this."""
        return self._handle.buffer()

    def _known_shape(self) -> tuple[int, ...]:
        if None in (shape := self.shape):
            raise ValueError(f"the shape {shape} follows from an input; use `length(axis)`")
        return shape

    def length(self, axis: int) -> "Tensor":
        """The length of an axis, as a number that follows a call's arguments or a job's batch."""
        return wrap(self._handle.length(axis))

    def numpy(self, out: Array | None = None) -> Array:
        """A copy of its value, in `out` if that is given. bfloat16 comes out as float32."""
        value = self._handle.read().copy()
        if out is None:
            return value
        if not isinstance(out, np.ndarray) or out.dtype != value.dtype:
            raise TypeError(f"`out` must be a NumPy array of {value.dtype}")
        if out.shape != value.shape:
            raise ValueError(f"the tensor's shape is {value.shape}, but `out` has {out.shape}")
        out[...] = value
        return out

    def item(self) -> Any:
        """Its only element, as a plain number."""
        return self.numpy().item()

    def tolist(self) -> Any:
        """Its value, as nested lists of plain numbers."""
        return self.numpy().tolist()

    def set(self, value: Operand) -> Self:
        """Overwrites it from as many elements, converting them, or fills it with a number."""
        self._handle.set(value)
        return self

    def to(self, device: DeviceLike) -> "Tensor":
        """Its value, on another device. Gradients do not cross."""
        return wrap(self._handle.to(device))

    def copy(self) -> "Tensor":
        """A new tensor with the same value."""
        return wrap(self._handle.copy())

    def as_shape(self, shape: Shape) -> "Tensor":
        """A second handle on the same storage: a write through one shows in the other."""
        return wrap(self._handle.as_shape(_values.lengths(shape)))

    def reshape(self, shape: Any, *rest: Any) -> "Tensor":
        """The same elements in another shape. One length may be -1."""
        return _ops.reshape(self, (shape, *rest) if rest else shape)

    def transpose(self, order: Any = None, *rest: Any, dtype: DTypeLike | None = None) -> "Tensor":
        """With its axes in the given order, or reversed, and in another dtype if one is given."""
        if isinstance(order, int | np.integer):
            order = (order, *rest)
        elif len(rest) == 1 and dtype is None:
            (dtype,) = rest
        elif rest:
            raise TypeError("`transpose` takes an order, and perhaps one dtype")
        moved = _ops.transpose(self, order)
        return moved if dtype is None else moved.cast(dtype)

    @property
    def T(self) -> "Tensor":
        """With all its axes reversed."""
        return _ops.transpose(self)

    @property
    def mT(self) -> "Tensor":
        """With its last two axes swapped."""
        return _ops.swapaxes(self, -1, -2)

    def __getitem__(self, subscript: Any) -> "Tensor":
        return wrap(self._handle.get(_subscripts.items(subscript, self.device)))

    def __setitem__(self, subscript: Any, value: Operand) -> None:
        self._handle.set_at(_subscripts.items(subscript, self.device), value)

    def __len__(self) -> int:
        if not (shape := self.shape) or shape[0] is None:
            raise TypeError(f"a tensor of shape {shape} has no fixed first length")
        return int(shape[0])

    def __iter__(self) -> Iterator["Tensor"]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Operand) -> bool:
        return bool((self == value).any())

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError("only an integer tensor of rank 0 is an integer")
        return operator.index(self.item())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a tensor can only be read as a copy")
        return np.asarray(self.numpy(), dtype)

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        """NumPy's own functions read the tensor, and give arrays."""
        return function(*_read(args), **{name: _read(value) for name, value in keywords.items()})

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        if copy is False:
            raise BufferError("a tensor can only be exported as a copy")
        return _dlpack.exported(self._handle.read(), self.dtype is _dtypes.bfloat16, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _dlpack.CPU

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor.from_value, (self.numpy(), self.dtype.name, str(self.device))

    def _shown(self, kind: str, *details: str) -> str:
        if str(self.device) != "cpu":
            details += (f"device='{self.device}'",)
        try:
            value = self.numpy()
        except (Error, ValueError, TypeError, IndexError):
            # It depends on an input, or computing it fails.
            text, shows_shape = self.name, True
        else:
            text = np.array2string(value, separator=", ", prefix=f"{kind}(")
            shows_shape = value.size == 0 or "..." in text
        try:
            shape = [f"shape={self.shape}"] * shows_shape
            return f"{kind}({', '.join([text, *shape, f'dtype={self.dtype}', *details])})"
        except ValueError as error:
            return f"{kind}({text}: {error})"

    def __repr__(self) -> str:
        return self._shown("Tensor")

    def __format__(self, spec: str) -> str:
        return format(self.numpy(), spec) if spec else repr(self)

    def __pos__(self) -> "Tensor":
        return self.copy()

    def __divmod__(self, other: Operand) -> tuple["Tensor", "Tensor"]:
        return self // other, self % other

    # `==` goes by element, but tensors are keys of updates, so they hash by identity.
    __hash__ = object.__hash__
    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]
    __lt__ = _operator("less")
    __le__ = _operator("less_equal")
    __gt__ = _operator("greater")
    __ge__ = _operator("greater_equal")
    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__ = _operators("floor_divide")
    __mod__, __rmod__ = _operators("mod")
    __pow__, __rpow__ = _operators("power")
    __matmul__, __rmatmul__ = _operators("matmul")
    __and__, __rand__ = _operators("bitwise_and")
    __or__, __ror__ = _operators("bitwise_or")
    __xor__, __rxor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__ = _operators("bitwise_right_shift")
    __neg__ = _ops.negative
    __invert__ = _ops.invert
    __abs__ = _ops.abs

    # Last, since some of these hide names that the methods above use.
    abs = _ops.abs
    all = _ops.all
    any = _ops.any
    argmax = _ops.argmax
    argmin = _ops.argmin
    astype = _ops.astype
    cast = _ops.cast
    clip = _ops.clip
    cumsum = _ops.cumsum
    dot = _ops.dot
    exp = _ops.exp
    flatten = _ops.flatten
    log = _ops.log
    log_softmax = _ops.log_softmax
    matmul = _ops.matmul
    max = _ops.max
    mean = _ops.mean
    min = _ops.min
    prod = _ops.prod
    relu = _ops.relu
    round = _ops.round
    sigmoid = _ops.sigmoid
    softmax = _ops.softmax
    sqrt = _ops.sqrt
    square = _ops.square
    squeeze = _ops.squeeze
    std = _ops.std
    sum = _ops.sum
    swapaxes = _ops.swapaxes
    take = _ops.take
    tanh = _ops.tanh
    var = _ops.var
    np = numpy


_OPERANDS = (Tensor, int, float, complex, list, tuple, range)


def wrap(handle: _croton.Tensor) -> Tensor:
    tensor = object.__new__(Tensor)
    tensor._handle = handle
    return tensor


def handle_of(tensor: object, what: str) -> _croton.Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{what} must be a tensor, not {type(tensor).__name__}")
    return tensor._handle


def _read(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_read, value))
    return value.numpy() if isinstance(value, Tensor) else value


def from_dlpack(source: object, device: DeviceLike = None) -> Tensor:
    """A copy of another library's tensor in this process's memory, such as one of PyTorch's."""
    return wrap(_croton.Tensor.from_value(_dlpack.imported(source), None, device))
