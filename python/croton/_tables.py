"""pandas and Arrow tables as arrays, without importing either."""

import math
from typing import Any, TypeAlias

import numpy as np

from ._dtypes import DType
from ._tensor import Tensor
from ._values import Array

Labels: TypeAlias = dict[int, list[str]]


def is_table(source: object) -> bool:
    """An array of text counts as a table's column."""
    if isinstance(source, np.ndarray):
        return source.ndim == 1 and source.dtype.kind in "OTU"
    return any(kind.__module__.startswith(("pandas", "pyarrow")) for kind in type(source).__mro__)


def _is_missing(cell: object) -> bool:
    is_nan = isinstance(cell, float) and math.isnan(cell)
    return cell is None or is_nan or type(cell).__name__ == "NAType"


def _codes(cells: Array) -> tuple[Array, list[str]]:
    """As in a file: each text's position in sorted order, and a missing one is the empty text."""
    texts = [cell if isinstance(cell, str) else "" for cell in cells.tolist()]
    codes = {text: code for code, text in enumerate(sorted(set(texts)))}
    return np.array([codes[text] for text in texts], np.int64), list(codes)


def _numbers(column: Any, name: object) -> tuple[Array, list[str] | None]:
    """A missing number is NaN, lists of one length make a matrix, and text comes with labels."""
    # Arrow's own conversion of a dictionary puts one of its values in place of each null.
    if type(kind := getattr(column, "type", None)).__name__ == "DictionaryType":
        column = column.cast(kind.value_type)  # type: ignore[union-attr]
    array = np.asarray(column)
    if array.dtype.kind in "OTU" and any(isinstance(cell, str) for cell in array):
        for row, cell in enumerate(array):
            if not isinstance(cell, str) and not _is_missing(cell):
                raise TypeError(f"the column {name!r} holds text, but {cell!r} in row {row}")
        return _codes(array)
    if array.dtype == object and all(isinstance(row, list | np.ndarray) for row in array):
        if len({len(row) for row in array}) > 1:
            raise ValueError(f"the lists in the column {name!r} must all have one length")
        array = np.array(array.tolist())
    if array.dtype.kind not in "biufc":
        raise TypeError(f"the column {name!r} holds neither numbers nor text; drop or convert it")
    return array, None


def to_array(table: Any, name: str, rank: int | None) -> tuple[Array, Labels]:
    """A table gives a matrix and a column a vector, unless `rank` wants the other.

    The labels are for each place in a row that holds the codes of texts.
    """
    if hasattr(table, "column_names"):
        columns = list(zip(table.column_names, table.columns, strict=True))
    elif hasattr(table, "columns"):
        columns = list(table.items())
    else:
        columns, rank = [(getattr(table, "name", None) or name, table)], rank or 1
    if not columns:
        raise ValueError(f"the table for `{name}` has no columns")
    arrays, labels, place = [], {}, 0
    for own, column in columns:
        array, texts = _numbers(column, own)
        arrays.append(array)
        if texts is not None:
            labels[place] = texts
        place += math.prod(array.shape[1:])
    return arrays[0] if (len(arrays), rank) == (1, 1) else np.column_stack(arrays), labels


def converted(array: Array, dtype: DType) -> Array | Tensor:
    """A table's dtypes are whatever its reader chose, so it takes any that only rounds."""
    if array.dtype.kind == "c":
        return array
    if dtype.kind == "f":
        return Tensor.from_value(array, dtype)
    with np.errstate(invalid="ignore"):
        cast = array.astype(dtype)
    return cast if np.array_equal(cast, array) else array
