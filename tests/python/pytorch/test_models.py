"""Small, unchanged architectures: against PyTorch, and on any number of workers."""

import copy
import os
import signal
import threading

import numpy as np
import peft
import psutil
import pytest
import small_models
import torch
from comparison import assert_close, assert_matches, gathers, tensors_of, without_dropout
from conftest import eventually

import croton as ct

# 9 rows leave a last batch of one.
BATCH = 4
each_model = pytest.mark.parametrize("name", small_models.ALL)


def own_inputs(data, loss):
    return {name: rows for name, rows in data.items() if not (loss and name == "labels")}


def train_in_pytorch(model, data, loss, optimizer, epochs):
    """Gives the mean loss of the last epoch's rows."""
    model.train()
    for _ in range(epochs):
        total = 0.0
        for start in range(0, small_models.ROWS, BATCH):
            batch = {name: rows[start : start + BATCH] for name, rows in data.items()}
            output = model(**own_inputs(batch, loss))
            value = loss(output, batch) if loss else tensors_of(output)[0]
            optimizer.zero_grad()
            value.backward()
            optimizer.step()
            total += value.item() * len(batch["labels"])
    return total / small_models.ROWS


def assert_same_state(model, reference, start, tolerance):
    """Within a share of the farthest that any of the weights has moved."""
    expected = reference.state_dict()
    moved = max(
        float((p.detach() - start[name]).abs().max()) for name, p in reference.named_parameters()
    )
    for name, value in model.state_dict().items():
        if not value.is_floating_point():
            assert torch.equal(value, expected[name]), name
        else:
            change = expected[name] - start[name]
            assert_close(value - start[name], change, tolerance, name, scale=moved)


@each_model
def test_outputs_gradients_and_steps_are_pytorchs(name):
    model, data, loss = small_models.made(name)
    inputs = own_inputs(data, loss)
    if hasattr(without_dropout(model), "config"):
        model.config.use_cache = False
    start, reference = copy.deepcopy(model.state_dict()), copy.deepcopy(model)

    net = assert_matches(model, **inputs)
    assert gathers(net, inputs) == 0

    optimizer = torch.optim.SGD(reference.parameters(), 0.02, momentum=0.5)
    expected = train_in_pytorch(reference, data, loss, optimizer, epochs=2)
    settings = {"batch": BATCH, "epochs": 2, "shuffle": False, "shards": 2, "loss": loss}
    outcome = ct.fit(model, data, optimizer=ct.sgd(0.02, momentum=0.5), **settings)
    assert outcome.steps == 6
    assert outcome.accumulators["train.loss"] == pytest.approx(expected, rel=1e-4)
    assert_same_state(model, reference, start, 1e-3)


@pytest.fixture(scope="module")
def sessions():
    with ct.local(1, threads=1) as one, ct.local(2, threads=1) as two:
        others = {child.pid for child in psutil.Process().children()}
        with ct.local(3, threads=1) as three:
            yield one, two, three, others


def child(role, others):
    children = (own for own in psutil.Process().children() if own.pid not in others)
    return next(own for own in children if role in own.cmdline())


@each_model
def test_one_digest_on_any_workers_and_through_kills(name, sessions):
    model, data, _ = small_models.made(name)
    inputs = {key: rows for key, rows in data.items() if key != "labels" or "x" not in data}
    net = ct.from_torch(model, kwargs=inputs)
    output = tensors_of(net(**net.inputs))[0]
    columns = {net.inputs[key]: rows for key, rows in inputs.items()}
    loss = output if output.ndim == 0 else (output**2).mean()

    def job(seed):
        train = ct.Phase(columns, batch=BATCH, minimize=loss, optimizer=ct.adamw(1e-3))
        return ct.Job([train], epochs=40, shards=4, seed=seed)

    same, reseeded = job(0), job(1)
    one, two, three, others = sessions
    digest = one.run(same).digest
    assert two.run(same).digest == digest
    running = three.submit(same)
    for role in "worker", "coordinator":
        steps = running.progress.steps
        eventually(lambda steps=steps: running.progress.steps > steps or running.done)
        child(role, others).kill()
    killed = running.wait()
    assert killed.digest == digest
    assert killed.recoveries > 0
    # Nothing is shuffled, so only dropout can make the seed matter.
    assert (one.run(reseeded).digest != digest) == (name != "resnet")


def test_lora_trains_only_its_adapters():
    base, data, _ = small_models.made("llama")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(without_dropout(base), config)
    start, reference = copy.deepcopy(model.state_dict()), copy.deepcopy(model)
    optimizer = torch.optim.AdamW(reference.parameters(), 1e-2, eps=1e-5)
    train_in_pytorch(reference, data, None, optimizer, epochs=1)

    ct.fit(model, data, batch=BATCH, shuffle=False, optimizer=ct.adamw(1e-2, eps=1e-5))
    assert_same_state(model, reference, start, 1e-2)
    for name, value in model.state_dict().items():
        assert torch.equal(value, start[name]) != ("lora_" in name), name


def test_bfloat16_weights_stay_so():
    model, data, _ = small_models.made("llama")
    model = without_dropout(model).to(torch.bfloat16)
    model.config.use_cache = False
    net = assert_matches(model, tolerance=2e-2, **data)
    assert {variable.dtype for variable in net.variables.values()} == {ct.bfloat16}

    before = model.lm_head.weight.clone()
    outcome = ct.fit(model, data, batch=BATCH, optimizer=ct.sgd(0.1))
    assert model.lm_head.weight.dtype == torch.bfloat16
    assert not torch.equal(model.lm_head.weight, before)
    after = model.lm_head.weight.detach().float()
    np.testing.assert_array_equal(outcome.variables["lm_head.weight"], after)
