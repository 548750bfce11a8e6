"""A running mean in this process, as a PyTensor function in the given mode."""

import sys

import numpy as np
import pytensor
import pytensor.tensor as pt

from .running_mean import measure


def main() -> None:
    pair = pt.dvector("pair")
    mean, count = pytensor.shared(np.zeros(2)), pytensor.shared(np.array(0.0))
    new = mean + (pair - mean) / (count + 1)
    updates = {mean: new, count: count + 1}
    measure(pytensor.function([pair], new, updates=updates, mode=sys.argv[1]))


if __name__ == "__main__":
    main()
