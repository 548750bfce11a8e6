"""The work of the `call` workloads: a running mean of pairs of float64s."""

import json
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

Pair = NDArray[np.float64]
WARM_UP_CALLS = 50
MOST_CALLS = 50_000
SECONDS = 1.0


class RunningMean:
    def __init__(self) -> None:
        self.mean, self.count = np.zeros(2), 0

    def add(self, pair: Pair) -> Pair:
        self.count += 1
        self.mean = self.mean + (pair - self.mean) / self.count
        return self.mean


def measure(call: Callable[[Pair], Any]) -> None:
    """Prints the median time of one call, if the last result is the mean."""
    pairs, times = np.random.default_rng(0).random((MOST_CALLS, 2)), []
    for pair in pairs[:WARM_UP_CALLS]:
        result = call(pair)
    end = time.perf_counter() + SECONDS
    for pair in pairs[WARM_UP_CALLS:]:
        started = time.perf_counter()
        result = call(pair)
        times.append(time.perf_counter() - started)
        if started > end:
            break
    np.testing.assert_allclose(result, pairs[: WARM_UP_CALLS + len(times)].mean(0), rtol=1e-9)
    print(json.dumps({"seconds": median(times), "calls": len(times)}))
