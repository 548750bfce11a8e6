"""Optimizers, with PyTorch's formulas and defaults."""

from typing import TypeAlias

import numpy as np

from . import _croton
from ._tensor import Tensor

Rate: TypeAlias = float | Tensor | str


class Optimizer:
    """How a `Phase` minimizes its loss; `sgd`, `adam` and `adamw` make one."""

    def __init__(self, kind: str, lr: Rate, **settings: object) -> None:
        given = {name: value for name, value in settings.items() if value is not None}
        lr = lr.item() if isinstance(lr, np.generic) else lr
        self._optimizer = _croton.Optimizer(kind, lr, given)
        self._kind, self._settings = kind, {"lr": lr} | given

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self._settings.items())
        return f"{self._kind}({settings})"


def sgd(
    lr: Rate = 1e-3,
    *,
    momentum: float = 0.0,
    weight_decay: float = 0.0,
    clip_norm: float | None = None,
) -> Optimizer:
    """Stochastic gradient descent.

    `lr` is a number, a scalar tensor such as one made from `step()`, or an expression in the job
    language. `clip_norm` scales the gradients down together, to at most that joint norm.
    """
    return Optimizer("sgd", lr, momentum=momentum, weight_decay=weight_decay, clip_norm=clip_norm)


def adam(
    lr: Rate = 1e-3,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    clip_norm: float | None = None,
) -> Optimizer:
    """Adam. `lr` and `clip_norm` are as for `sgd`."""
    return Optimizer(
        "adam", lr, betas=betas, eps=eps, weight_decay=weight_decay, clip_norm=clip_norm
    )


def adamw(
    lr: Rate = 1e-3,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    clip_norm: float | None = None,
) -> Optimizer:
    """Adam with decoupled weight decay. `lr` and `clip_norm` are as for `sgd`."""
    return Optimizer(
        "adamw", lr, betas=betas, eps=eps, weight_decay=weight_decay, clip_norm=clip_norm
    )
