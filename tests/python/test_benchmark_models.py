"""The real-size benchmarks, shrunk: each job file is the model that its PyTorch peer is."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from conftest import BINARY
from torch.utils.flop_counter import FlopCounterMode

ROOT = Path(__file__).parents[2]
SMALL = {"width": 16, "heads": 4, "key_heads": 2, "hidden": 24, "vocabulary": 50, "classes": 5}
PARAMETERS = {
    "gpt2": 124_439_808,
    "bert": 109_483_778,
    "resnet50": 25_557_032,
    "llama": 1_100_048_384,
    "vit": 86_567_656,
}


@pytest.fixture
def peers(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benches.peers import model_modules, model_sizes

    return model_sizes, model_modules


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_job_file_follows_its_peer(name):
    declared = tomllib.loads((ROOT / f"benches/{name}.toml").read_text())["constants"]
    small = [f"--set=constants.{key}={value}" for key, value in SMALL.items() if key in declared]
    options = ["--device=cpu", "--layers=2", "--length=48", "--batch=4", "--epochs=2", *small]
    command = [sys.executable, "-m", "benches.models", BINARY, "learning", name, *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "from PyTorch's" in done.stdout


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_model_has_its_published_size_and_the_products_that_are_counted(name, peers):
    sizes, modules = peers
    size = sizes.usual_size(name, "cuda")
    one_row = sizes.Size(name, 1, 1, size.length, size.constants)
    with torch.device("meta"):
        model = modules.build(size)
    assert sum(weight.numel() for weight in model.parameters()) == PARAMETERS[name]
    columns = sizes.random_columns(one_row).items()
    with FlopCounterMode(display=False) as counter:
        model(**{key: torch.from_numpy(column).to("meta") for key, column in columns}).backward()
    # PyTorch counts the half of causal attention that is masked.
    masked = 6 * size.length**2 * size.constants["width"] * size.constants["layers"]
    needed = counter.get_total_flops() - (masked if name in ("gpt2", "llama") else 0)
    assert sizes.flops(one_row) == pytest.approx(needed, rel=0.005)
