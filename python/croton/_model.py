"""Models, and their files."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from . import _calls, _croton, _custom, _shared
from ._shared import Shared, optional_flag, variable_of
from ._tensor import Tensor, handle_of, wrap
from ._values import DeviceLike, Operand


class Outputs(dict[str, Any]):
    """A mapping whose keys are attributes too. As in transformers, positions index it as well."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the outputs have no `{name}`; they are {', '.join(self)}")
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if not isinstance(key, int):
            raise KeyError(key)
        return list(self.values())[key]


def _mapped(change: Callable[[Any], Any], outputs: Any) -> Any:
    if isinstance(outputs, Mapping):
        return Outputs({name: _mapped(change, part) for name, part in outputs.items()})
    if isinstance(outputs, list | tuple):
        parts = [_mapped(change, part) for part in outputs]
        return parts if isinstance(outputs, list) else tuple(parts)
    return None if outputs is None else change(outputs)


class Model:
    """A forward pass over a batch of any length, with its variables.

    `outputs` is a tensor, or tuples, lists and mappings of them, built from the `input`s in
    `inputs`, whose open first axis is the batch's. `variables` names some variables, and the others
    keep their own names. One that is listed twice is a tied weight.
    """

    def __init__(
        self,
        inputs: Mapping[str, Tensor],
        outputs: Any,
        variables: Mapping[str, Shared] | None = None,
    ) -> None:
        if not isinstance(inputs, Mapping):
            raise TypeError("`inputs` must be a dict, from each input's name to its `input`")
        self._model = _croton.Model(
            [(name, handle_of(x, f"the input `{name}`")) for name, x in inputs.items()],
            _mapped(lambda x: handle_of(x, "an output"), outputs),
            [(name, variable_of(x, f"`{name}`")) for name, x in (variables or {}).items()],
        )

    @property
    def inputs(self) -> list[str]:
        """The names of its inputs, in order."""
        return self._model.describe()[0]

    @property
    def variables(self) -> dict[str, Shared]:
        """Its variables by name. A tied weight is there under each of its names."""
        return {name: _shared.wrap(variable) for name, variable in self._model.variables()}

    def __call__(self, /, *args: Operand, training: bool | None = None, **kwargs: Operand) -> Any:
        """Takes a tensor or an array for each input, and gives tensors, nested as they were.

        It trains where the phase or the function does, and otherwise evaluates. `training` fixes
        the mode.
        """
        names = self.inputs
        if sorted(names[len(args) :]) != sorted(kwargs) or len(args) > len(names):
            given = ", ".join([f"{len(args)} in order", *map(repr, kwargs)])
            raise TypeError(f"{self!r} takes one argument for each input, but got {given}")
        inputs = [*zip(names, args, strict=False), *kwargs.items()]
        operands = [(name, _calls.operand(value)) for name, value in inputs]
        return _mapped(wrap, self._model.call(operands, optional_flag(training)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Saves it as one file, with its variables' values. It replaces only another model file."""
        self._model.save(os.fspath(path))

    def __repr__(self) -> str:
        return self._model.describe()[1]


def load_model(path: str | os.PathLike[str], device: DeviceLike = None) -> Model:
    """Reads a model file, without PyTorch. Each call gives new variables."""
    model = object.__new__(Model)
    model._model = _croton.Model.load(os.fspath(path), device, _custom.registry())
    return model
