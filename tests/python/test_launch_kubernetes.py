"""`croton launch kubernetes`, on a real API server and controllers. No container runs."""

import base64
import itertools
import json
import os
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import time

import kubelet
import numpy as np
import pytest
from conftest import BINARY, eventually
from launching import (
    DATA_DIR,
    ENVIRONMENT,
    GPU_JOB,
    JOB,
    JOB_FILE,
    LONG,
    OUT,
    SHORT,
    SLOWLY,
    Log,
    assert_cut_in_two,
    assert_no_process_shows,
    digest_of_run,
    job_arguments,
    network_for,
    secrets_of,
    write_data,
    write_gpu_job,
    write_job,
)
from machines import Machine

CONTROLLERS = "statefulset,job,serviceaccount,garbagecollector,pvc-protection"
# The real one, for all that needs no kubelet.
KUBECTL = """#!/bin/sh
case " $* " in *" port-forward "*) exec {forward} "$@";; esac
exec {real} "$@"
"""
NAMES = itertools.count()


class Cluster:
    def __init__(self, network):
        self.network, self.control = network, Machine(network, "control")
        control, token = self.control, secrets.token_hex()
        self.env = ENVIRONMENT | {"KUBECONFIG": "/mnt/config"}
        server = {"server": "https://127.0.0.1:6443", "certificate-authority": "/mnt/apiserver.crt"}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        control.path("/mnt/config").write_text(json.dumps(config))
        control.path("/mnt/tokens").write_text(f"{token},test,test,system:masters\n")
        control.run("openssl", "ecparam", "-genkey", "-name", "prime256v1", "-out", "/mnt/key")
        control.daemon("etcd", "--data-dir=/mnt/etcd", env=self.env)
        control.daemon(
            *["kube-apiserver", "--etcd-servers=http://127.0.0.1:2379", "--cert-dir=/mnt"],
            *["--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"],
            *["--token-auth-file=/mnt/tokens", "--service-account-issuer=test"],
            *["--service-account-key-file=/mnt/key", "--service-account-signing-key-file=/mnt/key"],
            env=self.env,
        )
        ready = ["kubectl", "get", "--raw=/readyz"]
        eventually(lambda: control.attempt(*ready, env=self.env).stdout == "ok" or time.sleep(0.5))
        control.daemon(
            *["kube-controller-manager", "--kubeconfig=/mnt/config", "--leader-elect=false"],
            *["--secure-port=0", f"--controllers={CONTROLLERS}"],
            env=self.env,
        )


