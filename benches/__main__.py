"""Times Croton beside its peers, on the same cores, taking turns."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from . import call, clients, faults, hardware, mlp, moments, stages
from .harness import ROOT, BenchError, Settings, find_fashion_mnist

WORKLOADS: dict[str, Callable[[Settings], None]] = {
    "mlp": mlp.run,
    "moments": moments.run,
    "scaling": moments.scaling,
    "csv": moments.csv,
    "call": call.run,
    "tiny": call.in_process,
    "loop": call.loop,
    "faults": faults.costs,
    "kills": faults.kills,
    "growth": faults.growth,
    "clients": clients.run,
    "stages": stages.speed,
    "large": stages.memory,
}
CORES = 2


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benches/run", description=__doc__)
    known = ", ".join(WORKLOADS)
    parser.add_argument("workloads", nargs="*", help=f"any of: {known} (default: all)")
    parser.add_argument("--rounds", type=positive, default=3, help="runs of each (default: 3)")
    parser.add_argument("--epochs", type=positive, default=2, help="in each run (default: 2)")
    parser.add_argument(
        "--data-dir",
        type=Path,
        default="/usr/share/datasets/fashion-mnist",
        help="Fashion-MNIST's folder (default: %(default)s)",
    )
    arguments = parser.parse_args()
    for name in set(arguments.workloads) - WORKLOADS.keys():
        parser.error(f"there is no workload `{name}`; choose from: {known}")
    return arguments


def find_or_build_croton() -> Path:
    if given := os.environ.get("CROTON_BIN"):
        if not Path(given).is_file():
            raise BenchError(f"CROTON_BIN is {given}, which is no file; unset it to build one")
        return Path(given).resolve()
    command = "cargo build --release --bin croton --message-format json-render-diagnostics"
    build = subprocess.run(command.split(), cwd=ROOT, stdout=subprocess.PIPE, text=True)
    if build.returncode != 0:
        raise BenchError("the release build failed")
    products = [json.loads(line).get("executable") for line in build.stdout.splitlines()]
    return Path(next(filter(None, products)))


def main() -> None:
    arguments = parse_arguments()
    data_dir = find_fashion_mnist(arguments.data_dir)
    settings = Settings(find_or_build_croton(), data_dir, arguments.rounds, arguments.epochs)
    cores = hardware.pin_to_cores(CORES)
    print(f"{hardware.describe(cores)}\nCroton is {settings.croton}", flush=True)
    for name in arguments.workloads or WORKLOADS:
        WORKLOADS[name](settings)


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
