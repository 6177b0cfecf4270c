"""The product. A program owns one tile of the output, over one range of K (split-K).

Weights are the left operand, so that few tokens waste little of a matrix instruction. With more
than one split, programs write float32 sums to [split, M, N], and `sum_splits` adds them in order.
"""

import triton
import triton.language as tl

from mxfp4._backends.triton.kernels.format import (
    dequantize,
    fp4_to_fp8_codes,
    round_blocks,
    split_off_bf16,
    to_codes,
    to_values,
)
from mxfp4._backends.triton.kernels.operands import (
    await_predecessor,
    load_plain_scales,
    load_rows,
    load_shuffled_codes,
    load_shuffled_scales,
    store_output,
)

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
    features = in_group // group_tiles * FEATURES + tl.arange(0, FEATURES)
    return tokens.to(tl.int64), features.to(tl.int64)


@triton.jit
def _add_product(weights: tl.tensor, values: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """Activations wider than bf16 are a sum of bf16 terms, so that none is rounded."""
    if values.dtype == tl.bfloat16:
        sums = tl.dot(weights, values.T, sums)
    else:
        first, rest = split_off_bf16(values.to(tl.float32))
        second, rest = split_off_bf16(rest)
        lower = tl.dot(weights, second.T)
        if values.dtype == tl.float32:
            lower += tl.dot(weights, rest.to(tl.bfloat16).T) * 2.0**-8
        sums = tl.dot(weights, first.T, sums + lower * 2.0**-8)
    return sums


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
    QUANTIZE: tl.constexpr,  # whether float activations are quantised here
    FP4_UNITS: tl.constexpr,  # codes are then bytes, and otherwise words
    FP8_CODES: tl.constexpr,  # whether x holds E4M3 codes, for those units
    MIXED: tl.constexpr,  # whether they take FP4 weights beside it
    HAS_BIAS: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    TILE_BLOCKS: tl.constexpr,
    SPLIT_K_TILES: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    tokens, features = _own_tile(m, N, TOKENS, FEATURES)
    sums = tl.zeros((FEATURES, TOKENS), tl.float32)
    await_predecessor(EARLY_LAUNCH)

    for k_tile in range(SPLIT_K_TILES):
        first = (tl.program_id(1) * SPLIT_K_TILES + k_tile) * TILE_BLOCKS
        if SHUFFLED:
            wc = load_shuffled_codes(w_codes, features, N, first, BLOCKS, TILE_BLOCKS)
            ws = load_shuffled_scales(w_scales, features, N, first, BLOCKS, TILE_BLOCKS)
        else:
            wc = load_rows(w_codes, BLOCKS, features, N, first, BLOCKS, TILE_BLOCKS)
            ws = load_plain_scales(w_scales, features, N, first, BLOCKS, TILE_BLOCKS)

        if FP8_CODES:  # a block takes as many bytes as two blocks of FP4
            values = load_rows(x, row_vectors, tokens, m, 2 * first, 2 * BLOCKS, 2 * TILE_BLOCKS)
        else:
            values = load_rows(x, row_vectors, tokens, m, first, BLOCKS, TILE_BLOCKS)
        if x.dtype.element_ty.is_int():
            xc, xs = values, load_plain_scales(x_scales, tokens, m, first, BLOCKS, TILE_BLOCKS)
            if not FP4_UNITS:
                values = dequantize(xc, xs)
        elif QUANTIZE:
            elements, xs = round_blocks(values, rule_carry)
            if FP4_UNITS:
                xc = to_codes(elements)
            else:
                values = to_values(elements, xs)

        if FP8_CODES and MIXED:
            sums = tl.dot_scaled(wc, ws.to(tl.uint8), "e2m1", xc.T, xs.to(tl.uint8), "e4m3", sums)
        elif FP8_CODES:
            w8 = fp4_to_fp8_codes(wc)
            sums = tl.dot_scaled(w8, ws.to(tl.uint8), "e4m3", xc.T, xs.to(tl.uint8), "e4m3", sums)
        elif FP4_UNITS:
            sums = tl.dot_scaled(wc, ws.to(tl.uint8), "e2m1", xc.T, xs.to(tl.uint8), "e2m1", sums)
        else:
            sums = _add_product(dequantize(wc, ws), values, sums)

    own_out = out + tl.program_id(1).to(tl.int64) * m * N
    store_output(own_out, bias, tokens, features, sums.T, m, N, HAS_BIAS)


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
