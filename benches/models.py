"""Times and checks models of real sizes, beside PyTorch, on a GPU or on the CPU."""

import argparse
import json
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

from . import card, hardware
from .harness import (
    ROOT,
    BenchError,
    Command,
    Settings,
    peer,
    print_table,
    run_together,
    take_turns,
)
from .peers.model_sizes import NAMES, Size, flops, usual_size, write_columns

SMALL = {"mlp": "fashion-mlp.toml", "convnet": "fashion-convnet.toml", "gpt": "gpt.toml"}
# The start of a run varies by a tenth of a second or two.
SHORTEST_SECONDS = 3
LOSS_TOLERANCES = {"float32": 1e-4, "tf32": 1e-2, "bfloat16": 1e-2}


@dataclass(frozen=True)
class Timing:
    ms: float
    first_step_seconds: float
    peak_bytes: int
    """On the card, or else resident, over all its processes."""
    system: str


@dataclass(frozen=True)
class Bench:
    croton: Path
    data_dir: Path
    device: str
    precision: str
    epochs: int
    overrides: Sequence[str] = ()

    def command(self, size: Size, out: str, *overrides: str) -> list[str]:
        constants = [f"constants.{name}={value}" for name, value in size.constants.items()]
        return self.any_command(size.job, self.data_dir, size.batch, out, *constants, *overrides)

    def any_command(self, job: Path, data: Path, batch: int, out: str, *more: str) -> list[str]:
        keys = [f"precision={self.precision}", f"epochs={self.epochs}", f"phase.0.batch={batch}"]
        places = ["--data-dir", data, "--out", out, "--device", self.device, "--json"]
        settings = [f"--set={setting}" for setting in [*keys, *more, *self.overrides]]
        return [str(word) for word in [self.croton, "run", job, *places, *settings]]


CommandFor = Callable[[Bench, Size, str], Command]


def passes_in(out: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (Path(out) / "metrics.jsonl").read_text().splitlines()]


def fit_command(bench: Bench, size: Size, out: str) -> Command:
    """It needs the Python package, as `scripts/python --release` builds it."""
    return peer("model_fit", size, bench.device, bench.precision, bench.epochs, bench.data_dir, out)


@dataclass(frozen=True)
class Marks:
    """Wall seconds from a command's start."""

    coordinator_up: float
    last_pass_done: float
    peak_bytes: int

    @property
    def between(self) -> float:
        return self.last_pass_done - self.coordinator_up


def run_marked(command_for: CommandFor, bench: Bench, size: Size, env: dict[str, str]) -> Marks:
    last_line = re.compile(rb"^epoch %d\b.*loss" % bench.epochs, re.MULTILINE)
    watching = nullcontext([0]) if bench.device == "cpu" else card.watching_memory()
    marks: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as out, watching as card_bytes:
        started = time.perf_counter()

        def look(errors: Path) -> None:
            if (Path(out) / ".state/cluster.json").exists():
                marks.setdefault("up", time.perf_counter() - started)
            if last_line.search(errors.read_bytes()):
                marks.setdefault("done", time.perf_counter() - started)

        env = env | {"PYTHONPATH": str(ROOT / "python")}
        done = run_together([command_for(bench, size, out)], env, look)
    if len(marks) < 2:
        raise BenchError(f"{size.name} showed only {marks} of its start and its last pass")
    return Marks(marks["up"], marks["done"], max(card_bytes) or sum(done.peak_bytes))


def time_croton(
    system: str, command_for: CommandFor, bench: Bench, size: Size, env: dict[str, str]
) -> Timing:
    """By the wall clock: what a whole run takes beyond a run of one step, commits included."""
    brief, one_step = (
        replace(bench, data_dir=bench.data_dir / "one", epochs=1),
        replace(size, steps=1),
    )
    write_columns(one_step, brief.data_dir)
    # Each way has its own cache. The first run fills it for the two that are compared.
    env = env | {"CROTON_CACHE_DIR": f"{env['CROTON_CACHE_DIR']}/{command_for.__name__}"}
    first, warm = (run_marked(command_for, brief, one_step, env) for _ in range(2))
    whole = run_marked(command_for, bench, size, env)
    seconds = whole.between - warm.between
    if seconds <= 0:
        raise BenchError(f"{size.name}'s steps are too few to time; raise --steps or --epochs")
    system += ", too short a run" if seconds < SHORTEST_SECONDS else ""
    ms = 1000 * seconds / (bench.epochs * size.steps - 1)
    return Timing(ms, first.last_pass_done, whole.peak_bytes, system)


