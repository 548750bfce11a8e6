"""Lists the public names, one to a line, and tells which lines of an earlier list are lost.

Run as a program, it prints the list. `scripts/write_fixtures.py names` stores that.
"""

import gzip
import importlib
import inspect
import json
import re
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from conftest import Croton, eventually
from test_dashboard import Cluster

ROOT = Path(__file__).parents[2]
# Their constructors are internal.
MADE_BY_CROTON = {
    "Accumulator", "Backward", "Buffer", "CustomOp", "Function", "Initializer", "Length",
    "Optimizer", "Outcome", "Pass", "Progress", "RunningJob",
}  # fmt: skip
JOB = """
graph = '''
W = shared(0.0)
LOSS = mean((x - W) ** 2)
'''
keep = { min = "PHASE.MEAN" }
data.train = { x = "x.npy" }
[[phase]]
name = "PHASE"
data = "train"
batch = 4
update = { W = "W + 1" }
accumulate = { MEAN = "mean(LOSS)" }
"""
JSON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}


def op_names():
    """A Rust test holds this page to the registry."""
    return re.findall(r"^\| `(\w+\(.*?\))` \|", (ROOT / "docs/ops.md").read_text(), re.M)


def signature(function, is_method=False):
    """Without annotations, and with ", " only between parameters."""
    parameters = list(inspect.signature(function).parameters.values())[is_method:]
    bare = inspect.Signature([own.replace(annotation=own.empty) for own in parameters])
    text = str(bare)
    for own in parameters:
        text = text.replace(f"={own.default!r}", f"={own.default!r}".replace(", ", ","))
    return text


def members(name, kind, public):
    """Leaves out what a public or built-in base has."""
    for base in kind.__mro__:
        if base is not kind and (base in public or base.__module__ == "builtins"):
            continue
        for member in {*vars(base), *inspect.get_annotations(base)}:
            if not member.startswith("_"):
                value = getattr(kind, member, None)
                is_method = not isinstance(vars(base).get(member), staticmethod | classmethod)
                yield f"{name}.{member}{signature(value, is_method) if callable(value) else ''}"


def python_names(package):
    public = {name: getattr(package, name) for name in package.__all__}
    classes = [own for own in public.values() if isinstance(own, type)]
    for name, own in public.items():
        if own in classes:
            is_plain = name in MADE_BY_CROTON or issubclass(own, Exception)
            yield name if is_plain else name + signature(own)
            bases = (base for base in own.__mro__[1:] if base in (*classes, Exception, tuple))
            yield from (f"{name} extends {base.__name__}" for base in bases)
            yield from members(name, own, classes)
        elif callable(own):
            yield name + signature(own)
        else:
            yield name
            yield from members(name, type(own), classes)
    # A network makes its methods on demand: the ops, which are listed already, and a few more.
    made = {*dir(package.Network())} - {*dir(package.Network), *public}
    yield from (f"Network.{name}" for name in made if not name.startswith("_"))


def cli_names(croton, *command):
    page = croton.command(*command, "--help").stdout
    name = " ".join(["croton", *command])
    yield name
    # An entry goes on over the lines that are indented further.
    entries = re.split(r"\n(?= {0,6}\S)", page.partition("\nExamples:")[0])
    arguments = 0
    for entry in (" ".join(own.split()) for own in entries if own.startswith(" ")):
        if option := re.match(r"(?:(-\w), )?(--[\w-]+)( \[?<)?", entry):
            short, long, value = option.groups()
            if command and long == "--help":
                continue
            subject = f"{name} {long}"
            yield subject + {None: "", " <": " VALUE", " [<": " [VALUE]"}[value]
            if short:
                yield f"{subject} is also {short}"
        elif entry[0] in "<[":
            arguments += 1
            subject = f"{name} argument {arguments}"
            yield subject
            if entry[0] == "[":
                yield f"{subject} is optional"
        else:
            if (word := entry.split()[0]) != "help":
                yield from cli_names(croton, *command, word)
            continue
        for values in re.findall(r"\[possible values: (.*?)\]", entry):
            yield from (f"{subject} may be {own}" for own in values.split(", "))
        yield from (f"{subject} reads {own}" for own in re.findall(r"\[env: (\w+)", entry))


