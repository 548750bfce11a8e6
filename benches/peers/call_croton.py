"""A running mean in Croton: `in-process`, or on a `volatile` or `durable` standing cluster."""

import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import croton as ct

from .running_mean import measure


def standing_cluster(stack: ExitStack, *options: str) -> Path:
    def start(*arguments: str | Path) -> subprocess.Popen[bytes]:
        process = stack.enter_context(
            subprocess.Popen([sys.executable, "-m", "croton", *arguments])
        )
        stack.callback(process.kill)
        return process

    state = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    coordinator, file = start("coordinator", "--state", state, *options), state / "cluster.json"
    while coordinator.poll() is None and not file.exists():
        time.sleep(0.01)
    start("worker", "--cluster", file, "--threads", "1")
    return file


def main() -> None:
    with ExitStack() as stack:
        if (way := sys.argv[1]) != "in-process":
            options = ["--volatile"] if way == "volatile" else []
            stack.enter_context(ct.connect(standing_cluster(stack, *options)))
        pair = ct.input("pair", "float64", [2])
        measure(ct.function([pair], ct.example_wise_mean(pair)))


if __name__ == "__main__":
    main()
