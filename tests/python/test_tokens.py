"""The token of a `croton run` opens only that run's files."""

import json
import shutil
from pathlib import Path

import grpc
import numpy as np
import pytest
from background import RUN, Background, write_counter
from conftest import eventually
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.message_factory import GetMessages

PROTOCOL = Path(__file__).parents[1] / "fixtures/protocol-1.binpb"
PEEK = 'data.d.x = "private.npy"\nphase = [{ data = "d", accumulate = { seen = "sum(x)" } }]'
OF_THE_RUN = "out/.state/cluster.json"


@pytest.fixture
def background(croton):
    write_counter(croton)
    croton.save(private=np.array([4711]))
    (croton.folder / "private.npy").chmod(0o600)
    (croton.folder / "peek.toml").write_text(PEEK)
    with Background(croton) as commands:
        yield commands


def call(cluster, method, request, token):
    with grpc.insecure_channel(cluster["address"], [("grpc.enable_http_proxy", 0)]) as channel:
        send = channel.unary_unary(f"/croton.v1.Cluster/{method}")
        with pytest.raises(grpc.RpcError) as refused:
            send(request, metadata=[("authorization", f"Bearer {token}")], timeout=120)
    return refused.value


def test_a_run_takes_no_submitted_job(croton, background):
    run = background.endless_run()
    process = croton.command("submit", "peek.toml", "--wait", "--cluster", OF_THE_RUN)
    assert (process.returncode, process.stdout) == (2, "")
    assert "takes no other job" in process.stderr
    assert run.poll() is None


def test_a_runs_service_reads_no_file_and_tells_nothing_of_one(croton, background):
    background.endless_run()
    cluster = json.loads((croton.folder / OF_THE_RUN).read_text())
    v1 = GetMessages(FileDescriptorSet.FromString(PROTOCOL.read_bytes()).file)

    def refusal(name):
        path = str(croton.folder / name)
        request = v1["croton.v1.SubmitRequest"](text=PEEK.replace("private.npy", path))
        error = call(cluster, "Submit", request.SerializeToString(), cluster["token"])
        return error.details().replace(name, "NAME")

    assert refusal("private.npy") == refusal("missing.npy")
    dashboards = cluster["dashboard"].split("=")[1]
    assert call(cluster, "GetStatus", b"", dashboards).code() == grpc.StatusCode.UNAUTHENTICATED


def test_a_runs_worker_refuses_other_files_from_any_coordinator(croton, background):
    croton.report(*RUN)
    background.coordinator("--data-root", ".", "--secrets", OF_THE_RUN)
    shutil.copy(croton.folder / "state/cluster.json", croton.folder / OF_THE_RUN)
    worker = background.worker("out/.state")
    on = ("--cluster", "state/cluster.json")
    assert croton.report("submit", "job.toml", "--wait", *on)["accumulators"]["d.total"] == 6
    peek = background.start("submit", "peek.toml", "--wait", *on)
    eventually(lambda: worker.poll() is not None or peek.poll() is not None)
    assert peek.poll() is None
    assert "private.npy is not among" in background.finish(worker)[1]["error"]
