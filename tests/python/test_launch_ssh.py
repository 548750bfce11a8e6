"""`croton launch ssh`, to two real sshd that share no files with the launcher."""

import json
import os
import shutil
import signal
import subprocess

import pytest
from conftest import BINARY, eventually
from launching import (
    ENVIRONMENT,
    LONG,
    OUT,
    SHORT,
    SLOWLY,
    Log,
    assert_cut_in_two,
    assert_no_process_shows,
    digest_of_run,
    forget_the_port,
    job_arguments,
    network_for,
    secrets_of,
    write_gpu_job,
    write_job,
)
from machines import Machine

HOME = "/mnt/ann's home"
USERS = f"""root:*:0:0::/:/bin/false
sshd:*:99:99::/run/sshd:/bin/false
ann:*:1234:1234::{HOME}:/bin/bash
bob:*:1234:1234::{HOME}:/bin/bash
"""
SERVER = """
HostKey {key}
AuthorizedKeysFile /mnt/authorized_keys
StrictModes no
PasswordAuthentication no
SetEnv PATH=/mnt/bin:/usr/bin:/bin
Match User bob
    AllowTcpForwarding no
"""
# With settings that suit a person at a terminal, and would break a launcher that kept them.
CLIENT = """
Host alpha
    HostName {alpha}
Host beta
    HostName {beta}
Host *
    User ann
    IdentityFile {key}
    UserKnownHostsFile /mnt/known_hosts
    StrictHostKeyChecking accept-new
    RequestTTY force
    RemoteCommand tmux
    ControlMaster auto
    ControlPath /mnt/control-%C
    ControlPersist yes
"""


class Site:
    def __init__(self, network):
        self.laptop, key = Machine(network, "laptop"), network.folder / "key"
        self.hosts = {name: Machine(network, name) for name in ("alpha", "beta")}
        self.laptop.run("ssh-keygen", "-t", "ed25519", "-N", "", "-f", key)
        addresses = {name: host.address for name, host in self.hosts.items()}
        self.laptop.path("/mnt/ssh config").write_text(CLIENT.format(key=key, **addresses))
        for host in self.hosts.values():
            host.replace("/etc/passwd", USERS)
            host.shell('mkdir -m 755 /run/sshd /mnt/bin "$1"; chown ann "$1"', HOME)
            host.path(f"{HOME}/.bashrc").write_text("printf 'Welcome. '\n")
            host.path("/mnt/sshd_config").write_text(SERVER.format(key=key))
            host.run("install", "-m", "644", f"{key}.pub", "/mnt/authorized_keys")
            self.serve(host)
        self.folder = self.laptop.folder
        write_job(self.folder)

    def serve(self, host):
        sshd = shutil.which("sshd", path=ENVIRONMENT["PATH"])
        host.daemon(sshd, "-De", "-f", "/mnt/sshd_config")
        eventually(lambda: ":22 " in host.run("ss", "--listening", "--tcp", "--numeric"))

    def launch(self, *options, **job):
        command = [BINARY, "launch", "ssh", "--ssh-config=/mnt/ssh config", "--threads=1", "--json"]
        self.log = Log(self.folder / "log")
        with self.log.path.open("w") as log:
            return self.laptop.start(
                *[*command, f"--out={OUT}", *options, *job_arguments(**job)],
                cwd=self.folder,
                env=ENVIRONMENT,
                stdout=subprocess.PIPE,
                stderr=log,
            )

    def finish(self, launcher, status=0):
        printed = launcher.communicate(timeout=300)[0]
        assert launcher.returncode == status, self.log.text
        return json.loads(printed)

    def workers(self):
        return {name: host.find("croton") for name, host in self.hosts.items()}

    def wait_until_quiet(self):
        eventually(lambda: self.workers() == {"alpha": [], "beta": []})
        # A connection that stays open renames its `ssh`.
        eventually(lambda: "ssh" not in self.laptop.run("ps", "-eo", "comm"))
        eventually(lambda: not self.laptop.find("croton"))


@pytest.fixture
def site(tmp_path):
    source = "Debian's openssh-server and openssh-client"
    with network_for("SSH", ["sshd", "ssh"], source, tmp_path) as network:
        yield Site(network)


