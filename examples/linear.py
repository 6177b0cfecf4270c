"""Multiplies by one MXFP4 weight in each activation mode, and shows what each mode loses."""

import torch

import mxfp4

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
w = torch.randn(1024, 2048, dtype=torch.bfloat16, device=device)
x = torch.randn(16, 2048, dtype=torch.bfloat16, device=device)

weight = mxfp4.pack(mxfp4.quantize(w))  # once; it serves every mode
print(f"The weight takes {weight.nbytes / w.nbytes:.0%} of its size in bf16.")

exact = x.float() @ w.float().T
errors = {}
for activations in "mxfp4", "fp8", "unquantized":
    y = mxfp4.linear(x, weight, activations=activations)
    errors[activations] = float((y - exact).norm() / exact.norm())
    print(f"activations={activations!r}: {errors[activations]:.1%} from the unquantised product")
