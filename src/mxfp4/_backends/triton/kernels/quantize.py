"""The quantisers and the rotation, for `mxfp4.quantize` and for launches ahead of a product."""

import triton
import triton.language as tl

from mxfp4._backends.triton.kernels.format import (
    BLOCK,
    fp8_scales,
    magnitude_bits,
    rotated,
    round_blocks,
    round_to_e4m3,
    to_codes,
    to_fp8_codes,
    to_values,
)
from mxfp4._backends.triton.kernels.operands import (
    await_predecessor,
    columns_of,
    load_rows,
    store_tile,
)


@triton.jit
def _round_and_store(
    values: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    m: tl.tensor,
    first: tl.tensor,
    row_blocks: tl.tensor,
    rule_carry: tl.tensor,
) -> None:
    """Writes plain codes and scales, or only the quantised values if `out` is bf16."""
    WIDTH: tl.constexpr = values.shape[1] // BLOCK
    elements, own_scales = round_blocks(values, rule_carry)
    if out.dtype.element_ty == tl.bfloat16:
        store_tile(out, to_values(elements, own_scales), tokens, m, first, row_blocks, WIDTH)
    else:
        store_tile(out, to_codes(elements), tokens, m, first, row_blocks, WIDTH)
        store_tile(scales, own_scales.to(tl.uint8), tokens, m, first, row_blocks, WIDTH)


@triton.jit
def quantize(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    m: tl.tensor,
    row_vectors: tl.tensor,
    row_blocks: tl.tensor,
    rule_carry: tl.tensor,
    NORMALIZER: tl.constexpr,
    TOKENS: tl.constexpr,
    TILE_BLOCKS: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    row_tiles = tl.cdiv(row_blocks, TILE_BLOCKS)
    tokens = (tl.program_id(0) // row_tiles * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)
    first = tl.program_id(0) % row_tiles * TILE_BLOCKS
    await_predecessor(EARLY_LAUNCH)

    values = rotated(
        load_rows(x, row_vectors, tokens, m, first, row_blocks, TILE_BLOCKS), NORMALIZER
    )
    _round_and_store(values, out, scales, tokens, m, first, row_blocks, rule_carry)


@triton.jit
def quantize_columns(
    x_columns: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    length: tl.tensor,
    row_blocks: tl.tensor,
    rule_carry: tl.tensor,
    NORMALIZER: tl.constexpr,
    TOKENS: tl.constexpr,
    TILE_BLOCKS: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    """Of matrices that have `length` rows and are stored by columns. Each lane takes a row."""
    row_tiles, token_tiles = tl.cdiv(row_blocks, TILE_BLOCKS), tl.cdiv(length, TOKENS)
    tile, first = tl.program_id(0) // row_tiles, tl.program_id(0) % row_tiles * TILE_BLOCKS
    earlier_rows = (tile // token_tiles).to(tl.int64) * length
    tokens = tile % token_tiles * TOKENS + tl.arange(0, TOKENS)
    await_predecessor(EARLY_LAUNCH)

    columns, inside = columns_of(tokens, length, first, row_blocks, TILE_BLOCKS, BLOCK)
    matrix = x_columns + earlier_rows * row_blocks * BLOCK
    values = tl.load(matrix + tokens[:, None] + (columns.to(tl.int64) * length)[None, :], inside, 0)
    _round_and_store(
        rotated(values, NORMALIZER), out, scales, earlier_rows + tokens, earlier_rows + length,
        first, row_blocks, rule_carry,
    )  # fmt: skip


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
            store_tile(
                out, to_values(elements, own_scales), token, m, first, row_blocks, TILE_BLOCKS
            )
        else:
            store_tile(out, to_fp8_codes(elements), token, m, first, row_blocks, TILE_BLOCKS)
            store_tile(scales, own_scales.to(tl.uint8), token, m, first, row_blocks, TILE_BLOCKS)


@triton.jit
def rotate(
    x: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    NORMALIZER: tl.constexpr,
    TILE_BLOCKS: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    """`count` contiguous blocks."""
    blocks = tl.program_id(0).to(tl.int64) * TILE_BLOCKS + tl.arange(0, TILE_BLOCKS)
    offsets, inside = (
        blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :],
        (blocks < count)[:, None],
    )
    await_predecessor(EARLY_LAUNCH)

    tl.store(out + offsets, rotated(tl.load(x + offsets, inside, 0), NORMALIZER), inside)
