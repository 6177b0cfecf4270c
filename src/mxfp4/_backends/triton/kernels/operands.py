"""Masked loads of tiles, and the epilogue.

A tile is some `rows` (int64, of which those below `end_row` exist) by WIDTH blocks from block
`first` on. Every load is two-dimensional: Triton lays out one with more dimensions badly.
"""

import triton
import triton.language as tl
from triton.language.extra import cuda

from mxfp4._backends.triton.kernels.format import BLOCK

_CODE_TILE_ROWS = tl.constexpr(16)


@triton.jit
def await_predecessor(EARLY_LAUNCH: tl.constexpr) -> None:
    """Under dependent launch, nothing may touch memory before this."""
    if EARLY_LAUNCH:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()


@triton.jit
def columns_of(
    rows: tl.tensor,
    end_row: tl.tensor,
    first: tl.tensor,
    row_blocks: tl.tensor,
    WIDTH: tl.constexpr,
    ITEMS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's columns where a block is ITEMS items, and its mask."""
    columns = first * ITEMS + tl.arange(0, WIDTH * ITEMS)
    return columns, (rows < end_row)[:, None] & (columns < row_blocks * ITEMS)[None, :]


@triton.jit
def load_rows(
    base: tl.tensor,
    row_vectors: tl.tensor,
    rows: tl.tensor,
    end_row: tl.tensor,
    first: tl.tensor,
    row_blocks: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Floats or plain codes, from rows that lie `row_vectors` times 16 bytes apart."""
    VECTOR_ITEMS: tl.constexpr = 128 // base.dtype.element_ty.primitive_bitwidth
    ITEMS: tl.constexpr = VECTOR_ITEMS if base.dtype.element_ty.is_int() else BLOCK
    columns, inside = columns_of(rows, end_row, first, row_blocks, WIDTH, ITEMS)
    return tl.load(
        base + (rows * row_vectors * VECTOR_ITEMS)[:, None] + columns[None, :], inside, 0
    )


@triton.jit
def load_plain_scales(
    base: tl.tensor,
    rows: tl.tensor,
    end_row: tl.tensor,
    first: tl.tensor,
    row_blocks: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    blocks, inside = columns_of(rows, end_row, first, row_blocks, WIDTH, 1)
    return tl.load(base + rows[:, None] * row_blocks + blocks[None, :], inside, 0).to(tl.int32)


@triton.jit
def load_shuffled_codes(
    base: tl.tensor,
    rows: tl.tensor,
    end_row: tl.tensor,
    first: tl.tensor,
    row_blocks: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """`_core/layouts.py` draws both shuffles."""
    ITEMS: tl.constexpr = 128 // base.dtype.element_ty.primitive_bitwidth
    _, inside = columns_of(rows, end_row, first, row_blocks, WIDTH, ITEMS)
    first_blocks = (
        rows // _CODE_TILE_ROWS * row_blocks + first
    ) * _CODE_TILE_ROWS + rows % _CODE_TILE_ROWS
    items = tl.arange(0, WIDTH * ITEMS)
    offsets = items // ITEMS * (_CODE_TILE_ROWS * ITEMS) + items % ITEMS
    return tl.load(base + (first_blocks * ITEMS)[:, None] + offsets[None, :], inside, 0)


@triton.jit
def load_shuffled_scales(
    base: tl.tensor,
    rows: tl.tensor,
    end_row: tl.tensor,
    first: tl.tensor,
    row_blocks: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Loads the whole word around each scale, since Triton pipelines no smaller load."""
    TILE_WORDS: tl.constexpr = 64
    blocks, inside = columns_of(rows, end_row, first, row_blocks, WIDTH, 1)
    code_tiles = rows // _CODE_TILE_ROWS
    starts = code_tiles // 2 * ((row_blocks + 7) // 8 * TILE_WORDS) + rows % _CODE_TILE_ROWS
    offsets = blocks // 8 * TILE_WORDS + blocks % 4 * _CODE_TILE_ROWS
    words = base.to(tl.pointer_type(tl.int32)) + starts[:, None] + offsets[None, :]
    byte = (code_tiles % 2).to(tl.int32)[:, None] + (blocks // 4 % 2 * 2)[None, :]
    return (tl.load(words, inside, 0) >> 8 * byte) & 0xFF


@triton.jit
def store_output(
    out: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
    features: tl.tensor,
    sums: tl.tensor,
    m: tl.tensor,
    N: tl.constexpr,
    HAS_BIAS: tl.constexpr,
) -> None:
    """`sums` is [tokens, features]."""
    if HAS_BIAS:
        sums += tl.load(bias + features, features < N, 0).to(tl.float32)[None, :]
    inside = (tokens < m)[:, None] & (features < N)[None, :]
    tl.store(out + tokens[:, None] * N + features[None, :], sums.to(out.dtype.element_ty), inside)
