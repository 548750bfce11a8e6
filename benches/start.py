"""The whole command: start two workers, take one tiny training step, and exit."""

import socket
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from safetensors.numpy import load_file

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

JOB = ROOT / "benches/start.toml"


def croton(settings: Settings, folder: Path) -> Finished:
    with tempfile.TemporaryDirectory() as out:
        places = ["--data-dir", folder, "--out", out]
        done = run_together([[settings.croton, "run", JOB, *places, "--workers=2", "--json"]])
        weights = load_file(Path(out) / "variables.safetensors")["w"]
    return Finished({"weights": weights}, done.peak_bytes, done.seconds)


def torchrun(folder: Path) -> Finished:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    meeting = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [*launcher, *meeting, "-m", "benches.peers.start_torch", folder]
    return run_together([command], {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"})


def run(settings: Settings) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder, rng = Path(scratch), np.random.default_rng(0)
        np.save(folder / "x.npy", rng.standard_normal((64, 4), np.float32))
        np.save(folder / "y.npy", rng.standard_normal(64, np.float32))
        contenders: dict[str, Callable[[], Finished]] = {
            "Croton": partial(croton, settings, folder),
            "Dask": partial(run_together, [peer("start_dask", folder)]),
            "torchrun": partial(torchrun, folder),
        }
        runs = take_turns(contenders, settings.rounds)
    ours, rows = runs["Croton"], []
    for name, repeats in runs.items():
        for one in repeats:
            if not np.allclose(one.report["weights"], ours[0].report["weights"], atol=1e-6):
                raise BenchError(f"{name} gave {one.report}, and Croton {ours[0].report}")
        seconds = median(one.seconds for one in repeats)
        speed_up = "" if repeats is ours else f"{seconds / median(one.seconds for one in ours):.0f}"
        peak = max(peak for one in repeats for peak in one.peak_bytes)
        rows.append([name, f"{seconds:.3f}", speed_up, f"{peak / 1e6:.0f}"])
    print(f"\nstart: median of {settings.rounds} rounds\n")
    print_table(["system", "seconds", "Croton's speed-up", "largest process, MB"], rows)
