"""Stands in for a kubelet: runs each pod's own commands as processes on a machine of its own.

They get the pod's user, environment, volumes and address, and no image but the `croton` binary.
Run as a program, this file stands in for `kubectl port-forward`, which needs a kubelet too.
"""

import asyncio
import base64
import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path


def expand(word, variables):
    """As Kubernetes does in a command."""
    meanings = {"$$": "$"} | {f"$({name})": value for name, value in variables.items()}
    return re.sub(r"\$\$|\$\(\w+\)", lambda found: meanings.get(found[0], found[0]), word)


class Pod:
    def __init__(self, kubelet, machine, pod):
        self.machine, self.name, self.spec = machine, pod["metadata"]["name"], pod["spec"]
        self.waiting = [*self.spec.get("initContainers", []), *self.spec["containers"]]
        self.process, self.phase = None, "Pending"
        self.mounts = {
            mount["name"]: mount for each in self.waiting for mount in each["volumeMounts"]
        }
        machine.shell('install -D "$1" /mnt/image/croton', kubelet.binary)
        machine.run("mount", "--bind", kubelet.hosts, "/etc/hosts")
        for volume in self.spec["volumes"]:
            self.mount(kubelet, volume, self.mounts[volume["name"]])
        machine.shell("mount -t tmpfs -o ro none /tmp; mount -o remount,bind,ro /mnt")

    def mount(self, kubelet, volume, mount):
        folder, files, mode = self.machine.folder / volume["name"], {}, 0o644
        if claim := volume.get("persistentVolumeClaim"):
            folder = kubelet.claims / claim["claimName"]
        elif secret := volume.get("secret"):
            data, mode = kubelet.get("secret", secret["secretName"])["data"], secret["defaultMode"]
            files = {name: base64.b64decode(text) for name, text in data.items()}
        elif config := volume.get("configMap"):
            data = kubelet.get("configmap", config["name"])["data"]
            files = {name: text.encode() for name, text in data.items()}
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).write_bytes(content)
            (folder / name).chmod(mode)
        group = self.spec["securityContext"]["fsGroup"]
        access = "ro" if mount.get("readOnly") else "rw"
        script = 'chgrp -R "$1" "$2"; chmod 2770 "$2"; mkdir "$3"; mount --bind -o "$4" "$2" "$3"'
        self.machine.shell(script, str(group), folder, mount["mountPath"], access)

    def host_line(self, service):
        return f"{self.machine.address} {service} pod-{self.name}\n"

    def command(self, container, words):
        fields = {"metadata.name": self.name, "status.podIP": self.machine.address}
        variables = {
            variable["name"]: variable.get("value")
            or fields[variable["valueFrom"]["fieldRef"]["fieldPath"]]
            for variable in container["env"]
        }
        security = self.spec["securityContext"]
        return [
            *["unshare", "--pid", "--mount-proc", "--kill-child", "setpriv", "--clear-groups"],
            *[f"--reuid={security['runAsUser']}", f"--regid={security['runAsGroup']}"],
            *["env", "-i", "PATH=/mnt/image:/usr/bin:/bin"],
            *(f"{name}={value}" for name, value in variables.items()),
            *(expand(word, variables) for word in words),
        ]

    def exec(self, *words):
        return self.machine.attempt(*self.command(self.spec["containers"][0], words))

    def passes(self, probe):
        check = self.spec["containers"][0][probe]
        if "exec" in check:
            return self.exec(*check["exec"]["command"]).returncode == 0
        connect = f": < /dev/tcp/{self.machine.address}/{check['tcpSocket']['port']}"
        return self.machine.attempt("bash", "-c", connect).returncode == 0

    def advance(self):
        """Gives its new status, if that has changed."""
        code = self.process.poll() if self.process else 0
        if self.phase in ("Succeeded", "Failed"):
            return None
        if code == 0 and self.waiting:
            self.container = self.waiting.pop(0)
            command = self.command(self.container, self.container["command"])
            with (self.machine.folder / "log").open("a") as log:
                self.process = self.machine.start(*command, stdout=log, stderr=subprocess.STDOUT)
        elif code is not None:
            self.phase = "Failed" if code else "Succeeded"
            ended = {"name": self.container["name"], "state": {"terminated": {"exitCode": code}}}
            ended |= {"image": "", "imageID": "", "ready": False, "restartCount": 0}
            statuses = "initContainerStatuses" if self.waiting else "containerStatuses"
            return {"phase": self.phase, statuses: [ended], "conditions": []}
        elif self.phase == "Pending" and not self.waiting and self.passes("readinessProbe"):
            self.phase = "Running"
            return {"phase": self.phase, "conditions": [{"type": "Ready", "status": "True"}]}
        return None

    def kill(self):
        for id in self.machine.find("unshare", "--pid") + self.machine.find("croton"):
            with suppress(ProcessLookupError):
                os.kill(id, signal.SIGKILL)


class Kubelet:
    def __init__(self, kubectl, new_machine, binary, folder):
        self.kubectl, self.new_machine, self.binary = kubectl, new_machine, binary
        self.claims, self.hosts, self.pods = folder / "claims", folder / "hosts", {}
        self.hosts.write_text("")
        self.hosts.chmod(0o644)

    def get(self, *what):
        return json.loads(self.kubectl("get", *what, "--output=json"))

    def running(self, role):
        live = [pod for pod in self.pods.values() if pod.phase == "Running"]
        return [pod for pod in live if pod.spec["containers"][0]["name"] == role]

    def step(self):
        objects = self.get("pods,services")["items"]
        pods = {pod["metadata"]["uid"]: pod for pod in objects if pod["kind"] == "Pod"}
        for gone in set(self.pods) - set(pods):
            self.pods.pop(gone).kill()
        for new in set(pods) - set(self.pods):
            self.pods[new] = Pod(self, self.new_machine(), pods[new])
        names = [
            self.pods[uid].host_line(service["metadata"]["name"])
            for service in objects
            for uid, pod in pods.items()
            if service["spec"].get("clusterIP") == "None"
            and service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
        ]
        if self.hosts.read_text() != "".join(names):
            self.hosts.write_text("".join(names))
        for pod in self.pods.values():
            if status := pod.advance():
                self.report(pod, status)

    def report(self, pod, status):
        patch = ["--subresource=status", "--type=merge", "-p", json.dumps({"status": status})]
        try:
            self.kubectl("patch", "pod", pod.name, *patch)
        except AssertionError as error:
            # It may have been deleted since it was listed.
            if "(NotFound)" not in str(error):
                raise


async def forward(hosts, pod, ports):
    """Like kubectl, it keeps to one pod, and ends when that is gone."""
    lines = [line.split() for line in Path(hosts).read_text().splitlines()]
    [address] = [line[0] for line in lines if pod.replace("/", "-") in line]
    port, lost = int(ports.removeprefix(":")), asyncio.Event()

    async def copy(reader, writer):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
        writer.close()

    async def relay(reader, writer):
        try:
            far_reader, far_writer = await asyncio.open_connection(address, port)
        except OSError:
            return lost.set()
        both = copy(reader, far_writer), copy(far_reader, writer)
        await asyncio.gather(*both, return_exceptions=True)

    listener = socket.create_server(("127.0.0.1", 0))
    await asyncio.start_server(relay, sock=listener)
    print(f"Forwarding from 127.0.0.1:{listener.getsockname()[1]} -> {port}", flush=True)
    await lost.wait()
    sys.exit("error: lost connection to pod")


if __name__ == "__main__":
    asyncio.run(forward(sys.argv[1], *sys.argv[-2:]))
