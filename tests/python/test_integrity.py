"""Data that changes or is damaged reaches no result, and kills no process."""

import os
import re
import resource
import shutil
import signal
import struct
import subprocess
import tempfile
import time
import zipfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import BINARY, Croton, eventually, skip
from safetensors.numpy import save_file

# Rows of 1 KiB. A stamp holds only samples of the larger file, and ROW is in none of them.
SMALL, LARGE, ROW = 1024, 66 * 1024, 500
sizes = pytest.mark.parametrize("rows", [SMALL, LARGE], ids=["small", "large"])
SUM = """
data.d.x = "x.npy"
[[phase]]
data = "d"
accumulate = { total = "sum(cast(x, 'int64'))" }
"""
ENDLESS = "epochs = 1000000000" + SUM
LONG_PASS = SUM.replace('"x.npy"', '{ file = "x.npy", format = "bytes" }') + "batch = 1"
TIMING = ("--commit-interval=0.02", "--heartbeat-timeout=100")
RUN = ("run", "job.toml", "--out=out", "--workers=1", "--threads=1", *TIMING)
COORDINATOR = ("coordinator", "--state=state", *TIMING)


@dataclass
class Case:
    """A folder with x.npy and job.toml, and the processes that work on them."""

    croton: Croton
    stack: ExitStack
    logs: dict = field(default_factory=dict)

    @property
    def x(self):
        return self.croton.folder / "x.npy"

    def write(self, job, rows=0):
        (self.croton.folder / "job.toml").write_text(job)
        if rows:
            np.save(self.x, np.ones((rows, 256), "int32"))

    def start(self, *arguments, cache="cache", **options):
        log = self.croton.folder / f"{len(self.logs)}.log"
        with log.open("w") as out:
            options |= {"cwd": self.croton.folder, "stdout": out, "stderr": out}
            env = os.environ | {"CROTON_CACHE_DIR": cache}
            process = subprocess.Popen([BINARY, *arguments], env=env, **options)
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        self.logs[process] = log
        return process

    def commits(self):
        states = self.croton.folder.glob("**/jobs/*/commit-*.state")
        return max((int(path.name.split("-")[1]) for path in states), default=0)

    def go_on(self, process, commits=3):
        """Waits for so many more commits, which only a job that is well makes."""
        wanted = self.commits() + commits
        eventually(lambda: self.commits() >= wanted or process.poll() is not None)
        assert process.poll() is None, self.logs[process].read_text()
        return process

    def running(self):
        return self.go_on(self.start(*RUN), commits=2)

    def resumed(self, *options):
        """Runs the job again, and sees that its commits follow those that it had."""
        before, process = self.commits(), self.start(*RUN, *options)

        def has_gone_on():
            assert 0 < before <= self.commits()
            return self.commits() > before + 1 or process.poll() is not None

        eventually(has_gone_on)
        assert process.poll() is None, self.logs[process].read_text()
        return process

    def interrupt(self, process):
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 130
        return self.logs[process].read_text()

    def assert_fails(self, process, status=1, name="x.npy"):
        """It may first make only the commits that were under way."""
        most = self.commits() + 200
        eventually(lambda: process.poll() is not None or self.commits() > most)
        said = self.logs[process].read_text()
        assert process.poll() == status, said
        assert name in said.splitlines()[-1]
        assert "changed" in said.splitlines()[-1]
        assert not (self.croton.folder / "out/accumulators.safetensors").exists()

    def total(self, *options):
        return self.croton.report(*RUN, *options)["accumulators"]["d.total"]

    def cluster(self, *options):
        """Starts a standing cluster, and gives its worker."""
        self.start(*COORDINATOR, *options)
        eventually((self.croton.folder / "state/cluster.json").exists)
        return self.start("worker", "--threads=1")

    def submitted_total(self, *options):
        with tempfile.TemporaryDirectory() as out:
            result = self.croton.report("submit", "job.toml", "--wait", "--out", out, *options)
        return result["accumulators"]["d.total"]

    def job(self):
        return self.croton.report("status")["jobs"][-1]


