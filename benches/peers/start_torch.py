"""The step of start.toml, as one of two ranks under `torchrun`."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist


def main(folder: Path) -> None:
    dist.init_process_group("gloo")
    x, y = (
        torch.from_numpy(np.load(folder / f"{name}.npy")).chunk(2)[dist.get_rank()] for name in "xy"
    )
    weights = torch.zeros(4, requires_grad=True)
    [gradient] = torch.autograd.grad((x @ weights - y).square().mean() / 2, weights)
    dist.all_reduce(gradient)
    if dist.get_rank() == 0:
        print(json.dumps({"weights": (weights - 0.1 * gradient).tolist()}), flush=True)
    # Gloo's threads sometimes abort the interpreter as it shuts down.
    dist.barrier()
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
