"""The backward product, dense or with picks: out [M, K] = gradient [M, N] @ weight [N, K].

               N                     K
           +---+---+---+       +---+---+---+
    TOKENS | a | b | c |   @   |   | a |   | DEPTH       A program owns one tile of the output,
           +---+---+---+       |   | b |   |             and walks down one range of the weight's
                               |   | c |   |             rows. Ranges are added by `sum_splits`.
                               +---+---+---+
                                TILE_BLOCKS

Picks are dealt to tiles as in experts.py. No size is a constant, so layers share their kernels.
"""

import triton
import triton.language as tl

from mxfp4._backends.triton.kernels.decode import dequantize, hide_joins
from mxfp4._backends.triton.kernels.experts import experts_of, sorted_tile
from mxfp4._backends.triton.kernels.format import BLOCK, unrotated
from mxfp4._backends.triton.kernels.main_loop import add_product
from mxfp4._backends.triton.kernels.operands import (
    await_predecessor,
    load_weights,
    store_output,
    weight_from_row,
)


@triton.jit
def backward_gemm(
    gradient: tl.tensor,
    w_codes: tl.tensor,
    w_scales: tl.tensor,
    out: tl.tensor,
    ids: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    m: tl.tensor,
    n_vectors: tl.tensor,  # N, in a form that tells Triton how the gradient's rows are aligned
    row_blocks: tl.tensor,
    split_rows: tl.tensor,  # a multiple of DEPTH
    id_words: tl.tensor,
    VECTOR: tl.constexpr,
    EXPERTS: tl.constexpr,  # or 0 for a dense product
    PADDED_EXPERTS: tl.constexpr,
    SORTED: tl.constexpr,
    SHUFFLED: tl.constexpr,
    RAGGED: tl.constexpr,  # whether a tile can reach past the weight
    WIDE: tl.constexpr,  # whether the result will be kept in more bits than bf16 has
    NORMALIZER: tl.constexpr,
    AMD: tl.constexpr,
    HIDES_JOINS: tl.constexpr,
    TOKENS: tl.constexpr,
    TILE_BLOCKS: tl.constexpr,
    DEPTH: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    n, k, row_tiles = n_vectors * VECTOR, row_blocks * BLOCK, tl.cdiv(row_blocks, TILE_BLOCKS)
    tile, first = tl.program_id(0) // row_tiles, tl.program_id(0) % row_tiles * TILE_BLOCKS
    await_predecessor(EARLY_LAUNCH)
    if EXPERTS:
        if SORTED:
            expert, tokens = sorted_tile(order, starts, tile, m, EXPERTS, PADDED_EXPERTS, TOKENS)
        else:
            expert = experts_of(ids, id_words, tile, m, EXPERTS)
            tokens = tl.where(tl.arange(0, TOKENS) == 0, tile, m)
        if expert == EXPERTS:
            return
        earlier_rows = expert.to(tl.int64) * n
        w_codes, w_scales = weight_from_row(w_codes, w_scales, earlier_rows, row_blocks, SHUFFLED)
    else:
        tokens = tile * TOKENS + tl.arange(0, TOKENS)
    tokens = tokens.to(tl.int64)

    # Each step takes a weight that starts further down, so the loop changes only scalars.
    rows, split = tl.arange(0, DEPTH), tl.program_id(1)
    own_gradient = gradient + tokens[:, None] * n + rows[None, :]
    sums = tl.zeros((TILE_BLOCKS * BLOCK, TOKENS), tl.float32)
    for step in range(tl.cdiv(tl.minimum(split_rows, n - split * split_rows), DEPTH)):
        row = (split * (split_rows // DEPTH) + step) * DEPTH
        codes, scales = weight_from_row(w_codes, w_scales, row.to(tl.int64), row_blocks, SHUFFLED)
        words, scales = load_weights(
            codes, scales, rows.to(tl.int64), n - row if RAGGED else None, first, row_blocks,
            TILE_BLOCKS, SHUFFLED,
        )  # fmt: skip
        inside = (tokens < m)[:, None]
        if RAGGED:
            inside &= (row + rows < n)[None, :]
        values = tl.load(own_gradient + row, inside, 0)
        weights = dequantize(words, scales, AMD)
        if HIDES_JOINS:
            weights = hide_joins(weights)
        if WIDE:
            # Matrix units truncate their sums, which a long N would show. Triton would fold a plain
            # addition back into the product.
            sums = tl.fma(add_product(weights.T, scales, values, tl.zeros_like(sums)), 1.0, sums)
        else:
            sums = add_product(weights.T, scales, values, sums)

    sums = unrotated(sums.T, NORMALIZER)
    columns = first * BLOCK + tl.arange(0, TILE_BLOCKS * BLOCK)
    store_output(out + split.to(tl.int64) * m * k, None, tokens, columns, sums, m, k, False)
