"""The importer of PyTorch modules, behind `from_torch`, `fit` and `generate`.

`_export` has PyTorch trace a module, `_builder` turns that graph into a `_program` with no
in-place op, and the `_rules` give each of its ATen ops as an expression of Croton's.
"""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "importing a module needs PyTorch; install it with `pip install 'croton[torch]'`",
        name=error.name,
    ) from error

from ._net import Net

Net.__module__ = __name__
__all__ = ["Net"]
