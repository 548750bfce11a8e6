"""Imports small versions of many architectures, and holds each to PyTorch.

    PYTHONPATH=python python tests/python/pytorch/sweep.py [NAME…]

It compares outputs in both modes, gradients and buffers, in float32 with dropout off, and has the
planner count the gathers of a training step. It is too slow for CI.
"""

import collections
import logging
import sys
import time
import warnings
from functools import partial

import timm
import torch
import torchvision
import transformers as hf
from comparison import assert_matches, gathers, without_dropout
from small_models import text

import croton as ct

# Under each of their spellings. A configuration takes those that it has.
SMALL = {
    "vocab_size": 40,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
    "image_size": 16,
    "patch_size": 4,
    "sliding_window": 4,
    "rotary_dim": 4,
    "num_experts_per_tok": 2,
    **dict.fromkeys(["num_local_experts", "num_experts"], 3),
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "dim", "emb_dim"], 32),
    **dict.fromkeys(["embedding_size", "word_embed_proj_dim", "pooler_hidden_size"], 32),
    **dict.fromkeys(["intermediate_size", "d_ff", "ffn_dim", "hidden_dim", "n_inner"], 24),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "moe_intermediate_size"], 24),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "n_layers", "num_layers"], 1),
    **dict.fromkeys(["encoder_layers", "decoder_layers", "num_decoder_layers"], 1),
    **dict.fromkeys(["num_attention_heads", "n_head", "n_heads", "num_heads"], 4),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["head_dim", "d_kv"], 8),
    "num_key_value_heads": 2,
}


def of_transformers(kind, auto, inputs, **settings):
    defaults = hf.AutoConfig.for_model(kind).to_dict()
    small = {key: value for key, value in SMALL.items() if key in defaults}
    config = hf.AutoConfig.for_model(kind, **small | settings)
    config.use_cache = False
    return getattr(hf, f"AutoModel{auto}").from_config(config), inputs()


def words():
    return {name: rows[:3] for name, rows in text().items()}


def sentences():
    return words() | {"labels": torch.randint(2, (3,))}


def pixels(size=16):
    return {"pixel_values": torch.randn(3, 3, size, size), "labels": torch.randint(2, (3,))}


def speech():
    return {"input_features": torch.randn(3, 8, 12), "labels": torch.randint(3, 40, (3, 5))}


def of_images(make, size, **settings):
    return make(**{"num_classes": 5} | settings), {"x": torch.randn(4, 3, size, size)}


MODELS = {}


def transformers(kinds, auto, inputs, **settings):
    for kind in kinds.split():
        name = f"transformers/{kind}" + (" classifier" if inputs is sentences else "")
        MODELS[name] = partial(of_transformers, kind, auto, inputs, **settings)


def vision(name, size, make=None, **settings):
    make = make or partial(torchvision.models.get_model, name)
    MODELS[f"torchvision/{name}"] = partial(of_images, make, size, **settings)


def of_timm(name, size, **settings):
    MODELS[f"timm/{name}"] = partial(of_images, partial(timm.create_model, name), size, **settings)


transformers(
    """gpt2 gpt_neox gptj gpt_bigcode opt bloom falcon llama mistral qwen2 qwen3 gemma gemma2 phi
    phi3 olmo2 stablelm starcoder2 cohere mixtral mamba""",
    "ForCausalLM",
    words,
)
transformers(
    "bert roberta distilbert albert electra deberta-v2 mpnet modernbert convbert",
    "ForMaskedLM",
    words,
)
transformers("gpt2 bert", "ForSequenceClassification", sentences)
transformers("t5 bart pegasus", "ForSeq2SeqLM", words, decoder_start_token_id=1)
transformers("whisper", "ForSpeechSeq2Seq", speech, num_mel_bins=8, max_source_positions=6)
transformers("vit beit dinov2", "ForImageClassification", pixels)
transformers("deit", "ForImageClassification", pixels, architectures=["DeiTForImageClassification"])
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
transformers("convnext", "ForImageClassification", pixels, num_stages=2, **STAGES)
transformers("regnet", "ForImageClassification", pixels, groups_width=4, **STAGES)
SWIN = {"embed_dim": 8, "depths": [2], "num_heads": [2]}
transformers("swin", "ForImageClassification", pixels, window_size=2, **SWIN)

