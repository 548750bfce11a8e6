"""`croton launch slurm`, on a real Slurm of three nodes."""

import json
import os
import re
import shlex
import signal
import time

import pytest
from conftest import BINARY, eventually
from launching import (
    AWKWARD,
    DATA_DIR,
    ENVIRONMENT,
    JOB_FILE,
    LONG,
    OUT,
    SHORT,
    Log,
    assert_cut_in_two,
    assert_no_process_shows,
    digest_of_run,
    forget_the_port,
    job_arguments,
    network_for,
    secrets_of,
    write_job,
)
from machines import Machine

CONFIGURATION = """
ClusterName=test
SlurmctldHost=login({login})
SlurmUser=root
StateSaveLocation=/mnt/state
SlurmdSpoolDir=/mnt/spool
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
TaskProlog={prolog}
MessageTimeout=60
SelectType=select/cons_tres
GresTypes=gpu,tmp
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
{nodes}
PartitionName=other Nodes=ALL Default=YES State=DOWN
PartitionName=main Nodes=ALL
"""
RESOURCES = """
Name=gpu File=/dev/null
Name=gpu File=/dev/zero
Name=tmp Count=200G
"""
MUNGED = """
mkdir /run/munge /mnt/state /mnt/spool
munged --force --key-file="$1" --pid-file=/mnt/pid --log-file=/mnt/log --seed-file=/mnt/seed
"""


class Slurm:
    def __init__(self, network):
        self.login = Machine(network, "login")
        self.nodes = {name: Machine(network, name) for name in ("n1", "n2", "n3")}
        folder = network.folder
        nodes = [
            f"NodeName={node.name} NodeAddr={node.address} CPUs=4 Gres=gpu:2,tmp:200G"
            for node in self.nodes.values()
        ]
        self.prolog = folder / "prolog"
        self.prolog.touch(mode=0o755)
        self.slow_down(False)
        text = CONFIGURATION.format(
            login=self.login.address, prolog=self.prolog, nodes="\n".join(nodes)
        )
        (folder / "slurm.conf").write_text(text)
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "gres.conf").write_text(RESOURCES)
        (folder / "key").write_bytes(os.urandom(128))
        # A site's default, which --partition must override.
        self.env = ENVIRONMENT | {"SLURM_CONF": folder / "slurm.conf", "SBATCH_PARTITION": "other"}
        for machine in self.login, *self.nodes.values():
            machine.run("sh", "-ec", MUNGED, "sh", folder / "key", env=self.env)
            daemon = "slurmctld" if machine is self.login else "slurmd"
            machine.daemon(daemon, "-D", env=self.env)
        idle = ["sinfo", "--noheader", "--Node", "--partition=main", "--format=%T"]
        eventually(lambda: self.login.attempt(*idle, env=self.env).stdout.split() == ["idle"] * 3)

    def slow_down(self, slow):
        """For the tasks that start from now on."""
        self.prolog.write_text("#!/bin/sh\n" + "echo export CROTON_SIMD=scalar\n" * slow)

    def run(self, *command, **options):
        return self.login.run(*command, env=self.env, **options)

    def attempt_launch(self, folder, *arguments, env=None):
        command = [BINARY, "launch", "slurm", "--partition=main", f"--out={OUT}", *arguments]
        return self.login.attempt(*command, cwd=folder, env=self.env | (env or {}))

    def launch(self, folder, *arguments):
        launched = self.attempt_launch(folder, "--json", *arguments)
        assert launched.returncode == 0, launched.stderr
        return json.loads(launched.stdout)

    def ask(self, job, field):
        return self.run("squeue", "--noheader", "--states=all", "-j", job, "-o", field).strip()

    def wait_until(self, job, *states):
        eventually(lambda: self.ask(job, "%T") in states or time.sleep(0.2))
        return self.ask(job, "%T")

    def hurry(self, job):
        """Slurm holds a requeued job for two minutes. It must not start in the second it ended."""
        self.wait_until(job, "PENDING")
        time.sleep(1.5)
        self.run("scontrol", "update", f"JobId={job}", "StartTime=now")

    def find(self, *arguments):
        return {name: ids for name, node in self.nodes.items() if (ids := node.find(*arguments))}


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    programs = ["slurmctld", "slurmd", "sbatch", "munged"]
    source = "Debian's slurmctld, slurmd, slurm-client and munge"
    with network_for("Slurm", programs, source, tmp_path_factory.mktemp("slurm")) as network:
        yield Slurm(network)


@pytest.fixture
def folder(tmp_path):
    write_job(tmp_path / "a 'b'")
    return tmp_path / "a 'b'"


def result(folder):
    return json.loads((folder / OUT / "result.json").read_text())


def stand_in(folder, program, script):
    """Gives the environment in which it takes the real one's place."""
    (folder / program).write_text(f"#!/bin/sh\n{script}\n")
    (folder / program).chmod(0o755)
    return {"PATH": f"{folder}:{ENVIRONMENT['PATH']}"}


