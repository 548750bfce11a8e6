"""Trains a model twice from the same weights, in float32 and under autocast, and gives each loss."""

import json
import sys

import numpy as np
import torch
from safetensors.torch import save_file

from . import model_modules
from .model_sizes import Size
from .model_torch import Trainer


def main(size: Size, device: str, seed: int, lr: float, tokens: str, start: str) -> None:
    torch.manual_seed(seed)
    weights = model_modules.build(size).state_dict()
    save_file(weights, start)
    report = {}
    for precision in "float32", "bfloat16":
        trainer = Trainer(size, device, precision)
        trainer.model.load_state_dict(weights)
        trainer.columns["tokens"] = torch.from_numpy(np.load(tokens)).to(device)
        trainer.adamw.param_groups[0]["lr"] = lr
        batches = torch.arange(size.steps * size.batch, device=device).view(size.steps, -1)
        report[precision] = torch.stack([trainer.step(rows) for rows in batches]).tolist()
    print(json.dumps(report))


if __name__ == "__main__":
    size, device, seed, lr, tokens, start = sys.argv[1:]
    main(Size.parse(size), device, int(seed), float(lr), tokens, start)
