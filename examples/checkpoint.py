"""Saves a quantised transformers model, and opens it again. It needs the `transformers` extra."""

import tempfile

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import mxfp4

device = "cuda" if torch.cuda.is_available() else "cpu"
# A tiny random model stands in for AutoModelForCausalLM.from_pretrained(name).
config = LlamaConfig(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=2,
)
model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device)
mxfp4.nn.quantize_model(model)

with tempfile.TemporaryDirectory() as folder:
    model.save_pretrained(folder)
    print(mxfp4.load(folder)["model.layers.0.mlp.up_proj.weight"])
    reloaded = mxfp4.from_pretrained(folder, device=device)

tokens = torch.arange(8, device=device)[None]
is_same = torch.equal(model(tokens).logits, reloaded(tokens).logits)
print(f"The reloaded model gives the same logits: {is_same}")