def test_a_job_outlasts_kills_a_requeue_and_the_time_limit(slurm, folder):
    slurm.slow_down(True)
    options = ["--nodes=2", "--time=30", "--fresh", *job_arguments(LONG)]
    launched = slurm.launch(folder, *options)
    job, log = launched["slurm_job"], Log(folder / launched["log"])
    log.wait_for_progress()

    [(head, [coordinator])] = slurm.find("croton", "coordinator").items()
    workers = slurm.find("croton", "worker")
    [other] = set(workers) - {head}
    os.kill(workers[other][0], signal.SIGKILL)
    log.wait_for("worker-1 ended")
    eventually(lambda: slurm.find("croton", "worker").get(other) not in (None, workers[other]))
    forget_the_port(folder / OUT / ".state/cluster.json")
    os.kill(coordinator, signal.SIGKILL)
    log.wait_for("the coordinator ended")
    log.wait_for_progress()
    assert slurm.find("croton", "worker")[head] == workers[head]
    secrets = secrets_of((folder / OUT / ".state/cluster.json").read_text())
    assert_no_process_shows(secrets, slurm.nodes.values())
    script = slurm.run("scontrol", "write", "batch_script", job, "-")

    slurm.run("scontrol", "requeue", job)
    slurm.run("scontrol", "update", f"NodeName={head}", "State=drain", "Reason=test")
    (folder / JOB_FILE).write_text("the next experiment")
    slurm.hurry(job)
    log.wait_for("resuming from step")
    assert head not in slurm.find("croton", "coordinator")
    slurm.run("scancel", "--batch", "--signal=USR1", job)
    log.wait_for("the time limit is near")
    slurm.slow_down(False)
    slurm.hurry(job)

    for epoch in range(LONG // 4, LONG, LONG // 4):
        eventually(lambda epoch=epoch: log.last_epoch() >= epoch)
    assert slurm.wait_until(job, "COMPLETED", "FAILED") == "COMPLETED", log.text
    first, second = map(int, re.findall(r"resuming from step (\d+)", log.text))
    assert 0 < first < second
    assert result(folder)["digest"] == digest_of_run(LONG)
    used = {worker["name"].split("@")[1] for worker in result(folder)["workers"] if worker["rows"]}
    assert used == set(slurm.nodes)
    assert slurm.find("croton") == {}
    assert "exec " in script
    assert "dashboard: https://10.9.0." in log.text
    assert not any(secret in script + log.text for secret in secrets)
    slurm.run("scontrol", "update", f"NodeName={head}", "State=resume")


def test_the_printed_script_runs_as_it_is(slurm, folder):
    options = ["--workers-per-node=2", "--threads=2", f"--sbatch=--comment={AWKWARD}", "--dry-run"]
    options += ["--stages=2", "--memory=1GB"]
    printed = slurm.attempt_launch(folder, *options, *job_arguments(SHORT))
    assert printed.returncode == 0, printed.stderr
    assert not (folder / OUT).exists()

    sbatch = ["env", "--unset=SBATCH_PARTITION", "sbatch", "--parsable", "--output=/dev/null"]
    job = slurm.run(*sbatch, input=printed.stdout).strip()
    assert slurm.wait_until(job, "COMPLETED", "FAILED") == "COMPLETED"
    assert slurm.ask(job, "%C %k") == f"4 {AWKWARD}"
    assert result(folder)["digest"] == digest_of_run(SHORT)
    assert_cut_in_two(result(folder))


def test_a_waiting_job_is_not_launched_twice_nor_run_on_other_data(slurm, folder):
    options = ["--sbatch=--hold", *job_arguments(SHORT)]
    first = slurm.launch(folder, *options)
    again = slurm.attempt_launch(folder, *options)
    assert again.returncode == 2
    assert f"already pending, as Slurm job {first['slurm_job']}" in again.stderr
    filtered = slurm.attempt_launch(folder, *options, env={"SQUEUE_PARTITION": "other"})
    assert "already pending" in filtered.stderr
    down = stand_in(folder, "squeue", "echo Unable to contact slurm controller >&2; exit 1")
    unsure = slurm.attempt_launch(folder, *options, env=down)
    assert (unsure.returncode, "Unable to contact" in unsure.stderr) == (2, True), unsure.stderr
    assert slurm.run("squeue", "--noheader", "--format=%i").split() == [first["slurm_job"]]
    slurm.run("sh", "-c", first["cancel"])

    second = slurm.launch(folder, *options)
    data = folder / DATA_DIR / "y.npy"
    data.write_bytes(data.read_bytes()[:-16] + b"\1" + b"\0" * 7 + b"\3" + b"\0" * 7)
    slurm.run("scontrol", "release", second["slurm_job"])
    assert slurm.wait_until(second["slurm_job"], "COMPLETED", "FAILED") == "FAILED"
    assert "has changed since it was launched" in Log(folder / second["log"]).text


def test_a_job_that_slurm_has_forgotten_is_launched_again(slurm, folder):
    options = ["--sbatch=--hold", *job_arguments(SHORT)]
    slurm.run("sh", "-c", slurm.launch(folder, *options)["cancel"])
    (folder / OUT / ".state/slurm-job").write_text("987654")
    launched = slurm.launch(folder, *options)
    assert slurm.ask(launched["slurm_job"], "%T") == "PENDING"
    slurm.run("sh", "-c", launched["cancel"])


@pytest.mark.parametrize(
    ("requests", "seen"),
    [
        (["--gpus=3"], ["0", "0,1"]),
        (["--gres=gpu:2,tmp:1G", "--mem=1"], ["0,1", "0,1"]),
    ],
)
def test_each_worker_gets_the_gpus_of_its_node(slurm, folder, requests, seen):
    record = shlex.quote(str(folder / "gpus"))
    slurm.prolog.write_text(
        f'#!/bin/sh\n[ -z "$SLURM_STEP_ID" ] || echo "$CUDA_VISIBLE_DEVICES" >> {record}\n'
    )
    options = ["--nodes=2", "--json", *(f"--sbatch={request}" for request in requests)]
    # As in a shell that is itself in an allocation.
    inherited = {"SLURM_GPUS": "7", "SLURM_MEM_PER_CPU": "1"}
    launched = slurm.attempt_launch(folder, *options, *job_arguments(SHORT), env=inherited)
    launched = json.loads(launched.stdout)
    state = slurm.wait_until(launched["slurm_job"], "COMPLETED", "FAILED")
    slurm.slow_down(False)
    assert state == "COMPLETED", Log(folder / launched["log"]).text
    assert sorted((folder / "gpus").read_text().split()) == seen
    assert result(folder)["digest"] == digest_of_run(SHORT)


def test_an_old_slurm_is_refused_several_workers_on_a_node(slurm, folder):
    old = stand_in(folder, "sbatch", '[ "$1" = --version ] && echo slurm 21.08.5 || echo 987654')
    refused = slurm.attempt_launch(folder, "--workers-per-node=2", *job_arguments(SHORT), env=old)
    assert (refused.returncode, "need Slurm 22.05" in refused.stderr) == (2, True), refused.stderr
    assert slurm.attempt_launch(folder, *job_arguments(SHORT), env=old).returncode == 0


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--sbatch=--partition=nowhere", "invalid partition"),
        ("--sbatch=--comment=a\nreboot", "cannot hold a line break"),
        ("--sbatch=script.sh", "one long option"),
        ("--gpus-per-node=h100:2", "add --device cuda"),
        ("--stages=2", "need a worker each"),
        ("--memory=1kB", "memory"),
        ("--set=epoch=3", "epochs"),
    ],
)
def test_a_mistake_is_refused_before_it_queues(slurm, folder, option, words):
    refused = slurm.attempt_launch(folder, option, *job_arguments(SHORT))
    assert (refused.returncode, words in refused.stderr) == (2, True), refused.stderr
    assert slurm.run("squeue", "--noheader", "--states=pending,running") == ""


