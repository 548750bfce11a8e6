"""A state folder whose files are damaged or deleted, between runs or during one."""

import json
import os
import shutil
import signal

import pytest
from background import ENDLESS, RUN, Background, child_of, contents, write_counter
from conftest import eventually


@pytest.fixture
def state(croton):
    write_counter(croton)
    return croton.folder / "out/.state"


@pytest.fixture
def background(croton):
    with Background(croton) as commands:
        yield commands


@pytest.mark.parametrize("fate", ["emptied", "deleted"])
def test_commits_outlive_a_lost_log(croton, state, fate):
    digest = croton.report(*RUN)["digest"]
    log, commits = state / "log.sqlite", contents(state / "jobs")
    copy = log.read_bytes()
    log.write_bytes(b"") if fate == "emptied" else log.unlink()
    for _ in range(2):
        process = croton.command(*RUN)
        assert contents(state / "jobs") == commits
        assert process.returncode == 1
        assert "log.sqlite was deleted, emptied" in process.stderr
    log.write_bytes(copy)
    assert "already finished" in croton.command(*RUN).stderr
    log.unlink()
    assert croton.report(*RUN, "--fresh")["digest"] == digest


@pytest.mark.parametrize("damage", [b"", b"\xff\0" * 30, b"0" * 64, None])
def test_a_job_is_known_by_its_commits_when_its_id_is_lost(croton, state, damage):
    croton.report(*RUN)
    file = state / "job"
    id = file.read_text()
    file.unlink() if damage is None else file.write_bytes(damage)
    assert "another job" in croton.command(*RUN, "--set", "seed=1").stderr
    process = croton.command(*RUN)
    assert (process.returncode, file.read_text()) == (0, id), process.stderr
    assert "already finished" in process.stderr


def test_results_without_their_state_get_no_advice_to_discard_them(croton, state):
    croton.report(*RUN)
    shutil.rmtree(state)
    before, process = contents(state.parent), croton.command(*RUN)
    assert (process.returncode, contents(state.parent)) == (2, before)
    assert ".state/ is missing" in process.stderr
    assert "--fresh" not in process.stderr


def test_an_empty_cluster_file_is_reported(croton, state, background):
    croton.report(*RUN)
    (state / "cluster.json").write_text("")
    process = croton.command(*RUN)
    assert process.returncode == 0
    assert "cluster.json is damaged" in process.stderr

    (state / "cluster.json").write_text("")
    status, report = background.finish(background.start("coordinator", "--state", state))
    assert (status, (state / "cluster.json").read_text()) == (2, "")
    assert "cluster.json is damaged" in report["error"]


@pytest.mark.parametrize("fate", ["emptied", "deleted"])
@pytest.mark.parametrize("victim", ["worker", "coordinator"])
def test_a_run_writes_its_lost_cluster_file_again(state, background, victim, fate):
    run, file = background.endless_run(), state / "cluster.json"
    token = json.loads(file.read_text())["token"]
    file.write_text("") if fate == "emptied" else file.unlink()
    os.kill(child_of(run, victim), signal.SIGKILL)
    eventually(lambda: "starting it again" in background.said(run))
    commits = set(state.glob("jobs/*/*.state"))
    eventually(lambda: run.poll() or len(set(state.glob("jobs/*/*.state")) - commits) >= 2)
    assert run.poll() is None, background.said(run)
    assert json.loads(file.read_text())["token"] == token


@pytest.mark.parametrize("lost", ["out", "out/.state/log.sqlite"])
def test_a_run_says_what_was_deleted_under_it(croton, state, background, lost):
    run = background.endless_run()
    # In one step, which a busy folder's deletion is not.
    (croton.folder / lost).rename(croton.folder / "trash")
    status, report = background.finish(run)
    assert status == 1
    assert lost in report["error"]
    assert "deleted" in report["error"]
    assert not (croton.folder / lost).exists()


def test_a_write_to_a_deleted_ledger_is_not_acknowledged(croton, background):
    coordinator = background.coordinator()
    croton.report("set", "w", "1", "--cluster", "state/cluster.json")
    (croton.folder / "state/shared.sqlite").unlink()
    client = background.start("set", "w", "2", "--cluster", "state/cluster.json")
    eventually(lambda: client.poll() is not None or coordinator.poll() is not None)
    assert client.poll() != 0
    assert "shared.sqlite was deleted" in background.finish(coordinator)[1]["error"]


@pytest.mark.parametrize("worker_fails", [False, True])
def test_a_cancelled_job_is_reported_as_cancelled(croton, state, background, worker_fails):
    on = ("--cluster", "state/cluster.json")
    # With spans this long, one is under way when the job is cancelled.
    timing = ("--commit-interval", "2", "--heartbeat-timeout", "100")
    background.start("coordinator", "--state", "state", "--data-root", ".", *timing)
    worker = background.worker()
    waiting = background.start("submit", "job.toml", *ENDLESS, "--wait", *on)
    eventually(lambda: any(job["steps"] for job in croton.report("status", *on)["jobs"]))
    id = croton.report("status", *on)["jobs"][0]["id"]
    worker.send_signal(signal.SIGSTOP)
    croton.report("cancel", id, *on)
    if worker_fails:
        (croton.folder / "x.npy").unlink()
    worker.send_signal(signal.SIGCONT)
    status, report = background.finish(waiting)
    assert (status, report["status"]) == (1, "cancelled")
    assert croton.report("status", *on)["jobs"][0]["status"] == "cancelled"
