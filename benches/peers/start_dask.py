"""The step of start.toml, on a new Dask cluster of two workers."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from distributed import Client, LocalCluster


def gradient(half: int, folder: Path, weights: Any) -> Any:
    x, y = (np.split(np.load(folder / f"{name}.npy"), 2)[half] for name in "xy")
    return x.T @ (x @ weights - y) / len(x)


def main(folder: Path) -> None:
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
    )
    weights = np.zeros(4, np.float32)
    with cluster, Client(cluster) as client:
        halves = client.gather(client.map(gradient, range(2), folder=folder, weights=weights))
    print(json.dumps({"weights": (weights - 0.1 * sum(halves)).tolist()}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