def test_gpus_are_asked_for_where_there_are_none(croton):
    write_job(croton.folder)
    for options, lines in [
        (["--workers-per-node=2"], ["--gpus-per-node=2", "--cpus-per-task=2"]),
        (
            ["--gpus-per-node=h100:4", "--threads=3"],
            ["--gpus-per-node=h100:4", "--cpus-per-task=12"],
        ),
    ]:
        command = ["launch", "slurm", "--dry-run", "--device=cuda", *options]
        script = croton.command(*command, *job_arguments(SHORT)).stdout.splitlines()
        assert {f"#SBATCH {line}" for line in [*lines, "--signal=B:USR1@60"]} <= set(script)
        assert " --device=cuda " in script[-1]


@pytest.mark.parametrize(
    ("option", "is_for_gpus"),
    [
        ("--gres=tmp:100G", False),
        ("--gres=gpumem:10G", False),
        ("--gres-flags=enforce-binding", False),
        ("--gres=tmp:100G,gpu:h100:2", True),
        ("--gres=shard:1", True),
        ("--gpus-per-task=1", True),
        ("--tres-per-task=cpu=2,gres/gpu=1", True),
    ],
)
def test_only_a_request_for_gpus_replaces_the_launchers(croton, option, is_for_gpus):
    write_job(croton.folder)
    command = ["launch", "slurm", "--dry-run", "--device=cuda", f"--sbatch={option}"]
    script = croton.command(*command, *job_arguments(SHORT)).stdout.splitlines()
    assert f"#SBATCH {option}" in script
    assert ("#SBATCH --gpus-per-node=1" in script) != is_for_gpus
