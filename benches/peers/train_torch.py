"""Training in PyTorch: eager or compiled, and alone or as one rank of DDP over Gloo."""

import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import nn

from . import fashion, gpu_torch
from .course import Course


@dataclass(frozen=True)
class Tuning:
    compiled: bool
    adam: str = "fused"
    channels_last: bool = False


class Loss(nn.Module):  # type: ignore[misc]
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = getattr(gpu_torch, name)()
        self.loss_of: Callable[..., torch.Tensor]
        self.loss_of = gpu_torch.text_loss if name == "gpt" else gpu_torch.image_loss
        for module in self.modules():
            if isinstance(module, nn.ReLU):
                module.inplace = True

    def forward(self, *columns: torch.Tensor) -> torch.Tensor:
        return self.loss_of(self.model, *columns)


class Trainer:
    def __init__(self, name: str, tuning: Tuning, columns: Sequence[torch.Tensor]) -> None:
        self.columns = columns
        self.rank: int = dist.get_rank() if dist.is_initialized() else 0
        self.ranks: int = dist.get_world_size() if dist.is_initialized() else 1
        torch.manual_seed(0)
        model: nn.Module = Loss(name)
        if tuning.channels_last:
            model = model.to(memory_format=torch.channels_last)
        self.initial = [weight.detach().clone() for weight in model.parameters()]
        if self.ranks > 1:
            model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        if tuning.compiled:
            model.compile(dynamic=False)
        self.model = model
        rate = 3e-4 if name == "gpt" else fashion.LEARNING_RATE
        self.optimizer = torch.optim.Adam(model.parameters(), rate, **{tuning.adam: True})

    def train(self, batches: Sequence[NDArray[np.int64]]) -> float:
        """Takes a step on this rank's share of each batch, and returns the sum of its losses."""
        total = 0.0
        for batch in batches:
            rows = torch.from_numpy(batch).tensor_split(self.ranks)[self.rank]
            loss = self.model(*(column.index_select(0, rows) for column in self.columns))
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


def load(course: Course) -> list[torch.Tensor]:
    if course.model != "gpt":
        return [torch.from_numpy(array) for array in fashion.load_training_set(course.data_dir)]
    text = bytearray((course.data_dir / "text.txt").read_bytes())
    return [torch.frombuffer(text, dtype=torch.uint8).unfold(0, gpu_torch.CONTEXT + 1, 1)]


def main(course: Course, compiled: bool, ranks: int, rendezvous: Path, rank: int) -> None:
    # Adam's moments decay into subnormals, which many processors are slow at.
    torch.set_flush_denormal(True)
    if ranks > 1:
        dist.init_process_group("gloo", rendezvous.as_uri(), rank=rank, world_size=ranks)
    columns = load(course)
    rows = len(columns[0])
    warm_up = course.warm_up(rows)

    def trial(tuning: Tuning) -> tuple[float, Trainer, Tuning]:
        trainer = Trainer(course.model, tuning, columns)
        trainer.train(warm_up[-2:])
        start = time.perf_counter()
        trainer.train(warm_up)
        return sum_over_ranks(time.perf_counter() - start), trainer, tuning

    # The setting that matters most for this model is tried both ways.
    usual = Tuning(compiled)
    other = (
        replace(usual, channels_last=True)
        if course.model == "convnet"
        else replace(usual, adam="foreach")
    )
    _, trainer, tuning = min(map(trial, [usual, other]), key=lambda tried: tried[0])
    trainer.forget()

    sum_over_ranks(0)
    start, steps = time.perf_counter(), 0
    for epoch in range(course.epochs):
        batches = course.batches(rows, epoch)
        loss = sum_over_ranks(trainer.train(batches)) / sum(map(len, batches))
        steps += len(batches)
    seconds = time.perf_counter() - start

    mode = "DDP" if ranks > 1 else "compiled" if compiled else "eager"
    system = f"PyTorch {torch.__version__.split('+')[0]} {mode}, {tuning.adam} Adam"
    fashion.report(system + ", channels last" * tuning.channels_last, steps, seconds, loss)
    if ranks > 1:
        # Gloo's threads sometimes abort the interpreter as it shuts down.
        dist.barrier()
        sys.stdout.flush()
        os._exit(0)


if __name__ == "__main__":
    *words, ranks, rendezvous, rank = sys.argv[1:]
    compiled = words[0] == "--compiled"
    main(Course.parse(words[compiled:]), compiled, int(ranks), Path(rendezvous), int(rank))
