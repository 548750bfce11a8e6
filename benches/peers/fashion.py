"""The data and settings of examples/fashion-mlp.toml, for the peers."""

import gzip
import json
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

WIDTHS = (784, 1024, 512, 10)
BATCH = 256
LEARNING_RATE = 1e-3
WARM_UP_STEPS = 20


def load_training_set(folder: Path) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Pixels stay bytes, as in Croton, so that memory can be compared too."""

    def elements(name: str, header_bytes: int) -> NDArray[np.uint8]:
        contents = gzip.decompress((folder / name).read_bytes())
        return np.frombuffer(contents, np.uint8, offset=header_bytes).copy()

    images = elements("train-images-idx3-ubyte.gz", 16).reshape(-1, WIDTHS[0])
    return images, elements("train-labels-idx1-ubyte.gz", 8).astype(np.int64)


def shuffled_batches(rows: int, epoch: int) -> list[NDArray[np.int64]]:
    """The rows of each batch. The last may be short."""
    return np.split(np.random.default_rng(epoch).permutation(rows), range(BATCH, rows, BATCH))


def report(system: str, steps: int, seconds: float, loss: float) -> None:
    print(json.dumps({"system": system, "steps": steps, "seconds": seconds, "loss": loss}))
