"""Times kernels in NumPy, PyTorch and JAX, in turns with Croton's, and compares their results."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from ..harness import take_turns

# As in device/examples/kernels.rs.
TIMED_SECONDS = 0.15
LEAST_RUNS = 5
# Long enough for a library's threads to stop spinning.
PAUSE_SECONDS = 0.1
TOLERANCES = {"float32": 1e-4, "float64": 1e-12}


@dataclass(frozen=True)
class Case:
    inputs: list[Any]
    flops: int
    peers: dict[str, Callable[[], Any]]


def normal(dtype: str, *shapes: tuple[int, ...]) -> list[Any]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def product(dtype: str, layout: str, m: int, k: int, n: int) -> Case:
    order = [-1 if letter == "t" else 1 for letter in layout]
    inputs = normal(dtype, (m, k)[:: order[0]], (k, n)[:: order[1]])
    a, b = (x.T if letter == "t" else x for x, letter in zip(inputs, layout, strict=True))
    out = np.empty((m, n), dtype)
    factors, own_out = [torch.from_numpy(x).clone() for x in (a, b)], torch.from_numpy(out).clone()
    peers = {
        "NumPy": partial(np.matmul, a, b, out=out),
        "PyTorch": partial(torch.mm, *factors, out=own_out),
    }
    return Case(inputs, 2 * m * k * n, dict(peers))


def convolution(form: str, dtype: str, *lengths: int) -> Case:
    images, channels, side, filters, size, stride, padding, groups = lengths
    across = (side + 2 * padding - size) // stride + 1
    weights, features = (filters, channels // groups, size, size), (images, filters, across, across)
    x, w, g = normal(dtype, (images, channels, side, side), weights, features)
    window = [stride] * 2, [padding] * 2, [1, 1], False, [0, 0], groups

    def in_layout(layout: torch.memory_format) -> Callable[[], Any]:
        tensors = [torch.from_numpy(one).clone(memory_format=layout) for one in (g, x, w)]
        if form == "features":
            return partial(torch.convolution, *tensors[1:], None, *window)
        wanted = [form == "images", form == "weights", False]
        backward = partial(torch.ops.aten.convolution_backward, *tensors, None, *window, wanted)
        return lambda: backward()[wanted.index(True)]

    peers = {
        "PyTorch": in_layout(torch.contiguous_format),
        "PyTorch, channels last": in_layout(torch.channels_last),
    }
    inputs = {"features": [x, w], "images": [g, w], "weights": [x, g]}[form]
    return Case(inputs, 2 * g.size * w[0].size, peers)


def fused(dtype: str, rows: int, columns: int) -> Case:
    import jax

    def formula(library: Any, a: Any, b: Any) -> Any:
        return (library.tanh(a * b + 1) * library.exp(-a * a)).sum(1)

    inputs = normal(dtype, (rows, columns), (rows, columns))
    arrays, tensors = list(map(jax.numpy.asarray, inputs)), list(map(torch.from_numpy, inputs))
    jitted = jax.jit(partial(formula, jax.numpy))
    peers: dict[str, Callable[[], Any]] = {
        "JAX": lambda: jitted(*arrays).block_until_ready(),
        "PyTorch, compiled": partial(torch.compile(partial(formula, torch)), *tensors),
        "NumPy": partial(formula, np, *inputs),
    }
    return Case(inputs, 0, peers)


def prepare(kind: str, dtype: str, *rest: str) -> Case:
    if kind == "product":
        return product(dtype, rest[0], *map(int, rest[1:]))
    return (
        fused(dtype, *map(int, rest))
        if kind == "fused"
        else convolution(kind, dtype, *map(int, rest))
    )


def time_peer(compute: Callable[[], Any]) -> float:
    compute()
    times: list[float] = []
    while sum(times) < TIMED_SECONDS or len(times) < LEAST_RUNS:
        start = time.perf_counter()
        compute()
        times.append(time.perf_counter() - start)
    time.sleep(PAUSE_SECONDS)
    return median(times)


def measure(
    binary: str, threads: str, rounds: int, folder: Path, words: list[str]
) -> dict[str, list[float]]:
    case = prepare(*words)
    for index, array in enumerate(case.inputs):
        array.tofile(folder / str(index))

    def time_croton() -> float:
        return float(subprocess.check_output([binary, threads, *words, folder]))

    turns: dict[str, Callable[[], float]] = {"Croton": time_croton}
    turns |= {name: partial(time_peer, compute) for name, compute in case.peers.items()}
    times = take_turns(turns, rounds)
    ours = np.fromfile(folder / "result", words[1])
    for name, compute in case.peers.items():
        gap = np.linalg.norm(np.asarray(compute()).ravel() - ours) / np.linalg.norm(ours)
        if not gap <= TOLERANCES[words[1]]:
            sys.exit(f"{' '.join(words)}: the results of {name} and Croton are {gap:.1e} apart")
    return times | {"flops": [case.flops], "bytes": [sum(x.nbytes for x in [*case.inputs, ours])]}


if __name__ == "__main__":
    binary, threads, rounds, folder, cases = sys.argv[1:]
    timed = partial(measure, binary, threads, int(rounds), Path(folder))
    print(json.dumps({case: timed(case.split()) for case in json.loads(cases)}))