def time_pytorch(bench: Bench, size: Size, env: dict[str, str]) -> Timing:
    """In the faster of its modes."""
    before, started = 0 if bench.device == "cpu" else card.used_bytes(), time.time()
    command = peer("model_torch", size, bench.device, bench.precision, bench.epochs)
    done = run_together([command], env)
    report = done.report
    mode = min(report["ms"], key=report["ms"].get)
    peak = report["card_bytes"] - before if "card_bytes" in report else done.peak_bytes[0]
    system = f"PyTorch {report['version']} {mode}"
    return Timing(report["ms"][mode], report["first_step_at"] - started, peak, system)


SYSTEMS: dict[str, Callable[[Bench, Size, dict[str, str]], Timing]] = {
    "croton": partial(time_croton, "Croton", Bench.command),
    "fit": partial(time_croton, "Croton, ct.fit", fit_command),
    "pytorch": time_pytorch,
}


def speed(
    bench: Bench,
    sizes: Sequence[Size],
    systems: Sequence[str],
    rounds: int,
    peak_flops: float | None,
    cache_dir: Path | None = None,
) -> None:
    rows = []
    for size in sizes:
        write_columns(size, bench.data_dir)
        with tempfile.TemporaryDirectory() as empty:
            caches = "CROTON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"
            env = {name: str(Path(cache_dir or empty) / name.lower()) for name in caches}
            contenders = {name: partial(SYSTEMS[name], bench, size, env) for name in systems}
            runs = take_turns(contenders, rounds)
        times = {name: median(one.ms for one in runs[name]) for name in systems}
        for name, ms in times.items():
            rate = 1000 * flops(size) / ms
            if peak_flops and bench.device != "cpu" and rate > peak_flops:
                raise BenchError(f"{ms:.2f} ms a step is beyond the card's peak; time more steps")
            is_compared = name != "pytorch" and "pytorch" in times
            cells = [
                " or ".join(sorted({one.system for one in runs[name]})),
                f"{ms:.2f}",
                f"{times['pytorch'] / ms:.2f}" if is_compared else "",
                f"{rate / 1e12:.3g}" + (f" ({rate / peak_flops:.0%})" if peak_flops else ""),
                f"{runs[name][0].first_step_seconds:.1f}",
                f"{max(one.peak_bytes for one in runs[name]) / 1e9:.2f}",
            ]
            rows.append([f"{size.name} {size.batch} x {size.length}", *cells])
    print(f"\n{bench.precision} on {bench.device}; median of {rounds}\n")
    header = ["workload", "system", "ms a step", "speed-up", "TFLOP/s (of the peak)"]
    print_table([*header, "first step, s", "peak GB"], rows)


def on_cpu(name: str, settings: Settings) -> None:
    """For `benches/run`, which has pinned the cores."""
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(settings.croton, Path(scratch), "cpu", "float32", settings.epochs)
        peak = hardware.ceilings(hardware.CORES).flops
        speed(bench, [usual_size(name, "cpu")], ["croton", "pytorch"], settings.rounds, peak)


def learning(bench: Bench, size: Size) -> None:
    """From the same weights and batches, the job file's loss follows its peer's."""
    write_columns(size, bench.data_dir)
    start = bench.data_dir / size.name / "start.safetensors"
    arguments = size, bench.device, bench.precision, bench.epochs, "--losses", start
    theirs = run_together([peer("model_torch", *arguments)]).report["losses"]
    with tempfile.TemporaryDirectory() as out:
        same_start = f"init={size.name}/{start.name}", "phase.0.shuffle=false"
        run_together([bench.command(size, out, *same_start)])
        ours = [one["accumulators"]["loss"] for one in passes_in(out)]
    gap = max(abs(a - b) / b for a, b in zip(ours, theirs, strict=True))
    print(
        f"{size.name}: the loss goes from {ours[0]:.5f} to {ours[-1]:.5f}, {gap:.1e} from PyTorch's"
    )
    if not gap <= LOSS_TOLERANCES[bench.precision]:
        raise BenchError(f"{size.name} does not follow PyTorch: {ours} and {theirs}")


