"""The main loop of every product.

Weights are the left operand, so that few tokens waste little of a matrix instruction.
"""

import triton
import triton.language as tl

from mxfp4._backends.triton.kernels.decode import dequantize, hide_joins, in_mfma_order
from mxfp4._backends.triton.kernels.format import (
    NAN_SCALE,
    fp4_to_fp8_codes,
    round_blocks,
    split_off_bf16,
    to_codes,
    to_values,
)
from mxfp4._backends.triton.kernels.operands import (
    load_plain_scales,
    load_rows,
    load_weights,
    load_weights_by_lane,
)

_WAVE_LANES = tl.constexpr(64)
# In Triton 3.6, `dot_scaled` of FP4 by bf16 takes scale byte 0 for zero on NVIDIA's chips. On
# gfx950 it fails to compile some tiles, and gives wrong sums for others in the emulator.
TRUSTS_CONVERT = tl.constexpr(tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9))


@triton.jit
def _dot(weights: tl.tensor, scales: tl.tensor, values: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """The weights are bf16, or else codes with scales. `fast_math` leaves NaN scales to us."""
    if weights.dtype == tl.bfloat16:
        sums = tl.dot(weights, values.T, sums)
    else:
        scales = scales.to(tl.uint8)
        sums = tl.dot_scaled(weights, scales, "e2m1", values.T, None, "bf16", sums, fast_math=True)
    return sums


@triton.jit
def add_product(
    weights: tl.tensor, scales: tl.tensor, values: tl.tensor, sums: tl.tensor
) -> tl.tensor:
    """Activations wider than bf16 are a sum of bf16 terms, so that none is rounded."""
    if values.dtype == tl.bfloat16:
        sums = _dot(weights, scales, values, sums)
    else:
        first, rest = split_off_bf16(values.to(tl.float32))
        second, rest = split_off_bf16(rest)
        lower = _dot(weights, scales, second, tl.zeros_like(sums))
        if values.dtype == tl.float32:
            lower += _dot(weights, scales, rest.to(tl.bfloat16), tl.zeros_like(sums)) * 2.0**-8
        sums = _dot(weights, scales, first, sums + lower * 2.0**-8)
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
    first_feature: tl.tensor,
    split: tl.tensor,
    rule_carry: tl.tensor,
    N: tl.constexpr,
    BLOCKS: tl.constexpr,
    SHUFFLED: tl.constexpr,
    QUANTIZE: tl.constexpr,  # whether float activations are quantised here
    FP4_UNITS: tl.constexpr,  # codes are then bytes, and otherwise words
    FP8_CODES: tl.constexpr,  # whether x holds E4M3 codes, for those units
    MIXED: tl.constexpr,  # whether they take FP4 weights beside it
    FP4_CONVERT: tl.constexpr,  # whether an instruction turns FP4 into bf16
    AMD: tl.constexpr,
    FEATURES: tl.constexpr,
    TILE_BLOCKS: tl.constexpr,
    SPLIT_K_TILES: tl.constexpr,
) -> tl.tensor:
    """Sums [tokens, features] over one range of K. Rows from `m` or N on are masked."""
    # Without FP4 units, weights become bf16: by Triton's convert, or else by `dequantize`.
    CONVERTS: tl.constexpr = not FP4_UNITS and FP4_CONVERT and TRUSTS_CONVERT
    BY_LANE: tl.constexpr = AMD and not (FP4_UNITS or CONVERTS)
    MFMA_ROWS: tl.constexpr = 16 if tokens.shape[0] == 16 else 32
    LANE_BLOCKS: tl.constexpr = min(_WAVE_LANES // MFMA_ROWS, TILE_BLOCKS)
    if CONVERTS:
        w_codes = w_codes.to(tl.pointer_type(tl.uint8))
        largest_scales = tl.zeros((FEATURES, TILE_BLOCKS), tl.int32)

    WHOLE_K_TILES: tl.constexpr = BLOCKS % (SPLIT_K_TILES * TILE_BLOCKS) == 0
    END_FEATURE: tl.constexpr = None if WHOLE_K_TILES and N % FEATURES == 0 else N
    if AMD and WHOLE_K_TILES and not FP4_UNITS:  # there a mask costs a branch around each load
        tokens, end_token = tl.minimum(tokens, m - 1), None
    else:
        end_token = m

    features = (first_feature + tl.arange(0, FEATURES)).to(tl.int64)
    sums = tl.zeros((FEATURES, tokens.shape[0]), tl.float32)
    for k_tile in range(SPLIT_K_TILES):
        first = (split * SPLIT_K_TILES + k_tile) * TILE_BLOCKS
        if BY_LANE:
            wc, ws = load_weights_by_lane(
                w_codes, w_scales, first_feature, END_FEATURE, first, BLOCKS, FEATURES,
                TILE_BLOCKS, SHUFFLED, MFMA_ROWS, LANE_BLOCKS,
            )  # fmt: skip
        else:
            wc, ws = load_weights(
                w_codes, w_scales, features, END_FEATURE, first, BLOCKS, TILE_BLOCKS, SHUFFLED
            )

        if FP8_CODES:  # a block takes as many bytes as two blocks of FP4
            values = load_rows(x, row_vectors, tokens, m, 2 * first, 2 * BLOCKS, 2 * TILE_BLOCKS)
        else:
            values = load_rows(x, row_vectors, tokens, end_token, first, BLOCKS, TILE_BLOCKS)
        if x.dtype.element_ty.is_int():
            xc = values
            xs = load_plain_scales(x_scales, tokens, end_token, first, BLOCKS, TILE_BLOCKS)
            if not FP4_UNITS:
                values = dequantize(xc, xs, AMD)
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
        elif CONVERTS:
            sums = add_product(wc, ws, values, sums)
            largest_scales = tl.maximum(largest_scales, ws)
        else:
            weights = dequantize(wc, ws, AMD)
            if BY_LANE:
                weights = in_mfma_order(weights, LANE_BLOCKS, FP4_CONVERT)
                values = in_mfma_order(values, LANE_BLOCKS, FP4_CONVERT)
            elif not FP4_CONVERT:
                weights = hide_joins(weights)
            sums = add_product(weights, ws, values, sums)
    if CONVERTS:
        sums = tl.where((tl.max(largest_scales, 1) == NAN_SCALE)[:, None], float("nan"), sums)
    return sums.T