@pytest.fixture
def case(croton, monkeypatch):
    monkeypatch.setenv("CROTON_CLUSTER", str(croton.folder / "state/cluster.json"))
    with ExitStack() as stack:
        yield Case(croton, stack)


def overwrite(path, value, offset=128 + ROW * 1024):
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), struct.pack("<i", value), offset)


@contextmanager
def time_set_back(path):
    before = path.stat()
    yield
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def edit_in_secret(path, value=7):
    with time_set_back(path):
        overwrite(path, value)


def replace_with_copy(path):
    Path(shutil.copy2(path, path.with_suffix(".copy"))).replace(path)


HARMLESS = {
    "chmod": lambda path: path.chmod(0o600),
    "chmod to the same": lambda path: path.chmod(path.stat().st_mode),
    "link": lambda path: path.with_suffix(".link").hardlink_to(path),
    "copy": replace_with_copy,
}


@sizes
def test_an_edit_that_is_undone_fails_the_job_and_loses_no_commit(case, rows):
    case.write(ENDLESS, rows)
    run = case.running()
    with time_set_back(case.x):
        overwrite(case.x, 7)
        overwrite(case.x, 1)
        case.assert_fails(run)
    case.interrupt(case.resumed())


@sizes
def test_a_touched_file_resumes(case, rows):
    case.write(ENDLESS, rows)
    case.interrupt(case.running())
    case.x.touch()
    if rows == LARGE:
        refused = case.croton.command(*RUN)
        assert (refused.returncode, "x.npy" in refused.stderr) == (2, True), refused.stderr
        remedy = re.search("`(touch .*)`", refused.stderr)[1]
        subprocess.run([*remedy.split(), case.x], check=True)
    case.interrupt(case.resumed())


def test_a_large_file_is_edited_in_mid_run_with_its_time_set_back(case):
    case.write(ENDLESS, LARGE)
    run = case.running()
    edit_in_secret(case.x)
    case.assert_fails(run)


def test_a_large_file_is_edited_before_a_resume_and_then_put_back(case):
    case.write(ENDLESS, LARGE)
    case.interrupt(case.running())
    edit_in_secret(case.x)
    case.assert_fails(case.start(*RUN), status=2)
    edit_in_secret(case.x, 1)
    case.interrupt(case.resumed())


def test_one_pass_over_a_large_file_never_gives_the_old_result(case):
    case.write(SUM, LARGE)
    assert case.total() == case.total() == LARGE * 256
    edit_in_secret(case.x)
    results = case.croton.folder / "out/accumulators.safetensors"
    old, again = results.read_bytes(), case.croton.command(*RUN)
    assert (again.returncode, "x.npy" in again.stderr) == (2, True), again.stderr
    assert results.read_bytes() == old
    assert case.total("--fresh") == LARGE * 256 + 6


def test_a_run_with_no_hash_goes_on_over_a_copy_when_its_user_vouches_for_it(case):
    case.write(LONG_PASS, LARGE)
    case.interrupt(case.running())
    for hash in case.croton.folder.glob("out/.state/versions/" + "?" * 64):
        hash.unlink()
    replace_with_copy(case.x)
    commits, refused = case.commits(), case.croton.command(*RUN)
    assert (refused.returncode, "--same-data" in refused.stderr) == (2, True), refused.stderr
    assert case.commits() == commits
    case.interrupt(case.resumed("--same-data"))
    case.interrupt(case.resumed())


def test_a_long_single_pass_comes_to_know_its_files_hash(case):
    case.write(LONG_PASS, LARGE)
    run = case.running()
    eventually(lambda: len(list(case.croton.folder.glob("out/.state/versions/[!.]*"))) == 2)
    case.interrupt(run)
    replace_with_copy(case.x)
    case.interrupt(case.resumed())
    edit_in_secret(case.x)
    case.assert_fails(case.start(*RUN), status=2)