def test_a_job_outlasts_a_killed_worker_coordinator_and_launcher(site):
    launcher = site.launch("--hosts=alpha,beta", SLOWLY, epochs=LONG)
    site.log.wait_for_progress()
    assert site.log.text.count("copying croton to") == 2
    assert all(f"  {verb}  " in site.log.text for verb in ("follow", "cancel", "fetch"))
    secrets = secrets_of((site.folder / OUT / ".state/cluster.json").read_text())
    assert_no_process_shows(secrets, [site.laptop, *site.hosts.values()])

    first = site.workers()
    os.kill(first["beta"][0], signal.SIGKILL)
    site.log.wait_for("worker-1 ended")
    eventually(lambda: site.workers()["beta"] not in ([], first["beta"]))
    forget_the_port(site.folder / OUT / ".state/cluster.json")
    os.kill(site.laptop.find("croton", "coordinator")[0], signal.SIGKILL)
    site.log.wait_for("the coordinator ended")
    site.log.wait_for_progress()
    assert site.workers()["alpha"] == first["alpha"]

    os.kill(site.laptop.find("croton", "launch")[0], signal.SIGKILL)
    launcher.wait()
    site.wait_until_quiet()

    result = site.finish(site.launch("--hosts=alpha,beta", epochs=LONG))
    assert "resuming from step" in site.log.text
    assert "copying" not in site.log.text
    assert result["digest"] == digest_of_run(LONG)
    used = {worker["name"] for worker in result["workers"] if worker["rows"]}
    assert used == {"worker-0@alpha", "worker-1@beta"}
    site.wait_until_quiet()
    for host in site.hosts.values():
        files = host.run("find", HOME, "-type", "f", "-printf", "%f ").split()
        assert sorted(files) == [".bashrc", "croton"]


def test_a_host_that_is_cut_off_ends_its_worker_and_is_taken_back(site):
    launcher = site.launch("--hosts=alpha,beta", epochs=10**6, heartbeat_timeout=1.5)
    site.log.wait_for_progress()
    status = [BINARY, "status", f"--cluster={site.folder / OUT}/.state/cluster.json"]
    eventually(lambda: "worker-1@beta" in site.laptop.run(*status))
    network = site.laptop.network
    network.ip(network.switch, "link set dev beta down")
    site.laptop.run("ip", "neighbour", "flush", "all")
    site.log.wait_for("No route to host")
    site.log.wait_for_progress()
    eventually(lambda: not site.workers()["beta"])

    network.ip(network.switch, "link set dev beta up")
    eventually(lambda: "worker-1@beta" in site.laptop.run(*status))
    os.kill(site.laptop.find("croton", "launch")[0], signal.SIGINT)
    assert site.finish(launcher, 130)["status"] == "interrupted"
    site.wait_until_quiet()


def test_a_host_of_another_architecture_runs_its_own_croton(site):
    beta = site.hosts["beta"]
    beta.run("sh", "-c", "install /dev/stdin /mnt/bin/uname", input="#!/bin/sh\necho Linux s390x\n")
    error = site.finish(site.launch("--hosts=beta", epochs=SHORT), 2)["error"]
    assert error.startswith("beta: ")
    assert "that is Linux s390x" in error

    beta.run("install", BINARY, "/mnt/bin/croton")
    result = site.finish(site.launch("--hosts=beta", "--workers-per-host=2", epochs=SHORT))
    assert "copying" not in site.log.text
    assert (result["digest"], len(result["workers"])) == (digest_of_run(SHORT), 2)


def test_the_hosts_gpus_are_used_where_the_launcher_has_none(site):
    expected = write_gpu_job(site.folder)
    site.laptop.run("mount", "-t", "tmpfs", "none", "/etc/OpenCL/vendors")
    result = site.finish(site.launch("--hosts=alpha", "--device=opencl", epochs=1))
    assert result["accumulators"] == expected
    assert [worker["device"] for worker in result["workers"]] == ["opencl:0"]


def test_hosts_that_forbid_tunnels_can_connect_directly(site):
    hosts = "--hosts=bob@alpha,bob@beta"
    options = [f"--advertise={site.laptop.address}", "--stages=2", "--memory=1GB"]
    result = site.finish(site.launch(hosts, *options, epochs=SHORT))
    assert result["digest"] == digest_of_run(SHORT)
    assert_cut_in_two(result)
    error = site.finish(site.launch(hosts, "--fresh", epochs=SHORT), 1)["error"]
    assert "forbids port forwarding" in error
    site.wait_until_quiet()


def test_a_host_that_cannot_serve_is_named_before_anything_starts(site):
    for options, words in [
        (["--hosts=eve@alpha"], "`ssh eve@alpha true` must succeed"),
        (["--hosts=-oProxyCommand=true"], "a host is a name or an address"),
        (["--hosts=alpha", "--remote-croton=/bin/true"], "`/bin/true` must be croton "),
        (["--hosts=alpha", "--device=cuda:99"], "alpha: cannot use cuda:99"),
        (["--hosts=alpha=127.0.0.1,beta"], "write it as alpha=ADDRESS"),
    ]:
        assert words in site.finish(site.launch(*options, epochs=SHORT), 2)["error"]
    dry = site.finish(site.launch("--hosts=eve@alpha,beta", "--dry-run", epochs=SHORT))
    assert [" -- eve@alpha " in line for line in dry["commands"]] == [True, False]
    assert not (site.folder / OUT).exists()
