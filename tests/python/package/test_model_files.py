"""Model files: saved from PyTorch or from tensors, and used by programs and job files."""

import copy
import gzip
import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from background import Background
from safetensors.torch import load_file, save_file
from torch import nn

import croton as ct


class Tagger(nn.Module):
    """It has a tied weight, a frozen one, buffers, and nested outputs."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.table, self.mix, self.norm = nn.Embedding(7, 4), nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.drop, self.head = nn.Dropout(dropout), nn.Linear(4, 7)
        self.head.weight = self.table.weight
        self.mix.bias.requires_grad = False

    def forward(self, ids, labels):
        hidden = self.drop(self.norm(self.mix(self.table(ids).mean(1)).tanh()))
        logits = self.head(hidden)
        loss = nn.functional.cross_entropy(logits, labels)
        return {"loss": loss, "logits": logits, "inner": {"pair": (hidden, None)}}


JOB = """
epochs = 2
shards = 2
graph = '''
out = net(ids=ids, labels=labels)
hidden, _ = out.inner.pair
'''
model.net = "m.croton"
data.d = { ids = "ids.npy", labels = "labels.npy" }
[[phase]]
data = "d"
batch = 6
minimize = "out.loss"
optimizer = { kind = "sgd", lr = 0.1 }
[[phase]]
name = "score"
when = "end"
data = "d"
write = { "logits.npy" = "out['logits']", "hidden.npy" = "hidden", "second.npy" = "out[1]" }
"""


@pytest.fixture
def rows(croton, rng):
    ids, labels = rng.integers(7, size=(16, 3)), rng.integers(7, size=16)
    croton.save(ids=ids.astype("u1"), labels=labels)
    return torch.from_numpy(ids), torch.from_numpy(labels)


@pytest.fixture
def path(croton):
    return croton.folder / "m.croton"


def saved(path, rows, dropout=0.0, **options):
    torch.manual_seed(0)
    module = Tagger(dropout)
    ct.from_torch(module, rows, **options).save(path)
    return module


def trained(module, rows):
    """As JOB trains it, with a short last batch."""
    module = copy.deepcopy(module).train()
    sgd = torch.optim.SGD(module.parameters(), 0.1)
    for _ in range(2):
        for batch in zip(*(column.split(6) for column in rows), strict=True):
            sgd.zero_grad()
            module(*batch)["loss"].backward()
            sgd.step()
    return module.eval()


def assert_close(ours, theirs):
    np.testing.assert_allclose(np.asarray(ours), theirs.detach().numpy(), rtol=1e-4, atol=1e-5)


def test_a_job_file_trains_it_as_pytorch_does(croton, path, rows):
    module = trained(saved(path, rows), rows)
    outcome = croton.run(JOB)
    expected = module.state_dict()
    assert outcome.variables.keys() == expected.keys() - {"head.weight"}
    for name, value in outcome.variables.items():
        assert_close(value, expected[name])
    outputs = module(*rows)
    assert_close(np.load(outcome.out / "logits.npy"), outputs["logits"])
    assert_close(np.load(outcome.out / "second.npy"), outputs["logits"])
    assert_close(np.load(outcome.out / "hidden.npy"), outputs["inner"]["pair"][0])


def test_a_loaded_model_trains_and_is_saved_again(path, rows):
    module = trained(saved(path, rows), rows)
    net = ct.load_model(path)
    assert net.variables["head.weight"] is net.variables["table.weight"]
    data = {"ids": rows[0].numpy(), "labels": rows[1].numpy()}
    ct.fit(net, data, batch=6, epochs=2, optimizer=ct.sgd(lr=0.1), shuffle=False)
    net.save(path)
    again = ct.load_model(path)
    assert again.variables.keys() == module.state_dict().keys()
    for name, value in module.state_dict().items():
        assert_close(again.variables[name], value)
    for count in 1, 5:
        ours = again(*(column[:count] for column in data.values()))
        assert_close(ours.logits, module(*(column[:count] for column in rows))["logits"])
        assert isinstance(ours.inner.pair, tuple)
        assert ours.inner.pair[1] is None


def test_it_loads_without_pytorch_and_takes_other_lengths(path, rows):
    module = saved(path, rows, dynamic={"ids": 1}).eval()
    program = f"""
