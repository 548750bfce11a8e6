"""Writes the stored fixtures in tests/fixtures with this build. See docs/compatibility.md.

Run `cargo build` and `scripts/python` first, and use the tests' Python. `cluster` needs an OpenCL
device, and PoCL will do. It writes the present formats' fixtures beside the released ones, which
later releases must open as they are.
"""

import argparse
import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from fixtures import FIXTURES, ROOT, VERSION
from fixtures.cluster import cluster
from fixtures.jobs import job, rare, state

import croton as ct


def pickles() -> None:
    tensor = ct.Tensor.from_value([1.5, 2], dtype=ct.bfloat16)
    variable = ct.shared(ct.Tensor.from_value([[1, 2]]), name="w", broadcastable=[True, False])
    (FIXTURES / f"pickle-{VERSION}.pickle").write_bytes(pickle.dumps((tensor, variable)))


def protocol() -> None:
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT}/proto/protos"]
    out = f"--descriptor_set_out={FIXTURES}/protocol-{VERSION}.binpb"
    subprocess.run([*protoc, out, "croton/v1/cluster.proto"], check=True)


def check_no_fixture_names(*folders: str | Path) -> None:
    for file in filter(Path.is_file, FIXTURES.rglob("*")):
        for folder in folders:
            if os.fsencode(f"{folder}/") in file.read_bytes():
                raise SystemExit(f"error: {file} names this machine's folder {folder}")


if __name__ == "__main__":
    writers = {writer.__name__: writer for writer in (job, rare, state, protocol, cluster, pickles)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fixtures", nargs="+", choices=writers)
    for name in parser.parse_args().fixtures:
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            writer = writers[name]
            # A graph records where it was written, which must not name this machine's folders.
            writer.__code__ = writer.__code__.replace(co_filename=Path(__file__).name)
            writer()
            check_no_fixture_names(ROOT, scratch, Path.home())