@pytest.mark.parametrize("name", ["w.safetensors", "w.npy"])
def test_a_large_init_or_load_file_is_edited_with_its_time_set_back(case, name):
    path, weights = case.croton.folder / name, np.ones((LARGE, 256), "int32")
    if name == "w.npy":
        np.save(path, weights)
        keys = "graph = \"w = load('w.npy')\""
    else:
        save_file({"w": weights}, path)
        keys = f"init = '{name}'\ngraph = \"w = shared(zeros([{LARGE}, 256], 'int32'))\""
    case.write(keys + SUM.replace("cast(x, 'int64')", f"x * w[{ROW}]"), rows=1)
    case.cluster()
    assert case.total() == case.submitted_total() == case.submitted_total() == 256
    edit_in_secret(path)
    assert "has changed" in case.croton.command("submit", "job.toml").stderr
    again = case.croton.command(*RUN)
    assert (again.returncode, name in again.stderr) == (2, True), again.stderr
    assert case.total("--fresh") == 262


@sizes
@pytest.mark.parametrize("change", HARMLESS)
def test_the_same_contents_go_on_and_resume(case, rows, change):
    case.write(ENDLESS, rows)
    run = case.running()
    HARMLESS[change](case.x)
    case.interrupt(case.go_on(run, commits=5))
    replace_with_copy(case.x)
    if rows == SMALL:
        case.x.touch()
    case.interrupt(case.resumed())


def test_a_run_that_the_first_release_began_on_a_large_file_resumes(case):
    case.write(ENDLESS)
    np.lib.format.open_memmap(case.x, "w+", "int32", (LARGE, 256))
    os.utime(case.x, (1000, 1000))
    case.interrupt(case.running())
    state = case.croton.folder / "out/.state"
    its_id = "0a01f6601209ead72a23dffbf8b34f82e028644d1f25071f371085fc3161325a"
    assert (state / "job").read_text().strip() == its_id
    shutil.rmtree(state / "versions")
    replace_with_copy(case.x)
    case.interrupt(case.resumed())


@pytest.fixture(params=["on a disk", "in memory"])
def anywhere(request, case):
    if request.param == "in memory":
        if not os.access("/dev/shm", os.W_OK) or shutil.disk_usage("/dev/shm").free < 1 << 28:
            skip("data in memory", "256 MiB in /dev/shm")
        folder = case.stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
        case.x.symlink_to(Path(folder, "x.npy"))
    return case


@sizes
@pytest.mark.parametrize("is_mapped_first", [True, False])
def test_a_write_through_a_mapping_fails_the_job(anywhere, rows, is_mapped_first):
    anywhere.write(ENDLESS, rows)
    if is_mapped_first:
        # The page is then dirty, and writing to it again causes no fault.
        mapped = np.load(anywhere.x, mmap_mode="r+")
        mapped[ROW] = 1
    run = anywhere.running()
    # For two seconds, a small file is hashed at every span.
    eventually(lambda: rows == LARGE or time.time() > anywhere.x.stat().st_ctime + 3.2)
    anywhere.go_on(run)
    if not is_mapped_first:
        mapped = np.load(anywhere.x, mmap_mode="r+")
    mapped[ROW] += 1
    del mapped
    anywhere.assert_fails(run)


def test_a_write_through_a_mapping_before_a_resume_never_passes(anywhere):
    anywhere.write(ENDLESS, LARGE)
    mapped = np.load(anywhere.x, mmap_mode="r+")
    mapped[ROW] = 1
    anywhere.interrupt(anywhere.running())
    with time_set_back(anywhere.x.resolve()):
        mapped[ROW] += 1
    anywhere.assert_fails(anywhere.start(*RUN), status=2)


@sizes
def test_a_link_is_pointed_at_a_file_with_the_same_times(case, rows):
    case.write(ENDLESS, rows)
    first, second = case.x.rename(case.x.with_stem("a")), case.x.with_stem("b")
    edit_in_secret(Path(shutil.copy2(first, second)))
    case.x.symlink_to(first)
    run = case.running()
    (link := case.x.with_stem("link")).symlink_to(second)
    link.replace(case.x)
    case.assert_fails(run)
    assert case.start(*RUN).wait(120) == 2


