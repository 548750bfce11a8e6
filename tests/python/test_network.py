"""A cluster of machines that share no files, each in network namespaces of this test's making."""

import json
import os
import shutil
import subprocess
from contextlib import ExitStack

import numpy as np
import pytest
from conftest import BINARY, eventually
from machines import Network, need_namespaces

JOB = """
epochs = 150
graph = "loss = mean(cross_entropy(linear(relu(linear(x, 64, name='a')), 4, name='b'), y))"
data.train = { x = "x.npy", y = "y.npy" }
[[phase]]
data = "train"
batch = 128
shuffle = true
minimize = "loss"
optimizer = { kind = "adam" }
"""
# Leaves a machine only its own folder, at `here`.
HIDE_THE_OTHERS = (
    'mount --bind . ../../here && mount -t tmpfs none "$0" && cd "$0/../here" && exec "$@"'
)


class Islands(Network):
    def croton(self, name, arguments):
        alone = ["unshare", "--mount", "--pid", "--mount-proc", "--kill-child"]
        return self.spawn(
            *self.enter(self.machines[name]),
            *[*alone, "sh", "-c", HIDE_THE_OTHERS, self.folder / "machines"],
            *[BINARY, *arguments.split()],
            cwd=self.folder / "machines" / name,
            env=os.environ | {"CROTON_CACHE_DIR": "cache", "CROTON_CLUSTER": "cluster.json"},
            stdout=subprocess.PIPE,
        )

    def report(self, name, arguments):
        process = self.croton(name, f"{arguments} --json")
        printed = process.communicate(timeout=300)[0]
        assert process.returncode == 0, printed
        return json.loads(printed)


@pytest.fixture
def network(tmp_path):
    need_namespaces("a network")
    (tmp_path / "here").mkdir()
    with ExitStack() as stack:
        yield Islands(tmp_path, stack)


def test_a_job_crosses_tls_and_a_cut_link_with_the_same_bits(network, croton, rng):
    cluster_file = network.add("head") / "state/cluster.json"
    timing = "--commit-interval 0.05 --heartbeat-timeout 3"
    network.croton("head", f"coordinator --state state --listen 10.9.0.1:7000 {timing}")
    eventually(cluster_file.exists)
    assert "BEGIN CERTIFICATE" in json.loads(cluster_file.read_text())["certificate"]
    for name in "w0", "w1", "w2":
        shutil.copy(cluster_file, network.add(name))
        network.croton(name, f"worker --threads 1 --linker reference --name {name}")

    laptop = network.add("laptop")
    shutil.copy(cluster_file, laptop)
    (laptop / "job.toml").write_text(JOB)
    data = {"x": rng.normal(size=(1024, 32)).astype("float32"), "y": rng.integers(4, size=1024)}
    for name, array in data.items():
        np.save(laptop / name, array)

    def status():
        return network.report("laptop", "status")

    def wait_for_workers(count):
        eventually(lambda: len(status()["workers"]) == count)

    def log():
        return network.report("laptop", f"logs {id}")

    def a_cut_hits_a_span():
        """None is out while the workers wait for a commit."""
        network.ip(network.switch, "link set dev w1 up")
        wait_for_workers(3)
        network.ip(network.switch, "link set dev w1 down")
        wait_for_workers(2)
        return any("going on from step" in remark["text"] for remark in log()["messages"])

    wait_for_workers(3)
    id = network.report("laptop", "submit job.toml")["id"]
    eventually(lambda: log()["passes"])
    eventually(a_cut_hits_a_span)
    result = network.report("laptop", f"fetch {id} --wait --out out")

    assert result["recoveries"] >= 1
    assert [worker["rows"] > 0 for worker in result["workers"]] == [True] * 3
    croton.save(**data)
    assert result["digest"] == croton.run(JOB, workers=1).result["digest"]
    network.ip(network.switch, "link set dev w1 up")
    wait_for_workers(3)
