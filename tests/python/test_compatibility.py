"""What users wrote for the first release, or stored with it. See docs/compatibility.md."""

import json
import pickle
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import grpc
import numpy as np
import pytest
from conftest import BINARY, eventually
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.message_factory import GetMessages

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/fixtures"
PROTO = "croton/v1/cluster.proto"
# What rare-1/x.npy holds.
X = np.arange(6).reshape(3, 2)
THIRDS = (X + 1 / 3).astype("float32")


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


@pytest.fixture(params=["toml", "croton"])
def run_rare(request, tmp_path, package, scope, monkeypatch):
    shutil.copytree(FIXTURES / "rare-1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CROTON_CACHE_DIR", str(tmp_path / "cache"))
    return lambda name: package.Session().run(package.Job.load(f"{name}.{request.param}"))


def rounded(x, bits):
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.round(fraction * 2**bits), exponent - bits)


def check_written(outcome, **expected):
    for name, values in expected.items():
        np.testing.assert_allclose(outcome.written(f"{name}.npy"), values, 1e-6, err_msg=name)


def test_every_kind_of_column_is_still_read(run_rare):
    outcome = run_rare("data")
    check_written(outcome, npy=X, npz=X + 10, idx=X + 20, mat=X + 30, safetensors=X + 40)
    check_written(outcome, parquet=[[1, 9, 9], [2, 3, 9], [4, 5, 9]])
    check_written(outcome, csv=[[30, 1], [4, 2], [200, 3]], text=[1, 2, 0])
    check_written(outcome, kind=[2, 1, 2], other=[0, 2])
    images = np.arange(36).reshape(2, 2, 3, 3)
    check_written(outcome, pixels=images[:, 0, ::2, ::2].reshape(2, 4) / 255)
    check_written(outcome, product=rounded(THIRDS, bits=11).sum(1)[:, None])


@pytest.fixture(scope="module")
def blend(package):
    @package.custom_op(row_wise=["x"])
    def blend(x, *, nothing, flag, count, scale, word, items):
        assert repr((nothing, flag, count, word, items)) == "(None, True, -3, 'four', (1, (2.5,)))"
        return x * scale


@pytest.mark.usefixtures("blend")
def test_the_rarer_ops_and_dtypes_still_run(run_rare):
    outcome, coarse = run_rare("ops"), rounded(THIRDS, bits=8)
    product = rounded(coarse.sum(1)[:, None], bits=8)
    check_written(outcome, blended=THIRDS / 4, bfloat16=coarse, product=product)
    casts = {"int8": X * 50, "int16": X * 10000, "uint16": X * 20000, "float16": THIRDS}
    for dtype, values in (casts | {"complex64": X, "complex128": X}).items():
        written = outcome.written(f"{dtype}.npy")
        np.testing.assert_array_equal(written, values.astype(dtype), strict=True)
    curvature = [0, 2 * np.sum(THIRDS[:, 1] ** 2)]
    np.testing.assert_allclose(outcome.accumulators["all.curvature"], curvature, 1e-5)


class Standing:
    """A coordinator on a copy of `cluster-1`, at first with no worker."""

    def __init__(self, croton, stack):
        self.croton, self.stack, self.file = croton, stack, croton.folder / "state/cluster.json"
        shutil.copytree(FIXTURES / "cluster-1", self.file.parent)
        self.start("coordinator", "--state=state")
        eventually(self.file.exists)

    def start(self, *arguments):
        process = subprocess.Popen([BINARY, *arguments], cwd=self.croton.folder)
        self.stack.enter_context(process)
        self.stack.callback(process.kill)

    def add_workers(self):
        # One of the stored jobs has two stages.
        for _ in range(2):
            self.start("worker", "--threads=1")

    def job(self, name):
        return next(job for job in self.croton.report("status")["jobs"] if job["name"] == name)

    def messages(self, name):
        logs = self.croton.report("logs", self.job(name)["id"])
        return "\n".join(message["text"] for message in logs["messages"])

    def finish(self, name, variable="w"):
        """Gives the job's steps, and the variable's last value."""
        id, report = self.job(name)["id"], self.croton.report
        return report("fetch", id, "--wait")["steps"], report("get", variable, "--job", id)["value"]


@pytest.fixture
def standing(croton, monkeypatch):
    monkeypatch.setenv("CROTON_CLUSTER", str(croton.folder / "state/cluster.json"))
    with ExitStack() as stack:
        yield Standing(croton, stack)


def test_a_clusters_jobs_still_go_on(standing, croton):
    # Which of the waiting jobs has the turn depends on timing.
    found = {job["name"]: job["status"] for job in croton.report("status")["jobs"]}
    assert [(name, status.replace("running", "queued")) for name, status in found.items()] == [
        ("gpu", "cancelled"),
        ("done", "done"),
        ("failed", "failed"),
        ("stopped", "cancelled"),
        ("waiting", "queued"),
        ("staged", "queued"),
        ("program", "queued"),
    ]
    assert "index 1 is out of range" in standing.job("failed")["error"]
    assert 0 < standing.job("stopped")["steps"] < 5000

    standing.add_workers()
    croton.report("resume", standing.job("stopped")["id"])
    # Their data is nowhere but in the folder's uploads.
    for name, epochs in ("done", 1), ("waiting", 2), ("staged", 3), ("stopped", 50):
        assert standing.finish(name) == (epochs * 100, epochs * 4950)
    assert "in 2 stages" in standing.messages("staged")

    croton.report("resume", standing.job("failed")["id"])
    eventually(lambda: standing.job("failed")["status"] == "failed")
    assert "index 1 is out of range" in standing.job("failed")["error"]


