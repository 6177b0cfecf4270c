"""`aiter.ops.triton.quant`."""

from torch import Tensor

from mxfp4.compat.aiter._quantizer import quantize_to_bytes

__all__ = ["dynamic_mxfp4_quant"]


def dynamic_mxfp4_quant(x: Tensor, scaling_mode: str = "even") -> tuple[Tensor, Tensor]:
    """Quantises [M, K] to uint8 codes [M, K/2] and uint8 scales [M, ceil(K/32)]."""
    return quantize_to_bytes(x, scaling_mode)