def test_a_pattern_that_gains_a_match_is_another_job(case):
    case.write(ENDLESS.replace("x.npy", "x*.npy").replace("[[", 'stop = "d.total != 256"\n[['), 1)
    run = case.running()
    shutil.copy(case.x, case.x.with_stem("x2"))
    case.interrupt(case.go_on(run))
    assert "other data" in case.croton.command(*RUN).stderr


def test_workers_outlive_a_file_that_is_saved_again(case):
    case.write(ENDLESS + "batch = 64\nshuffle = true", SMALL)
    worker = case.cluster("--data-root=.")
    case.croton.report("submit", "job.toml")
    case.go_on(worker)
    # As `np.save` starts.
    os.truncate(case.x, 0)
    eventually(lambda: case.job()["status"] == "failed" or worker.poll() is not None)
    assert worker.poll() is None
    assert "x.npy: the file has changed" in case.job()["error"]

    case.write(ENDLESS, SMALL)
    case.croton.report("resume", case.job()["id"])
    case.go_on(worker)


def test_a_library_users_process_outlives_it_too(python):
    code = f"""
        import os, time, numpy as np, croton as ct
        np.save("x.npy", np.ones(({SMALL}, 256), "int32"))
        x = ct.input("x", "int32", [None, 256])
        phase = ct.Phase({{x: "x.npy"}}, batch=64, shuffle=True, accumulate={{"sum": x.sum()}})
        running = ct.Session().submit(ct.Job([phase], epochs=10**9))
        while not running.progress.passes:
            time.sleep(0.01)
        os.truncate("x.npy", 0)
        try:
            running.wait()
        except ct.DataError as error:
            print(error)
    """
    assert "x.npy: the file has changed" in python.finish(python.script(code))


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_local_session_never_gives_the_old_result(case, cluster, package, scope, is_loaded):
    case.croton.save(one=np.ones((1, 256), "int32"))
    loads = SUM.replace("x.npy", "one.npy").replace("(x,", f"(x * load('x.npy')[{ROW}],")
    case.write(loads if is_loaded else SUM, LARGE)

    def total():
        job = package.Job.load(case.croton.folder / "job.toml")
        return cluster.run(job).accumulators["d.total"]

    old = 256 if is_loaded else LARGE * 256
    assert total() == old
    edit_in_secret(case.x)
    assert total() == old + 6


@pytest.mark.parametrize("options", [["--data-root=."], []], ids=["in place", "uploaded"])
def test_a_cluster_never_gives_the_old_result(case, options):
    case.write("epochs = 2" + SUM, LARGE)
    case.cluster(*options)
    assert case.submitted_total() == LARGE * 256
    hashes = "state/versions/[0-9a-f]*" if options else "state/blobs/blake3/*"
    eventually(lambda: any(case.croton.folder.glob(hashes)))
    replace_with_copy(case.x)
    assert case.submitted_total() == LARGE * 256
    edit_in_secret(case.x)
    assert "x.npy: the file has changed" in case.croton.command("submit", "job.toml").stderr
    assert case.submitted_total("--fresh") == LARGE * 256 + 6


def test_a_clusters_job_resumes_only_over_the_same_contents(case):
    case.write(ENDLESS, LARGE)
    worker = case.cluster("--data-root=.")
    job = case.croton.report("submit", "job.toml")["id"]
    case.go_on(worker)
    eventually(lambda: any(case.croton.folder.glob("state/versions/[!.]*")))
    for change in replace_with_copy, edit_in_secret:
        case.croton.report("cancel", job)
        change(case.x)
        case.croton.report("resume", job)
        if change is replace_with_copy:
            case.go_on(worker, commits=5)
    most = case.commits() + 200
    eventually(lambda: case.job()["status"] == "failed" or case.commits() > most)
    assert "x.npy: the file has changed" in case.job()["error"]


