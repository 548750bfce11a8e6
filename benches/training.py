"""Training, in Croton, PyTorch, PyTorch DDP and JAX."""

import json
import sysconfig
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median

from . import hardware
from .harness import (
    ROOT,
    BenchError,
    Finished,
    Settings,
    peer,
    print_table,
    run_together,
    take_turns,
)

# Each system draws its own weights and shuffles, so their losses agree only roughly.
LOSS_TOLERANCE = 0.1
CORE_COUNTS = 1, 2, 4, 8, 16


@dataclass(frozen=True)
class Model:
    name: str
    job: Path
    batch: int
    row_products: int
    """The multiply-adds that one row takes in a step, if no zero is passed over."""
    steps: int = 0
    """In an epoch. With 0, all the data."""
    overrides: Sequence[str] = ()


# The first layer needs no gradient by its input, so it has two products, and the others three.
MLP = Model("mlp", ROOT / "examples/fashion-mlp.toml", 256, 2 * 784 * 1024 + 3 * 1034 * 512)
CONVNET = Model(
    "convnet",
    ROOT / "examples/fashion-convnet.toml",
    128,
    2 * 24 * 24 * 32 * 25 + 3 * (8 * 8 * 64 * 800 + 1034 * 256),
)
GPT = Model(
    "gpt",
    ROOT / "examples/gpt.toml",
    batch=4,
    row_products=3 * 256 * (6 * (12 * 384 + 2 * 256) + 256) * 384,
    steps=20,
    overrides=("precision=float32", "shards=2", "data.text.t.file=text.txt"),
)


@dataclass(frozen=True)
class Run:
    system: str
    steps: int
    ms_per_step: float
    loss: float
    """The mean over the last epoch."""
    peak_bytes: list[int]
    digest: str = ""

    def __str__(self) -> str:
        return f"{self.ms_per_step:.2f} ms a step, loss {self.loss:.4f} {self.digest[:16]}"


def croton(settings: Settings, model: Model, workers: int, threads: int, untimed: int = 0) -> Run:
    """`untimed` epochs come first."""
    overrides = [f"epochs={settings.epochs}", f"phase.0.batch={model.batch}", *model.overrides]
    overrides += [f"phase.0.steps={model.steps}"] if model.steps else []
    options = [f"--workers={workers}", f"--threads={threads}", *(f"--set={o}" for o in overrides)]
    with tempfile.TemporaryDirectory() as out:
        places = ["--data-dir", settings.data_dir, "--out", out]
        done = run_together([[settings.croton, "run", model.job, *places, *options, "--json"]])
        passes = map(json.loads, (Path(out) / "metrics.jsonl").read_text().splitlines())
    timed = [one for one in passes if "loss" in one["accumulators"]][untimed:]
    steps, loss = done.report["steps"], timed[-1]["accumulators"]["loss"]
    ms = 1000 * sum(one["seconds"] for one in timed) / (steps / settings.epochs * len(timed))
    return Run("Croton", steps, ms, loss, done.peak_bytes, done.report["digest"])


def _course(settings: Settings, model: Model) -> list[object]:
    return [model.name, settings.data_dir, settings.epochs, model.batch, model.steps]


def pytorch(settings: Settings, model: Model, ranks: int, threads: int, *options: str) -> Run:
    with tempfile.TemporaryDirectory() as scratch:
        # The ranks meet through a file, so the only sockets are Gloo's, on loopback.
        common = [*options, *_course(settings, model), ranks, Path(scratch) / "rendezvous"]
        commands = [peer("train_torch", *common, rank) for rank in range(ranks)]
        env = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": str(threads)}
        return _of_peer(run_together(commands, env | {"MKL_NUM_THREADS": str(threads)}))


def jax(settings: Settings, model: Model) -> Run:
    command = peer("train_jax", *_course(settings, model))
    return _of_peer(run_together([command], {"JAX_PLATFORMS": "cpu"}))


def _of_peer(finished: Finished) -> Run:
    report = finished.report
    ms = 1000 * report["seconds"] / report["steps"]
    return Run(report["system"], report["steps"], ms, report["loss"], finished.peak_bytes)


@contextmanager
def _with_text(settings: Settings) -> Iterator[Settings]:
    """Any text will do, and every machine that runs this has Python's own source."""
    with tempfile.TemporaryDirectory() as scratch:
        sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        (Path(scratch) / "text.txt").write_bytes(b"".join(map(Path.read_bytes, sources)))
        yield replace(settings, data_dir=Path(scratch))


