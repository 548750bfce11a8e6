"""What users wrote for the first release, or stored with it. See docs/compatibility.md."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import BINARY, eventually
from google.protobuf.descriptor_pb2 import FileDescriptorSet

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/fixtures"
PROTO = "croton/v1/cluster.proto"


@pytest.mark.parametrize("job", ["job.toml", "job.croton"])
def test_a_job_still_runs(croton, job):
    shutil.copytree(FIXTURES / "job-1", croton.folder, dirs_exist_ok=True)
    expected = json.loads((croton.folder / "expected.json").read_text())
    result = croton.report("run", job, "--workers=2", "--out=out")
    assert result["steps"] == expected["steps"]
    assert result["accumulators"].keys() == expected["accumulators"].keys()
    for name, value in expected["accumulators"].items():
        # Another release may round differently.
        np.testing.assert_allclose(result["accumulators"][name], value, 1e-4, err_msg=name)
    if job == "job.toml":
        assert (croton.folder / "out/.state/job").read_text().strip() == expected["id"]


def test_a_standing_clusters_folder_still_opens(croton, package, monkeypatch):
    shutil.copytree(FIXTURES / "cluster-1", croton.folder / "state")
    monkeypatch.setenv("CROTON_CLUSTER", str(croton.folder / "state/cluster.json"))
    processes = [subprocess.Popen([BINARY, "coordinator", "--state=state"], cwd=croton.folder)]
    try:
        eventually((croton.folder / "state/cluster.json").exists)
        processes.append(subprocess.Popen([BINARY, "worker", "--threads=1"], cwd=croton.folder))
        done, stopped = croton.report("status")["jobs"]
        assert (done["status"], stopped["status"]) == ("done", "cancelled")
        assert 0 < stopped["steps"] < 5000
        croton.report("resume", stopped["id"])
        for job, epochs in (done, 1), (stopped, 50):
            assert croton.report("fetch", job["id"], "--wait")["steps"] == epochs * 100
            assert croton.report("get", "w", "--job", job["id"])["value"] == epochs * 4950

        assert croton.report("get", "weights")["value"] == [[1.5, 2], [3, 4]]
        with package.connect(croton.folder / "state/cluster.json"):
            x, seen = package.input("x", "float64", [None]), package.accumulator("var", name="seen")
            package.function([x], [], accumulate={seen: x})([7])
            assert (seen.count, seen.get_value()) == (4, np.var([1, 2, 6, 7]))
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_pickles_still_load(package):
    tensor, variable = pickle.loads((FIXTURES / "pickle-1.pickle").read_bytes())
    assert (tensor.dtype, tensor.tolist()) == (package.bfloat16, [1.5, 2])
    assert (variable.name, variable.get_value().tolist()) == ("w", [[1, 2]])
    assert variable.broadcastable == (True, False)


def test_a_python_program_still_runs(python):
    python.finish(python.start(FIXTURES / "program-1.py"))


def promises(descriptors):
    """All that a client's stubs depend on, in the binary encoding or in JSON."""

    def within(scope, messages, enums):
        for enum in enums:
            yield from (f"{scope}.{enum.name}.{own.name} = {own.number}" for own in enum.value)
        for message in messages:
            name = f"{scope}.{message.name}"
            yield name
            for own in message.field:
                is_chosen = own.HasField("oneof_index")
                oneof = message.oneof_decl[own.oneof_index].name if is_chosen else None
                shape = own.label, own.type, own.type_name, own.json_name, oneof
                yield f"{name}.{own.name} = {own.number}: {shape}"
            yield from within(name, message.nested_type, message.enum_type)

    for file in FileDescriptorSet.FromString(descriptors).file:
        yield from within(file.package, file.message_type, file.enum_type)
        for service in file.service:
            for own in service.method:
                shape = own.client_streaming, own.input_type, own.server_streaming, own.output_type
                yield f"{file.package}.{service.name}/{own.name}: {shape}"


@pytest.fixture
def broken_by(tmp_path):
    def broken_by(old="", new=""):
        text = (ROOT / "proto/protos" / PROTO).read_text()
        assert old in text
        (tmp_path / PROTO).parent.mkdir(parents=True)
        (tmp_path / PROTO).write_text(text.replace(old, new, 1))
        protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "--descriptor_set_out=now"]
        subprocess.run([*protoc, PROTO], cwd=tmp_path, check=True)
        released = set(promises((FIXTURES / "protocol-1.binpb").read_bytes()))
        return sorted(released - set(promises((tmp_path / "now").read_bytes())))

    return broken_by


def test_the_protocol_has_only_been_added_to(broken_by):
    assert broken_by() == []


@pytest.mark.parametrize(
    ("old", "new", "lost"),
    [
        ("bool busy = 3;", "", "Worker.busy"),
        ("bool busy = 3;", "bool busy = 300;", "Worker.busy"),
        ("bool busy = 3;", "bool working = 3;", "Worker.busy"),
        ("bool busy = 3;", "int32 busy = 3;", "Worker.busy"),
        ("bool busy = 3;", "repeated bool busy = 3;", "Worker.busy"),
        ("bool busy = 3;", "oneof state { bool busy = 3; }", "Worker.busy"),
        ("optional uint32 ddof", "uint32 ddof", "CreateAccumulatorRequest.ddof"),
        ("map<string, string> files", "map<string, bytes> files", "FilesEntry.value"),
        ("STATE_DONE = 5", "STATE_DONE = 500", "State.STATE_DONE"),
        ("rpc Cancel(", "rpc Stop(", "Cluster/Cancel"),
        ("returns (stream GetResponse)", "returns (GetResponse)", "Cluster/Get:"),
        ("bool busy = 3;", "bool busy = 3; string rack = 300;", None),
        ("STATE_DONE = 5;", "STATE_DONE = 5; STATE_PAUSED = 500;", None),
        ("rpc Cancel(", "rpc Stop(JobRequest) returns (Job); rpc Cancel(", None),
    ],
)
def test_that_check_tells_a_change_from_an_addition(broken_by, old, new, lost):
    assert [lost in promise for promise in broken_by(old, new)] == ([True] if lost else [])