def test_a_clusters_gpu_job_goes_on_on_any_device(standing, croton):
    for name in "waiting", "staged", "program":
        croton.report("cancel", standing.job(name)["id"])
    stopped = standing.job("gpu")
    standing.add_workers()
    croton.report("resume", stopped["id"])
    eventually(lambda: standing.job("gpu")["steps"] > stopped["steps"] + 200)


@pytest.mark.parametrize("is_named", [False, True])
def test_a_run_on_a_gpu_still_resumes(croton, is_named):
    shutil.copytree(FIXTURES / "gpu-run-1", croton.folder, dirs_exist_ok=True)
    [folder] = (croton.folder / "runs").iterdir()
    run = croton.command("run", "job.toml", "--json", *[f"--out={folder}"] * is_named)
    assert "resuming from step" in run.stderr
    assert "epoch 3/" not in run.stderr
    resumed = json.loads(run.stdout)
    assert list((croton.folder / "runs").iterdir()) == [folder]
    assert [own["device"] for own in resumed["workers"]] == ["cpu"]
    assert croton.report("run", "job.toml", f"--out={folder}")["digest"] == resumed["digest"]
    fresh = croton.report("run", "job.toml", "--out=fresh")
    assert resumed["steps"] == fresh["steps"]
    assert resumed["accumulators"] == pytest.approx(fresh["accumulators"], rel=1e-5)


def test_a_dead_programs_job_still_owns_its_variable(standing, croton, package):
    with package.connect(standing.file), pytest.raises(package.ConflictError):
        package.shared(0.0, name="owned").set_value(2.0)
    standing.add_workers()
    assert standing.finish("program", "owned") == (2, 6)
    assert croton.report("get", "owned")["value"] == 1
    croton.report("remove", standing.job("program")["id"])
    croton.report("set", "owned", "2.0")


def test_a_clusters_variables_and_accumulators_still_work(standing, croton, package):
    standing.add_workers()
    assert croton.report("get", "weights")["value"] == [[1.5, 2], [3, 4]]
    with package.connect(standing.file):
        x = package.input("x", "float64", [None])
        label = x.astype("int64") % 2
        seen = package.accumulator("var", name="seen")
        spread = package.accumulator("std", name="spread", ddof=1, skip_nan=True)
        bins = package.accumulator("histogram", name="bins", bins=2, low=0, high=8)
        pairs = package.accumulator("confusion", name="pairs", classes=2)
        fed = {seen: x, spread: x, bins: x, pairs: (label, label)}
        package.function([x], [], accumulate=fed)([7])
        assert (seen.count, seen.get_value()) == (4, np.var([1, 2, 6, 7]))
        np.testing.assert_allclose(spread.get_value(), np.std([1, 2, 6, 7], ddof=1))
        assert (bins.get_value().tolist(), pairs.get_value().tolist()) == ([2, 2], [[2, 0], [0, 2]])


def test_a_registered_function_still_runs_and_a_repeated_call_applies_once(standing, croton):
    standing.add_workers()
    released = FileDescriptorSet.FromString((FIXTURES / "protocol-1.binpb").read_bytes())
    v1, found = GetMessages(released.file), json.loads(standing.file.read_text())
    function = json.loads((FIXTURES / "cluster-1.json").read_text())["function"]
    token = [("authorization", f"Bearer {found['token']}")]
    with grpc.insecure_channel(found["address"], [("grpc.enable_http_proxy", 0)]) as channel:
        send = channel.unary_stream("/croton.v1.Cluster/Call")

        def call(sequence):
            x = {"dtype": "float64", "shape": [2], "values": [1, 2]}
            fields = {"function": function, "client_id": "me", "sequence": sequence}
            request = v1["croton.v1.CallRequest"](arguments=[x], **fields).SerializeToString()
            (reply,) = send(request, metadata=token, timeout=120)
            return v1["croton.v1.CallResponse"].FromString(reply).output.values[0]

        assert [call(1), call(2)] == [13, 16]
    assert croton.report("get", "total")["value"] == 16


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
            yield from (
                f"{scope}.{enum.name}.{value.name} = {value.number}" for value in enum.value
            )
        for message in messages:
            name = f"{scope}.{message.name}"
            yield name
            for field in message.field:
                is_chosen = field.HasField("oneof_index")
                oneof = message.oneof_decl[field.oneof_index].name if is_chosen else None
                shape = field.label, field.type, field.type_name, field.json_name, oneof
                yield f"{name}.{field.name} = {field.number}: {shape}"
            yield from within(name, message.nested_type, message.enum_type)

    for file in FileDescriptorSet.FromString(descriptors).file:
        yield from within(file.package, file.message_type, file.enum_type)
        for service in file.service:
            for method in service.method:
                shape = (
                    method.client_streaming,
                    method.input_type,
                    method.server_streaming,
                    method.output_type,
                )
                yield f"{file.package}.{service.name}/{method.name}: {shape}"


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
