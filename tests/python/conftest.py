"""Runs jobs through the real binary, which CROTON_BIN names."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

DEBUG_BUILD = Path(__file__).parents[2] / "target/debug/croton"
BINARY = Path(os.environ.get("CROTON_BIN", DEBUG_BUILD)).resolve()


@dataclass
class Outcome:
    result: dict
    out: Path

    @property
    def variables(self):
        return load_file(self.out / "variables.safetensors")

    @property
    def accumulators(self):
        return load_file(self.out / "accumulators.safetensors")


@dataclass
class Croton:
    folder: Path

    def save(self, **arrays):
        for name, array in arrays.items():
            np.save(self.folder / f"{name}.npy", array)

    def run(self, job, workers=2):
        process = self._start(job, workers)
        assert process.returncode == 0, process.stderr
        result = json.loads(process.stdout)
        assert result["status"] == "done"
        return Outcome(result, self.folder / "out")

    def refusal(self, job):
        process = self._start(job, workers=1)
        assert process.returncode == 2, process.stderr
        return process.stderr

    def _start(self, job, workers):
        (self.folder / "job.toml").write_text(job)
        options = ["--workers", str(workers), "--threads", "1", "--out", "out", "--json"]
        return self.command("run", "job.toml", *options)

    def report(self, *arguments):
        process = self.command(*arguments, "--json")
        assert process.returncode == 0, process.stderr
        return json.loads(process.stdout)

    def command(self, *arguments):
        return subprocess.run(
            [BINARY, *arguments],
            cwd=self.folder,
            env=os.environ | {"CROTON_CACHE_DIR": str(self.folder / "cache")},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )


@pytest.fixture
def croton(tmp_path):
    assert BINARY.is_file(), f"there is no {BINARY}; run `cargo build`, or set CROTON_BIN"
    return Croton(tmp_path)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
