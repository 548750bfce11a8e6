"""The `mlp` network in Croton, in this process: as a `job`, or as a `loop` over a function."""

import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

import croton as ct

from .fashion import BATCH, LEARNING_RATE, WIDTHS, load_training_set, report, shuffled_batches

BETAS, EPS = (0.9, 0.999), 1e-8


def adam_updates(loss: ct.Tensor, weights: list[ct.Shared]) -> dict[ct.Shared, Any]:
    step = ct.shared(np.float32(1))
    rate, scale = LEARNING_RATE / (1 - BETAS[0] ** step), 1 / ct.sqrt(1 - BETAS[1] ** step)
    updates = {step: step + 1}
    for weight, slope in zip(weights, ct.grad(loss, weights), strict=True):
        first, second = (ct.shared(np.zeros(weight.shape, "float32")) for _ in BETAS)
        updates[first] = BETAS[0] * first + (1 - BETAS[0]) * slope
        updates[second] = BETAS[1] * second + (1 - BETAS[1]) * slope * slope
        updates[weight] = weight - rate * updates[first] / (ct.sqrt(updates[second]) * scale + EPS)
    return updates


def main() -> None:
    (images, labels), epochs = load_training_set(Path(sys.argv[1])), int(sys.argv[2])
    x, y = ct.input("x", "uint8", [None, WIDTHS[0]]), ct.input("y", "int64", [None])
    h = x / 255
    for n, width in enumerate(WIDTHS[1:-1], 1):
        h = ct.relu(ct.linear(h, width, name=f"fc{n}"))
    loss = ct.cross_entropy(ct.linear(h, WIDTHS[-1], name="out"), y).mean()

    if sys.argv[3] == "job":
        train = ct.Phase({x: images, y: labels}, batch=BATCH, shuffle=True, minimize=loss)
        train.optimizer, train.accumulate = ct.adam(LEARNING_RATE), {"loss": loss}
        outcome = ct.Session().run(ct.Job([train], epochs=epochs))
        report("a job", outcome.steps, outcome.seconds, float(outcome.accumulators["train.loss"]))
        return
    weights = list(ct.Scope.current().variables.values())
    step = ct.function([x, y], loss, adam_updates(loss, weights))
    started = time.perf_counter()
    for epoch in range(epochs):
        losses = [step(images[rows], labels[rows]) for rows in shuffled_batches(len(labels), epoch)]
    seconds = time.perf_counter() - started
    report("a Python loop", epochs * len(losses), seconds, float(np.mean(losses)))


if __name__ == "__main__":
    main()
