"""The 32-wide Hadamard rotation, which spreads an outlier over its block.

With H the Sylvester matrix, H[i, j] = (-1)^popcount(i & j), a block becomes H @ block / sqrt(32).
That map is orthogonal and its own inverse, so rotating both operands leaves a product unchanged.

`rotate` is the specification, and a kernel must match it bit for bit:

1. Widen the block to float32.
2. For stride 1, 2, 4, 8 and 16, in that order, replace each pair of elements (a, b) that far
   apart with (a + b, a - b):

       stride 1:  (0 1) (2 3) (4 5) (6 7) ...
       stride 2:  (0 2) (1 3) (4 6) (5 7) ...
       stride 4:  (0 4) (1 5) (2 6) (3 7) ...

3. Multiply by NORMALIZER. This comes last so that a compiler finds no multiply-add to fuse.
4. If the input was bfloat16, round to bfloat16. Otherwise stay in float32: float16 could overflow.

Every operation rounds to nearest, ties to even, and keeps subnormals. `rotate` is torch's own
arithmetic, so on a CPU it keeps them only while `torch.set_flush_denormal` is off.
"""

from typing import Literal

import torch
from torch import Tensor

from mxfp4._core.format import BLOCK

Rotation = Literal["hadamard32"]
HADAMARD: Rotation = "hadamard32"

# The float32 nearest to 1/sqrt(32). Its bits are 0x3E3504F3.
NORMALIZER = float.fromhex("0x1.6a09e6p-3")
_STAGES = 5
# Blocks are rotated this many at a time, to bound the temporaries.
_CPU_SLAB_BLOCKS = 1 << 12
_GPU_SLAB_BLOCKS = 1 << 20


def rotated_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if dtype == torch.bfloat16 else torch.float32


def _times_hadamard(blocks: Tensor) -> Tensor:
    """Steps 1 and 2, for [blocks, 32]. float64 stays float64."""
    # With one row for each position in a block, every addition runs over contiguous memory.
    rows = blocks.T.contiguous().to(torch.promote_types(blocks.dtype, torch.float32))
    # Sending sums to the front and differences to the back makes neighbours of the next stride's
    # pairs, and the fifth such shuffle restores the order.
    for _ in range(_STAGES):
        first, second = rows[0::2], rows[1::2]
        rows = torch.cat((first + second, first - second))
    return rows.T


def rotate(x: Tensor) -> Tensor:
    """Rotates each block of bfloat16, float16 or float32 [..., K]."""
    blocks = x.reshape(-1, BLOCK)
    rotated = blocks.new_empty(blocks.shape, dtype=rotated_dtype(x.dtype))
    step = _CPU_SLAB_BLOCKS if x.is_cpu else _GPU_SLAB_BLOCKS
    for start in range(0, len(blocks), step):
        slab = slice(start, start + step)
        rotated[slab] = _times_hadamard(blocks[slab]) * NORMALIZER
    return rotated.view(x.shape)


def unrotate(values: Tensor) -> Tensor:
    """The inverse rotation of float32 or float64 [..., K], to that type's precision."""
    # Scaling first keeps the sums in range wherever the result is.
    scaled = values.reshape(-1, BLOCK) * BLOCK**-0.5
    return _times_hadamard(scaled).contiguous().view(values.shape)


def hadamard_matrix() -> Tensor:
    """H as float32 [32, 32], on the CPU."""
    return _times_hadamard(torch.eye(BLOCK, dtype=torch.float32, device="cpu")).contiguous()
