"""The dense product. A program owns one tile of the output, over one range of K (split-K).

With more than one split, programs write float32 sums to [split, M, N], and `sum_splits` adds them
in order.
"""

import triton
import triton.language as tl

from mxfp4._backends.triton.kernels.main_loop import main_loop
from mxfp4._backends.triton.kernels.operands import await_predecessor, store_output

_RASTER_GROUP = tl.constexpr(8)


@triton.jit
def _own_tile(
    m: tl.tensor, N: tl.constexpr, TOKENS: tl.constexpr, FEATURES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Programs that run together stay in a raster group of token tiles, and so share L2."""
    GROUP_PROGRAMS: tl.constexpr = _RASTER_GROUP * ((N + FEATURES - 1) // FEATURES)
    group_start = tl.program_id(0) // GROUP_PROGRAMS * _RASTER_GROUP
    group_tiles = tl.minimum(tl.cdiv(m, TOKENS) - group_start, _RASTER_GROUP)
    in_group = tl.program_id(0) % GROUP_PROGRAMS
    tokens = (group_start + in_group % group_tiles) * TOKENS + tl.arange(0, TOKENS)
    return tokens.to(tl.int64), in_group // group_tiles * FEATURES


@triton.jit
def gemm(
    x: tl.tensor,
    x_scales: tl.tensor,
    w_codes: tl.tensor,
    w_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    row_vectors: tl.tensor,
    rule_carry: tl.tensor,
    N: tl.constexpr,
    BLOCKS: tl.constexpr,
    SHUFFLED: tl.constexpr,
    QUANTIZE: tl.constexpr,
    FP4_UNITS: tl.constexpr,
    FP8_CODES: tl.constexpr,
    MIXED: tl.constexpr,
    FP4_CONVERT: tl.constexpr,
    AMD: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    TILE_BLOCKS: tl.constexpr,
    SPLIT_K_TILES: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    tokens, first_feature = _own_tile(m, N, TOKENS, FEATURES)
    await_predecessor(EARLY_LAUNCH)
    sums = main_loop(
        x, x_scales, w_codes, w_scales, tokens, m, row_vectors, first_feature, tl.program_id(1),
        rule_carry, N, BLOCKS, SHUFFLED, QUANTIZE, FP4_UNITS, FP8_CODES, MIXED, FP4_CONVERT, AMD,
        FEATURES, TILE_BLOCKS, SPLIT_K_TILES,
    )  # fmt: skip
    features = (first_feature + tl.arange(0, FEATURES)).to(tl.int64)
    own_out = out + tl.program_id(1).to(tl.int64) * m * N
    store_output(own_out, bias, tokens, features, sums, m, N, HAS_BIAS)


@triton.jit
def sum_splits(
    partials: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    N: tl.constexpr,
    SPLITS: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    FEATURES: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    ROW_TILES: tl.constexpr = (N + FEATURES - 1) // FEATURES
    token = (tl.program_id(0) // ROW_TILES + tl.arange(0, 1)).to(tl.int64)
    features = tl.program_id(0) % ROW_TILES * FEATURES + tl.arange(0, FEATURES)
    sums = tl.zeros((1, FEATURES), tl.float32)
    await_predecessor(EARLY_LAUNCH)
    for number in tl.static_range(SPLITS):
        offsets = (token + number * m.to(tl.int64))[:, None] * N + features[None, :]
        sums += tl.load(partials + offsets, (features < N)[None, :], 0)
    store_output(out, bias, token, features, sums, m, N, HAS_BIAS)