import sys
sys.modules["torch"] = None
import croton as ct
print(ct.load_model({str(path)!r})([[1, 2, 3, 4, 5]], labels=[2]).logits.numpy().tolist())
"""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, "-c", program], env=env)
    expected = module(torch.tensor([[1, 2, 3, 4, 5]]), torch.tensor([2]))["logits"]
    assert_close(json.loads(printed), expected)


def test_with_dropout_it_gives_one_digest_alone_and_through_submit(croton, path, rows):
    saved(path, rows, dropout=0.5)
    (croton.folder / "job.toml").write_text(JOB)
    runs = [croton.report("run", "job.toml", f"--workers={n}", f"--out={n}") for n in (1, 2)]
    with Background(croton) as background:
        background.coordinator("--data-root", ".")
        background.worker()
        runs += [
            croton.report(
                "submit", "job.toml", "--cluster=state/cluster.json", "--wait", "--out=far"
            )
        ]
    assert len({run["digest"] for run in runs}) == 1

    saved(path, rows, dropout=0.25)
    other = croton.command("run", "job.toml", "--out=1")
    assert other.returncode == 2
    assert "--fresh" in other.stderr


def test_each_call_draws_anew_and_only_in_training(scope, path):
    x = ct.input("x", "float32", [None, 64])
    ct.Model({"x": x}, ct.dropout(x, 0.5)).save(path)
    net, ones = ct.load_model(path), np.ones((2, 64), "f4")
    np.testing.assert_array_equal(net(ones), ones)
    both = ct.function([x], [net(x), net(x), net(x, training=False)], training=True)
    (a, b, kept), (c, _, _) = both(ones), pickle.loads(pickle.dumps(both))(ones)
    assert {*a.flat} == {0, 2}
    assert (a != b).any()
    assert (a != c).any()
    np.testing.assert_array_equal(kept, ones)


def test_a_frozen_model_with_a_prefix_stays_as_it_is(croton, path, rows):
    module = saved(path, rows, dropout=0.5)
    job = JOB.replace("out.loss", "out.loss + mse_loss(out.logits, old(ids, labels).logits)")
    assert 'prefix = "old."' in croton.refusal('model.old = "m.croton"' + job)
    old = 'model.old = { file = "m.croton", prefix = "old.", frozen = true }'
    variables = croton.run(old + job).variables
    for name in "table.weight", "norm.running_mean":
        np.testing.assert_array_equal(variables[f"old.{name}"], module.state_dict()[name])
        assert (variables[name] != variables[f"old.{name}"]).any()


def test_init_takes_bfloat16_shards_with_a_tied_weight_under_both_names(croton, path, rows):
    saved(path, rows)
    torch.manual_seed(1)
    module = Tagger().bfloat16()
    state = {name: value.clone() for name, value in module.state_dict().items()}
    shards = {name: f"part-{nth % 2}.safetensors" for nth, name in enumerate(state)}
    (folder := croton.folder / "weights").mkdir()
    for shard in set(shards.values()):
        save_file({name: state[name] for name in state if shards[name] == shard}, folder / shard)
    (folder / "index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    job = 'init = "weights/index.json"' + JOB
    expected = trained(module.float(), rows).state_dict()
    outcome = croton.run(job)
    for name, value in outcome.variables.items():
        assert_close(value, expected[name])

    assert "has no model.safetensors or" in croton.refusal('init = "weights"' + JOB)
    (folder / "model.safetensors.index.json").symlink_to("index.json")
    assert croton.report("run", "job.toml", "--out=folder")["digest"] == outcome.result["digest"]

    part = load_file(folder / "part-0.safetensors")
    save_file({name: 2 * value for name, value in part.items()}, folder / "part-0.safetensors")
    assert "--fresh" in croton.refusal(job)
    save_file({}, folder / "part-0.safetensors")
    assert "part-0.safetensors, which lacks it" in croton.refusal(job)
    (folder / "part-0.safetensors").unlink()
    assert "part-0.safetensors" in croton.refusal(job)
    (folder / "index.json").write_text('{"hidden_size": 768}')
    assert "no index of shards" in croton.refusal(job)


def test_it_keeps_the_classes_that_it_was_trained_on(croton, scope, path):
    (croton.folder / "train.csv").write_text("kind,y\nant,1.0\nbee,2.0\ncat,3.0\n")
    (croton.folder / "new.csv").write_text("kind\ncat\nbee\n")
    kind, y = ct.input("kind", "int64", [None]), ct.input("y", "float64", [None])
    score = ct.embedding(kind, 3, 1, name="table")[:, 0]
    data = {x: ct.Column(croton.folder / "train.csv", columns=x.name) for x in (kind, y)}
    phase = ct.Phase(data, batch=3, minimize=((score - y) ** 2).sum(), optimizer=ct.sgd(lr=0.5))
    ct.Session.current().run(ct.Job([phase]))
    ct.Model({"kind": kind}, score).save(path)
    job = """
    model.net = "m.croton"
    data.new.kind = { file = "new.csv", columns = "kind" }
    phase = [{ data = "new", write = { "y.npy" = "net(kind)" } }]
    """
    np.testing.assert_allclose(np.load(croton.run(job).out / "y.npy"), [3, 2], rtol=1e-6)


def test_mistakes_in_a_job_file_come_with_a_remedy(croton, path, rows):
    saved(path, rows)
    for right, wrong, expected in [
        ("net(ids=ids", "net(idz=ids", "did you mean `ids`?"),
        (", labels=labels)", ")", "net needs `labels`"),
        ("ids=ids", "ids=ids[:, :2]", "`ids` must be int64 [batch, 3], but got uint8 [batch, 2]"),
        ("ids=ids", "ids=ids / 2", "cast it first"),
        ("labels=labels", "labels=arange(4)", "`labels` must be int64 [batch]"),
        ("out.loss", "out.los", "no output `los`; did you mean `loss`?"),
        ("= net(", "= nett(", "did you mean `net`?"),
        ('"m.croton"', '"missing.croton"', "missing.croton"),
        ('"m.croton"', '{ path = "m.croton" }', "a model has no key `path`"),
        ('"m.croton"', '{ file = "m.croton", prefix = "a/" }', "cannot name a variable"),
        ("epochs = 2", 'init = "m.croton"', "name it under `[model]`"),
    ]:
        assert expected in croton.refusal(JOB.replace(right, wrong))
    assert "name it under `[model]`" in croton.command("run", "m.croton").stderr


def test_what_cannot_be_a_model_is_refused(scope):
    x, y = ct.input("x", "float32", [None, 2]), ct.input("y", "float32", [None, 2])
    for inputs, outputs, kind, expected in [
        ({"x": x}, x + y, ValueError, "list it among the model's inputs"),
        ({"x": x + 1}, x, ValueError, "must be an `input`"),
        ({"training": x}, x, ValueError, "cannot name an input"),
        ({"x": x}, [x, 3], TypeError, "must be a tensor"),
        ({"x": x}, ct.example_wise_mean(x.sum(0)), ct.UnsupportedError, "cannot hold"),
    ]:
        with pytest.raises(kind, match=expected):
            ct.Model(inputs, outputs)


@pytest.fixture
def small(scope):
    x = ct.input("x", "float32", [None, 300])
    # Its weight is large enough to be a blob.
    return ct.Model({"x": x}, ct.linear(x, 300, name="fc"))


def test_a_damaged_or_foreign_file_is_refused(small, path, rng):
    small.save(path)
    whole = path.read_bytes()
    places = [*range(8, 200), *rng.integers(200, len(whole), 50), len(whole) - 1]
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in places]
    for damaged in [*flipped, *(whole[:at] for at in places), whole + b"\n"]:
        path.write_bytes(damaged)
        with pytest.raises(ct.Error, match=r"cut short or damaged|use a later Croton"):
            ct.load_model(path)

    torch.save({"w": torch.ones(2)}, checkpoint := path.with_suffix(".pt"))
    save_file({"w": torch.ones(2)}, tensors := path.with_suffix(".safetensors"))
    for contents, expected in [
        (b"", "empty"),
        (gzip.compress(whole), "gunzip"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (checkpoint.read_bytes(), "from_torch"),
        (tensors.read_bytes(), "name it in `init`"),
        (pickle.dumps([1]), "a pickle"),
    ]:
        path.write_bytes(contents)
        with pytest.raises(ct.DataError, match=expected):
            ct.load_model(path)


def test_saving_replaces_only_a_model_file(small, path):
    small.save(path)
    small.save(path)
    (notes := path.with_name("notes")).write_text("mine")
    (link := path.with_name("link")).symlink_to(notes)
    x = ct.input("x", "float64", [None])
    ct.Job([ct.Phase({x: np.ones(2)}, accumulate={"n": x.sum()})]).save(
        job := path.with_name("job")
    )
    before = job.read_bytes()
    for other in notes, link, job, path.parent:
        with pytest.raises(ValueError, match="is no model file"):
            small.save(other)
    assert (notes.read_text(), job.read_bytes()) == ("mine", before)
