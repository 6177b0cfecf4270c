"""Turns some of a weight's columns into floats."""

import triton
import triton.language as tl

from mxfp4._backends.triton.kernels.decode import dequantize
from mxfp4._backends.triton.kernels.format import unrotated
from mxfp4._backends.triton.kernels.operands import await_predecessor, load_weights, store_tile


@triton.jit
def expand(
    w_codes: tl.tensor,
    w_scales: tl.tensor,
    out: tl.tensor,
    n: tl.tensor,
    row_blocks: tl.tensor,
    first_block: tl.tensor,
    out_blocks: tl.tensor,
    SHUFFLED: tl.constexpr,
    NORMALIZER: tl.constexpr,
    AMD: tl.constexpr,
    ROWS: tl.constexpr,
    TILE_BLOCKS: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    row_tiles = tl.cdiv(out_blocks, TILE_BLOCKS)
    rows = (tl.program_id(0) // row_tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    first = tl.program_id(0) % row_tiles * TILE_BLOCKS
    await_predecessor(EARLY_LAUNCH)

    words, scales = load_weights(
        w_codes, w_scales, rows, n, first_block + first, row_blocks, TILE_BLOCKS, SHUFFLED,
        ALIGNED=False,
    )  # fmt: skip
    values = unrotated(dequantize(words, scales, AMD), NORMALIZER)
    store_tile(out, values.to(out.dtype.element_ty), rows, n, first, out_blocks, TILE_BLOCKS)
