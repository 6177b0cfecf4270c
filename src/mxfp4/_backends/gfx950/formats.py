"""The formats of kernels/formats.hpp: what activations are multiplied as, and at what cost."""

from typing import NamedTuple

import torch

from mxfp4._backends.gemm import Gemm
from mxfp4._backends.gfx950.chip import K_BLOCK
from mxfp4._core.rotation import rotated_dtype

_PIECE_BYTES, _K_BLOCK_BLOCKS = 16, 4


class Format(NamedTuple):
    name: str
    pieces: int  # for each block
    mfma_cycles: int  # for 16 by 16 by 128, from AMD's peak rates
    staging_instructions: int  # for a vector

    @property
    def has_scales(self) -> bool:
        """If not, the weights are widened."""
        return self in (FP4, FP8)

    @property
    def k_block_bytes(self) -> int:
        """Of one token, without scales."""
        return self.pieces * _PIECE_BYTES * _K_BLOCK_BLOCKS

    @property
    def value_bytes(self) -> float:
        return (self.k_block_bytes + self.has_scales * _K_BLOCK_BLOCKS) / K_BLOCK


FP4, FP8 = Format("Fp4", 1, 16, 32), Format("Fp8", 2, 32, 32)
_UNQUANTIZED = {
    torch.bfloat16: Format("Bf16", 4, 64, 4),
    torch.float16: Format("TwoBf16", 8, 128, 40),
    torch.float32: Format("Fp32", 8, 1024, 6),
}


def format_of(gemm: Gemm) -> Format:
    if gemm.x.format != "unquantized":
        return FP4 if gemm.x.format == "mxfp4" else FP8
    return _UNQUANTIZED[rotated_dtype(gemm.x.dtype) if gemm.prologue.rotation else gemm.x.dtype]
