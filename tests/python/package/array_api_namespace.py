"""The package, as a namespace for array-api-tests. docs/python.md has the command.

Each op that Croton has under the standard's name is Croton's own, unwrapped. NumPy supplies the
rest, which the suite needs to make its inputs and to check results.
"""

import numpy as np
from hypothesis import Phase, settings

import croton as ct

__array_api_version__ = "2024.12"


def asarray(value, dtype=None, device=None, copy=None):
    return ct.Tensor.from_value(np.asarray(value, dtype))


def _tensors(result):
    if isinstance(result, np.ndarray | np.generic):
        return asarray(result)
    return type(result)(map(_tensors, result)) if type(result) in (list, tuple) else result


def __getattr__(name):
    if name in ct.__all__:
        return getattr(ct, name)
    found = getattr(np, name)
    if isinstance(found, type) and issubclass(found, np.generic):
        return np.dtype(found)
    if isinstance(found, type) or not callable(found):
        return found

    def by_numpy(*args, **keywords):
        arrays = (arg.numpy() if isinstance(arg, ct.Tensor) else arg for arg in args)
        return _tensors(found(*arrays, **keywords))

    return by_numpy


def pytest_sessionstart():
    """Shrinking a failure takes minutes, since the suite reads each element on its own."""
    settings.register_profile("unshrunk", settings(), phases=[Phase.generate])
    settings.load_profile("unshrunk")


def pytest_collection_modifyitems(items):
    """As a plugin, it keeps only the tests of ops that Croton has."""

    def op_of(item):
        if "special_cases" in item.nodeid:
            return item.name.partition("[")[2].partition("(")[0].rstrip("]")
        return item.originalname.removeprefix("test_")

    items[:] = [item for item in items if op_of(item) in ct.__all__]