def gpt(settings: Settings) -> None:
    with _with_text(settings) as with_text:
        run(GPT, with_text)


def run(model: Model, settings: Settings) -> None:
    # Croton comes first in each layout.
    threads: dict[str, Callable[[], Run]] = {
        "croton": partial(croton, settings, model, 1, 2),
        "eager": partial(pytorch, settings, model, 1, 2),
        "compiled": partial(pytorch, settings, model, 1, 2, "--compiled"),
    }
    if model is not GPT:
        threads["jax"] = partial(jax, settings, model)
    workers: dict[str, Callable[[], Run]] = {
        "croton": partial(croton, settings, model, 2, 1),
        "ddp": partial(pytorch, settings, model, 2, 1),
    }
    _compare(model, settings, {(1, 2): threads, (2, 1): workers})


def cores(settings: Settings) -> None:
    """Large batches on ever more cores. The runs are short, so Croton's first epoch is untimed."""
    settings = replace(settings, epochs=3)
    brief_test = "phase.1.write={}", "phase.1.steps=1"
    counts = [count for count in CORE_COUNTS if count <= len(hardware.ALLOWED_CORES)]
    for model, batch, steps in (MLP, 4096, 10), (CONVNET, 1024, 8):
        large = replace(model, batch=batch, steps=steps, overrides=brief_test)
        layouts = {
            layout: {
                "croton": partial(croton, settings, large, *layout, untimed=1),
                "pytorch": partial(pytorch, settings, large, *layout),
            }
            for layout in [(n, 1) for n in counts] + [(1, n) for n in counts[1:]]
        }
        _compare(large, settings, layouts)


def _compare(
    model: Model,
    settings: Settings,
    layouts: Mapping[tuple[int, int], Mapping[str, Callable[[], Run]]],
) -> None:
    def on_cores(count: int, start: Callable[[], Run]) -> Run:
        with hardware.pinned(count):
            return start()

    contenders = {
        f"{name} {workers} x {threads}": partial(on_cores, workers * threads, start)
        for (workers, threads), group in layouts.items()
        for name, start in group.items()
    }
    runs = take_turns(contenders, settings.rounds)
    rows = []
    for (workers, threads), group in layouts.items():
        layout = f"{workers} x {threads}"
        floor = 2000 * model.row_products * model.batch / hardware.ceilings(workers * threads).flops
        for name in group:
            rows.append(
                [layout, *_cells(runs[f"{name} {layout}"], runs[f"croton {layout}"], floor)]
            )
    every = [one for repeats in runs.values() for one in repeats]
    print(
        f"\n{model.name}: {every[0].steps} steps of {model.batch} rows, "
        f"median of {settings.rounds} rounds; Croton's digest is {every[0].digest[:16]}\n"
    )
    header = ["workers x threads", "system", "ms a step", "range", "Croton's speed-up"]
    print_table([*header, "floor over time", "loss", "largest process, MB"], rows)
    _check_same_work(every)


def _cells(runs: list[Run], ours: list[Run], floor_ms: float) -> list[str]:
    times = [one.ms_per_step for one in runs]
    speed_up = median(times) / median(one.ms_per_step for one in ours)
    return [
        " or ".join(sorted({one.system for one in runs})),
        f"{median(times):.2f}",
        f"{min(times):.2f} to {max(times):.2f}",
        "" if runs is ours else f"{speed_up:.2f}",
        f"{floor_ms / median(times):.0%}",
        f"{median(one.loss for one in runs):.4f}",
        f"{max(peak for one in runs for peak in one.peak_bytes) / 1e6:.0f}",
    ]


def _check_same_work(runs: list[Run]) -> None:
    ours = runs[0]
    for other in runs:
        if other.digest not in ("", ours.digest):
            raise BenchError(f"Croton gave two digests: {ours.digest} and {other.digest}")
        is_close = abs(other.loss - ours.loss) <= LOSS_TOLERANCE * ours.loss
        if other.steps != ours.steps or not is_close:
            raise BenchError(
                f"the times cannot be compared: {other.system} reached a loss of {other.loss:.4f} "
                f"in {other.steps} steps, and Croton {ours.loss:.4f} in {ours.steps}"
            )
