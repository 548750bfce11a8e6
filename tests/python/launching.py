"""What the tests of the launchers share: a job, and the digest that `croton run` gives it."""

import functools
import json
import os
import re
import shutil
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest
from conftest import Croton, eventually, skip
from machines import Network, need_namespaces

JOB = """
# Text for a manifest to mangle: "yes" \\ $(HOME) $$ é \u0085 \u2028 ---
epochs = 1
graph = "loss = mean(cross_entropy(linear(relu(linear(x, 256, name='a')), 4, name='b'), y))"
data.train = { x = "x.npy", y = "y.npy" }
[[phase]]
data = "train"
batch = 256
shuffle = true
minimize = "loss"
optimizer = { kind = "adam" }
"""
AWKWARD = '-it\'s "a" $(false) $$ %j \\ #1!'
JOB_FILE, DATA_DIR, OUT = (f"{AWKWARD}{end}" for end in (".toml", " data", " out"))
# Epochs. A job that is to be disturbed runs on slow kernels until then, which give the same bits.
# So it cannot end too soon on a fast machine, and the rest of it is quick on a slow one.
LONG, SHORT = 200, 3
SLOWLY = "--linker=reference"
# With few kernels, since OpenCL on the processor is slow to compile them.
GPU_JOB = """
data.all = { x = "x.npy" }
phase = [{ data = "all", accumulate = { top = "max(x)" } }]
"""
ENVIRONMENT = {"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin", "HOME": "/mnt"}


def write_data(folder):
    rng = np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "x.npy", rng.normal(size=(1024, 128)).astype("float32"))
    np.save(folder / "y.npy", rng.integers(4, size=1024))


def write_job(folder):
    write_data(folder / DATA_DIR)
    (folder / JOB_FILE).write_text(JOB)


def job_arguments(epochs, heartbeat_timeout=100):
    """They end the command line. The job waits as long as that timeout for a late worker."""
    options = [f"--set=epochs={epochs}", f"--data-dir={DATA_DIR}", "--commit-interval=0.05"]
    return [*options, f"--heartbeat-timeout={heartbeat_timeout}", "--", JOB_FILE]


@functools.cache
def digest_of_run(epochs):
    with tempfile.TemporaryDirectory() as folder:
        write_job(Path(folder))
        ran = Croton(Path(folder)).command("run", "--threads=1", "--json", *job_arguments(epochs))
    assert ran.returncode == 0, ran.stderr
    return json.loads(ran.stdout)["digest"]


def write_gpu_job(folder):
    """Gives the result that it must have."""
    devices = Croton(folder).report("devices")["devices"]
    if not any(device["name"] == "opencl:0" and device["usable"] for device in devices):
        skip("launchers on GPUs", "an OpenCL device, such as Debian's pocl-opencl-icd")
    write_data(folder / DATA_DIR)
    (folder / JOB_FILE).write_text(GPU_JOB)
    return {"all.top": pytest.approx(np.load(folder / DATA_DIR / "x.npy").max())}


@contextmanager
def network_for(tier, programs, source, folder):
    if not all(shutil.which(program, path=ENVIRONMENT["PATH"]) for program in programs):
        skip(tier, f"{', '.join(programs)}, from {source}")
    need_namespaces(tier, as_root=True)
    with ExitStack() as stack:
        yield Network(folder, stack, as_root=True)


class Log:
    def __init__(self, path):
        self.path = path

    @property
    def text(self):
        return self.path.read_text() if self.path.exists() else ""

    def wait_for(self, words, times=1):
        try:
            eventually(lambda: self.text.count(words) >= times)
        except AssertionError:
            raise AssertionError(f"{words!r} is not in:\n{self.text[-4000:]}") from None

    def last_epoch(self):
        return max(map(int, re.findall(r"epoch (\d+)/", self.text)), default=0)

    def wait_for_progress(self):
        self.wait_for("epoch ", self.text.count("epoch ") + 2)


def assert_cut_in_two(result):
    """Workers that share a model without stages hold about as much as each other."""
    small, large = sorted(worker["variable_bytes"] for worker in result["workers"])
    assert 4 * small < large


def forget_the_port(cluster_file):
    """So the next coordinator takes another, as it does when its last one is in use."""
    cluster = json.loads(cluster_file.read_text())
    cluster["address"] = cluster["address"].rsplit(":", 1)[0] + ":0"
    cluster_file.write_text(json.dumps(cluster))


def secrets_of(cluster_file):
    cluster = json.loads(cluster_file)
    return [cluster["token"], cluster["key"].splitlines()[1]]


def assert_no_process_shows(secrets, machines):
    for machine in machines:
        for id, arguments in machine.processes().items():
            try:
                environment = os.fsdecode(Path(f"/proc/{id}/environ").read_bytes())
            except OSError:
                environment = ""
            shown = " ".join(arguments) + environment
            assert not re.search("|".join(map(re.escape, secrets)), shown), arguments[0]
