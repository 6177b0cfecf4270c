"""A mixture of experts. _backends/moe.py says what a pick is.

    sort_picks     order: the picks' numbers, by expert    starts: where each expert's begin
    grouped_gemm   a tile takes some of one expert's picks, gathering its rows of x and scattering
                   its rows of the output, which so stay in the picks' own order
    sum_picks      adds up each token's picks

The host never learns the routing, so the grid is for the worst case and spare programs exit.
"""

import triton
import triton.language as tl

from mxfp4._backends.triton.kernels.gates import apply_gate
from mxfp4._backends.triton.kernels.main_loop import main_loop
from mxfp4._backends.triton.kernels.operands import await_predecessor, store_output


@triton.jit
def experts_of(
    ids: tl.tensor, id_words: tl.tensor, picks: tl.tensor, count: tl.tensor, EXPERTS: tl.constexpr
) -> tl.tensor:
    """EXPERTS where a pick is skipped or past `count`. One build takes int32 and int64 ids."""
    low = tl.load(ids + picks * id_words, picks < count, -1)
    high = tl.load(ids + picks * id_words + 1, (picks < count) & (id_words == 2), 0)
    return tl.where((high == 0) & (low >= 0) & (low < EXPERTS), low, EXPERTS)


@triton.jit
def sort_picks(
    ids: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    count: tl.tensor,
    id_words: tl.tensor,
    EXPERTS: tl.constexpr,
    TILE: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    """A program for each expert reads all the ids twice, so that none waits for another."""
    expert = tl.program_id(0)
    await_predecessor(EARLY_LAUNCH)

    earlier = tl.zeros((TILE,), tl.int32)
    for first in range(0, count, TILE):
        experts = experts_of(ids, id_words, first + tl.arange(0, TILE), count, EXPERTS)
        earlier += (experts < expert).to(tl.int32)
    place = tl.sum(earlier)
    tl.store(starts + expert, place)

    for first in range(0, count, TILE):
        picks = first + tl.arange(0, TILE)
        is_own = (experts_of(ids, id_words, picks, count, EXPERTS) == expert).to(tl.int32)
        tl.store(order + place + tl.cumsum(is_own, 0) - 1, picks, is_own != 0)
        place += tl.sum(is_own)
    if expert == EXPERTS - 1:
        tl.store(starts + EXPERTS, place)


@triton.jit
def sorted_tile(
    order: tl.tensor,
    starts: tl.tensor,
    tile: tl.tensor,
    count: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The tile's expert and picks. A spare tile has no expert, and a spare row has pick `count`."""
    experts = tl.arange(0, PADDED_EXPERTS)
    exists = experts < EXPERTS
    sizes = tl.load(starts + experts + 1, exists, 0) - tl.load(starts + experts, exists, 0)
    tiles = (sizes + TOKENS - 1) // TOKENS
    is_earlier = (tl.cumsum(tiles, 0) <= tile).to(tl.int32)
    expert = tl.minimum(tl.sum(is_earlier), EXPERTS)
    first = tl.load(starts + expert) + (tile - tl.sum(tiles * is_earlier)) * TOKENS
    places = first + tl.arange(0, TOKENS)
    end = tl.load(starts + tl.minimum(expert + 1, EXPERTS))
    return expert, tl.load(order + places, places < end, count)


@triton.jit
def grouped_gemm(
    x: tl.tensor,
    x_scales: tl.tensor,
    w_codes: tl.tensor,
    w_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    ids: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    count: tl.tensor,  # of picks
    id_words: tl.tensor,
    picks_per_row: tl.tensor,  # of x
    row_vectors: tl.tensor,
    N: tl.constexpr,
    BLOCKS: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,  # the next power of two
    SORTED: tl.constexpr,  # if not, each pick has a tile of its own
    SHUFFLED: tl.constexpr,
    FP4_UNITS: tl.constexpr,
    FP8_CODES: tl.constexpr,
    MIXED: tl.constexpr,
    FP4_CONVERT: tl.constexpr,
    AMD: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    BIAS_IS_HALVES: tl.constexpr,
    GATED: tl.constexpr,
    GATE: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    GATE_CAP: tl.constexpr,
    UP_CAP: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    TILE_BLOCKS: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    FEATURE_TILES: tl.constexpr = (N + FEATURES - 1) // FEATURES
    K_TILES: tl.constexpr = (BLOCKS + TILE_BLOCKS - 1) // TILE_BLOCKS
    tile, first_feature = (
        tl.program_id(0) // FEATURE_TILES,
        tl.program_id(0) % FEATURE_TILES * FEATURES,
    )
    await_predecessor(EARLY_LAUNCH)
    if SORTED:
        expert, picks = sorted_tile(order, starts, tile, count, EXPERTS, PADDED_EXPERTS, TOKENS)
    else:
        expert = experts_of(ids, id_words, tile, count, EXPERTS)
        picks = tl.where(tl.arange(0, TOKENS) == 0, tile, count)
    if expert == EXPERTS:
        return

    # An expert is a whole number of tiles in either layout, and so a weight in its own right.
    WORDS: tl.constexpr = 128 // w_codes.dtype.element_ty.primitive_bitwidth
    SCALES: tl.constexpr = (BLOCKS + 7) // 8 * 8 if SHUFFLED else BLOCKS
    earlier_rows = expert.to(tl.int64) * N
    features = first_feature + tl.arange(0, FEATURES)
    sums = main_loop(
        x, x_scales, w_codes + earlier_rows * (BLOCKS * WORDS), w_scales + earlier_rows * SCALES,
        (picks // picks_per_row).to(tl.int64), count // picks_per_row, row_vectors,
        first_feature, 0, 0, N, BLOCKS, SHUFFLED, False, FP4_UNITS, FP8_CODES, MIXED,
        FP4_CONVERT, AMD, FEATURES, TILE_BLOCKS, K_TILES,
    )  # fmt: skip

    if HAS_BIAS:
        places = features % 2 * (N // 2) + features // 2 if BIAS_IS_HALVES else features
        sums += tl.load(bias + earlier_rows + places, features < N, 0).to(tl.float32)[None, :]
    rows = picks.to(tl.int64)
    if GATED:
        gated = apply_gate(sums, GATE, ALPHA, LIMIT, UP_OFFSET, GATE_CAP, UP_CAP)
        columns = first_feature // 2 + tl.arange(0, FEATURES // 2)
        store_output(out, bias, rows, columns, gated, count, N // 2, False)
    else:
        store_output(out, bias, rows, features, sums, count, N, False)


@triton.jit
def load_sums(
    sums: tl.tensor,
    biases: tl.tensor,
    pick: tl.tensor,
    expert: tl.tensor,
    features: tl.tensor,
    N: tl.constexpr,
    EXPERTS: tl.constexpr,
    HAS_BIAS: tl.constexpr,
) -> tl.tensor:
    """With the expert's bias. A skipped pick's row may never have been written, and gives zeros."""
    exists = (expert < EXPERTS) & (features < N)
    values = tl.load(sums + tl.cast(pick, tl.int64) * N + features, exists, 0)
    if HAS_BIAS:
        values += tl.load(biases + expert.to(tl.int64) * N + features, exists, 0).to(tl.float32)
    return values


@triton.jit
def sum_picks(
    sums: tl.tensor,
    ids: tl.tensor,
    biases: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    top_k: tl.tensor,
    id_words: tl.tensor,
    N: tl.constexpr,
    EXPERTS: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    FEATURES: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    ROW_TILES: tl.constexpr = (N + FEATURES - 1) // FEATURES
    token = tl.program_id(0) // ROW_TILES
    features = tl.program_id(0) % ROW_TILES * FEATURES + tl.arange(0, FEATURES)
    total = tl.zeros((FEATURES,), tl.float32)
    await_predecessor(EARLY_LAUNCH)
    for pick in range(token * top_k, (token + 1) * top_k):
        expert = experts_of(ids, id_words, pick, tokens * top_k, EXPERTS)
        weight = tl.load(weights + pick, expert < EXPERTS, 0).to(tl.float32)  # or it may be NaN
        total += weight * load_sums(sums, biases, pick, expert, features, N, EXPERTS, HAS_BIAS)
    tl.store(out + token.to(tl.int64) * N + features, total.to(out.dtype.element_ty), features < N)
