"""The step of start.toml, on a new Dask cluster of two workers."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from .dask_cluster import on_loopback


def gradient(half: int, folder: Path, weights: Any) -> Any:
    x, y = (np.split(np.load(folder / f"{name}.npy"), 2)[half] for name in "xy")
    return x.T @ (x @ weights - y) / len(x)


def main(folder: Path) -> None:
    weights = np.zeros(4, np.float32)
    with on_loopback(2) as client:
        halves = client.gather(client.map(gradient, range(2), folder=folder, weights=weights))
    print(json.dumps({"weights": (weights - 0.1 * sum(halves)).tolist()}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