@sizes
def test_a_damaged_upload_is_sent_again(case, rows):
    case.write(SUM, rows)
    case.cluster()
    assert case.submitted_total() == rows * 256
    [upload] = case.croton.folder.glob("state/blobs/blake3/*")
    edit_in_secret(upload)
    assert case.submitted_total("--set=seed=2") == rows * 256
    edit_in_secret(upload)
    assert case.submitted_total() == rows * 256
    assert upload.read_bytes() == case.x.read_bytes()


@pytest.mark.parametrize("rows", [8, 20 * 1024], ids=["small", "large"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_a_flipped_bit_in_a_stored_npz_member_is_refused(case, rows, order):
    path = case.croton.folder / "x.npz"
    np.savez(path, intact=np.arange(5), x=np.full((rows, 256), 4, "int32", order))
    case.write(SUM.replace('"x.npy"', '{ file = "x.npz", key = "x" }'))
    assert case.total() == rows * 1024
    overwrite(path, 4 | 1 << 18, path.read_bytes().index(struct.pack("<i", 4) * 100) + 400)
    assert zipfile.ZipFile(path).testzip() == "x.npy"
    refused = case.croton.command(*RUN, "--fresh")
    assert refused.returncode == 2
    assert all(word in refused.stderr for word in ("x.npz", "CRC"))
    assert case.total("--fresh", "--set=data.d.x.key='intact'") == 10


def test_a_flipped_bit_in_a_parquet_page_is_refused(case):
    path, table = case.croton.folder / "x.parquet", pa.table({"x": np.full(999, 4, "int32")})
    pq.write_table(table, path, compression="none", use_dictionary=False, write_page_checksum=True)
    overwrite(path, 4 | 1 << 18, path.read_bytes().index(struct.pack("<i", 4) * 100) + 400)
    assert "CRC" in case.croton.refusal(SUM.replace("x.npy", "x.parquet"))


ROWS = 100_000
CACHED = {
    "table": 'data.d.x = "x.csv"',
    "array": 'data.d.x = "x.npy"',
    "split": 'data.all.x = "plain.npy"\nsplit.d = { from = "all", permute = 1 }',
}


def write_cached(case, kind, keys=""):
    numbers = np.arange(ROWS)
    np.savetxt(case.croton.folder / "x.csv", numbers, "%d", header="n", comments="")
    case.croton.save(x=numbers.astype(">i8"), plain=numbers)
    case.write(keys + SUM.replace('data.d.x = "x.npy"', CACHED[kind]) + "shuffle = true")
    return numbers.sum()


def zero_a_page(entry):
    with entry.open("r+b") as file:
        os.pwrite(file.fileno(), bytes(4096), 40960)


@pytest.mark.parametrize("kind", CACHED)
def test_a_damaged_cache_entry_is_decoded_again(case, kind):
    total = write_cached(case, kind)
    assert case.total() == total
    [entry] = case.croton.folder.glob("cache/*")
    intact = entry.read_bytes()
    with time_set_back(entry):
        zero_a_page(entry)
    assert case.total("--fresh") == total
    assert entry.read_bytes() == intact


@pytest.mark.parametrize("damage", [zero_a_page, lambda path: os.truncate(path, 0), Path.unlink])
def test_a_job_goes_on_when_its_cache_is_damaged_under_it(case, damage):
    write_cached(case, "table", f'epochs = 1000000000\nstop = "d.total != {sum(range(ROWS))}"')
    run = case.running()
    [entry] = case.croton.folder.glob("cache/*")
    damage(entry)
    assert "ended" not in case.interrupt(case.go_on(run, commits=10))


def test_many_columns_of_many_files_need_few_descriptors(case):
    for part in range(40):
        (case.croton.folder / f"{part}.csv").write_text(f"n\n{part}\n")
    columns = "\n".join(f'data.d.{name} = "*.csv"' for name in "abcdefghijk")
    case.write(SUM.replace('data.d.x = "x.npy"', columns).replace("(x,", "(a+b+c+d+e+f+g+h+i+j+k,"))

    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    run = case.start(*RUN, preexec_fn=limit)
    assert run.wait(120) == 0, case.logs[run].read_text()
    assert case.total() == 11 * sum(range(40))
