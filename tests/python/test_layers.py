"""Convolutional networks, starting values and counting accumulators, against PyTorch and NumPy."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

EXAMPLES = Path(__file__).parents[2] / "examples"

# The last batch is short: of its four shards one is short too, and two are empty.
ROWS, BATCH = 53, 16

CONVNET = """
{settings}
epochs = 2
shards = 4
graph = '''
h = conv2d(x, 6, 3, padding=1, bias=False, name="c1")
h = max_pool2d(relu(batch_norm(h, name="norm")), 2)
h = conv2d(h, 20, [3, 2], stride=[1, 2], groups=2, name="c2")
h = dropout(flatten(avg_pool2d(tanh(h), 2)), {dropout})
logits = linear(h, 5, name="head")
loss = mean(cross_entropy(logits, y))
'''

[data.train]
x = "x.npy"
y = "y.npy"

[[phase]]
data = "train"
batch = 16
minimize = "loss"
optimizer = {{ kind = "sgd", lr = 0.1, momentum = 0.9 }}

[[phase]]
name = "test"
data = "train"
write = {{ "logits.npy" = "logits" }}
"""


class Convnet(nn.Module):
    def __init__(self, classes=5):
        super().__init__()
        self.c1 = nn.Conv2d(3, 6, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(6)
        self.c2 = nn.Conv2d(6, 20, (3, 2), stride=(1, 2), groups=2)
        self.head = nn.Linear(40, classes)

    def forward(self, x):
        h = F.max_pool2d(F.relu(self.norm(self.c1(x))), 2)
        return self.head(F.avg_pool2d(torch.tanh(self.c2(h)), 2).flatten(1))


@pytest.fixture
def images(croton, rng):
    x, y = rng.standard_normal((ROWS, 3, 12, 10), np.float32), rng.integers(5, size=ROWS)
    croton.save(x=x, y=y)
    torch.manual_seed(0)
    return torch.from_numpy(x), torch.from_numpy(y)


def run_afresh(croton, job, workers):
    shutil.rmtree(croton.folder / "out", ignore_errors=True)
    return croton.run(job, workers)


def assert_close(ours, theirs, name=""):
    np.testing.assert_allclose(ours, theirs.detach().numpy(), rtol=1e-4, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_convnet_has_one_digest_on_any_number_of_workers(croton, images, precision):
    job = CONVNET.format(settings=f'precision = "{precision}"', dropout=0.3)
    digests = {run_afresh(croton, job, workers).result["digest"] for workers in (1, 2, 3)}
    assert len(digests) == 1


def test_pytorch_loads_the_variables_and_gives_the_same_logits(croton, images):
    outcome = croton.run(CONVNET.format(settings="", dropout=0.3))
    model = Convnet().eval()
    model.load_state_dict(load_file(outcome.out / "variables.safetensors"))
    assert_close(np.load(outcome.out / "logits.npy"), model(images[0]))


def test_training_from_pytorchs_weights_ends_where_pytorch_does(croton, images):
    model = Convnet()
    save_file(model.state_dict(), croton.folder / "start.safetensors")
    outcome = croton.run(CONVNET.format(settings='init = "start.safetensors"', dropout=0), 3)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    x, y = images
    for _ in range(2):
        for first in range(0, ROWS, BATCH):
            optimizer.zero_grad()
            F.cross_entropy(model(x[first : first + BATCH]), y[first : first + BATCH]).backward()
            optimizer.step()
    variables = outcome.variables
    assert variables.keys() == model.state_dict().keys()
    for name, tensor in model.state_dict().items():
        assert_close(variables[name], tensor, name)


def test_another_head_is_refused_unless_it_is_skipped(croton, images):
    save_file(Convnet(classes=9).state_dict(), croton.folder / "start.safetensors")
    refusal = croton.refusal(CONVNET.format(settings='init = "start.safetensors"', dropout=0))
    assert "`head.weight` is float32 [5, 40], but the file has float32 [9, 40]" in refusal
    assert "`head.bias` is float32 [5], but the file has float32 [9]" in refusal

    settings = 'init = { file = "start.safetensors", skip = ["head.*"] }'
    outcome = croton.run(CONVNET.format(settings=settings, dropout=0))
    assert outcome.variables["head.bias"].shape == (5,)


WINDOWS = [
    "convolution(x, w)",
    "convolution(x, w, stride=(2, 3), padding=(2, 1), dilation=(1, 2))",
    "convolution(x, w, padding='same', dilation=(2, 1))",
    "convolution(x, w[:, :1], groups=3, padding='valid')",
    "max_pool2d(x, 3, 2, 1)",
    "max_pool2d(x, (2, 3), 1, dilation=2)",
    "max_pool2d(x, 3, 2, ceil_mode=True)",
    "max_pool2d(x, 2, 3, 1, ceil_mode=True)",
    "avg_pool2d(x, (3, 2))",
    "avg_pool2d(x, 3, 2, 1)",
    "avg_pool2d(x, 3, 2, 1, count_include_pad=False)",
    "avg_pool2d(x, 3, 2, 1, ceil_mode=True)",
    "avg_pool2d(x, 5, 4, 2, ceil_mode=True, count_include_pad=False)",
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_windows_and_their_gradients_match_pytorch(croton, rng):
    # Whole numbers make ties, in which the first maximum must get the gradient.
    x, w = rng.integers(-3, 4, (5, 3, 12, 10)).astype(float), rng.standard_normal((6, 3, 3, 2))
    croton.save(x=x, w=w)
    lines, writes, sums = ['w = load("w.npy")'], [], []
    for nth, call in enumerate(WINDOWS):
        lines += [f"y{nth} = {call}", f"loss{nth} = sum(sin(y{nth}))"]
        writes += [f'"y{nth}.npy" = "y{nth}"', f'"x{nth}.npy" = "grad(loss{nth}, x)"']
        sums += [f'w{nth} = "sum(grad(loss{nth}, w))"']
    graph = "\n".join(lines)
    outcome = croton.run(f"""
        graph = '''\n{graph}\n'''
        data.d.x = "x.npy"
        [[phase]]
        data = "d"
        batch = 2
        write = {{ {", ".join(writes)} }}
        accumulate = {{ {", ".join(sums)} }}
    """)

    inputs = {"x": torch.tensor(x, requires_grad=True), "w": torch.tensor(w, requires_grad=True)}
    names = {"convolution": F.conv2d, "max_pool2d": F.max_pool2d, "avg_pool2d": F.avg_pool2d}
    for nth, call in enumerate(WINDOWS):
        y = eval(call, names | inputs)
        by_x, by_w = torch.autograd.grad(y.sin().sum(), [*inputs.values()], materialize_grads=True)
        assert_close(np.load(outcome.out / f"y{nth}.npy"), y, call)
        assert_close(np.load(outcome.out / f"x{nth}.npy"), by_x, call)
        assert_close(outcome.accumulators[f"d.w{nth}"], by_w, call)


@pytest.mark.parametrize("lockstep", ["", 'update.n = "n + 1"'], ids=["whole", "sharded"])
def test_cov_histogram_and_confusion_match_numpy(croton, rng, lockstep):
    x = rng.standard_normal((500, 4)) @ rng.standard_normal((4, 4)) + 1e6
    # Tenths lie on, or a rounding away from, the edges of the bins.
    v = rng.integers(-15, 25, (500, 3)) / 10
    y, guess = rng.integers(6, size=(2, 500))
    croton.save(x=x, v=v, y=y, guess=guess)
    accumulators = croton.run(f"""
        shards = 3
        graph = "n = shared(0)"
        data.d = {{ x = "x.npy", v = "v.npy", y = "y.npy", guess = "guess.npy" }}
        [[phase]]
        data = "d"
        batch = 48
        {lockstep}
        [phase.accumulate]
        cov = "cov(x)"
        var = "cov(x[:, 0], ddof=0)"
        wide = "histogram(v, 30, -1, 2)"
        narrow = "histogram(cast(v, 'float32'), 30, -1, 2)"
        whole = "histogram(y, 4, 1, 5)"
        confusion = "confusion(y, guess, 7)"
    """).accumulators

    np.testing.assert_allclose(accumulators["d.cov"], np.cov(x, rowvar=False), rtol=1e-8)
    np.testing.assert_allclose(accumulators["d.var"], x[:, 0].var(), rtol=1e-8)
    confusion = np.zeros((7, 7), np.int64)
    np.add.at(confusion, (y, guess), 1)
    for name, expected in {
        "wide": np.histogram(v, 30, (-1, 2))[0],
        "narrow": np.histogram(v.astype(np.float32), 30, (-1, 2))[0],
        "whole": np.histogram(y, 4, (1, 5))[0],
        "confusion": confusion,
    }.items():
        np.testing.assert_array_equal(accumulators[f"d.{name}"], expected, name, strict=True)


def test_k_means_moves_its_centres_after_each_pass(croton, rng):
    x = rng.standard_normal((300, 2)) + 4 * rng.integers(2, size=(300, 2))
    centres = x[:4]
    croton.save(x=x, start=centres)
    outcome = croton.run("""
        epochs = 5
        graph = '''
centres = shared(load("start.npy"))
nearest = argmin(sum((x[:, None] - centres) ** 2, axis=2), axis=1)
member = cast(one_hot(nearest, 4), "float64")
'''
        data.points.x = "x.npy"
        [[phase]]
        data = "points"
        batch = 64
        accumulate = { totals = "sum(member.T @ x)", sizes = "sum(member, axis=0)" }
        after = { centres = "points.totals / points.sizes[:, None]" }
    """)

    for _ in range(5):
        nearest = ((x[:, None] - centres) ** 2).sum(2).argmin(1)
        centres = np.stack([x[nearest == cluster].mean(0) for cluster in range(4)])
    np.testing.assert_allclose(outcome.variables["centres"], centres, rtol=1e-12)


def test_the_example_learns(croton):
    for file in EXAMPLES.glob("*-ubyte.gz"):
        shutil.copy(file, croton.folder)
    job = (EXAMPLES / "fashion-convnet.toml").read_text().replace("epochs = 5", "epochs = 2")
    assert croton.run(job).result["accumulators"]["test.accuracy"] > 0.65