class Namespace:
    """One that admits only pods of Kubernetes' restricted standard."""

    def __init__(self, cluster, folder):
        self.control, self.name, self.folder = cluster.control, f"space{next(NAMES)}", folder

        def new_machine():
            return Machine(cluster.network, f"pod{next(NAMES)}")

        self.kubelet = kubelet.Kubelet(self.kubectl, new_machine, BINARY, folder)
        forward = shlex.join([sys.executable, kubelet.__file__, str(self.kubelet.hosts)])
        real = shlex.quote(shutil.which("kubectl"))
        (folder / "kubectl").write_text(KUBECTL.format(forward=forward, real=real))
        (folder / "kubectl").chmod(0o755)
        self.env = cluster.env | {"PATH": f"{folder}:{cluster.env['PATH']}"}
        self.kubectl("create", "namespace", self.name)
        standard = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        self.kubectl("label", "namespace", self.name, *standard)

    def kubectl(self, *arguments, **options):
        command = ["kubectl", f"--namespace={self.name}", *arguments]
        return self.control.run(*command, env=self.env, **options)

    def try_on_the_server(self, manifests):
        command = ["kubectl", "apply", "--dry-run=server", "--warnings-as-errors", "-f-"]
        return self.control.attempt(*command, env=self.env, input=manifests)

    def launch(self, *arguments):
        command = [
            BINARY,
            "launch",
            "kubernetes",
            "--image=croton:test",
            f"--namespace={self.name}",
        ]
        self.log = Log(self.folder / f"log{next(NAMES)}")
        with self.log.path.open("w") as log:
            streams = {"stdout": subprocess.PIPE, "stderr": log}
            return self.control.start(
                *command, *arguments, cwd=self.folder, env=self.env, **streams
            )

    def run_pods_until(self, holds):
        eventually(lambda: holds() or self.kubelet.step() or time.sleep(0.2))

    def finish(self, launcher, status=0):
        self.run_pods_until(lambda: launcher.poll() is not None)
        assert launcher.returncode == status, self.log.text
        return launcher.stdout.read()

    def workers_end(self):
        def ends():
            conditions = self.kubelet.get("jobs")["items"][0]["status"].get("conditions", [])
            return {condition["type"] for condition in conditions} & {"Complete", "Failed"}

        self.run_pods_until(ends)
        return ends().pop()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    programs = ["etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "openssl"]
    source = "conda-forge's etcd, kubernetes-server and kubernetes-client"
    with network_for("Kubernetes", programs, source, tmp_path_factory.mktemp("k8s")) as network:
        yield Cluster(network)


@pytest.fixture
def space(cluster, tmp_path):
    namespace = Namespace(cluster, tmp_path)
    yield namespace
    for pod in namespace.kubelet.pods.values():
        pod.kill()


def test_the_printed_manifests_are_accepted_and_their_pods_finish_the_job(space):
    (space.folder / JOB_FILE).write_text(JOB)
    write_data(space.kubelet.claims / "datasets" / DATA_DIR)
    options = ["--stages=2", "--memory=1GB", "--data-claim=datasets", *job_arguments(SHORT)]
    manifests = space.finish(space.launch("--dry-run", *options))
    tried = space.try_on_the_server(manifests)
    assert tried.returncode == 0, tried.stderr
    assert len(tried.stdout.splitlines()) == 6
    as_root = manifests.replace("runAsNonRoot: true", "runAsNonRoot: false")
    assert "runAsNonRoot" in space.try_on_the_server(as_root).stderr
    assert "unknown field" in space.try_on_the_server(manifests.replace("fsGroup:", "fs:")).stderr

    space.kubectl("apply", "-f-", input=manifests)
    assert list(space.kubelet.get("configmaps")["items"][0]["data"].values()) == [JOB]
    assert space.workers_end() == "Complete"
    [coordinator] = space.kubelet.running("coordinator")
    assert coordinator.passes("livenessProbe")
    pods = set(space.kubelet.pods)
    result = json.loads(space.finish(space.launch("--wait", "--json", *options)))
    assert result["digest"] == digest_of_run(SHORT)
    assert_cut_in_two(result)
    assert {pod["metadata"]["uid"] for pod in space.kubelet.get("pods")["items"]} == pods


def test_an_uploaded_job_outlasts_a_moved_coordinator_and_an_evicted_worker(space):
    write_job(space.folder)
    options = ["--workers=2", "--json", *job_arguments(LONG)]
    launched = json.loads(space.finish(space.launch(SLOWLY, *options)))
    assert space.log.text.count("uploading") == 2
    follower = space.launch(SLOWLY, "--wait", f"--out={OUT}", *options)
    eventually(lambda: "  fetch  " in space.log.text)
    space.run_pods_until(lambda: len(space.kubelet.running("worker")) == 2)
    space.log.wait_for_progress()

    [first] = space.kubelet.running("coordinator")
    first.kill()
    assert not first.passes("livenessProbe")
    space.kubectl("delete", "pod", first.name)
    evicted, other = space.kubelet.running("worker")
    os.kill(evicted.machine.find("croton", "worker")[0], signal.SIGTERM)
    secret = space.kubelet.get("secret", launched["name"])
    own_secrets = secrets_of(base64.b64decode(secret["data"]["cluster.json"]))
    assert_no_process_shows(own_secrets, [space.control, other.machine])
    passes = space.log.text.count("epoch ")
    space.run_pods_until(lambda: space.kubelet.running("coordinator") not in ([], [first]))
    space.log.wait_for("epoch ", passes + 2)
    space.run_pods_until(lambda: evicted.phase != "Running")
    assert (evicted.phase, other.phase) == ("Failed", "Running")

    followed = space.log
    space.finish(space.launch(*options))
    assert "uploading" not in space.log.text
    for epoch in range(LONG // 4, LONG, LONG // 4):
        space.run_pods_until(lambda epoch=epoch: followed.last_epoch() >= epoch)
    result = json.loads(space.finish(follower))
    assert result["digest"] == digest_of_run(LONG)
    assert result["recoveries"] >= 1
    assert (space.folder / OUT / "variables.safetensors").exists()
    assert space.workers_end() == "Complete"
    space.run_pods_until(lambda: other not in space.kubelet.pods.values())
    eventually(lambda: "port-forward" not in space.control.run("ps", "-eo", "args"))

    [second] = space.kubelet.running("coordinator")
    assert second.machine.address != first.machine.address
    passes = second.exec(*shlex.split(launched["follow"].split(" -- ")[1]))
    assert f"epoch {LONG} " in passes.stdout, passes
    everything = "all,secrets,configmaps,persistentvolumeclaims"
    shown = (
        space.kubectl("get", everything, "--output=json")
        + (second.machine.folder / "log").read_text()
    )
    assert not any(secret in shown for secret in own_secrets)
    space.control.run("sh", "-c", launched["remove"], env=space.env)
    eventually(lambda: space.kubelet.get(everything)["items"] == [])


@pytest.mark.parametrize("options", [[], ["--data-claim=datasets"]])
def test_a_job_runs_on_the_gpu_that_a_worker_finds(space, options):
    expected = write_gpu_job(space.folder)
    write_data(space.kubelet.claims / "datasets" / DATA_DIR)
    launcher = space.launch("--device=opencl", "--wait", "--json", *options, *job_arguments(1))
    result = json.loads(space.finish(launcher))
    assert result["accumulators"] == expected
    assert [worker["device"] for worker in result["workers"]] == ["opencl:0"]


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_claimed_data_that_has_changed_gives_a_new_result(space, device):
    (write_job if device == "cpu" else write_gpu_job)(space.folder)
    (space.folder / JOB_FILE).write_text(GPU_JOB)
    data = space.kubelet.claims / "datasets" / DATA_DIR
    data.mkdir(parents=True)

    def top(value, *options):
        if value:
            np.save(data / "x.npy", np.float32([0, value]))
        options = [f"--device={device}", "--data-claim=datasets", "--wait", "--json", *options]
        result = json.loads(space.finish(space.launch(*options, *job_arguments(1))))
        return result["accumulators"]["all.top"]

    assert top(1, "--out=out") == 1
    assert top(2) == 2
    assert space.workers_end() == "Complete"
    pods = set(space.kubelet.pods)
    assert top(None) == 2
    assert set(space.kubelet.pods) == pods
    if device == "cpu":
        assert top(None, "--out=out", "--fresh") == 2


def test_pods_on_an_unreachable_node_are_replaced(space):
    (space.folder / JOB_FILE).write_text(JOB)
    manifests = space.launch("--dry-run", "--data-claim=datasets", *job_arguments(SHORT))
    space.kubectl("apply", "-f-", input=manifests.communicate()[0])

    def pods():
        return {pod["metadata"]["uid"]: pod for pod in space.kubelet.get("pods")["items"]}

    eventually(lambda: len(pods()) == 2)
    lost = pods()
    for pod in lost.values():
        name = pod["metadata"]["name"]
        binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": name}}
        space.kubectl("create", "-f-", input=json.dumps(binding | {"target": {"name": "lost"}}))
        # As the eviction does. No kubelet will confirm that the pod has ended.
        space.kubectl("delete", "pod", name, "--wait=false")

    def replacements():
        new = [pod for uid, pod in pods().items() if uid not in lost]
        return {pod["metadata"]["labels"]["app.kubernetes.io/component"] for pod in new}

    eventually(lambda: replacements() == {"coordinator", "worker"} or time.sleep(0.5))


def test_a_job_that_is_refused_in_the_cluster_says_why(space):
    (space.folder / JOB_FILE).write_text(JOB)
    options = ["--data-claim=datasets", "--wait", "--json", *job_arguments(SHORT)]
    assert "x.npy" in json.loads(space.finish(space.launch(*options), 2))["error"]
    assert space.kubelet.get("jobs")["items"] == []

    write_data(space.kubelet.claims / "datasets" / DATA_DIR)
    failed = json.loads(space.finish(space.launch("--device=cuda:99", *options), 1))
    assert "the workers have failed" in failed["error"]


def test_every_option_is_accepted_and_a_refused_launch_leaves_nothing(space):
    write_job(space.folder)
    options = ["--device=cuda", "--threads=3", "--pod-memory=8Gi", "--storage-class=fast"]
    options += ["--node-selector=on=yes", "--linker=fast", "--dry-run", *job_arguments(SHORT)]
    tried = space.try_on_the_server(space.finish(space.launch(*options)))
    assert tried.returncode == 0, tried.stderr
    workers = json.loads(space.finish(space.launch("--json", *options)))["items"][-1]
    [container] = workers["spec"]["template"]["spec"]["containers"]
    assert container["resources"] == {
        "requests": {"cpu": 3, "memory": "8Gi"},
        "limits": {"memory": "8Gi", "nvidia.com/gpu": 1},
    }
    assert {"--device=cuda", "--threads=3", "--linker=fast"} <= set(container["command"])

    space.finish(space.launch("--node-selector=a b=c", *job_arguments(SHORT)), 2)
    assert "nodeSelector" in space.log.text
    assert space.kubelet.get("all,secrets,persistentvolumeclaims")["items"] == []
