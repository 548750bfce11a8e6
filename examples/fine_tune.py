"""Fine-tunes distilgpt2 on a file's lines. If it is killed, the same command resumes it."""

import sys
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

import croton as ct

tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
data = tokenizer(Path(sys.argv[1]).read_text().splitlines(), padding=True, return_tensors="pt")
data["labels"] = data["input_ids"].masked_fill(data["attention_mask"] == 0, -100)
print(ct.fit(model, data, batch=4, epochs=3, optimizer=ct.adamw(lr=5e-5), out="runs/tuned"))
model.save_pretrained("tuned")
