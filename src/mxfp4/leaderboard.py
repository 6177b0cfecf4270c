"""GPU MODE's `amd-mxfp4-mm` task: quantise bf16 A to MXFP4 and multiply it by MXFP4 B."""

import torch
from torch import Tensor

from mxfp4._core import layouts
from mxfp4._core.format import BLOCK
from mxfp4._core.integers import round_up
from mxfp4._core.tensor import MXFP4Tensor, PackedWeight, as_bytes
from mxfp4._ops.linear import linear
from mxfp4._ops.quantize import quantize

__all__ = ["custom_kernel", "generate_input"]

_Input = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]

_K_MULTIPLE = 64


def _takes(n: int, k: int) -> bool:
    return n % layouts.CODE_TILE_ROWS == 0 and k % _K_MULTIPLE == 0


def _task_weights(weight: MXFP4Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`(B_q, B_shuffle, B_scale_sh)`."""
    return (
        weight.codes.view(torch.float4_e2m1fn_x2),
        layouts.shuffle_codes(weight.codes).view(torch.float4_e2m1fn_x2),
        layouts.shuffle_scales(weight.scales, layouts.AITER_SCALE_ROWS).view(torch.float8_e8m0fnu),
    )


def _check_sizes(n: int, k: int) -> None:
    if not _takes(n, k):
        raise ValueError(
            f"the task needs N to be a multiple of {layouts.CODE_TILE_ROWS} and K of "
            f"{_K_MULTIPLE}, not N = {n} and K = {k}; mxfp4.linear takes other sizes"
        )


def generate_input(
    m: int, n: int, k: int, seed: int, *, device: torch.device | str | None = None
) -> _Input:
    """The task's `(A, B, B_q, B_shuffle, B_scale_sh)`, on the GPU if there is one."""
    if min(m, n, k) < 0:
        raise ValueError(f"sizes cannot be negative, but (M, N, K) is {(m, n, k)}")
    _check_sizes(n, k)
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    generator = torch.Generator(device).manual_seed(seed)
    a = torch.randn((m, k), dtype=torch.bfloat16, device=device, generator=generator)
    b = torch.randn((n, k), dtype=torch.bfloat16, device=device, generator=generator)
    return a, b, *_task_weights(quantize(b))


def custom_kernel(data: _Input) -> Tensor:
    """Returns bf16 [M, N]: A, quantised under the "even" rule, times B transposed.

    Of `(A, B, B_q, B_shuffle, B_scale_sh)` it reads only the first and the last two.
    """
    if not isinstance(data, tuple | list) or len(data) != 5:
        raise TypeError("data must be the five tensors (A, B, B_q, B_shuffle, B_scale_sh)")
    codes = as_bytes("B_shuffle", data[3], torch.float4_e2m1fn_x2)
    scales = as_bytes("B_scale_sh", data[4], torch.float8_e8m0fnu)
    if codes.ndim != 2:
        raise ValueError(f"B_shuffle must be [N, K/2], not {tuple(codes.shape)}")
    n, k = codes.shape[0], 2 * codes.shape[1]
    _check_sizes(n, k)
    expected = (
        round_up(n, layouts.AITER_SCALE_ROWS),
        round_up(k // BLOCK, layouts.SCALE_TILE_BLOCKS),
    )
    if scales.shape != expected:
        raise ValueError(
            f"for N = {n} and K = {k}, B_scale_sh must have the padded shape {expected}, "
            f"not {tuple(scales.shape)}"
        )
    used_scales = scales[: round_up(n, layouts.SCALE_TILE_ROWS)]
    weight = PackedWeight._wrap(codes, used_scales, (n, k), layouts.SHUFFLED)
    return linear(data[0], weight, out_dtype=torch.bfloat16)
