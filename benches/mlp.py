"""The network of examples/fashion-mlp.toml, in Croton, PyTorch, PyTorch DDP and JAX."""

import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from .harness import (
    ROOT,
    BenchError,
    Finished,
    Settings,
    peer,
    print_table,
    run_croton,
    run_together,
    take_turns,
)

JOB = ROOT / "examples/fashion-mlp.toml"
# Each system draws its own weights and shuffles, so their losses agree only roughly.
LOSS_TOLERANCE = 0.1


@dataclass(frozen=True)
class Run:
    system: str
    steps: int
    seconds: float
    loss: float
    """The mean over the last epoch."""
    peak_bytes: list[int]

    @property
    def ms_per_step(self) -> float:
        return 1000 * self.seconds / self.steps

    def __str__(self) -> str:
        return f"{self.ms_per_step:.2f} ms a step, loss {self.loss:.4f}"


def croton(settings: Settings, workers: int, threads: int) -> Run:
    layout = ["--workers", workers, "--threads", threads]
    finished = run_croton(settings, JOB, *layout, "--set", f"epochs={settings.epochs}")
    report = finished.report
    seconds, loss = report["phases"]["train"]["seconds"], report["accumulators"]["train.loss"]
    return Run("Croton", report["steps"], seconds, loss, finished.peak_bytes)


def pytorch(settings: Settings, ranks: int, threads: int) -> Run:
    with tempfile.TemporaryDirectory() as scratch:
        # The ranks meet through a file, so the only sockets are Gloo's, on loopback.
        common = [settings.data_dir, settings.epochs, ranks, Path(scratch) / "rendezvous"]
        commands = [peer("mlp_torch", *common, rank) for rank in range(ranks)]
        env = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": str(threads)}
        return _of_peer(run_together(commands, env | {"MKL_NUM_THREADS": str(threads)}))


def jax(settings: Settings) -> Run:
    command = peer("mlp_jax", settings.data_dir, settings.epochs)
    return _of_peer(run_together([command], {"JAX_PLATFORMS": "cpu"}))


def _of_peer(finished: Finished) -> Run:
    return Run(**finished.report, peak_bytes=finished.peak_bytes)


def run(settings: Settings) -> None:
    # Croton comes first in each layout.
    layouts = {
        "1 x 2": {
            "croton 1 x 2": partial(croton, settings, workers=1, threads=2),
            "pytorch": partial(pytorch, settings, ranks=1, threads=2),
            "jax": partial(jax, settings),
        },
        "2 x 1": {
            "croton 2 x 1": partial(croton, settings, workers=2, threads=1),
            "ddp": partial(pytorch, settings, ranks=2, threads=1),
        },
    }
    contenders = {name: start for group in layouts.values() for name, start in group.items()}
    runs = take_turns(contenders, settings.rounds)

    steps = runs["croton 1 x 2"][0].steps
    print(f"\nmlp: {steps} steps, median of {settings.rounds} rounds\n")
    header = ["workers x threads", "system", "ms a step", "range", "Croton's speed-up", "loss"]
    rows = [
        [layout, *_cells(runs[name], ours=runs[next(iter(group))])]
        for layout, group in layouts.items()
        for name in group
    ]
    print_table([*header, "peak MB of each process"], rows)
    _check_same_work([one for repeats in runs.values() for one in repeats])


def _cells(runs: list[Run], ours: list[Run]) -> list[str]:
    times = [one.ms_per_step for one in runs]
    speed_up = median(times) / median(one.ms_per_step for one in ours)
    return [
        " or ".join(sorted({one.system for one in runs})),
        f"{median(times):.2f}",
        f"{min(times):.2f} to {max(times):.2f}",
        "" if runs is ours else f"{speed_up:.2f}",
        f"{median(one.loss for one in runs):.4f}",
        ", ".join(f"{peak / 1e6:.0f}" for peak in max(one.peak_bytes for one in runs)),
    ]


def _check_same_work(runs: list[Run]) -> None:
    ours = runs[0]
    for other in runs:
        is_close = abs(other.loss - ours.loss) <= LOSS_TOLERANCE * ours.loss
        if other.steps != ours.steps or not is_close:
            raise BenchError(
                f"the times cannot be compared: {other.system} reached a loss of {other.loss:.4f} "
                f"in {other.steps} steps, and Croton {ours.loss:.4f} in {ours.steps}"
            )
