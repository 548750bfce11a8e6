"""Sums in the orders that docs/numerics.md gives, written again in NumPy."""

import numpy as np
from numpy.testing import assert_array_equal

import croton as ct

of = ct.Tensor.from_value


def tree(leaves):
    if len(leaves) == 1:
        return leaves[0]
    left = 1 << (len(leaves) - 1).bit_length() - 1
    return tree(leaves[:left]) + tree(leaves[left:])


def chains(x, length):
    return [np.add.accumulate(x[start : start + length]) for start in range(0, len(x), length)]


def cumsum(x):
    blocks = chains(x, 256)
    if len(blocks) == 1:
        return blocks[0]
    earlier = [0, *cumsum(np.array([block[-1] for block in blocks]))]
    return np.concatenate([total + block for total, block in zip(earlier, blocks, strict=False)])


def test_a_cumulative_sum_has_blocks_of_blocks():
    x = np.random.default_rng(0).normal(size=70_000)
    assert_array_equal(ct.cumsum(of(x)).numpy(), cumsum(x))
    assert not np.array_equal(cumsum(x), np.cumsum(x))


def test_an_entry_sums_its_picks_in_chains_and_a_tree():
    random = np.random.default_rng(0)
    picks = random.geometric(0.5, 700) - 1
    weights, table = random.normal(size=(700, 3)).astype("float32"), of(np.ones((20, 3), "float32"))
    expected = np.zeros((20, 3), "float32")
    for entry in np.unique(picks):
        expected[entry] = tree([chain[-1] for chain in chains(weights[picks == entry], 32)])
    [gradient] = ct.grad((table[of(picks)] * of(weights)).sum(), [table])
    assert_array_equal(gradient.numpy(), expected)
