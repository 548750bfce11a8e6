"""Runs PyTorch's own OpInfo samples through the importer, and compares values and gradients.

    PYTHONPATH=python python tests/python/pytorch/opinfo.py [--samples N] [--dtype D] [OP…]

It is too slow for CI. Exits with 1 if a sample that was imported differs.
"""

import argparse
import collections
import logging
import random
import sys
import warnings

import numpy as np
import torch
from comparison import array, tensors_of
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree

import croton as ct
from croton.torch._export import Example, export

# Their results are random, sparse, or whatever the memory held.
UNREPEATABLE = """empty rand normal uniform bernoulli multinomial cauchy exponential geometric
dropout sparse rrelu fractional_max_pool resize jiterator _lowrank""".split()  # noqa: SIM905


def is_repeatable(op, sample):
    draws = any(sample.kwargs.get(key) for key in ("dropout_p",))
    is_random = "multi_head_attention" in op.name or any(word in op.name for word in UNREPEATABLE)
    return not (draws or is_random)


def assert_close(actual, expected, what):
    expected = array(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), what
    finite = np.abs(expected[np.isfinite(expected)]) if expected.dtype.kind in "fc" else np.zeros(0)
    tolerance = 1e-7 if expected.dtype == np.float64 else 1e-4
    atol = tolerance * max(np.median(finite) if finite.size else 0, 0.1)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=atol, err_msg=what)


def check(op, sample):
    """Gives "passed", "not exported" or "refused", and the reason; raises where results differ."""
    items, structure = _pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    positions = [nth for nth, item in enumerate(items) if isinstance(item, torch.Tensor)]
    given = [
        items[nth].detach().contiguous().requires_grad_(items[nth].requires_grad)
        for nth in positions
    ]

    def call(_, *tensors):
        filled = list(items)
        for nth, tensor in zip(positions, tensors, strict=True):
            filled[nth] = tensor.clone()
        first, args, kwargs = _pytree.tree_unflatten(filled, structure)
        return tensors_of(op.op(first, *args, **kwargs))

    names = [str(tensor.dtype).removeprefix("torch.") for tensor in given]
    examples = [Example(f"x{n}", names[n], tuple(x.shape), False) for n, x in enumerate(given)]
    try:
        expected = call(None, *given)
        inputs = [ct.input(example.name, example.dtype, example.shape) for example in examples]
        program, _ = export(
            torch.nn.Module(), call, examples, True, lambda x, _: ct.from_dlpack(x.detach())
        )
    except Exception as error:
        return "not exported", str(error).partition("\n")[0]
    try:
        actual, _ = program.run(inputs)
    except ct.UnsupportedError as error:
        return "refused", str(error).splitlines()[1].strip()

    pairs = [(a, b) for a, b in zip(actual, expected, strict=True) if b.requires_grad]
    pairs = [(a, b) for a, b in pairs if not b.is_complex()]
    wanted = [
        nth for nth, x in enumerate(given) if x.requires_grad and pairs and not x.is_complex()
    ]
    slopes = gradients = []
    if wanted:
        weights = [torch.rand_like(b) + 0.5 for _, b in pairs]
        targets = [given[nth] for nth in wanted]
        slopes = torch.autograd.grad(
            [b for _, b in pairs], targets, weights, materialize_grads=True
        )
        terms = ((a * ct.from_dlpack(w)).sum() for (a, _), w in zip(pairs, weights, strict=True))
        gradients = ct.grad(sum(terms), [inputs[nth] for nth in wanted])
    found = ct.function(inputs, actual + gradients)(*(x.detach() for x in given))
    for nth, (a, b) in enumerate(zip(found, [*expected, *slopes], strict=True)):
        assert_close(a, b, f"{'output' if nth < len(expected) else 'gradient'} {nth}")
    return "passed", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="by default, all")
    parser.add_argument(
        "--samples", type=int, default=4, help="of each op, drawn with a fixed seed"
    )
    parser.add_argument("--dtype", default="float64")
    options = parser.parse_args()
    dtype, samples, ops = (
        getattr(torch, options.dtype),
        collections.Counter(),
        collections.Counter(),
    )
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    for op in op_db:
        if (options.ops and op.name not in options.ops) or dtype not in op.supported_dtypes("cpu"):
            continue
        has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        listed = op.sample_inputs("cpu", dtype, requires_grad=has_gradient)
        listed = [(nth, sample) for nth, sample in enumerate(listed) if is_repeatable(op, sample)]
        verdicts = collections.Counter()
        for nth, sample in random.Random(0).sample(listed, min(options.samples, len(listed))):
            try:
                verdict, reason = check(op, sample)
            except Exception as error:
                verdict, reason = "DIFFERED", " ".join(str(error).split())
            verdicts[verdict] += 1
            if verdict != "passed":
                print(f"{verdict}: {op.full_name} #{nth}: {reason[:300]}", flush=True)
            if "Croton has no such op" in reason and "passed" not in verdicts:
                break
        samples += verdicts
        order = "DIFFERED", "passed", "refused", "not exported"
        ops.update([verdict for verdict in order if verdict in verdicts][:1])
    print(f"ops: {dict(ops)}\nsamples: {dict(samples)}")
    return int("DIFFERED" in samples)


if __name__ == "__main__":
    sys.exit(main())
