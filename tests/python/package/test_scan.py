"""`scan`, and the recurrent layers over it."""

import pickle
from collections import namedtuple

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import croton as ct

pytestmark = pytest.mark.usefixtures("scope")
of = ct.Tensor.from_value
State = namedtuple("State", "total seen")


def test_nests_keep_their_structure():
    def body(state, x):
        total = state.total + x["a"] * x["b"][0]
        return State(total, {"n": state.seen["n"] + 1}), (state.total, None)

    xs = {"b": [np.array([1, 10, 100], "float32")], "a": np.array([1, 2, 3], "float32")}
    last, (before, nothing) = ct.scan(body, State(0, {"n": 0}), xs)
    assert (last.total.item(), last.total.dtype, last.seen["n"].item()) == (321, "float32", 3)
    assert (before.numpy().tolist(), nothing) == ([0, 1, 21], None)
    _, (after, _) = ct.scan(body, State(0, {"n": 0}), xs, reverse=True)
    assert after.numpy().tolist() == [320, 300, 0]
    assert ct.scan(lambda x, _: (2 * x, None), 1, length=20)[0].item() == 2**20
    assert ct.scan(lambda x, y: (x + y, None), 0, np.array([0.1]))[0].item() == 0.1
    assert ct.scan(lambda x, y: (x + y, None), 0.1, np.zeros(1))[0].item() == 0.1
    assert ct.scan(lambda x, _: (2 * x, x), 1.0, length=0)[1].shape == (0,)


def test_gradients_reach_all_that_nested_bodies_use(rng):
    values = [rng.normal(size=shape) for shape in [(2, 3), (4, 5, 3), (3, 3), (7, 3)]]
    tokens = np.array([[0, 6], [2, 2], [6, 1], [3, 0]])

    def model(scan, h, xs, w, table):
        def outer(h, pair):
            h, ys = scan(lambda h, x: ((h @ w + x).tanh(), h.sum()), h + table[pair[1]], pair[0])
            return h, ys * h.mean()

        h, ys = scan(outer, h, (xs, of(tokens) if scan is ct.scan else torch.tensor(tokens)))
        return (h * h).sum() + (ys * ys).sum()

    def unrolled(body, carry, xs):
        ys = []
        for x in zip(*xs, strict=True) if isinstance(xs, tuple) else xs:
            carry, y = body(carry, x)
            ys.append(y)
        return carry, torch.stack(ys)

    ours, twins = [of(x) for x in values], [torch.tensor(x, requires_grad=True) for x in values]
    loss, twin_loss = model(ct.scan, *ours), model(unrolled, *twins)
    for _ in range(2):
        found = ct.grad(loss, ours)
        due = torch.autograd.grad(twin_loss, twins, create_graph=True)
        for own, twin in zip([loss, *found], [twin_loss, *due], strict=True):
            assert_allclose(own.numpy(), twin.detach(), 1e-9)
        loss, twin_loss = (found[2] ** 2).sum(), (due[2] ** 2).sum()


def test_a_function_with_a_loop_takes_any_length_and_pickles(session):
    w, xs = ct.shared(2.0), ct.input("xs", "float64", [None, None])
    last, _ = ct.scan(lambda h, x: (h * w + x, None), ct.zeros_like(xs[0]), xs)
    horner = ct.function([xs], last)
    assert horner(np.ones((3, 2))).tolist() == [7, 7]
    assert pickle.loads(pickle.dumps(horner))(np.ones((10, 1))).tolist() == [1023]


def test_draws_differ_by_iteration_and_the_gradient_sees_the_same():
    w, outside = ct.shared(np.ones(50)), ct.uniform([])

    def body(h, _):
        return h * ct.dropout(w, 0.1, True), (ct.uniform([]), outside)

    last, (inner, outer) = ct.scan(body, w * 1, length=4)
    for length in (50, 30):
        w.set_value(np.ones(length))
        assert [len(set(own.numpy())) for own in (inner, outer)] == [4, 1]
        assert 0 < np.count_nonzero(last.numpy()) < length
        assert_allclose(ct.grad(last.sum(), w).numpy(), 5 * last.numpy())


def test_a_custom_op_runs_in_a_body():
    @ct.custom_op
    def doubled_in_a_loop(x):
        return 2 * x

    assert ct.scan(lambda x, _: (doubled_in_a_loop(x), None), of(1.0), length=5)[0].item() == 32


