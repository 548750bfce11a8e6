"""`mlp` and `convnet` in JAX. A step is one compiled function, which updates its state in place."""

import math
import sys
import time
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from . import fashion
from .course import Course

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
SHAPES: dict[str, list[tuple[int, ...]]] = {
    "mlp": list(pairwise(fashion.WIDTHS)),
    "convnet": [(5, 5, 1, 32), (5, 5, 32, 64), (1024, 256), (256, 10)],
}

Layers = list[tuple[jax.Array, jax.Array]]


class State(NamedTuple):
    layers: Layers
    means: Layers
    squares: Layers
    steps: jax.Array


def initial_state(model: str) -> State:
    """Weights are drawn as PyTorch draws them."""
    rng = np.random.default_rng(0)

    def uniform(weight: tuple[int, ...], shape: tuple[int, ...]) -> jax.Array:
        return jnp.asarray(rng.uniform(-1, 1, shape) / math.prod(weight[:-1]) ** 0.5, jnp.float32)

    layers = [(uniform(shape, shape), uniform(shape, shape[-1:])) for shape in SHAPES[model]]
    means, squares = (jax.tree.map(jnp.zeros_like, layers) for _ in range(2))
    return State(layers, means, squares, jnp.zeros((), jnp.int32))


def mean_loss(layers: Layers, images: jax.Array, labels: jax.Array) -> jax.Array:
    h = images.astype(jnp.float32) / 255
    for weight, bias in layers[:-1]:
        if weight.ndim == 2:
            h = jax.nn.relu(h.reshape(len(h), -1) @ weight + bias)
            continue
        h = h.reshape(-1, 28, 28, 1) if h.ndim == 2 else h
        h = jax.lax.conv_general_dilated(
            h, weight, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        window = 1, 2, 2, 1
        h = jax.lax.reduce_window(
            jax.nn.relu(h + bias), -jnp.inf, jax.lax.max, window, window, "VALID"
        )
    weight, bias = layers[-1]
    return -jnp.take_along_axis(jax.nn.log_softmax(h @ weight + bias), labels[:, None], 1).mean()


def adam_step(
    state: State, images: jax.Array, labels: jax.Array, rows: jax.Array
) -> tuple[State, jax.Array]:
    loss, gradients = jax.value_and_grad(mean_loss)(state.layers, images[rows], labels[rows])
    steps = state.steps + 1
    means = jax.tree.map(lambda m, g: BETA1 * m + (1 - BETA1) * g, state.means, gradients)
    squares = jax.tree.map(lambda v, g: BETA2 * v + (1 - BETA2) * g * g, state.squares, gradients)
    rate, scale = fashion.LEARNING_RATE / (1 - BETA1**steps), 1 / (1 - BETA2**steps)
    layers = jax.tree.map(
        lambda w, m, v: w - rate * m / (jnp.sqrt(v * scale) + EPSILON), state.layers, means, squares
    )
    return State(layers, means, squares, steps), loss


def main(course: Course) -> None:
    images, labels = map(jnp.asarray, fashion.load_training_set(course.data_dir))
    step = jax.jit(adam_step, donate_argnums=0)
    state = initial_state(course.model)
    for rows in course.warm_up(len(images)):
        state, _ = step(state, images, labels, rows)
    jax.block_until_ready(state)
    state = jax.block_until_ready(initial_state(course.model))

    start = time.perf_counter()
    for epoch in range(course.epochs):
        # Losses are read only at the end, so that dispatch runs ahead of the work.
        losses = []
        for rows in course.batches(len(images), epoch):
            state, loss = step(state, images, labels, rows)
            losses.append((loss, len(rows)))
    jax.block_until_ready(state)
    seconds = time.perf_counter() - start

    mean = sum(float(loss) * count for loss, count in losses) / sum(count for _, count in losses)
    fashion.report(f"JAX {jax.__version__}, jit", int(state.steps), seconds, mean)


if __name__ == "__main__":
    main(Course.parse(sys.argv[1:]))
