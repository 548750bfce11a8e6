"""A running mean in another process, through PyTorch's RPC."""

import multiprocessing
import tempfile
from pathlib import Path

import torch
from torch.distributed import rpc

from .running_mean import Pair, RunningMean, measure

STATE = RunningMean()


def add(pair: Pair) -> Pair:
    return STATE.add(pair)


def member(rank: int, rendezvous: Path) -> None:
    torch.set_num_threads(1)
    # The two meet through a file, so the only sockets are on loopback.
    options = rpc.TensorPipeRpcBackendOptions(init_method=rendezvous.as_uri())
    rpc.init_rpc(["client", "server"][rank], rank=rank, world_size=2, rpc_backend_options=options)
    if rank == 0:
        measure(lambda pair: rpc.rpc_sync("server", add, (pair,)))
    rpc.shutdown()


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        rendezvous = Path(scratch) / "rendezvous"
        server = multiprocessing.get_context("fork").Process(target=member, args=(1, rendezvous))
        server.start()
        member(0, rendezvous)
        server.join()


if __name__ == "__main__":
    main()
