"""Each column's mean and standard deviation in pandas: in chunks, or whole with Arrow's reader."""

import json
import sys
import time

import numpy as np
import pandas as pd

CHUNK_ROWS = 200_000


def main(path: str, engine: str) -> None:
    started = time.perf_counter()
    if engine == "pyarrow":
        chunks = [pd.read_csv(path, engine="pyarrow")]
    else:
        chunks = pd.read_csv(path, chunksize=CHUNK_ROWS)
    parts = [(chunk.count(), chunk.mean(), chunk.var(ddof=0)) for chunk in chunks]
    counts, means, variances = np.array(parts).transpose(1, 0, 2)
    mean = np.average(means, axis=0, weights=counts)
    std = np.average(variances + (means - mean) ** 2, axis=0, weights=counts) ** 0.5
    print(json.dumps({"seconds": time.perf_counter() - started, "answer": [*mean, *std]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
