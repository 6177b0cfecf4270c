"""Quantises a module, and warms it up so that no later batch waits for a compiler."""

import logging

import torch
from torch import nn

import mxfp4

logging.basicConfig()
logging.getLogger("mxfp4.build").setLevel(logging.INFO)  # a line for each kernel that is built

device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(512, 1024), nn.GELU(), nn.Linear(1024, 512))
model.to(device, torch.bfloat16)

print(mxfp4.nn.quantize_model(model, activations="fp8"))
mxfp4.warm_up(model, max_tokens=64)

for tokens in 1, 7, 64:
    y = model(torch.randn(tokens, 512, dtype=torch.bfloat16, device=device))
    print(f"A batch of {tokens} gives {tuple(y.shape)}.")
