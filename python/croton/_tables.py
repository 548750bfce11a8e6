"""pandas and Arrow tables as arrays, without importing either."""

from typing import Any

import numpy as np

from ._dtypes import DType
from ._tensor import Tensor
from ._values import Array


def is_table(source: object) -> bool:
    return any(kind.__module__.startswith(("pandas", "pyarrow")) for kind in type(source).__mro__)


def _numbers(column: Any, name: object) -> Array:
    """A missing number is NaN, and lists of one length make a matrix."""
    array = np.asarray(column)
    if array.dtype == object and all(isinstance(row, list | np.ndarray) for row in array):
        if len({len(row) for row in array}) > 1:
            raise ValueError(f"the lists in the column {name!r} must all have one length")
        array = np.array(array.tolist())
    if array.dtype.kind not in "biufc":
        raise TypeError(f"the column {name!r} holds more than numbers; drop it, or encode it")
    return array


def to_array(table: Any, name: str, rank: int | None) -> Array:
    """A table gives a matrix and a column a vector, unless `rank` wants the other."""
    if hasattr(table, "column_names"):
        columns = list(zip(table.column_names, table.columns, strict=True))
    elif hasattr(table, "columns"):
        columns = list(table.items())
    else:
        array = _numbers(table, getattr(table, "name", None) or name)
        return array[:, None] if (array.ndim, rank) == (1, 2) else array
    if not columns:
        raise ValueError(f"the table for `{name}` has no columns")
    arrays = [_numbers(column, own) for own, column in columns]
    return arrays[0] if (len(arrays), rank) == (1, 1) else np.column_stack(arrays)


def converted(array: Array, dtype: DType) -> Array | Tensor:
    """A table's dtypes are whatever its reader chose, so it takes any that only rounds."""
    if array.dtype.kind == "c":
        return array
    if dtype.kind == "f":
        return Tensor.from_value(array, dtype)
    with np.errstate(invalid="ignore"):
        cast = array.astype(dtype)
    return cast if np.array_equal(cast, array) else array