@pytest.mark.parametrize(("name", "twin"), [("lstm", torch.nn.LSTM), ("gru", torch.nn.GRU)])
def test_stacked_layers_are_pytorchs(name, twin, scope, rng):
    x = rng.normal(size=(3, 6, 4)).astype("float32")
    found = getattr(ct, name)(x, 5, "rnn", num_layers=2, bidirectional=True)
    module = twin(4, 5, 2, batch_first=True, bidirectional=True)
    variables = {own: scope.get_var(f"rnn.{own}") for own in module.state_dict()}
    module.load_state_dict({own: torch.tensor(v.get_value()) for own, v in variables.items()})
    y, states = module(torch.tensor(x))
    due = [y, *states] if name == "lstm" else [y, states]
    for own, theirs in zip(found, due, strict=True):
        assert_allclose(own.numpy(), theirs.detach(), atol=1e-6)
    sum((own**2).sum() for own in due).backward()
    gradients = ct.grad(sum((own**2).sum() for own in found), list(variables.values()))
    for own, theirs in zip(gradients, module.parameters(), strict=True):
        assert_allclose(own.numpy(), theirs.grad, 1e-4, 1e-5)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_single_layers_take_states_and_weights(rng):
    x, h, c = (rng.normal(size=shape) for shape in [(3, 6, 4), (1, 3, 2), (1, 3, 5)])
    lstm = torch.nn.LSTM(4, 5, batch_first=True, proj_size=2).double()
    rnn = torch.nn.RNN(4, 5, batch_first=True, bias=False, nonlinearity="relu").double()
    weights = [[own.detach().numpy() for own in module.parameters()] for module in (lstm, rnn)]
    with torch.no_grad():
        y, (_, last) = lstm(torch.tensor(x), (torch.tensor(h), torch.tensor(c)))
        backwards, _ = rnn(torch.tensor(x).flip(1), torch.tensor(c))
    found = ct.lstm_layer(x, h[0], c[0], *weights[0])
    assert_allclose(found[0].numpy(), y, 1e-10)
    assert_allclose(found[2].numpy(), last[0], 1e-10)
    found = ct.rnn_layer(x, c[0], *weights[1], nonlinearity="relu", reverse=True)
    assert_allclose(found[0].numpy(), backwards.flip(1), 1e-10)


def test_a_recurrent_job_learns_with_one_digest(cluster, rng):
    tokens = rng.integers(0, 4, (150, 6))
    x, y = ct.input("x", "int64", [None, 6]), ct.input("y", "int64", [None])
    states, *_ = ct.lstm(ct.embedding(x, 4, 8, "table"), 16, "lstm")

    def pool(total, state):
        return total + ct.dropout(ct.linear(state, 4, "out"), 0.1), None

    logits, _ = ct.scan(pool, ct.zeros([x.length(0), 4]), states.swapaxes(0, 1))
    data, loss = {x: tokens, y: tokens[:, 2]}, ct.cross_entropy(logits, y).mean()
    train = ct.Phase(data, batch=32, minimize=loss, optimizer=ct.adam(lr=0.03))
    test = ct.Phase(data, accumulate={"accuracy": (logits.argmax(1) == y).mean()})
    job = ct.Job([train, test], epochs=25, shards=4)
    here, there = ct.Session().run(job), cluster.run(job)
    assert here.digest == there.digest
    assert here.accumulators["evaluate.accuracy"] > 0.9


def test_a_cache_is_filled_a_slot_at_a_time():
    def body(carry, x):
        cache, at = carry
        cache = ct.dynamic_update_slice(cache, x[:, None], at, axis=1)
        return (cache, at + 1), cache.sum(1)

    xs = np.arange(8.0).reshape(4, 2)
    (cache, _), sums = ct.scan(body, (np.zeros((2, 4)), 0), xs)
    assert_array_equal(cache.numpy(), xs.T)
    assert_array_equal(sums.numpy(), xs.cumsum(0))


def leak():
    seen = []
    ct.scan(lambda h, _: (seen.append(h + 1) or h, None), of(1.0), length=2)
    return seen[0]


def with_batch_norm():
    last, _ = ct.scan(lambda h, _: (ct.batch_norm(h, "n"), None), ct.ones([4, 2]), length=2)
    return ct.function([], last)()


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda: ct.scan(lambda h, x: (h, x), 0.0), "`xs` or `length`"),
        (lambda: ct.scan(lambda h, x: (h, x), 0.0, of(1.0)), "a first axis"),
        (lambda: ct.scan(lambda h, x: (h, x), 0.0, np.ones(3), 2), "runs 2 times"),
        (lambda: ct.scan(lambda h, x: (h, x), 0.0, (np.ones(3), np.ones(2))), "runs 3 times"),
        (lambda: ct.scan(lambda h, x: (h + x, x), 0.0, np.ones((3, 2))), "carry 0 of scan starts"),
        (lambda: ct.scan(lambda h, x: h, 0.0, np.ones(3)), "must return a pair"),
        (lambda: ct.scan(lambda h, x: ((h, h), x), 0.0, np.ones(3)), "the carry of scan is"),
        (lambda: ct.scan(lambda h, x: (h, x.item()), 0.0, np.ones(3)), "only within the body"),
        (lambda: leak().numpy(), "only within the body"),
        (lambda: ct.function([], leak())(), "only within the body"),
        (with_batch_norm, "keep such values in the carry"),
        (lambda: ct.lstm(np.ones((2, 3)), 4, "l"), r"\[batch, time, features\]"),
        (lambda: ct.gru_layer(np.ones((1, 2, 3)), None, *np.ones((2, 6, 2))), "`weight_ih` of"),
    ],
)
def test_bad_loops_are_refused_with_their_cause(call, phrase):
    with pytest.raises((ValueError, TypeError, ct.UnsupportedError), match=phrase):
        call()
