"""What cutting a model into stages gains in speed, and in memory."""

import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from .faults import run_watched
from .harness import BenchError, Settings, print_table, run_croton, run_together, take_turns

JOB = """
shards = 16
graph = '''
h = x
{layers}
'''

[data.train]
x = "x.npy"

[[phase]]
data = "train"
batch = {batch}
shuffle = true
minimize = "mean((h - x) ** 2)"
optimizer = {{ kind = "adam", lr = 1e-4 }}
"""
LAYOUTS = {
    "1 worker": ["--workers", "1"],
    "2 stages": ["--workers", "2", "--stages", "2"],
    "2 workers, whole model on each": ["--workers", "2", "--stages", "1"],
}


def write_job(folder: Path, *, layers: int, width: int, batch: int, rows: int) -> Path:
    rng = np.random.default_rng(0)
    np.save(folder / "x.npy", rng.standard_normal((rows, width), dtype=np.float32))
    lines = (f'h = tanh(linear(h, {width}, name="fc{layer}"))' for layer in range(layers))
    job = folder / "job.toml"
    job.write_text(JOB.format(layers="\n".join(lines), batch=batch))
    return job


def speed(settings: Settings) -> None:
    print("\n## stages: eight layers of 1024 x 1024, 16 shards, one thread a worker\n")
    table = []
    for batch in 512, 2048:
        with tempfile.TemporaryDirectory() as scratch:
            job = write_job(Path(scratch), layers=8, width=1024, batch=batch, rows=8192)
            here = replace(settings, data_dir=Path(scratch))
            common = ["--threads", 1, "--set", f"epochs={settings.epochs}"]
            contenders = {
                name: partial(_time_a_step, here, job, *common, *layout)
                for name, layout in LAYOUTS.items()
            }
            contenders["the ceiling: 2 runs of 1 worker"] = partial(_twice, contenders["1 worker"])
            runs = take_turns(contenders, settings.rounds)
        if len({digest for repeats in runs.values() for _, digest in repeats}) != 1:
            raise BenchError("the layouts gave different digests")
        times = {name: median(seconds for seconds, _ in repeats) for name, repeats in runs.items()}
        for name, seconds in times.items():
            speed_up = times["1 worker"] / seconds
            table.append([str(batch), name, f"{seconds * 1e3:.0f}", f"{speed_up:.2f}"])
    print_table(["batch", "layout", "ms a step", "speed-up"], table)


def _time_a_step(settings: Settings, job: Path, *options: object) -> tuple[float, str]:
    report = run_croton(settings, job, *options).report
    return report["phases"]["train"]["seconds"] / report["steps"], report["digest"]


def _twice(run: Callable[[], tuple[float, str]]) -> tuple[float, str]:
    """Two runs at once. They share only the machine, whose two CPUs may not do twice one's work."""
    with ThreadPoolExecutor(2) as pool:
        (first, digest), (second, _) = pool.map(lambda _: run(), range(2))
    return 1 / (1 / first + 1 / second), digest


def memory(settings: Settings) -> None:
    print("\n## large: 20 layers of 2048 x 2048, which with Adam's state are 1 GB\n")
    options = ["--workers", "4", "--threads", "1", "--stages", "4", "--memory", "600MB"]
    with tempfile.TemporaryDirectory() as scratch:
        job = write_job(Path(scratch), layers=20, width=2048, batch=64, rows=256)
        check = run_together([[settings.croton, "check", job, *options, "--json"]]).report
        here = replace(settings, data_dir=Path(scratch))
        run = run_watched(here, settings.epochs, *options, job=job)
    held = sum(worker["variable_bytes"] for worker in run.report["workers"])
    print(f"{held / 1e6:.0f} MB of variables, in {check['stages']} stages\n")
    workers = [peak for role, peak in run.peak_bytes.items() if role.startswith("--name=")]
    sizes = {
        "smallest worker": (min(workers), None),
        "largest worker": (max(workers), check["worker_bytes"]),
        "coordinator": (run.peak_bytes["coordinator"], check["coordinator_bytes"]),
        "`croton run`": (run.peak_bytes["run"], check["command_bytes"]),
    }
    table = [
        [name, f"{peak / 1e6:.0f}", f"{estimate / 1e6:.0f}" if estimate else ""]
        for name, (peak, estimate) in sizes.items()
    ]
    print_table(["process", "peak MB", "`check`'s estimate"], table)
