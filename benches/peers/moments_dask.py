"""Each pixel's mean and variance in Dask, on a cluster that has already done the work once."""

import json
import sys
import time
from typing import Any

import dask
import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

CHUNK_ROWS = [81, 243, 810]


def read(path: str, start: int, rows: int) -> Any:
    return np.load(path, mmap_mode="r")[start : start + rows]


def moments(path: str, chunk_rows: int) -> tuple[float, list[float]]:
    """Each worker maps its own chunks, so that no pixel passes through the scheduler."""
    started = time.perf_counter()
    rows, *row_shape = np.load(path, mmap_mode="r").shape
    chunks = [
        da.from_delayed(dask.delayed(read)(path, start, chunk_rows), (chunk_rows, *row_shape), "u1")
        for start in range(0, rows, chunk_rows)
    ]
    x = da.concatenate(chunks)
    mean, var = dask.compute(x.mean(axis=0), x.var(axis=0))
    return time.perf_counter() - started, [mean.sum(), var.sum()]


def main() -> None:
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
    )
    with cluster, Client(cluster):
        moments(sys.argv[1], CHUNK_ROWS[0])
        seconds, answer = min(moments(sys.argv[1], rows) for rows in CHUNK_ROWS)
    print(json.dumps({"seconds": seconds, "answer": answer}))


if __name__ == "__main__":
    main()
