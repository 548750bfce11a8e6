"""Calls a second on a standing cluster, and its coordinator's memory, under many gRPC clients."""

import asyncio
import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import grpc

from .harness import ROOT, BenchError, Settings, print_table, take_turns

CALLS = 6400
# Without the second, channels to one address would share a connection.
CHANNEL_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]


async def _calls_a_second(cluster: dict[str, str], clients: int) -> float:
    v1, services = grpc.protos_and_services("cluster.proto")
    token = [("authorization", f"Bearer {cluster['token']}")]
    channels = [
        grpc.aio.insecure_channel(cluster["address"], CHANNEL_OPTIONS) for _ in range(clients)
    ]
    stubs = [services.ClusterStub(channel) for channel in channels]
    zero = v1.VariableRequest(name="n", value={"dtype": "int64", "values": [0]})
    await stubs[0].CreateVariable([zero], metadata=token)
    increment = v1.Function(outputs=["n"], updates=[{"variable": "n", "value": "n + 1"}])
    function = (await stubs[0].RegisterFunction(increment, metadata=token)).id
    old_values: list[float] = []

    async def call(client: int, sequences: range) -> None:
        for sequence in sequences:
            request = v1.CallRequest(function=function, client_id=str(client), sequence=sequence)
            async for reply in stubs[client].Call([request], metadata=token):
                old_values.extend(reply.output.values)

    await asyncio.gather(*(call(client, range(1, 2)) for client in range(clients)))
    started = time.perf_counter()
    timed = range(2, 2 + CALLS // clients)
    await asyncio.gather(*(call(client, timed) for client in range(clients)))
    seconds = time.perf_counter() - started
    await asyncio.gather(*(channel.close() for channel in channels))
    if sorted(old_values) != list(range(CALLS + clients)):
        raise BenchError("the calls did not each apply once")
    return CALLS / seconds


def _measure(settings: Settings, clients: int) -> tuple[float, float]:
    with ExitStack() as stack:

        def start(*arguments: str | Path) -> subprocess.Popen[bytes]:
            process = subprocess.Popen([settings.croton, *arguments], stderr=subprocess.DEVNULL)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        state = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        coordinator, file = start("coordinator", "--state", state), state / "cluster.json"
        while not file.exists():
            if coordinator.poll() is not None:
                raise BenchError("the coordinator did not start")
            time.sleep(0.01)
        start("worker", "--cluster", file, "--threads", "1")
        rate = asyncio.run(_calls_a_second(json.loads(file.read_text()), clients))
        status = Path(f"/proc/{coordinator.pid}/status").read_text()
        return rate, int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e6


def run(settings: Settings) -> None:
    sys.path.append(str(ROOT / "proto/protos/croton/v1"))
    contenders = {str(clients): partial(_measure, settings, clients) for clients in (1, 64)}
    rows = [
        [clients, *(f"{median(figures):.0f}" for figures in zip(*rounds, strict=True))]
        for clients, rounds in take_turns(contenders, settings.rounds).items()
    ]
    print("\nclients: durable increments of one variable, on one worker\n")
    print_table(["clients", "calls a second", "coordinator's peak MB"], rows)
