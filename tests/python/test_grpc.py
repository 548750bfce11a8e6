"""The public service, through grpcio's own stubs with their default limits."""

import importlib
import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

import grpc
import numpy as np
import pytest
from conftest import BINARY, eventually
from safetensors.numpy import load, load_file

ROOT = Path(__file__).parents[2]
JOB = """
epochs = 3
graph = "loss = mean((linear(x, 1, name='fc')[:, 0] - y) ** 2)"
data.train = { x = "x.npy", y = "y.npy" }
[[phase]]
data = "train"
batch = 64
shuffle = true
minimize = "loss"
optimizer = { kind = "adam", lr = 0.01 }
accumulate = { loss = "mean(loss)" }
"""
WEIGHTS = "variables.safetensors"
Code = grpc.StatusCode


@pytest.fixture(scope="module")
def stubs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stubs")
    outputs = [f"--python_out={folder}", f"--grpc_python_out={folder}"]
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I", ROOT / "proto/protos/croton/v1"]
    subprocess.run([*protoc, *outputs, "cluster.proto"], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield folder


@pytest.fixture
def v1(stubs):
    return importlib.import_module("cluster_pb2")


class Client:
    def __init__(self, file, *options):
        self.file = file
        self.cluster = json.loads(file.read_text())
        self.token = [("authorization", f"Bearer {self.cluster['token']}")]
        self.channel = grpc.insecure_channel(
            self.cluster["address"], [("grpc.enable_http_proxy", 0), *options]
        )
        self.stub = importlib.import_module("cluster_pb2_grpc").ClusterStub(self.channel)

    def __getattr__(self, method):
        return lambda request: getattr(self.stub, method)(request, metadata=self.token, timeout=120)


@pytest.fixture
def start(stubs, croton, rng):
    folder = croton.folder
    croton.save(x=rng.normal(size=(1024, 300)).astype("f4"), y=rng.normal(size=1024).astype("f4"))
    (folder / "job.toml").write_text(JOB)
    (folder / "root").mkdir()
    env = os.environ | {"CROTON_CACHE_DIR": str(folder / "cache")}

    with ExitStack() as stack:

        def spawn(*arguments):
            process = subprocess.Popen([BINARY, *arguments], cwd=folder, env=env)
            stack.enter_context(process)
            stack.callback(process.kill)

        def start(*options):
            file = folder / "state/cluster.json"
            timing = ["--commit-interval", "0.03"]
            spawn("coordinator", "--state", "state", "--data-root", "root", *timing, *options)
            eventually(file.exists)
            for _ in range(2):
                spawn("worker", "--cluster", file, "--threads", "1")
            client = Client(file)
            stack.enter_context(client.channel)
            return client

        yield start


@pytest.fixture
def client(start):
    return start()


@pytest.fixture
def bystander(client, v1):
    """An endless job, which must still be advancing when the test ends."""
    text = 'graph = "w = shared(0.0)"\ndata.d.x = "x.npy"\n'
    text += 'phase = [{ data = "d", batch = 512, update = { w = "w + 1" } }]'
    files = {"x.npy": upload(client, v1, client.file.parents[1] / "x.npy")}
    job = client.Submit(v1.SubmitRequest(text=text, files=files, set=["epochs=1000000000"]))
    yield job

    def steps():
        jobs = client.GetStatus(v1.GetStatusRequest()).jobs
        return next(listed.steps for listed in jobs if listed.id == job.id)

    before = steps()
    eventually(lambda: steps() > before)


@contextmanager
def fails(code, words="", reason=None):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code() == code, caught.value
    assert words in caught.value.details()
    if reason:
        assert reason.encode() in dict(caught.value.trailing_metadata())["grpc-status-details-bin"]


def chunks(data):
    return (data[at : at + 2**20] for at in range(0, len(data), 2**20))


def upload(client, v1, path):
    return client.Upload(v1.UploadRequest(data=data) for data in chunks(path.read_bytes())).id


def tensor(v1, array):
    yield v1.Tensor(dtype=str(array.dtype), shape=array.shape)
    yield from (v1.Tensor(data=data) for data in chunks(array.tobytes()))


def array(pieces):
    first, *_ = pieces = list(pieces)
    return np.frombuffer(b"".join(piece.data for piece in pieces), first.dtype).reshape(first.shape)


def variable(v1, name, value, **fields):
    return (v1.VariableRequest(name=name, value=piece, **fields) for piece in tensor(v1, value))


def get(client, v1, name, job=""):
    return array(reply.value for reply in client.Get(v1.GetRequest(name=name, job=job)))


@pytest.mark.parametrize("options", [[], ["--tls"]])
def test_the_example_client_gets_the_weights_that_run_gives(start, stubs, croton, options):
    command = [ROOT / "examples/grpc_client.py", start(*options).file, "job.toml", "x.npy", "y.npy"]
    printed = subprocess.check_output(
        [sys.executable, *command],
        cwd=croton.folder,
        env=os.environ | {"PYTHONPATH": str(stubs)},
        text=True,
        timeout=300,
    )
    expected = croton.run(JOB)
    assert (
        f"epoch 3, train: {{'loss': [{expected.result['accumulators']['train.loss']}"[:-4]
        in printed
    )
    np.testing.assert_equal(load_file(croton.folder / WEIGHTS), expected.variables)


def test_a_million_values_pass_as_input_variable_and_output(client, v1, rng):
    w, x = rng.normal(size=(2, 1_048_577)).astype("float32")
    client.CreateVariable(variable(v1, "w", w))
    function = v1.Function(
        inputs=[{"name": "x", "dtype": "float32", "shape": [-1]}],
        outputs=["w * x"],
        updates=[{"variable": "w", "value": "w + x"}],
    )
    id = client.RegisterFunction(function).id
    replies = client.Call(v1.CallRequest(function=id, arguments=[piece]) for piece in tensor(v1, x))
    np.testing.assert_array_equal(array(reply.output for reply in replies), w * x)
    np.testing.assert_array_equal(get(client, v1, "w"), w + x)


def test_a_million_values_pass_as_a_constant(client, v1, croton, rng):
    c = rng.normal(size=1_048_577).astype("float32")
    croton.save(c=c)
    text = """graph = "c = load('c.npy')\\nw = shared(zeros([1048577]))"\ndata.d.y = "y.npy"\n"""
    text += 'phase = [{ data = "d", batch = 1024, update = { w = "w + c" } }]'
    files = {name: upload(client, v1, croton.folder / name) for name in ("c.npy", "y.npy")}
    job = client.Submit(v1.SubmitRequest(text=text, files=files))
    list(client.Watch(v1.JobRequest(id=job.id)))
    file = b"".join(
        piece.data for piece in client.Fetch(v1.FetchRequest(id=job.id, files=[WEIGHTS]))
    )
    np.testing.assert_array_equal(load(file)["w"], c)


def test_a_repeated_call_applies_once_and_a_stale_set_fails(client, v1):
    created = client.CreateVariable(variable(v1, "n", np.array(5)))
    client.CreateAccumulator(v1.CreateAccumulatorRequest(name="seen", kind="mean"))
    function = v1.Function(
        inputs=[{"name": "x", "dtype": "float64", "shape": [-1]}],
        outputs=["n"],
        updates=[{"variable": "n", "value": "n + 1"}],
        feeds=[{"accumulator": "seen", "values": ["x"]}],
    )
    id = client.RegisterFunction(function).id

    def call(sequence, *values):
        x = v1.Tensor(dtype="float64", shape=[len(values)], values=values)
        request = v1.CallRequest(function=id, arguments=[x], client_id="me", sequence=sequence)
        return array(reply.output for reply in client.Call(iter([request])))

    assert [call(1, 1, 2), call(1, 1, 2), call(2, 6)] == [5, 5, 6]
    assert (get(client, v1, "n"), get(client, v1, "seen")) == (7, 3)
    with fails(Code.ABORTED, "version", "CONFLICT"):
        client.SetVariable(variable(v1, "n", np.array(0), if_version=created.version))
    client.SetVariable(variable(v1, "n", np.array(0), if_version=created.version + 2))
    client.ResetAccumulator(v1.ResetAccumulatorRequest(name="seen"))
    assert (call(3, 10), get(client, v1, "seen")) == (0, 10)


def test_only_health_answers_without_the_token(client, v1, bystander):
    reflection = client.channel.stream_stream(
        "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"
    )
    list_services = b"\x3a\x00"
    for metadata in [], [("authorization", "Bearer wrong")]:
        with fails(Code.UNAUTHENTICATED, "token"):
            client.stub.Cancel(v1.JobRequest(id=bystander.id), metadata=metadata)
        with fails(Code.UNAUTHENTICATED, "token"):
            list(reflection(iter([list_services]), metadata=metadata))
    assert b"croton.v1.Cluster" in next(reflection(iter([list_services]), metadata=client.token))
    serving = b"\x08\x01"
    health = client.channel.unary_unary("/grpc.health.v1.Health/Check")
    assert health(b"") == health(b"\x0a\x11croton.v1.Cluster") == serving
    with fails(Code.NOT_FOUND):
        health(b"\x0a\x11croton.v9.Cluster")


def pages(client, v1, size):
    page = client.GetStatus(v1.GetStatusRequest(page_size=size))
    yield page
    while token := page.next_page_token:
        yield (page := client.GetStatus(v1.GetStatusRequest(page_size=size, page_token=token)))


def test_pages_of_the_status_hold_everything_once_while_it_changes(client, v1):
    eventually(lambda: len(client.GetStatus(v1.GetStatusRequest()).workers) == 2)
    names = [f"v{number}" for number in range(7)]
    for name in names:
        client.CreateVariable(variable(v1, name, np.array(0)))
    seen, sizes = [], []
    for page in pages(client, v1, 3):
        seen += [shared.name for shared in page.shared]
        sizes.append(len(page.workers) + len(page.shared))
        client.CreateVariable(variable(v1, f"a{len(sizes)}", np.array(0)))
    assert (seen, sizes) == (names, [3, 3, 3])
    with fails(Code.INVALID_ARGUMENT, "page_token"):
        client.GetStatus(v1.GetStatusRequest(page_size=3, page_token="second"))


def test_a_status_over_the_default_limit_comes_in_pages_or_whole(client, v1, croton):
    files = {"y.npy": upload(client, v1, croton.folder / "y.npy")}
    text = 'data.d.y = "y.npy"\nphase = [{ data = "d", accumulate = { top = "max(y)" } }]'
    request = {"text": text, "files": files, "name": "n" * 400_000}
    ids = [client.Submit(v1.SubmitRequest(**request, set=[f"seed={n}"])).id for n in range(11)]
    assert [job.id for page in pages(client, v1, 1000) for job in page.jobs] == ids

    with fails(Code.RESOURCE_EXHAUSTED, "larger than max"):
        client.GetStatus(v1.GetStatusRequest())
    unlimited = Client(client.file, ("grpc.max_receive_message_length", -1))
    with unlimited.channel:
        whole = unlimited.GetStatus(v1.GetStatusRequest())
    assert ([job.id for job in whole.jobs], whole.next_page_token) == (ids, "")


def test_bad_requests_get_their_status(client, v1, croton, bystander):
    with fails(Code.UNIMPLEMENTED, "upgrade"):
        client.Hello(v1.HelloRequest(revision=99))
    with fails(Code.INVALID_ARGUMENT, "job:1"):
        client.Submit(v1.SubmitRequest(text="graph = ("))
    with fails(Code.INVALID_ARGUMENT):
        client.Submit(v1.SubmitRequest(saved_job=upload(client, v1, croton.folder / "y.npy")))
    with fails(Code.INVALID_ARGUMENT, "nowhere"):
        client.RegisterFunction(v1.Function(outputs=["nowhere + 1"]))
    for shape, size in ([3], 11), ([3], 13), ([2**40, 2**40], 4):
        value = v1.Tensor(dtype="float32", shape=shape, data=bytes(size))
        with fails(Code.INVALID_ARGUMENT if len(shape) == 1 else Code.RESOURCE_EXHAUSTED):
            client.CreateVariable(iter([v1.VariableRequest(name="v", value=value)]))
    with fails(Code.NOT_FOUND, "`v`", "NOT_FOUND"):
        get(client, v1, "v")
    files = {f"{name}.npy": upload(client, v1, croton.folder / f"{name}.npy") for name in "xy"}
    with fails(Code.UNIMPLEMENTED, "croton worker --device cuda"):
        client.Submit(v1.SubmitRequest(text=JOB, files=files, device="cuda"))
    with fails(Code.NOT_FOUND, "no job"):
        client.Cancel(v1.JobRequest(id="none"))


def test_a_job_reads_only_under_the_roots(client, v1, croton):
    root = croton.folder / "root"
    (croton.folder / "y.npy").rename(root / "y.npy")
    (root / "link.npy").symlink_to("../x.npy")
    for path in "../x.npy", "link.npy", croton.folder / "x.npy", "../*.npy", "../missing.npy":
        request = v1.SubmitRequest(text=JOB.replace("x.npy", str(path)), data_dir=str(root))
        with fails(Code.FAILED_PRECONDITION, "--data-root"):
            client.Submit(request)
    with fails(Code.INVALID_ARGUMENT, "relative paths"):
        client.Submit(v1.SubmitRequest(text=JOB, files={"../x.npy": "0"}))

    (croton.folder / "x.npy").rename(root / "x.npy")
    job = client.Submit(v1.SubmitRequest(text=JOB, data_dir=str(root)))
    assert list(client.Watch(v1.JobRequest(id=job.id)))[-1].job.state == v1.Job.STATE_DONE
    assert get(client, v1, "fc.weight", job.id).shape == (1, 300)


def test_models_and_shards_are_read_only_under_the_roots(client, v1, croton, package, scope):
    root, x = croton.folder / "root", package.input("x", "float32", [None, 300])
    for name in "x.npy", "y.npy":
        (croton.folder / name).rename(root / name)
    package.Model({"x": x}, package.linear(x, 1, name="fc")).save(croton.folder / "m.croton")
    (root / "index.json").write_text('{"weight_map": {"fc.weight": "../w.safetensors"}}')
    text = JOB.replace("linear(x, 1, name='fc')", "net(x)")
    for job in 'model.net = "../m.croton"' + text, 'init = "index.json"' + JOB:
        with fails(Code.FAILED_PRECONDITION, "--data-root"):
            client.Submit(v1.SubmitRequest(text=job, data_dir=str(root)))

    (croton.folder / "m.croton").rename(root / "m.croton")
    job = client.Submit(v1.SubmitRequest(text='model.net = "m.croton"' + text, data_dir=str(root)))
    assert list(client.Watch(v1.JobRequest(id=job.id)))[-1].job.state == v1.Job.STATE_DONE
    assert get(client, v1, "fc.weight", job.id).shape == (1, 300)


def test_slow_and_vanished_clients_hold_nothing_up(client, v1, bystander):
    client.CreateVariable(variable(v1, "big", np.zeros(2**22)))
    released = threading.Event()

    def stalled():
        yield v1.VariableRequest(name="big", value=v1.Tensor(dtype="float64", shape=[9]))
        released.wait()

    slow = Client(client.file)
    host, port = client.cluster["address"].split(":")
    with slow.channel, socket.create_connection((host, int(port))):
        unread = [slow.Get(v1.GetRequest(name="big")), slow.Watch(v1.JobRequest(id=bystander.id))]
        for stream in unread:
            next(stream)
        unfinished = slow.stub.SetVariable.future(stalled(), metadata=slow.token)
        client.SetVariable(variable(v1, "big", np.ones(3)))
        assert not unfinished.done()
    released.set()
    assert get(client, v1, "big").tolist() == [1, 1, 1]
