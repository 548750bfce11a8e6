"""Checks and times whole jobs on an NVIDIA GPU, beside PyTorch. `scripts/gpu` runs it."""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from .harness import (
    ROOT,
    BenchError,
    find_fashion_mnist,
    peer,
    print_table,
    run_together,
    take_turns,
)

TEXT_BYTES = 512 * 64 * 256 + 1
TEXT = "data.text.t.file=text.txt", "data.text.t.stride=256"
ACCURACY_TOLERANCE = 0.01
LOSS_TOLERANCE = 0.01


@dataclass(frozen=True)
class Workload:
    name: str
    job: Path
    timed_epochs: int
    """The first epoch, which compiles, comes on top of these."""
    settings: Sequence[str] = ()


WORKLOADS = [
    Workload("mlp", ROOT / "examples/fashion-mlp.toml", 60),
    Workload("convnet", ROOT / "examples/fashion-convnet.toml", 16),
    Workload("gpt", ROOT / "examples/gpt.toml", 1, TEXT),
]


@dataclass(frozen=True)
class Bench:
    croton: Path
    data_dir: Path
    workloads: Sequence[Workload]
    rounds: int

    def command(self, verb: str, workload: Workload, *options: object) -> list[str]:
        words = [self.croton, verb, workload.job, "--data-dir", self.data_dir, "--json"]
        return [str(word) for word in [*words, *settings(*workload.settings), *options]]

    def run(self, workload: Workload, *options: object, device: str = "cuda") -> dict[str, Any]:
        """Gives the result, with the lines of `metrics.jsonl` for training under `passes`."""
        with tempfile.TemporaryDirectory() as out:
            command = self.command("run", workload, "--device", device, "--out", out, *options)
            result = run_together([command]).report
            passes = map(json.loads, (Path(out) / "metrics.jsonl").read_text().splitlines())
            return result | {"passes": [one for one in passes if "loss" in one["accumulators"]]}

    def pytorch(self, workload: Workload, *options: object) -> dict[str, Any]:
        return run_together([peer("gpu_torch", workload.name, self.data_dir, *options)]).report


def settings(*assignments: str) -> list[str]:
    return [f"--set={assignment}" for assignment in assignments]


def learning(bench: Bench) -> None:
    """The classifiers reach the CPU's accuracy, and `gpt` follows PyTorch from the same weights."""
    for workload in bench.workloads:
        if workload.name == "gpt":
            follow_pytorch(bench, workload)
            continue
        results = [bench.run(workload, device=device) for device in ("cuda", "cpu")]
        ours, cpu = (result["accumulators"]["test.accuracy"] for result in results)
        print(f"{workload.name}: test accuracy {ours:.4f} on the GPU, and {cpu:.4f} on the CPU")
        if ours < cpu - ACCURACY_TOLERANCE:
            raise BenchError(f"{workload.name} falls short of the CPU's accuracy")


def follow_pytorch(bench: Bench, workload: Workload, epochs: int = 10, steps: int = 5) -> None:
    start = bench.data_dir / "start.safetensors"
    theirs = bench.pytorch(workload, "--losses", start, epochs, steps)["losses"]
    pass_keys = f"phase.0.steps={steps}", "phase.0.shuffle=false"
    result = bench.run(workload, *settings(f"init={start.name}", f"epochs={epochs}", *pass_keys))
    ours = [one["accumulators"]["loss"] for one in result["passes"]]
    gap = max(abs(a - b) / b for a, b in zip(ours, theirs, strict=True))
    print(
        f"{workload.name}: in {epochs * steps} steps the loss goes from {ours[0]:.4f} to "
        f"{ours[-1]:.4f}, and PyTorch's from {theirs[0]:.4f} to {theirs[-1]:.4f}; "
        f"they are at most {gap:.3%} apart"
    )
    if not gap <= LOSS_TOLERANCE:
        raise BenchError(f"{workload.name} does not follow PyTorch: {ours} and {theirs}")


