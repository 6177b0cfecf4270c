"""Masked loads and stores of tiles, and the epilogue.

A tile is some `rows` (int64, of which those below `end_row` exist) by WIDTH blocks from block
`first` on. If it is known to lie inside its operand, `end_row` is None, which saves the mask.
No load has more than two dimensions: Triton would lay it out badly.
"""

import triton
import triton.language as tl
from triton.language.extra import cuda

from mxfp4._backends.triton.kernels.format import BLOCK

_CODE_TILE_ROWS = tl.constexpr(16)
_SCALE_TILE_WORDS = tl.constexpr(64)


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
    if end_row is None:
        return columns, tl.full((rows.shape[0], WIDTH * ITEMS), True, tl.int1)
    else:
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
def _shuffled_block(rows: tl.tensor, blocks: tl.tensor, row_blocks: tl.tensor) -> tl.tensor:
    """How many blocks of codes lie ahead of each. `_core/layouts.py` draws both shuffles."""
    code_tiles = rows // _CODE_TILE_ROWS
    return (code_tiles * row_blocks + blocks) * _CODE_TILE_ROWS + rows % _CODE_TILE_ROWS


@triton.jit
def _load_shuffled_codes(
    base: tl.tensor,
    rows: tl.tensor,
    end_row: tl.tensor,
    first: tl.tensor,
    row_blocks: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    ITEMS: tl.constexpr = 128 // base.dtype.element_ty.primitive_bitwidth
    _, inside = columns_of(rows, end_row, first, row_blocks, WIDTH, ITEMS)
    starts = _shuffled_block(rows, first, row_blocks) * ITEMS
    items = tl.arange(0, WIDTH * ITEMS)
    offsets = items // ITEMS * (_CODE_TILE_ROWS * ITEMS) + items % ITEMS
    return tl.load(base + starts[:, None] + offsets[None, :], inside, 0)


@triton.jit
def _scale_place(block: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The word and the bit at which row 0 has this block's scale."""
    return (block >> 3) * _SCALE_TILE_WORDS + (block & 3) * _CODE_TILE_ROWS, (block & 4) * 4


@triton.jit
def _load_shuffled_scales(
    base: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    blocks: tl.tensor,  # counted from `first`
    row_blocks: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    """Loads the whole word around each scale, since Triton pipelines no smaller load."""
    code_tiles = rows // _CODE_TILE_ROWS
    starts = code_tiles // 2 * ((row_blocks + 7) // 8 * _SCALE_TILE_WORDS) + rows % _CODE_TILE_ROWS
    # `first` is a multiple of the tile's width, so places add up, and a loop changes only scalars.
    first_word, first_bit = _scale_place(first)
    words, bits = _scale_place(blocks)
    loaded = tl.load(base.to(tl.pointer_type(tl.int32)) + first_word + (starts + words), inside, 0)
    return (loaded >> (code_tiles % 2 * 8).to(tl.int32) + bits + first_bit) & 0xFF


@triton.jit
def weight_from_row(
    codes: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    row_blocks: tl.tensor,
    SHUFFLED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """From a multiple of 32 (in int64), the rest of a weight is a weight in either layout."""
    ITEMS: tl.constexpr = 128 // codes.dtype.element_ty.primitive_bitwidth
    row_scales = (row_blocks + 7) // 8 * 8 if SHUFFLED else row_blocks
    return codes + row * row_blocks * ITEMS, scales + row * row_scales


@triton.jit
def load_weights(
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    end_row: tl.tensor,
    first: tl.tensor,
    row_blocks: tl.tensor,
    WIDTH: tl.constexpr,
    SHUFFLED: tl.constexpr,
    ALIGNED: tl.constexpr = True,  # whether `first` is a multiple of WIDTH
) -> tuple[tl.tensor, tl.tensor]:
    if SHUFFLED:
        _, inside = columns_of(rows, end_row, first, row_blocks, WIDTH, 1)
        origin, blocks = first, tl.arange(0, WIDTH)[None, :]
        if not ALIGNED:
            origin, blocks = 0, first + blocks
        return (
            _load_shuffled_codes(codes, rows, end_row, first, row_blocks, WIDTH),
            _load_shuffled_scales(scales, rows[:, None], origin, blocks, row_blocks, inside),
        )
    else:
        return (
            load_rows(codes, row_blocks, rows, end_row, first, row_blocks, WIDTH),
            load_plain_scales(scales, rows, end_row, first, row_blocks, WIDTH),
        )


@triton.jit
def load_weights_by_lane(
    codes: tl.tensor,
    scales: tl.tensor,
    first_row: tl.tensor,
    end_row: tl.tensor,
    first: tl.tensor,
    BLOCKS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    SHUFFLED: tl.constexpr,
    LANE_ROWS: tl.constexpr,
    LANE_BLOCKS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The same tile, but a wave's lanes take a block each: LANE_ROWS rows, LANE_BLOCKS times.

    Triton deals the rows of a load to lanes, then to waves, and then to registers. Views of the
    result move no data.
    """
    WORDS: tl.constexpr = 4
    places = tl.arange(0, HEIGHT * WIDTH)
    row_groups = places // (LANE_ROWS * LANE_BLOCKS) % (HEIGHT // LANE_ROWS)
    rows = first_row + (row_groups * LANE_ROWS + places % LANE_ROWS).to(tl.int64)
    blocks = places // (HEIGHT * LANE_BLOCKS) * LANE_BLOCKS + places // LANE_ROWS % LANE_BLOCKS
    if end_row is None:
        inside = tl.full(places.shape, True, tl.int1)
    else:
        inside = (rows < end_row) & (first + blocks < BLOCKS)
    if SHUFFLED:
        starts = first * _CODE_TILE_ROWS + _shuffled_block(rows, blocks, BLOCKS)
        own_scales = _load_shuffled_scales(scales, rows, first, blocks, BLOCKS, inside)
    else:
        starts = first + (rows * BLOCKS + blocks)
        own_scales = tl.load(scales + starts, inside, 0).to(tl.int32)
    pointers = codes + (starts * WORDS)[:, None] + tl.arange(0, WORDS)[None, :]
    words = tl.load(pointers, inside[:, None], 0)

    DEEP: tl.constexpr = WIDTH // LANE_BLOCKS
    words = words.reshape(DEEP, HEIGHT // LANE_ROWS, LANE_BLOCKS, LANE_ROWS, WORDS)
    own_scales = own_scales.reshape(DEEP, HEIGHT // LANE_ROWS, LANE_BLOCKS, LANE_ROWS)
    return (
        words.permute(1, 3, 0, 2, 4).reshape(HEIGHT, WIDTH * WORDS),
        own_scales.permute(1, 3, 0, 2).reshape(HEIGHT, WIDTH),
    )


@triton.jit
def store_tile(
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
def store_output(
    out: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
    features: tl.tensor,
    sums: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    HAS_BIAS: tl.constexpr,
) -> None:
    """`sums` is [tokens, features]."""
    if HAS_BIAS:
        sums += tl.load(bias + features, features < n, 0).to(tl.float32)[None, :]
    inside = (tokens < m)[:, None] & (features < n)[None, :]
    tl.store(out + tokens[:, None] * n + features[None, :], sums.to(out.dtype.element_ty), inside)
