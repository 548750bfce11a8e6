"""`mlp` in eager PyTorch: alone, or as one rank of DDP over Gloo."""

import argparse
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import nn

from . import fashion


class Trainer:
    def __init__(self, adam_form: str, data: Sequence[torch.Tensor], rank: int, ranks: int) -> None:
        self.images, self.labels = data
        self.rank, self.ranks = rank, ranks
        torch.manual_seed(0)
        a, b, c, d = fashion.WIDTHS
        relu = nn.ReLU(inplace=True)
        model = nn.Sequential(nn.Linear(a, b), relu, nn.Linear(b, c), relu, nn.Linear(c, d))
        self.initial = [weight.detach().clone() for weight in model.parameters()]
        if ranks > 1:
            model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        self.model = model
        self.optimizer = torch.optim.Adam(
            model.parameters(), fashion.LEARNING_RATE, **{adam_form: True}
        )

    def train(self, batches: Sequence[NDArray[np.int64]]) -> float:
        """Takes a step on this rank's share of each batch, and returns the sum of its losses."""
        total = 0.0
        for batch in batches:
            rows = torch.from_numpy(batch).tensor_split(self.ranks)[self.rank]
            logits = self.model(self.images.index_select(0, rows).float().div_(255))
            loss = nn.functional.cross_entropy(logits, self.labels[rows])
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            total += loss.item() * len(rows)
        return total

    def forget(self) -> None:
        """Undoes the warm-up's learning, and keeps its buffers."""
        for weight, initial in zip(self.model.parameters(), self.initial, strict=True):
            weight.detach().copy_(initial)
            for state in self.optimizer.state[weight].values():
                state.zero_()


def sum_over_ranks(value: float) -> float:
    """Also a barrier."""
    total = torch.tensor(value, dtype=torch.float64)
    if dist.is_initialized():
        dist.all_reduce(total)
    return float(total)


def main(data_dir: Path, epochs: int, ranks: int, rendezvous: Path, rank: int) -> None:
    # Adam's moments decay into subnormals, which many processors are slow at.
    torch.set_flush_denormal(True)
    if ranks > 1:
        dist.init_process_group("gloo", rendezvous.as_uri(), rank=rank, world_size=ranks)
    data = [torch.from_numpy(array) for array in fashion.load_training_set(data_dir)]
    rows = len(data[0])
    warm_up = fashion.warm_up_batches(rows)

    def trial_seconds(adam_form: str) -> float:
        trainer = Trainer(adam_form, data, rank, ranks)
        trainer.train(warm_up[:3])
        start = time.perf_counter()
        trainer.train(warm_up)
        return sum_over_ranks(time.perf_counter() - start)

    adam_form = min(["fused", "foreach"], key=trial_seconds)
    trainer = Trainer(adam_form, data, rank, ranks)
    trainer.train(warm_up)
    trainer.forget()

    sum_over_ranks(0)
    start, steps = time.perf_counter(), 0
    for epoch in range(epochs):
        batches = fashion.shuffled_batches(rows, epoch)
        loss = sum_over_ranks(trainer.train(batches)) / rows
        steps += len(batches)
    seconds = time.perf_counter() - start

    mode = "DDP" if ranks > 1 else "eager"
    system = f"PyTorch {torch.__version__.split('+')[0]} {mode}, {adam_form} Adam"
    fashion.report(system, steps, seconds, loss)
    if ranks > 1:
        # Gloo's threads sometimes abort the interpreter as it shuts down.
        dist.barrier()
        sys.stdout.flush()
        os._exit(0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("epochs", type=int)
    parser.add_argument("ranks", type=int)
    parser.add_argument("rendezvous", type=Path)
    parser.add_argument("rank", type=int)
    main(**vars(parser.parse_args()))
