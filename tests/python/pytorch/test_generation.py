"""`generate`, against transformers."""

import numpy as np
import pytest
import small_models
import torch
import transformers as hf

import croton as ct
from croton.torch._generation import Sampling, decoder


def lively(name):
    """With small weights, a model only repeats its last token."""
    if name == "mistral":
        sizes = small_models.WIDTHS | {"vocab_size": small_models.WORDS, "num_key_value_heads": 2}
        model = hf.MistralForCausalLM(hf.MistralConfig(sliding_window=4, **sizes))
    else:
        model = small_models.made(name)[0]
    torch.manual_seed(1)
    for weight in model.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.5)
    prompts = small_models.text(pad_left=True)
    return model.eval(), prompts["input_ids"], prompts["attention_mask"]


@pytest.mark.parametrize("name", ["gpt2", "llama", "mistral"])
def test_greedy_tokens_are_those_of_transformers(name):
    model, ids, mask = lively(name)
    settings = {"max_new_tokens": 12, "pad_token_id": 0}
    free = model.generate(ids, attention_mask=mask, **settings)
    # A token that ends some of the rows early.
    settings["eos_token_id"] = int(free[0, ids.shape[1] + 2])
    expected = model.generate(ids, attention_mask=mask, **settings)
    assert torch.equal(ct.generate(model, ids, mask, **settings), expected)
    assert expected[0, -1] == 0
    assert len(expected[:, ids.shape[1] :].unique()) > 3


def test_a_later_call_sees_what_has_changed():
    model, ids, mask = lively("gpt2")
    results = []

    def compare():
        results.append(model.generate(ids, attention_mask=mask, max_new_tokens=4, pad_token_id=1))
        assert torch.equal(ct.generate(model, ids, mask, max_new_tokens=4), results[-1])

    compare()
    model.transformer.wpe.weight.data.neg_()
    compare()
    model.transformer.h[0].ln_1.eps = 100.0
    compare()
    assert len({str(result.tolist()) for result in results}) == 3


def test_a_rows_logits_do_not_depend_on_the_batch():
    model, ids, mask = lively("llama")
    ids, mask = ids.numpy(), np.pad(mask, [(0, 0), (0, 1)], constant_values=1)
    positions = np.maximum(mask.cumsum(1) - 1, 0)

    def logits(rows):
        decode = decoder(model, len(rows), mask.shape[1], Sampling(0, None, None, 0), None)
        draws = np.zeros(len(rows))
        tokens, first = decode(ids[rows], positions[rows, :-1], mask[rows], 0, draws)
        _, second = decode(tokens[:, None], positions[rows, -1:], mask[rows], ids.shape[1], draws)
        return np.stack([first, second], axis=1)

    np.testing.assert_array_equal(logits([4])[0], logits(list(range(9)))[4])


@pytest.mark.parametrize("limits", [{}, {"top_k": 3}, {"top_k": 10, "top_p": 0.6}])
def test_samples_follow_the_distribution_that_transformers_draws_from(limits):
    model, ids, _ = lively("gpt2")
    prompt, settings = ids[:1, -2:], {"max_new_tokens": 1, "temperature": 1.5} | limits
    options = {"do_sample": True, "output_scores": True, "return_dict_in_generate": True}
    scores = model.generate(prompt, **{"top_k": None} | settings, **options).scores[0][0]
    expected = scores.softmax(-1).numpy()

    drawn = ct.generate(model, prompt.expand(4000, 2).numpy(), **settings)[:, -1]
    shares = np.bincount(drawn, minlength=len(expected)) / len(drawn)
    assert shares == pytest.approx(expected, abs=0.03)
    assert not shares[expected == 0].any()


def test_the_seed_decides_the_samples():
    model, ids, mask = lively("gpt2")
    settings = {"max_new_tokens": 6, "temperature": 1.0}
    first, again, other = (ct.generate(model, ids, mask, seed=n, **settings) for n in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_refusals():
    model, ids, mask = lively("gpt2")
    with pytest.raises(ValueError, match="padded on the left"):
        ct.generate(model, ids, mask.flip(1), max_new_tokens=1)
    with pytest.raises(ValueError, match="`top_p` must be above 0"):
        ct.generate(model, ids, max_new_tokens=1, top_p=0)
    with pytest.raises(ValueError, match=r"shape \[rows, tokens\]"):
        ct.generate(model, ids[0], max_new_tokens=1)
    with pytest.raises(TypeError, match="causal model"):
        ct.generate(small_models.made("t5")[0], ids, max_new_tokens=1)