def digests(bench: Bench) -> None:
    """With four shards: one worker twice, two and three on one card, and two under kills."""
    for workload in bench.workloads:
        short = ["phase.0.steps=4", "epochs=4"] if workload.name == "gpt" else ["epochs=1"]
        options = settings("shards=4", *short)
        verify = bench.command("verify", workload, "--device", "cuda:0", *options)
        runs = [bench.run(workload, *options), *run_together([verify]).report["runs"]]
        found, kills = {run["digest"][:16] for run in runs}, runs[-1]["kills"]
        print(f"{workload.name}: {len(runs)} runs, the last under {kills} kills, gave {found}")
        if len(found) != 1 or kills == 0:
            raise BenchError(f"{workload.name} needs one digest, and at least one kill")


def croton_ms_per_step(bench: Bench, workload: Workload) -> dict[str, Any]:
    """Over all epochs but the first, with their commits."""
    result = bench.run(workload, *settings(f"epochs={workload.timed_epochs + 1}"))
    first, *rest = result["passes"]
    seconds = sum(one["seconds"] for one in rest)
    return {"croton": 1000 * seconds / (rest[-1]["step"] - first["step"])}


def first_step_seconds(bench: Bench, workload: Workload, cache: str) -> float:
    """From the command's start until the coordinator has the variables after one step."""
    with tempfile.TemporaryDirectory() as out:
        options = ["--device", "cuda", "--out", out, *settings("epochs=1", "phase.0.steps=1")]
        start = time.perf_counter()
        with subprocess.Popen(
            bench.command("run", workload, *options),
            env=os.environ | {"CROTON_CACHE_DIR": cache},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            lines = [(time.perf_counter() - start, line) for line in process.stderr or []]
    if process.returncode != 0:
        raise BenchError("".join(line for _, line in lines))
    return next(seconds for seconds, line in lines if "loss" in line)


def speed(bench: Bench) -> None:
    rows = []
    for workload in bench.workloads:
        contenders: dict[str, Callable[[], dict[str, Any]]] = {
            "croton": partial(croton_ms_per_step, bench, workload),
            "pytorch": partial(bench.pytorch, workload),
        }
        runs = take_turns(contenders, bench.rounds)
        ours = median(run["croton"] for run in runs["croton"])
        theirs = [median(run[mode] for run in runs["pytorch"]) for mode in ("eager", "compiled")]
        with tempfile.TemporaryDirectory() as cache:
            starts = [f"{first_step_seconds(bench, workload, cache):.1f} s" for _ in range(2)]
        cells = [f"{ms:.3f} ({ms / ours:.2f})" for ms in theirs]
        rows.append([workload.name, f"{ours:.3f}", *cells, ", ".join(starts)])
    version = runs["pytorch"][0]["version"]
    print(f"\nms a step, and Croton's speed-up; PyTorch {version}; median of {bench.rounds}\n")
    peers = [f"PyTorch {mode}, in a CUDA graph" for mode in ("eager", "compiled")]
    print_table(["workload", "Croton", *peers, "first step: empty caches, full"], rows)


def some_text() -> bytes:
    """The source of Python's own library, which every machine that runs this has."""
    text = bytearray()
    for path in sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py")):
        if len(text) < TEXT_BYTES:
            text += path.read_bytes()
    return bytes(text * -(-TEXT_BYTES // len(text)))[:TEXT_BYTES]


def main() -> None:
    parts = {"learning": learning, "digests": digests, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("croton", type=Path)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--workloads", nargs="+", choices=[one.name for one in WORKLOADS])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--data-dir", type=Path, default="/usr/share/datasets/fashion-mnist")
    arguments = parser.parse_args()
    chosen = [one for one in WORKLOADS if one.name in (arguments.workloads or [one.name])]
    with tempfile.TemporaryDirectory() as scratch:
        data_dir = Path(scratch)
        for path in find_fashion_mnist(arguments.data_dir).glob("*-ubyte.gz"):
            (data_dir / path.name).symlink_to(path)
        (data_dir / "text.txt").write_bytes(some_text())
        parts[arguments.part](Bench(arguments.croton.resolve(), data_dir, chosen, arguments.rounds))


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        sys.exit(f"error: {error}")
