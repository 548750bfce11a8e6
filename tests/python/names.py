"""Lists the ops, Python names and options that the docs show, and tells which have been lost."""

import inspect
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Their constructors are internal.
MADE_BY_CROTON = {
    "Accumulator", "Backward", "Buffer", "CustomOp", "Function", "Initializer", "Length",
    "Optimizer", "Outcome", "Pass", "Progress", "RunningJob",
}  # fmt: skip


def op_names():
    """A Rust test holds this page to the registry."""
    return re.findall(r"^\| `(\w+\(.*?\))` \|", (ROOT / "docs/ops.md").read_text(), re.M)


def signature(function, is_method=False):
    """Without annotations, and with ", " only between parameters."""
    parameters = list(inspect.signature(function).parameters.values())[is_method:]
    bare = inspect.Signature(
        [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    )
    text = str(bare)
    for parameter in parameters:
        text = text.replace(f"={parameter.default!r}", f"={parameter.default!r}".replace(", ", ","))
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
    classes = [member for member in public.values() if isinstance(member, type)]
    for name, member in public.items():
        if member in classes:
            is_plain = name in MADE_BY_CROTON or issubclass(member, Exception)
            yield name if is_plain else name + signature(member)
            bases = (base for base in member.__mro__[1:] if base in (*classes, Exception, tuple))
            yield from (f"{name} extends {base.__name__}" for base in bases)
            yield from members(name, member, classes)
        elif callable(member):
            yield name + signature(member)
        else:
            yield name
            yield from members(name, type(member), classes)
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
    for entry in (" ".join(text.split()) for text in entries if text.startswith(" ")):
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
            yield from (f"{subject} may be {choice}" for choice in values.split(", "))
        yield from (
            f"{subject} reads {variable}" for variable in re.findall(r"\[env: (\w+)", entry)
        )


def today(croton, package):
    ops = (f"op {line}" for line in op_names())
    python = (f"python {line}" for line in python_names(package))
    return sorted({*ops, *python, *cli_names(croton)})


def calls(parameters):
    """What a caller may rely on, and the names that it must give."""
    listed = parameters.removesuffix(")").split(", ") if parameters != ")" else []
    by_name = listed.index("/") if "/" in listed else 0
    promises, required, is_positional = set(), set(), True
    for position, parameter in enumerate(parameter for parameter in listed if parameter != "/"):
        name, _, default = parameter.partition("=")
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
