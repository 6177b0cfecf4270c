"""The main loop of every product.

Weights are the left operand, so that few tokens waste little of a matrix instruction.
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
    load_plain_scales,
    load_rows,
    load_shuffled_codes,
    load_shuffled_scales,
)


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
def main_loop(
    x: tl.tensor,
    x_scales: tl.tensor,
    w_codes: tl.tensor,
    w_scales: tl.tensor,
    tokens: tl.tensor,
    m: tl.tensor,
    row_vectors: tl.tensor,
    features: tl.tensor,
    end_feature: tl.tensor,
    split: tl.tensor,
    rule_carry: tl.tensor,
    BLOCKS: tl.constexpr,
    SHUFFLED: tl.constexpr,
    QUANTIZE: tl.constexpr,  # whether float activations are quantised here
    FP4_UNITS: tl.constexpr,  # codes are then bytes, and otherwise words
    FP8_CODES: tl.constexpr,  # whether x holds E4M3 codes, for those units
    MIXED: tl.constexpr,  # whether they take FP4 weights beside it
    TILE_BLOCKS: tl.constexpr,
    SPLIT_K_TILES: tl.constexpr,
) -> tl.tensor:
    """Sums [tokens, features] over one range of K. Rows from `m` or `end_feature` on are masked."""
    sums = tl.zeros((features.shape[0], tokens.shape[0]), tl.float32)
    for k_tile in range(SPLIT_K_TILES):
        first = (split * SPLIT_K_TILES + k_tile) * TILE_BLOCKS
        if SHUFFLED:
            wc = load_shuffled_codes(w_codes, features, end_feature, first, BLOCKS, TILE_BLOCKS)
            ws = load_shuffled_scales(w_scales, features, end_feature, first, BLOCKS, TILE_BLOCKS)
        else:
            wc = load_rows(w_codes, BLOCKS, features, end_feature, first, BLOCKS, TILE_BLOCKS)
            ws = load_plain_scales(w_scales, features, end_feature, first, BLOCKS, TILE_BLOCKS)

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
    return sums.T
