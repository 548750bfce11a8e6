from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import croton as ct


def test_a_network_runs_over_the_scope(session, scope, rng):
    net = ct.Network()
    out = net.fc(X=net.add_two(X="a", Y="b"), W="fc.w", b="fc.b", activation="softmax")
    shapes = {"a": (2, 3), "b": (2, 3), "fc.w": (3, 4), "fc.b": (4,)}
    a, b, w, bias = values = [rng.normal(size=shape) for shape in shapes.values()]
    with pytest.raises(ValueError, match="`a`"):
        net.run()
    for name, value in zip(shapes, values, strict=True):
        scope.create_var(name).set_value(value)
    assert net.inputs == list(shapes)
    assert net.infer_shape() == {"add_two@OUT@0": (2, 3), "fc@OUT@1": (2, 4)}
    net.run("cpu")
    assert_allclose(out.get_value(), torch.tensor((a + b) @ w + bias).softmax(1), rtol=1e-13)


def test_printing_and_sealing(scope):
    net = ct.Network()
    net.add_two(X="a", Y="b")
    assert str(net) == "Op(add_two), inputs:(a, b), outputs:(add_two@OUT@0).\n"
    assert net.sum(x="a", axis=np.int64(0), Out="total") is scope.get_var("total")
    net.complete_add_op()
    net.complete_add_op()
    assert net.outputs == ["add_two@OUT@0", "total"]
    with pytest.raises(ValueError, match="complete"):
        net.sigmoid(X="a")


def test_mistakes(scope):
    net = ct.Network()
    assert {"relu", "fc"} <= set(dir(net))
    for kind, words, mistake in [
        (AttributeError, "frobnicate", lambda: net.frobnicate),
        (TypeError, "keywords", lambda: net.add_two("a", "b")),
        (ValueError, "`Z`", lambda: net.add_two(X="a", Y="b", Z="c")),
        (ValueError, "variable or its name", lambda: net.add_two(X=1, Y="b")),
    ]:
        with pytest.raises(kind, match=words):
            mistake()


def test_a_network_differentiates(scope):
    net, x = ct.Network(), ct.input("x", "float64", [None, 2])
    net.mul(X="x", Y="w", Out="y")
    scope.create_var("w").set_value(np.ones((2, 1)))
    slope = ct.grad(net.tensors({"x": x})["y"].sum(), scope.get_var("w"))
    assert ct.function([x], slope)([[1, 2], [3, 4]]).tolist() == [[4], [6]]


def test_scopes_nest_and_belong_to_threads(scope):
    w = scope.create_var("w")
    with scope.new_child() as child:
        assert ct.Scope.current() == child != scope == child.parent
        assert child.create_var("w") is w
        ct.linear(ct.ones([1, 2]), 3, name="fc")
        assert list(child.variables) == ["fc.bias", "fc.weight", "w"]
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(lambda: ct.Scope.current().variables).result() == {}
    assert ct.Scope.current() == scope
    assert scope.get_var("fc.weight") is None
