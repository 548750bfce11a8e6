"""Writes the stored fixtures in tests/fixtures with this build. See docs/compatibility.md.

Run `cargo build` and `scripts/python` first, and use the tests' Python. Only a format that has not
been released may be written again: later releases must open a released one as it is.
"""

import argparse
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FIXTURES = ROOT / "tests/fixtures"
CROTON = Path(os.environ.get("CROTON_BIN", ROOT / "target/debug/croton")).resolve()
SLOWLY = ["--linker=reference", "--threads=1"]

sys.path.insert(0, str(ROOT / "python"))
import croton as ct  # noqa: E402


def output(*arguments: str | Path) -> str:
    return subprocess.check_output([CROTON, *arguments], text=True)


@contextmanager
def running(*arguments: str | Path) -> Iterator["subprocess.Popen[str]"]:
    with subprocess.Popen([CROTON, *arguments], stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGINT)
            process.communicate()


def keep(state: Path, place: Path) -> None:
    shutil.rmtree(place, ignore_errors=True)
    shutil.copytree(state, place, ignore=shutil.ignore_patterns("cluster.json", "*.lock"))


def job() -> None:
    folder = FIXTURES / "job-1"
    result = json.loads(output("run", folder / "job.toml", "--out=out", "--json"))
    expected = {key: result[key] for key in ("steps", "accumulators")}
    expected["id"] = Path("out/.state/job").read_text().strip()
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    # A saved job holds full paths, and this one is right wherever the folder is the current one.
    with chdir(folder):
        ct.Job.load("job.toml", data_dir="/proc/self/cwd").save("job.croton")


def state() -> None:
    command = ["run", str(FIXTURES / "state-1/job.toml"), "--out=out", "--fresh", *SLOWLY]
    for _ in range(50):
        with running(*command, "--commit-interval=0.001") as run:
            lines = run.stderr or sys.stdin
            any(line.startswith("epoch 2/3  valid") for line in lines)
            time.sleep(0.01)
            run.send_signal(signal.SIGINT)
            last = lines.read()
        if any(f"committed at step {step};" in last for step in range(201, 300)):
            return keep(Path("out/.state"), FIXTURES / "state-1/out/.state")
    raise SystemExit("error: the job never stopped within its last training pass")


def cluster() -> None:
    os.environ["CROTON_CLUSTER"] = "state/cluster.json"
    x, w = ct.input("x", "float64", [None]), ct.shared(0.0, name="w")
    phase = ct.Phase({x: [*range(100)]}, batch=1, update={w: w + x.sum()})
    for name, epochs in ("done", 1), ("stopped", 50):
        ct.Job([phase], epochs=epochs).save(f"{name}.croton")

    with (
        running("coordinator", "--state=state", "--commit-interval=0.001"),
        running("worker", *SLOWLY),
    ):
        output("submit", "done.croton", "--wait")
        with ct.connect("state/cluster.json"):
            ct.function([x], [], accumulate={ct.accumulator("var", name="seen"): x})([1, 2, 6])
        output("set", "weights", "[[1.5, 2], [3, 4]]")
        stopped = output("submit", "stopped.croton").strip()
        while not (last := json.loads(output("status", "--json"))["jobs"][1])["steps"]:
            pass
        output("cancel", stopped)
        while last["status"] not in ("cancelled", "done"):
            last = json.loads(output("status", "--json"))["jobs"][1]
        assert last["status"] == "cancelled", "the job ended too soon; try again"
    keep(Path("state"), FIXTURES / "cluster-1")


def pickles() -> None:
    tensor = ct.Tensor.from_value([1.5, 2], dtype=ct.bfloat16)
    variable = ct.shared(ct.Tensor.from_value([[1, 2]]), name="w", broadcastable=[True, False])
    (FIXTURES / "pickle-1.pickle").write_bytes(pickle.dumps((tensor, variable)))


def protocol() -> None:
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT}/proto/protos"]
    out = f"--descriptor_set_out={FIXTURES}/protocol-1.binpb"
    subprocess.run([*protoc, out, "croton/v1/cluster.proto"], check=True)


def names() -> None:
    env = os.environ | {"CROTON_BIN": str(CROTON), "PYTHONPATH": str(ROOT / "python")}
    listed = subprocess.check_output([sys.executable, ROOT / "tests/python/names.py"], env=env)
    (FIXTURES / "names-1.txt").write_bytes(listed)


if __name__ == "__main__":
    writers = {own.__name__: own for own in (job, state, cluster, pickles, protocol, names)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fixtures", nargs="+", choices=writers)
    for name in parser.parse_args().fixtures:
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            writer = writers[name]
            # A graph records where it was written, which must not name this machine's folders.
            writer.__code__ = writer.__code__.replace(co_filename=Path(__file__).name)
            writer()
