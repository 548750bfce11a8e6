"""Machines that are only namespaces, on a network that reaches nothing else."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

from conftest import skip

# Ends with its standard input, and so with the test, however that ends.
HOLD = "echo; cat"


def need_namespaces(tier, as_root=False):
    user = "" if as_root else "--map-root-user"
    probe = f"unshare {user} --net --pid --fork --mount-proc ip link add type veth"
    tried = subprocess.run(probe, shell=True, capture_output=True, text=True)
    if tried.returncode:
        skip(
            tier,
            f"iproute2 and {'root' if as_root else 'user namespaces'} ({tried.stderr.strip()})",
        )


class Network:
    """A switch, and machines that are plugged into it.

    Daemons that change their user need the real root, which `as_root` keeps.
    """

    def __init__(self, folder, stack, as_root=False):
        self.folder, self.stack, self.machines = folder, stack, {}
        self.user = [] if as_root else ["--user", "--preserve-credentials"]
        self.switch = self.hold("unshare", "--net", *([] if as_root else ["--map-root-user"]))
        self.ip(self.switch, "link add name switch up type bridge")

    def spawn(self, *command, **options):
        process = self.stack.enter_context(subprocess.Popen(command, text=True, **options))
        self.stack.callback(process.kill)
        return process

    def hold(self, *command):
        holder = self.spawn(
            *command, "sh", "-c", HOLD, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert holder.stdout.readline()
        return holder.pid

    def enter(self, holder):
        return ["nsenter", f"--target={holder}", "--net", *self.user]

    def ip(self, holder, command):
        subprocess.run([*self.enter(holder), "ip", *command.split()], check=True)

    def add(self, name):
        holder = self.machines[name] = self.hold(*self.enter(self.switch), "unshare", "--net")
        self.ip(self.switch, f"link add name {name} type veth peer name eth0 netns {holder}")
        self.ip(self.switch, f"link set dev {name} master switch up")
        self.ip(holder, f"address add {self.address(name)}/24 dev eth0")
        for device in "eth0", "lo":
            self.ip(holder, f"link set dev {device} up")
        (self.folder / "machines" / name).mkdir(parents=True)
        return self.folder / "machines" / name

    def address(self, name):
        return f"10.9.0.{list(self.machines).index(name) + 1}"


class Machine:
    """One that stays up, with its own name, processes, /etc/hosts, /run and /mnt.

    All that runs on it ends with the network.
    """

    def __init__(self, network, name):
        self.network, self.name, self.folder = network, name, network.add(name)
        self.address = network.address(name)
        namespaces = ["unshare", "--mount", "--uts", "--pid", "--mount-proc", "--kill-child"]
        self.holder = network.hold(*network.enter(network.machines[name]), *namespaces)
        self.shell('hostname "$1"; mount -t tmpfs none /run; mount -t tmpfs none /mnt', name)
        # As on Debian, its own name stands for its loopback.
        self.replace("/etc/hosts", f"127.0.0.1 localhost\n127.0.1.1 {name}\n")
        self.replace("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\n")

    def _entering(self, cwd):
        namespaces = ["--mount", "--uts", f"--pid=/proc/{self.holder}/ns/pid_for_children"]
        return [*self.network.enter(self.holder), *namespaces, "env", f"--chdir={cwd}"]

    def start(self, *command, cwd="/", **options):
        options = {"stdin": subprocess.DEVNULL} | options
        return self.network.spawn(*self._entering(cwd), *command, **options)

    def daemon(self, *command, **options):
        with (self.folder / f"{Path(command[0]).name}.log").open("a") as log:
            return self.start(*command, stdout=log, stderr=log, **options)

    def attempt(self, *command, cwd="/", input="", **options):
        command = [*self._entering(cwd), *command]
        return subprocess.run(
            command, input=input, capture_output=True, text=True, timeout=300, **options
        )

    def run(self, *command, **options):
        process = self.attempt(*command, **options)
        assert process.returncode == 0, process.stderr
        return process.stdout

    def shell(self, script, *arguments):
        return self.run("sh", "-ec", script, "sh", *arguments)

    def path(self, inside):
        return Path(f"/proc/{self.holder}/root{inside}")

    def replace(self, system_file, text):
        copy = self.folder / Path(system_file).name
        copy.write_text(text)
        copy.chmod(0o644)
        self.run("mount", "--bind", copy, system_file)

    def processes(self):
        """The arguments of each, by its id."""
        found, network = {}, Path(f"/proc/{self.holder}/ns/net").readlink()
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if (folder / "ns/net").readlink() == network:
                    words = os.fsdecode((folder / "cmdline").read_bytes())
                    found[int(folder.name)] = words.split("\0")[:-1]
        return {id: words for id, words in found.items() if words}

    def find(self, program, *first):
        return [
            id
            for id, (path, *arguments) in self.processes().items()
            if Path(path).name == program and tuple(arguments[: len(first)]) == first
        ]
