"""Importing these fills the table."""

from . import creation, elementwise, indexing, layers, recurrent, reductions, views, windows

__all__ = [
    "creation", "elementwise", "indexing", "layers", "recurrent", "reductions", "views", "windows",
]  # fmt: skip
