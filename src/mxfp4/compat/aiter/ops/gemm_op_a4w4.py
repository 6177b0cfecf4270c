"""`aiter.ops.gemm_op_a4w4`: alpha * A @ B.T + beta * bias, on MXFP4 operands."""

import math

import torch
from torch import Tensor

from mxfp4._core.format import BLOCK, FLOAT_DTYPES
from mxfp4._core.layouts import CODE_TILE_ROWS, SHUFFLED, unshuffle_scales
from mxfp4._core.tensor import MXFP4Tensor, PackedWeight
from mxfp4._ops.linear import linear
from mxfp4.compat.aiter import _arguments

__all__ = ["gemm_a4w4", "gemm_a4w4_asm"]


def gemm_a4w4(
    A: Tensor,
    B: Tensor,
    A_scale: Tensor,
    B_scale: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    alpha: float | None = 1.0,
    beta: float | None = 0.0,
    bpreshuffle: bool | None = True,
    apreshuffle: bool | None = False,
    global_A_scale: Tensor | None = None,
    global_B_scale: Tensor | None = None,
) -> Tensor:
    """Returns [..., N] from codes A [..., K/2] and B [N, K/2]. Both scales are always shuffled."""
    _arguments.refuse(
        apreshuffle=apreshuffle,
        global_A_scale=global_A_scale is not None,
        global_B_scale=global_B_scale is not None,
    )
    _arguments.check_output_dtype(dtype)
    x, weight = _operands(A, B, A_scale, B_scale, bpreshuffle)
    out = torch.empty((x.shape[0], weight.shape[0]), dtype=dtype, device=x.device)
    _multiply(x, weight, bias, alpha, beta, out)
    return out.view(*A.shape[:-1], weight.shape[0])


def gemm_a4w4_asm(
    A: Tensor,
    B: Tensor,
    A_scale: Tensor,
    B_scale: Tensor,
    out: Tensor,
    kernelName: str | None = "",
    bias: Tensor | None = None,
    alpha: float | None = 1.0,
    beta: float | None = 0.0,
    bpreshuffle: bool | None = True,
    log2_k_split: int | None = None,
) -> Tensor:
    """Writes the first M rows of `out`, and returns it whole.

    `kernelName` and `log2_k_split` are hints for tuning aiter's kernels. Ours have their own plans.
    """
    if not isinstance(kernelName, str | None):
        raise TypeError(f"kernelName must be a str, not {type(kernelName).__name__}")
    x, weight = _operands(A, B, A_scale, B_scale, bpreshuffle)
    m, n = x.shape[0], weight.shape[0]
    _arguments.check_matrix("out", out)
    if len(out) < m or out.shape[1] != n:
        raise ValueError(f"out must be [{m} or more, {n}], not {tuple(out.shape)}")
    _arguments.check_output("out", out, x.device)
    _multiply(x, weight, bias, alpha, beta, out[:m])
    return out


def _used_scales(name: str, scales: Tensor, rows: int, k: int) -> Tensor:
    """Shuffled scales, less the tiles that are only padding."""
    scales = _arguments.scale_bytes(name, scales)
    needed_rows, columns = SHUFFLED.shapes(rows, k)[1]
    if scales.ndim != 2 or len(scales) < needed_rows or scales.shape[1] != columns:
        raise ValueError(
            f"for {rows} rows and K = {k}, {name} must be [{needed_rows} or more, {columns}], not "
            f"{tuple(scales.shape)}; quantise with shuffle=True, or pass it through e8m0_shuffle"
        )
    return scales[:needed_rows]


def _operands(
    A: Tensor, B: Tensor, A_scale: Tensor, B_scale: Tensor, bpreshuffle: bool | None
) -> tuple[MXFP4Tensor, MXFP4Tensor | PackedWeight]:
    a_codes, b_codes = _arguments.code_bytes("A", A), _arguments.code_bytes("B", B)
    _arguments.check_matrix("B", B)
    m, n, k = math.prod(A.shape[:-1]), len(B), 2 * B.shape[1]
    if A.shape[-1:] != B.shape[1:] or k % BLOCK:
        raise ValueError(
            f"A and B must be [..., K/2] and [N, K/2] with K a multiple of {BLOCK}, not "
            f"{tuple(A.shape)} and {tuple(B.shape)}"
        )
    a_scales = unshuffle_scales(_used_scales("A_scale", A_scale, m, k), m, k // BLOCK)
    b_scales = _used_scales("B_scale", B_scale, n, k)
    x = MXFP4Tensor(a_codes.reshape(m, k // 2), a_scales)
    if bpreshuffle is not None and not bpreshuffle:
        if getattr(B, "is_shuffled", False):
            raise ValueError("B comes from shuffle_weight, so pass bpreshuffle=True")
        return x, MXFP4Tensor(b_codes, unshuffle_scales(b_scales, n, k // BLOCK))
    if n % CODE_TILE_ROWS:
        raise ValueError(
            f"B has {n} rows, but a shuffled one has a multiple of {CODE_TILE_ROWS}; "
            "if it is not shuffled, pass bpreshuffle=False"
        )
    return x, PackedWeight._wrap(b_codes, b_scales, (n, k), SHUFFLED)


def _scaled_bias(bias: Tensor, beta: float | None, out: Tensor) -> Tensor:
    """beta * bias, as [N] or [M, N]."""
    m, n = out.shape
    if not isinstance(bias, Tensor) or bias.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"bias must be a tensor of floats, not {getattr(bias, 'dtype', type(bias))}"
        )
    if bias.shape not in ((n,), (1, n), (m, n)) or bias.device != out.device:
        raise ValueError(
            f"bias must be [1, {n}] or [{m}, {n}] on {out.device}, not {tuple(bias.shape)} on "
            f"{bias.device}"
        )
    if not beta:
        raise ValueError(
            f"the result is alpha * A @ B.T + beta * bias, so `bias` would be dropped with "
            f"beta={beta}; pass beta=1.0 to add it, or bias=None"
        )
    bias = bias.detach().squeeze(0) if bias.ndim == 2 else bias.detach()
    return bias if beta == 1 else bias.float() * beta


def _multiply(
    x: MXFP4Tensor,
    weight: MXFP4Tensor | PackedWeight,
    bias: Tensor | None,
    alpha: float | None,
    beta: float | None,
    out: Tensor,
) -> None:
    alpha = 1.0 if alpha is None else alpha
    bias = None if bias is None else _scaled_bias(bias, beta, out)
    if alpha == 1 and (bias is None or bias.ndim == 1):
        linear(x, weight, bias, out_dtype=out.dtype, out=out)
        return
    # Beyond what an epilogue does. Float32 in between keeps it to one rounding.
    product = linear(x, weight, out_dtype=torch.float32).mul_(alpha)
    out.copy_(product if bias is None else product.add_(bias))
