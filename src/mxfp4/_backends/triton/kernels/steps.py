"""The steps of _backends/step_call.py. The sum's forward pass is `sum_picks`, in experts.py.

Each reads and writes every value once. A program has one pick, so no two write to one place.
"""

import triton
import triton.language as tl

from mxfp4._backends.triton.kernels.experts import experts_of, load_sums
from mxfp4._backends.triton.kernels.gates import apply_gate, gate_gradient
from mxfp4._backends.triton.kernels.operands import await_predecessor


@triton.jit
def gate_picks(
    sums: tl.tensor,
    ids: tl.tensor,
    biases: tl.tensor,
    gated: tl.tensor,  # the output, or else its gradient
    for_sums: tl.tensor,
    count: tl.tensor,  # of picks
    id_words: tl.tensor,
    N: tl.constexpr,
    EXPERTS: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    BIAS_IS_HALVES: tl.constexpr,
    GATE: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    GATE_CAP: tl.constexpr,
    UP_CAP: tl.constexpr,
    FEATURES: tl.constexpr,
    BACKWARD: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    ROW_TILES: tl.constexpr = (N + FEATURES - 1) // FEATURES
    pick, tile = tl.program_id(0) // ROW_TILES, tl.program_id(0) % ROW_TILES
    features = tile * FEATURES + tl.arange(0, FEATURES)
    columns = tile * (FEATURES // 2) + tl.arange(0, FEATURES // 2)
    await_predecessor(EARLY_LAUNCH)
    expert = experts_of(ids, id_words, pick, count, EXPERTS)
    is_kept = expert < EXPERTS
    pairs = load_sums(
        sums, biases, pick, expert, features, N, EXPERTS, HAS_BIAS and not BIAS_IS_HALVES
    )
    if HAS_BIAS and BIAS_IS_HALVES:
        gates, exists = biases + expert.to(tl.int64) * N + columns, is_kept & (columns < N // 2)
        halves = tl.join(tl.load(gates, exists, 0), tl.load(gates + N // 2, exists, 0))
        pairs += halves.reshape(FEATURES).to(tl.float32)

    # A skipped pick has zeros, which every gate turns into zeros.
    outputs = gated + pick.to(tl.int64) * (N // 2) + columns
    if BACKWARD:
        gradient = tl.load(outputs, is_kept & (columns < N // 2), 0).to(tl.float32)
        pairs = gate_gradient(pairs, gradient, GATE, ALPHA, LIMIT, UP_OFFSET, GATE_CAP, UP_CAP)
        tl.store(for_sums + pick.to(tl.int64) * N + features, pairs, features < N)
    else:
        values = apply_gate(pairs[None, :], GATE, ALPHA, LIMIT, UP_OFFSET, GATE_CAP, UP_CAP)
        values = values.reshape(FEATURES // 2).to(gated.dtype.element_ty)
        tl.store(outputs, values, columns < N // 2)


@triton.jit
def sum_picks_backward(
    sums: tl.tensor,
    ids: tl.tensor,
    biases: tl.tensor,
    weights: tl.tensor,
    gradient: tl.tensor,
    for_sums: tl.tensor,
    for_weights: tl.tensor,
    count: tl.tensor,  # of picks
    top_k: tl.tensor,
    id_words: tl.tensor,
    N: tl.constexpr,
    EXPERTS: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    FEATURES: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    pick = tl.program_id(0)
    await_predecessor(EARLY_LAUNCH)
    expert = experts_of(ids, id_words, pick, count, EXPERTS)
    is_kept = expert < EXPERTS
    weight = tl.load(weights + pick, is_kept, 0).to(tl.float32)
    gradient += (pick // top_k).to(tl.int64) * N
    for_sums += pick.to(tl.int64) * N
    products = tl.zeros((FEATURES,), tl.float32)
    for first in range(0, N, FEATURES):
        features = first + tl.arange(0, FEATURES)
        given = tl.load(gradient + features, is_kept & (features < N), 0).to(tl.float32)
        products += given * load_sums(sums, biases, pick, expert, features, N, EXPERTS, HAS_BIAS)
        tl.store(for_sums + features, weight * given, features < N)
    tl.store(for_weights + pick, tl.sum(products).to(for_weights.dtype.element_ty))
