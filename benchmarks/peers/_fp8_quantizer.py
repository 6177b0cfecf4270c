# mypy: allow-untyped-decorators
"""The activation quantiser that cuBLAS FP8 is timed with: one kernel, which reads x once."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_LARGEST_E4M3 = tl.constexpr(torch.finfo(torch.float8_e4m3fn).max)
_LEAST_AMAX = tl.constexpr(2.0**-64)  # so that a token of zeros does not divide by zero
_VALUES_PER_WARP = 512
_MOST_WARPS = 16


@triton.jit
def with_token_scale(token: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    values = token.to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), _LEAST_AMAX) / _LARGEST_E4M3
    return (values * (1.0 / scale)).to(tl.float8e4nv), scale


@triton.jit
def quantize_token(
    x: tl.tensor, out: tl.tensor, scales: tl.tensor, k: tl.tensor, PADDED_K: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, PADDED_K)
    gdc_wait()
    gdc_launch_dependents()
    values, scale = with_token_scale(tl.load(x + token * k + columns, columns < k, other=0.0))
    tl.store(scales + token, scale)
    tl.store(out + token * k + columns, values, columns < k)


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """E4M3 values [M, K] and float32 scales [M, 1] of a contiguous x."""
    m, k = x.shape
    out = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scales = x.new_empty((m, 1), dtype=torch.float32)
    padded_k = triton.next_power_of_2(k)
    warps = max(1, min(_MOST_WARPS, padded_k // _VALUES_PER_WARP))
    quantize_token[(m,)](x, out, scales, k, padded_k, num_warps=warps, launch_pdl=True)
    return out, scales