def local_documents(croton):
    croton.save(x=np.arange(8, dtype="float32"))
    np.savez(croton.folder / "set.npz", x=np.arange(8), y=np.arange(8))
    (croton.folder / "table.csv").write_bytes(table := b"a,b\n1,2\n3,4\n")
    for part in "1.csv.gz", "2.csv.gz":
        (croton.folder / part).write_bytes(gzip.compress(table))
    (croton.folder / "job.toml").write_text(JOB)

    yield "init", croton.report("init", "demo")
    yield "completions", croton.report("completions", "bash")
    yield "check", croton.report("check", "job.toml")
    yield "verify", croton.report("verify", "job.toml")
    yield "run", croton.report("run", "job.toml", "--threads=1", "--out=out")
    yield "result.json", json.loads((croton.folder / "out/result.json").read_text())
    for line in (croton.folder / "out/metrics.jsonl").read_text().splitlines():
        yield "metrics.jsonl", json.loads(line)
    for file in "x.npy", "set.npz", "*.csv.gz":
        yield "inspect", croton.report("inspect", file)
    yield "stats", croton.report("stats", "table.csv", "--threads=1")
    yield "refusal", json.loads(croton.command("check", "missing.toml", "--json").stdout)
    found = croton.report("devices")
    # After the processor, they differ between machines.
    del found["devices"][1:]
    yield "devices", found
    for launcher, *options in ["slurm"], ["kubernetes", "--image=i"], ["ssh", "--hosts=127.0.0.1"]:
        printed = croton.report("launch", launcher, "job.toml", "--dry-run", *options)
        # What a manifest holds is internal.
        printed.get("items", []).clear()
        yield f"launch {launcher} --dry-run", printed


def cluster_documents(cluster):
    report = cluster.report
    yield "cluster.json", cluster.file
    # With no worker yet, the job cannot end before it is cancelled.
    yield "submit", (job := report("submit", "job.toml"))
    yield "cancel", report("cancel", job["id"])
    eventually(lambda: report("status")["jobs"][0]["status"] == "cancelled")
    yield "resume", report("resume", job["id"])
    cluster.worker("only")
    yield "fetch", report("fetch", job["id"], "--wait", "--out=fetched")
    yield "submit --wait", report("submit", "job.toml", "--wait", "--out=submitted")
    yield "logs", report("logs", job["id"])
    yield "set", report("set", "v", "1.5")
    yield "get", report("get", "v")
    yield "status", report("status")
    yield "remove", report("remove", job["id"])
    yield "drain", report("drain", "only")


def json_keys(value, path=""):
    if path:
        yield f"{path}: {JSON_TYPES.get(type(value), 'number')}"
    if isinstance(value, dict):
        for key, own in value.items():
            yield from json_keys(own, f"{path}.{key}")
    elif isinstance(value, list):
        for own in value:
            yield from json_keys(own, f"{path}[]")


def output_names(croton):
    documents = list(local_documents(croton))
    with ExitStack() as stack:
        cluster = Cluster(croton, stack)
        # Only with TLS does cluster.json have all its keys.
        cluster.start("--tls")
        documents += cluster_documents(cluster)
        metrics = cluster.ask("/metrics", cluster.token).text
    for source, document in documents:
        yield from (f"json {source} {key}" for key in json_keys(document))
    # Samples come and go, but a metric is always declared.
    yield from (f"metric {own}" for own in re.findall(r"^# TYPE (.*)", metrics, re.M))


def today(croton, package):
    ops = (f"op {own}" for own in op_names())
    python = (f"python {own}" for own in python_names(package))
    return sorted({*ops, *python, *cli_names(croton), *output_names(croton)})


def calls(parameters):
    """What a caller may rely on, and the names that it must give."""
    listed = parameters.removesuffix(")").split(", ") if parameters != ")" else []
    by_name = listed.index("/") if "/" in listed else 0
    promises, required, is_positional = set(), set(), True
    for position, own in enumerate(own for own in listed if own != "/"):
        name, _, default = own.partition("=")
        if is_positional and name != "*" and not name.startswith("**"):
            promises.add((name, position))
        if name.startswith("*"):
            is_positional = False
        elif default:
            promises.add((name, default))
        else:
            required.add(name)
        if position >= by_name and name != "*":
            promises.add(name)
    return promises, required


def lost(released, lines):
    """The released lines that no longer hold. A callable may gain parameters that have defaults."""
    now = dict(line.partition("(")[::2] for line in lines)

    def holds(line):
        name, _, parameters = line.partition("(")
        if not parameters or not now.get(name):
            return line in lines
        (promised, required), (promises, requires) = calls(parameters), calls(now[name])
        return promised <= promises and requires <= required

    return [line for line in released if not holds(line)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(*today(Croton(Path(folder)), importlib.import_module("croton")), sep="\n")
