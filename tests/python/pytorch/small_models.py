"""Eight small architectures, each with rows to train on."""

import torch
import torchvision
import transformers as hf
from torch import nn
from torch.nn import functional

ROWS, TOKENS, WORDS = 9, 7, 40
WIDTHS = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 24,
}


def text(pad_left=False):
    """Rows of unequal lengths, so that the count of labels differs between shards."""
    ids = torch.randint(3, WORDS, (ROWS, TOKENS))
    mask = (torch.arange(TOKENS) < torch.randint(3, TOKENS + 1, (ROWS, 1))).long()
    mask = mask.flip(1) if pad_left else mask
    labels = ids.masked_fill(mask == 0, -100)
    return {"input_ids": ids * mask, "attention_mask": mask, "labels": labels}


def images(name, size):
    return {name: torch.randn(ROWS, 3, size, size), "labels": torch.randint(5, (ROWS,))}


def cross_entropy(logits, batch):
    return functional.cross_entropy(logits, batch["labels"], label_smoothing=0.1)


def gpt2():
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32}
    config = hf.GPT2Config(vocab_size=WORDS, bos_token_id=1, eos_token_id=1, **sizes)
    return hf.GPT2LMHeadModel(config), text(), None


def bert():
    return hf.BertForMaskedLM(hf.BertConfig(vocab_size=WORDS, **WIDTHS)), text(), None


def llama():
    config = hf.LlamaConfig(
        vocab_size=WORDS, num_key_value_heads=2, attention_dropout=0.1, **WIDTHS
    )
    return hf.LlamaForCausalLM(config), text(), None


def t5():
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(vocab_size=WORDS, decoder_start_token_id=0, **sizes)
    return hf.T5ForConditionalGeneration(config), text(), None


def vit():
    sizes = {"image_size": 8, "patch_size": 4, "num_labels": 5} | WIDTHS
    model = hf.ViTForImageClassification(hf.ViTConfig(hidden_dropout_prob=0.1, **sizes))
    return model, images("pixel_values", 8), None


def resnet():
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "num_labels": 5}
    model = hf.ResNetForImageClassification(hf.ResNetConfig(layer_type="basic", **sizes))
    return model, images("pixel_values", 32), None


def mobilenet_v3():
    block = torchvision.models.mobilenetv3.InvertedResidualConfig
    blocks = [block(8, 3, 16, 8, True, "RE", 1, 1, 1), block(8, 5, 24, 16, True, "HS", 2, 1, 1)]
    model = torchvision.models.MobileNetV3(blocks, last_channel=16, num_classes=5)
    return model, images("x", 16), cross_entropy


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WORDS, 8, padding_idx=0)
        self.lstm = nn.LSTM(8, 6, num_layers=2, dropout=0.2, bidirectional=True, batch_first=True)
        self.head = nn.Linear(12, WORDS)

    def forward(self, input_ids, attention_mask, labels):
        states = self.lstm(self.words(input_ids))[0] * attention_mask[..., None]
        return functional.cross_entropy(self.head(states).transpose(1, 2), labels)


def lstm():
    return Tagger(), text(), None


ALL = {make.__name__: make for make in [gpt2, bert, llama, t5, vit, resnet, mobilenet_v3, lstm]}


def made(name):
    """The model, its data and its loss."""
    torch.manual_seed(0)
    return ALL[name]()
