"""What a call from Python costs: to another process, in this one, and in a training loop."""

import math
import subprocess
from functools import cache, partial
from statistics import median
from typing import Any

from .harness import ROOT, BenchError, Settings, peer, print_table, run_together, take_turns
from .training import LOSS_TOLERANCE

ENV = {"PYTHONPATH": str(ROOT / "python"), "GLOO_SOCKET_IFNAME": "lo", "TP_SOCKET_IFNAME": "lo"}


@cache
def _build_package() -> None:
    if subprocess.run([ROOT / "scripts/python", "--release"]).returncode != 0:
        raise BenchError("the release build of the Python package failed")


def _report(*command: object) -> dict[str, Any]:
    return run_together([peer(*map(str, command))], ENV).report


def _compare(title: str, commands: dict[str, list[object]], settings: Settings) -> None:
    """Croton comes first. Each program checks its own running mean against NumPy's."""
    _build_package()
    contenders = {name: partial(_report, *command) for name, command in commands.items()}
    runs = take_turns(contenders, settings.rounds)
    times = {name: [1e6 * one["seconds"] for one in repeats] for name, repeats in runs.items()}
    ours = median(next(iter(times.values())))
    rows = [
        [
            name,
            f"{median(taken):.1f}",
            f"{min(taken):.1f} to {max(taken):.1f}",
            "" if name.startswith("Croton") else f"{median(taken) / ours:.2f}",
        ]
        for name, taken in times.items()
    ]
    print(f"\n{title}, median of {settings.rounds} rounds\n")
    print_table(["system", "us a call", "range", "Croton's speed-up"], rows)


def run(settings: Settings) -> None:
    commands: dict[str, list[object]] = {
        "Croton, volatile": ["call_croton", "volatile"],
        "Croton, durable": ["call_croton", "durable"],
        "PyTorch RPC": ["call_torch"],
        "Dask actor": ["call_dask"],
    }
    _compare("call: a running mean in another process", commands, settings)


def in_process(settings: Settings) -> None:
    commands: dict[str, list[object]] = {
        "Croton": ["call_croton", "in-process"],
        "PyTensor, C": ["call_pytensor", "CVM"],
        "PyTensor, Numba": ["call_pytensor", "NUMBA"],
    }
    _compare("tiny: a running mean in this process", commands, settings)


def loop(settings: Settings) -> None:
    _build_package()
    start = partial(_report, "loop_croton", settings.data_dir, settings.epochs)
    runs = take_turns({way: partial(start, way) for way in ("job", "loop")}, settings.rounds)
    job, looped = runs["job"][0], runs["loop"][0]
    is_close = math.isclose(job["loss"], looped["loss"], rel_tol=LOSS_TOLERANCE)
    if job["steps"] != looped["steps"] or not is_close:
        raise BenchError(f"the times cannot be compared: {job} and {looped}")
    times = {way: median(1e3 * one["seconds"] / one["steps"] for one in runs[way]) for way in runs}
    rows = [
        [runs[way][0]["system"], f"{time:.2f}", f"{time / times['job']:.2f}"]
        for way, time in times.items()
    ]
    print(f"\nloop: mlp in this process, median of {settings.rounds} rounds\n")
    print_table(["way", "ms a step", "time over the job's"], rows)