def digests(
    bench: Bench, small: Sequence[str], sizes: Sequence[Size], precisions: Sequence[str]
) -> None:
    """Each job gives one digest on the CPU and on the device."""
    named = {size.name: size for size in sizes}
    for size in sizes:
        write_columns(size, bench.data_dir)

    def digest(name: str, precision: str, device: str) -> str:
        own = replace(bench, precision=precision, device=device)
        with tempfile.TemporaryDirectory() as out:
            if name in named:
                command = own.command(named[name], out)
            else:
                job, batch = ROOT / "examples" / SMALL[name], 2 if name == "gpt" else 32
                brief = (
                    []
                    if name == "gpt"
                    else ["phase.1.write={}", "phase.1.steps=1", "phase.1.batch=32"]
                )
                command = own.any_command(job, job.parent, batch, out, "phase.0.steps=3", *brief)
            try:
                return str(run_together([command]).report["digest"][:16])
            except BenchError as error:
                print(error, file=sys.stderr)
                return "failed"

    cases = list(product([*small, *named], precisions))
    with ThreadPoolExecutor(max(len(os.sched_getaffinity(0)) // 2, 1)) as pool:
        pairs = [[pool.submit(digest, *case, on) for on in ("cpu", bench.device)] for case in cases]
    found = [[future.result() for future in pair] for pair in pairs]
    agree = [ours == theirs != "failed" for ours, theirs in found]
    rows = [
        [*case, *pair, "yes" if same else "NO"]
        for case, pair, same in zip(cases, found, agree, strict=True)
    ]
    print_table(["workload", "precision", "cpu", bench.device, "the same"], rows)
    if not all(agree):
        raise BenchError(f"{agree.count(False)} of {len(agree)} jobs lack one digest")


def parse_arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benches.models", description=__doc__)
    add = parser.add_argument
    add("croton", type=Path, help="the binary")
    add("part", choices=["speed", "learning", "digests", "data"])
    add(
        "workloads",
        nargs="*",
        help=f"any of {', '.join(NAMES)}; for digests, {', '.join(SMALL)} too",
    )
    add("--device", default="cuda")
    add("--precision", choices=LOSS_TOLERANCES, help="default: bfloat16, or float32 on the CPU")
    add("--systems", default="croton,pytorch", help="and `fit` (default: %(default)s)")
    add("--rounds", type=int, default=1, help="runs of each system")
    add("--epochs", type=int, help="passes (default: 4; for digests, 1)")
    add("--batch", type=int)
    add("--steps", type=int, help="in a pass")
    add("--length", type=int, help="a row's tokens, or an image's side")
    add("--layers", type=int, help="for resnet50, the most blocks in a stage")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="as for `croton run`")
    add("--data-dir", type=Path, help="where the random data goes (default: a temporary folder)")
    add(
        "--cache-dir", type=Path, help="keeps compiled kernels (default: each workload starts cold)"
    )
    arguments = parser.parse_intermixed_args(words)
    known = [*NAMES, *SMALL] if arguments.part == "digests" else NAMES
    for name in set(arguments.workloads) - set(known):
        parser.error(f"there is no workload `{name}`; choose from: {', '.join(known)}")
    for name in set(arguments.systems.split(",")) - SYSTEMS.keys():
        parser.error(f"there is no system `{name}`; choose from: {', '.join(SYSTEMS)}")
    if arguments.part == "data" and not arguments.data_dir:
        parser.error("`data` needs --data-dir")
    arguments.workloads = arguments.workloads or known
    return arguments


def size_of(name: str, arguments: argparse.Namespace) -> Size:
    size = usual_size(name, arguments.device)
    if arguments.part in ("learning", "digests"):
        size = replace(size, batch=2, steps=2)
    # The peer needs the constants too.
    settings = dict(setting.split("=", 1) for setting in arguments.set if "=" in setting)
    constants = {
        key: int(settings.get(f"constants.{key}", usual)) for key, usual in size.constants.items()
    }
    constants["layers"] = arguments.layers or constants["layers"]
    given = {
        key: getattr(arguments, key) or getattr(size, key) for key in ("batch", "steps", "length")
    }
    return replace(size, constants=constants, **given)


def main(words: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(words)
    part, device = arguments.part, arguments.device
    sizes = [size_of(name, arguments) for name in arguments.workloads if name in NAMES]
    precision = arguments.precision or ("float32" if device == "cpu" else "bfloat16")
    epochs = arguments.epochs or (1 if part == "digests" else 4)
    # A constant goes only to the workloads that have it, with their sizes.
    constants = {f"constants.{key}" for size in sizes for key in size.constants}
    overrides = [setting for setting in arguments.set if setting.split("=")[0] not in constants]
    with tempfile.TemporaryDirectory() as scratch:
        data_dir = Path(arguments.data_dir or scratch).resolve()
        bench = Bench(arguments.croton.resolve(), data_dir, device, precision, epochs, overrides)
        if part == "speed":
            peak = card.peak_flops() if (device, precision) == ("cuda", "bfloat16") else None
            print(f"Croton is {bench.croton}" + (f", on {card.name()}" if device == "cuda" else ""))
            cache_dir = arguments.cache_dir and arguments.cache_dir.resolve()
            speed(bench, sizes, arguments.systems.split(","), arguments.rounds, peak, cache_dir)
        elif part == "digests":
            small = [name for name in arguments.workloads if name in SMALL]
            both = ["float32", "bfloat16"]
            digests(bench, small, sizes, [precision] if arguments.precision else both)
        else:
            for size in sizes:
                if part == "learning":
                    learning(bench, size)
                else:
                    write_columns(size, data_dir)


if __name__ == "__main__":
    # Unwinding stops the children, which are in process groups of their own.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        main()
    except BenchError as error:
        sys.exit(f"error: {error}")
