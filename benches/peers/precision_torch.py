"""Gives each loss of a model that trains from the same weights in float32 and under autocast.

Given only a file, it saves those weights instead.
"""

import json
import sys

import numpy as np
import torch
from safetensors.torch import save_file

from . import model_modules
from .model_sizes import Size
from .model_torch import WARM_UP_STEPS, Step, Trainer


def losses(trainer: Trainer) -> list[float]:
    steps, batch = trainer.size.steps, trainer.size.batch
    step: Step = trainer.step
    found: list[torch.Tensor] = []
    for rows in torch.arange(steps * batch, device=trainer.device).view(steps, batch):
        if len(found) == WARM_UP_STEPS and trainer.device.type == "cuda":
            step = trainer.captured()
        found.append(step(rows).clone())
    return [loss.item() for loss in found]


def main(size: Size, seed: int, file: str, device: str = "", lr: str = "") -> None:
    torch.manual_seed(seed)
    weights = model_modules.build(size).state_dict()
    if not device:
        save_file(weights, file)
        print("{}")
        return
    if device == "cuda":
        # A graph cannot be captured on the default stream.
        torch.cuda.set_stream(torch.cuda.Stream())
    report = {}
    for precision in "float32", "bfloat16":
        trainer = Trainer(size, device, precision)
        trainer.model.load_state_dict(weights)
        trainer.columns["tokens"] = torch.from_numpy(np.load(file)).to(device)
        trainer.adamw.param_groups[0]["lr"] = float(lr)
        report[precision] = losses(trainer)
    print(json.dumps(report))


if __name__ == "__main__":
    main(Size.parse(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
