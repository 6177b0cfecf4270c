"""What the drop-in's quantisers share."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from mxfp4._core.format import BLOCK
from mxfp4._core.layouts import AITER_SCALE_ROWS, shuffle_scales
from mxfp4._ops.quantize import quantize
from mxfp4.compat.aiter import _arguments

_K_MULTIPLE = 4


def quantize_to_bytes(x: Tensor, scaling_mode: str) -> tuple[Tensor, Tensor]:
    """Codes [M, K/2] and scales [M, ceil(K/32)], as aiter's Triton kernels make them."""
    _arguments.check_matrix("x", x)
    _arguments.refuse(scaling_mode=scaling_mode != "even")
    k = x.shape[1]
    if k % _K_MULTIPLE:
        raise ValueError(f"x has shape {tuple(x.shape)}, but K must be a multiple of {_K_MULTIPLE}")
    # Zeros change no block's scale.
    quantized = quantize(pad(x.detach(), (0, -k % BLOCK)) if k % BLOCK else x.detach())
    return quantized.codes[:, : k // 2].contiguous(), quantized.scales


def typed(codes: Tensor, scales: Tensor, shuffle: bool) -> tuple[Tensor, Tensor]:
    """The bytes as fp4x2 and E8M0, with the scales shuffled on request."""
    if shuffle:
        scales = shuffle_scales(scales, AITER_SCALE_ROWS)
    return codes.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu)
