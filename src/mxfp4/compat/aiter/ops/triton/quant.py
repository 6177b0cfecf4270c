"""`aiter.ops.triton.quant`."""

from torch import Tensor
from torch.nn.functional import pad

from mxfp4._core.format import BLOCK
from mxfp4._ops.quantize import quantize
from mxfp4.compat.aiter import _arguments

__all__ = ["dynamic_mxfp4_quant"]

_K_MULTIPLE = 4


def dynamic_mxfp4_quant(x: Tensor, scaling_mode: str = "even") -> tuple[Tensor, Tensor]:
    """Quantises [M, K] to uint8 codes [M, K/2] and uint8 scales [M, ceil(K/32)]."""
    _arguments.check_matrix("x", x)
    _arguments.refuse(scaling_mode=scaling_mode != "even")
    k = x.shape[1]
    if k % _K_MULTIPLE:
        raise ValueError(f"x has shape {tuple(x.shape)}, but K must be a multiple of {_K_MULTIPLE}")
    # Zeros change no block's scale.
    quantized = quantize(pad(x.detach(), (0, -k % BLOCK)) if k % BLOCK else x.detach())
    return quantized.codes[:, : k // 2].contiguous(), quantized.scales