zoo = torchvision.models
vision("resnet", 64, partial(zoo.ResNet, zoo.resnet.BasicBlock, [1, 1, 1, 1]))
vision("squeezenet1_1", 32)
vision("shufflenet_v2", 64, partial(zoo.ShuffleNetV2, [2, 1, 1], [8, 16, 16, 16, 16]))
vision("densenet", 32, partial(zoo.DenseNet, 4, (2, 2), 8))
BLOCKS = [[1, 8, 1, 1], [2, 16, 2, 2]]
vision("mobilenet_v2", 16, inverted_residual_setting=BLOCKS)
EFFICIENT = [
    zoo.efficientnet.FusedMBConvConfig(2, 3, 1, 8, 8, 1),
    zoo.efficientnet.MBConvConfig(2, 3, 2, 8, 16, 2),
]
vision("efficientnet", 16, partial(zoo.EfficientNet, EFFICIENT, 0.0, 0.0))
vision("convnext", 16, partial(zoo.ConvNeXt, [zoo.convnext.CNBlockConfig(8, None, 2)]))
vision("vit", 16, partial(zoo.VisionTransformer, 16, 4, 1, 2, 16, 24))
vision(
    "swin",
    16,
    partial(zoo.SwinTransformer, [2, 2], 8, [2, 1], [2, 2], [4, 4], stochastic_depth_prob=0),
)

for name in "resnet", "efficientnet", "byobnet", "nfnet", "convnext":
    of_timm(f"test_{name}", 64)
TINY = {"img_size": 32, "embed_dim": 16, "depth": 1}
of_timm("vit_tiny_patch16_224", 32, num_heads=2, **TINY)
of_timm("eva02_tiny_patch14_224", 28, num_heads=2, **TINY | {"img_size": 28})
of_timm("xcit_nano_12_p16_224", 32, num_heads=2, **TINY)
MIXER = partial(timm.models.MlpMixer, img_size=32, embed_dim=16, num_blocks=1)
MODELS["timm/mlp_mixer"] = partial(of_images, MIXER, 32)
MODELS["timm/poolformer"] = partial(
    of_images, timm.models.MetaFormer, 32, depths=[1, 1], dims=[8, 16]
)


def verdict(name):
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    without_dropout(model)
    try:
        net = ct.from_torch(model, kwargs=inputs)
    except Exception as error:
        reason = " ".join(str(error).split())[:600]
        try:
            torch.export.export(model.train(), (), inputs, strict=False)
        except Exception:
            return "not exported", reason
        return "REFUSED", reason
    try:
        try:
            assert_matches(model, net=net, tolerance=2e-4, **inputs)
        except AssertionError:
            # Rounding may put a value on either side of a ReLU's corner, in either library.
            wide = {key: x.double() if x.is_floating_point() else x for key, x in inputs.items()}
            assert_matches(model.double(), tolerance=1e-8, **wide)
            return "matched in float64", f"{gathers(net, inputs)} gathers"
    except Exception as error:
        return "DIFFERED", " ".join(str(error).split())[:600]
    return "matched", f"{gathers(net, inputs)} gathers"


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    counts = collections.Counter()
    for name in MODELS:
        if not sys.argv[1:] or any(name.endswith(wanted) for wanted in sys.argv[1:]):
            start = time.monotonic()
            kind, details = verdict(name)
            counts[kind] += 1
            print(f"{name}: {kind}, {details} ({time.monotonic() - start:.0f} s)", flush=True)
    print(dict(counts))
    return int("DIFFERED" in counts)


if __name__ == "__main__":
    sys.exit(main())
