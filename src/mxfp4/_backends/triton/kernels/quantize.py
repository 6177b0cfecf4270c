"""The quantisers and the rotation, for `mxfp4.quantize` and for launches ahead of a product."""

import triton
import triton.language as tl

from mxfp4._backends.triton.kernels.format import (
    BLOCK,
    fp8_scales,
    magnitude_bits,
    round_blocks,
    round_to_e4m3,
    to_codes,
    to_fp8_codes,
    to_values,
)
from mxfp4._backends.triton.kernels.operands import await_predecessor, columns_of, load_rows


@triton.jit
def _store(
    base: tl.tensor,
    tile: tl.tensor,
    tokens: tl.tensor,
    m: tl.tensor,
    first: tl.tensor,
    row_blocks: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    ITEMS: tl.constexpr = tile.shape[1] // WIDTH
    columns, inside = columns_of(tokens, m, first, row_blocks, WIDTH, ITEMS)
    tl.store(base + (tokens * row_blocks * ITEMS)[:, None] + columns[None, :], tile, inside)


@triton.jit
def quantize(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    m: tl.tensor,
    row_vectors: tl.tensor,
    row_blocks: tl.tensor,
    rule_carry: tl.tensor,
    TOKENS: tl.constexpr,
    TILE_BLOCKS: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    """Writes plain codes and scales, or only the quantised values if `out` is bf16."""
    row_tiles = tl.cdiv(row_blocks, TILE_BLOCKS)
    tokens = (tl.program_id(0) // row_tiles * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)
    first = tl.program_id(0) % row_tiles * TILE_BLOCKS
    await_predecessor(EARLY_LAUNCH)

    values = load_rows(x, row_vectors, tokens, m, first, row_blocks, TILE_BLOCKS)
    elements, own_scales = round_blocks(values, rule_carry)
    if out.dtype.element_ty == tl.bfloat16:
        _store(out, to_values(elements, own_scales), tokens, m, first, row_blocks, TILE_BLOCKS)
    else:
        _store(out, to_codes(elements), tokens, m, first, row_blocks, TILE_BLOCKS)
        _store(scales, own_scales.to(tl.uint8), tokens, m, first, row_blocks, TILE_BLOCKS)


@triton.jit
def quantize_fp8(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    m: tl.tensor,
    row_vectors: tl.tensor,
    row_blocks: tl.tensor,
    carry: tl.tensor,
    TILE_BLOCKS: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    """A program reads one token twice: to find its scale, and then to round it.

    It writes E4M3 codes and, as the matrix units want, a copy of the scale for each block. If `out`
    is bf16, it writes only the quantised values.
    """
    token = (tl.program_id(0) + tl.arange(0, 1)).to(tl.int64)
    await_predecessor(EARLY_LAUNCH)

    largest = tl.zeros((1, TILE_BLOCKS * BLOCK), tl.int32)
    for first in range(0, row_blocks, TILE_BLOCKS):
        values = load_rows(x, row_vectors, token, m, first, row_blocks, TILE_BLOCKS)
        largest = tl.maximum(largest, magnitude_bits(values))
    own_scales = tl.full((1, TILE_BLOCKS), fp8_scales(tl.max(largest), carry), tl.int32)

    for first in range(0, row_blocks, TILE_BLOCKS):
        values = load_rows(x, row_vectors, token, m, first, row_blocks, TILE_BLOCKS)
        elements = round_to_e4m3(values, own_scales)
        if out.dtype.element_ty == tl.bfloat16:
            _store(out, to_values(elements, own_scales), token, m, first, row_blocks, TILE_BLOCKS)
        else:
            _store(out, to_fp8_codes(elements), token, m, first, row_blocks, TILE_BLOCKS)
            _store(scales, own_scales.to(tl.uint8), token, m, first, row_blocks, TILE_BLOCKS)


@triton.jit
def rotate(
    x: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    NORMALIZER: tl.constexpr,
    TILE_BLOCKS: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    """`count` contiguous blocks, bit for bit and by the same shuffles as in _core/rotation.py."""
    STAGES: tl.constexpr = 5
    blocks = tl.program_id(0).to(tl.int64) * TILE_BLOCKS + tl.arange(0, TILE_BLOCKS)
    offsets, inside = (
        blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :],
        (blocks < count)[:, None],
    )
    await_predecessor(EARLY_LAUNCH)

    values = tl.load(x + offsets, inside, 0).to(tl.float32)
    for _ in tl.static_range(STAGES):
        first, second = tl.split(values.reshape(TILE_BLOCKS, BLOCK // 2, 2))
        values = (
            tl.join(first + second, first - second).permute(0, 2, 1).reshape(TILE_BLOCKS, BLOCK)
        )
    tl.store(out + offsets, (values * NORMALIZER).to(out.dtype.element_ty), inside)
