"""What a peer trains on, and for how long."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .fashion import WARM_UP_STEPS


@dataclass(frozen=True)
class Course:
    model: str
    data_dir: Path
    epochs: int
    batch: int
    steps: int
    """In an epoch. With 0, all the data."""

    @staticmethod
    def parse(words: Sequence[str]) -> "Course":
        model, data_dir, epochs, batch, steps = words
        return Course(model, Path(data_dir), int(epochs), int(batch), int(steps))

    def batches(self, rows: int, epoch: int) -> list[NDArray[np.int64]]:
        """The rows of each batch. The last may be short."""
        rng, count = np.random.default_rng(epoch), self.steps * self.batch or rows
        order = rng.choice(rows, count, replace=False)
        return np.split(order, range(self.batch, count, self.batch))

    def warm_up(self, rows: int) -> list[NDArray[np.int64]]:
        """They include any short batch, whose shape is compiled on its own."""
        return self.batches(rows, 0)[-(2 if self.steps else WARM_UP_STEPS) :]
