"""Lists the plans that can run a product, and picks the one that a cost model expects to win."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace

from mxfp4._backends.call import Call
from mxfp4._backends.gemm import Gemm
from mxfp4._backends.hopper.budget import within_budget
from mxfp4._backends.hopper.build import CTA_SHARED_BYTES
from mxfp4._backends.hopper.costs import COSTS, H100_CLUSTERS, clusters_at_once, estimate, norm_time
from mxfp4._backends.hopper.plans import (
    MOST_WARPGROUPS,
    PERSISTENT_FEATURES,
    WARPGROUP_FEATURES,
    WARPGROUP_THREADS,
    ChainPlan,
    ExactPlan,
    PersistentPlan,
    Plan,
    SplitKPlan,
    StreamKPlan,
    TiledPlan,
)
from mxfp4._backends.nvidia.buckets import TOKEN_STEP, planning_bucket, tuning_bucket
from mxfp4._backends.nvidia.exact import has_exact_output, suits_16_bit_tiles
from mxfp4._backends.nvidia.fusion import can_chain, can_fuse
from mxfp4._backends.nvidia.launches import SM_REGISTERS, WARP, is_launchable
from mxfp4._backends.nvidia.staging import (
    FRAGMENT_TOKENS,
    K_BLOCK,
    LONGEST_PER_TOKEN_SCALES_K,
    can_rotate,
)
from mxfp4._core.integers import ceil_div

# The most kernels that a weight needs over all batch sizes, for one mode and set of types.
KERNEL_BUDGET = 24
_STAGING_KERNELS = 3  # stage_tiles, and stage_rows for few tokens and for many

# wgmma.cuh has an instruction for each from 8 up. Fewer take part of a tile, in a fused kernel.
_SPLIT_K_TOKENS = (1, 2, 4, 8, 16, 32, 48, 64, 80, 96, 128)
_MOST_RESIDENT_K_BLOCKS = 8
_RING_STAGES = (8, 4)
_FUSED_ROUND = 4  # k-blocks that the loop over a longer split is unrolled by
_WEIGHT_DEPTHS = (2, 4)
_STAGE_REGISTERS = 8192  # left free, so that the GEMM can start beside a CTA of stage_tiles
_MOST_REGISTERS = 224
_LOOP_REGISTERS, _USUAL_REGISTERS = 72, 80  # beside those for sums: needed, and taken if free
_MOST_FUSED_LANE_VALUES = 96  # activations wait in registers to be quantised

_PERSISTENT_TOKENS = (64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 256)
_PERSISTENT_CLUSTERS = (1, 2, 3, 4)
_LEAST_PERSISTENT_TOKENS = 48
# Beyond this gemm_split_k is not expected to win, and costing it would hold up each new M.
_MOST_SPLIT_K_OUTPUTS = 1 << 22
# Per-token scales take longer to stage, which pays only for this many tokens and loads of scales.
_LEAST_PER_TOKEN_SCALES_TOKENS = 64
_LEAST_SCALE_LOADS = 1024
_SPARE_SCRATCH_BYTES = 128 << 20  # beyond a 16-bit copy of the activations
# The 16-bit tensor cores truncate their float32 sums, which would show over a longer K.
_LONGEST_FLOAT32_OUTPUT_K = 1 << 15


# Each small bucket has a kernel of its own, so that planning it need not look at the others.
_SMALL_BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64)
_LARGE_BUCKETS = sorted({tuning_bucket(m) for m in range(80, 8192 + 1, TOKEN_STEP)})
# gemm_split_k has hundreds of plans. To save time, only those that win here serve a large bucket.
_NOMINATING_BUCKETS = (80, 96, 128, 160, 256, 384, 512, 1024, 2048, 8192)


def _for_occupancy(plan: SplitKPlan, k: int) -> SplitKPlan:
    """Lowers the cap on registers, lest the compiler take a few more and so crowd a CTA out."""
    usual_registers = _USUAL_REGISTERS + plan.tiles.tokens * 3 // 2
    usual = replace(plan, registers=min(plan.registers, usual_registers))
    most = SM_REGISTERS // (usual.ctas_per_sm(k) * plan.warps * WARP) // 8 * 8
    return replace(plan, registers=min(plan.registers, most))


def _with_memory(
    k: int, value_bytes: int, fused: bool, tokens: int, features: int, cta_splits: int, cluster: int
) -> Iterator[SplitKPlan]:
    """Sizes a tiling's rings and registers, in the ways that fit an SM."""
    split_threads = features // WARPGROUP_FEATURES * WARPGROUP_THREADS
    budget = SM_REGISTERS - (0 if fused else _STAGE_REGISTERS)
    registers = min(_MOST_REGISTERS, budget // (cta_splits * split_threads) // 8 * 8)
    k_blocks = ceil_div(k, K_BLOCK * cta_splits * cluster)
    # A set of sums takes a register for every two tokens, and E4M3 needs two sets.
    if registers < _LOOP_REGISTERS + tokens // value_bytes:
        return
    if fused and tokens * k_blocks * K_BLOCK > split_threads * _MOST_FUSED_LANE_VALUES:
        return
    shares = value_bytes == 1 and not fused and tokens >= _LEAST_PER_TOKEN_SCALES_TOKENS
    shares &= tokens * k_blocks >= _LEAST_SCALE_LOADS and k <= LONGEST_PER_TOKEN_SCALES_K
    rings = [ring for ring in ((_FUSED_ROUND,) if fused else _RING_STAGES) if ring < k_blocks]
    tiling = value_bytes, tokens, features, fused, cta_splits, cluster
    resident = SplitKPlan(*tiling, k_blocks, min(k_blocks, 2), registers, shares)
    if k_blocks <= _MOST_RESIDENT_K_BLOCKS and resident.fits(k):
        yield _for_occupancy(resident, k)
        return
    for depth in _WEIGHT_DEPTHS:
        plans = (replace(resident, stages=ring, weight_depth=depth) for ring in rings)
        if plan := next((plan for plan in plans if plan.fits(k)), None):
            yield _for_occupancy(plan, k)


@functools.lru_cache(maxsize=256)
def split_k_candidates(value_bytes: int, covering: int, k: int) -> tuple[SplitKPlan, ...]:
    groups = range(1, MOST_WARPGROUPS + 1)
    plans: list[SplitKPlan] = []
    for fused, tokens, across, cta_splits, cluster in itertools.product(
        (True, False), _SPLIT_K_TOKENS, groups, groups, H100_CLUSTERS
    ):
        most = covering if fused else max(covering, FRAGMENT_TOKENS)
        least = min(most, max(FRAGMENT_TOKENS, most // 4))
        if least <= tokens <= most and across * cta_splits <= MOST_WARPGROUPS:
            features = across * WARPGROUP_FEATURES
            plans += _with_memory(k, value_bytes, fused, tokens, features, cta_splits, cluster)
    return tuple(plans)


@functools.lru_cache(maxsize=256)
def _persistent_candidates(value_bytes: int, k: int, sms: int) -> tuple[PersistentPlan, ...]:
    plans = (
        PersistentPlan(
            value_bytes,
            tokens,
            PERSISTENT_FEATURES,
            clusters_at_once(cluster, sms) * cluster,
            cluster,
        )
        for tokens, cluster in itertools.product(_PERSISTENT_TOKENS, _PERSISTENT_CLUSTERS)
    )
    streamed = (StreamKPlan(value_bytes, n, PERSISTENT_FEATURES, sms) for n in _PERSISTENT_TOKENS)
    return tuple(plan for plan in (*plans, *streamed) if plan.fits(k))


def tiled_candidates(value_bytes: int, m: int, n: int, k: int, sms: int) -> Iterator[TiledPlan]:
    persists = m >= _LEAST_PERSISTENT_TOKENS and k <= LONGEST_PER_TOKEN_SCALES_K
    if not persists or tuning_bucket(m) * n <= _MOST_SPLIT_K_OUTPUTS:
        covering = next((tokens for tokens in _SPLIT_K_TOKENS if tokens >= m), _SPLIT_K_TOKENS[-1])
        yield from split_k_candidates(value_bytes, covering, k)
    if persists:
        yield from _persistent_candidates(value_bytes, k, sms)


def _timer(value_bytes: int, m: int, n: int, k: int, sms: int) -> Callable[[TiledPlan], float]:
    return functools.partial(estimate, m=m, n=n, k=k, sms=sms, costs=COSTS[value_bytes])


@functools.lru_cache(maxsize=256)
def _budgeted_plans(value_bytes: int, n: int, k: int, sms: int) -> dict[int, list[TiledPlan]]:
    """For each large bucket, the plans that it may take unless it is tuned."""

    def best(m: int) -> TiledPlan | None:
        plans = tiled_candidates(value_bytes, m, n, k, sms)
        return min(plans, key=_timer(value_bytes, m, n, k, sms), default=None)

    nominees = set(map(best, _NOMINATING_BUCKETS))
    offered, times = {}, []
    for m in _LARGE_BUCKETS:
        plans = tiled_candidates(value_bytes, m, n, k, sms)
        offered[m] = [p for p in plans if isinstance(p, PersistentPlan) or p in nominees]
        time_of, by_kernel = _timer(value_bytes, m, n, k, sms), dict[Hashable, float]()
        for plan in offered[m]:
            key = plan.kernel_key(k)
            by_kernel[key] = min(time_of(plan), by_kernel.get(key, math.inf))
        if by_kernel:
            times.append(by_kernel)
    kept = within_budget(times, KERNEL_BUDGET - _STAGING_KERNELS - len(_SMALL_BUCKETS))
    return {m: [p for p in plans if p.kernel_key(k) in kept] for m, plans in offered.items()}


@functools.lru_cache(maxsize=8192)
def _default_tiled(
    value_bytes: int, m: int, n: int, k: int, sms: int, has_norm: bool
) -> TiledPlan | None:
    plans: Iterable[TiledPlan] = tiled_candidates(value_bytes, m, n, k, sms)
    time_of = _timer(value_bytes, m, n, k, sms)
    if has_norm and m <= FRAGMENT_TOKENS:
        split = split_k_candidates(value_bytes, m, k)
        return min(split, key=lambda plan: time_of(plan) + norm_time(plan, m, n, sms), default=None)
    if m not in _SMALL_BUCKETS:
        plans = _budgeted_plans(value_bytes, n, k, sms)[min(tuning_bucket(m), _LARGE_BUCKETS[-1])]
    return min(plans, key=time_of, default=None)


def _ranked_tiled(
    value_bytes: int, m: int, n: int, k: int, sms: int, has_norm: bool
) -> Iterator[TiledPlan]:
    if default := _default_tiled(value_bytes, m, n, k, sms, has_norm):
        yield default
    others = (plan for plan in tiled_candidates(value_bytes, m, n, k, sms) if plan != default)
    yield from sorted(others, key=_timer(value_bytes, m, n, k, sms))


def tile_value_bytes(gemm: Gemm) -> int | None:
    """None if only the exact kernel will do."""
    # The way that the FP8 cores sum would show in W4A4's float32 output.
    if gemm.x.format == "fp8" or (gemm.x.format == "mxfp4" and not has_exact_output(gemm)):
        return 1
    return 2 if suits_16_bit_tiles(gemm, _LONGEST_FLOAT32_OUTPUT_K) else None


def ranked(gemm: Gemm, sms: int) -> Iterator[Plan]:
    """Every plan that can run the product, the default first, and then the expected fastest."""
    if not (can_rotate(gemm) and can_fuse(gemm)):
        return
    sizes = planning_bucket(gemm.m), gemm.n, gemm.k, sms
    if value_bytes := tile_value_bytes(gemm):
        for plan in _ranked_tiled(value_bytes, *sizes, bool(gemm.prologue.norm)):
            program = plan.program(gemm)
            fits = program.scratch_bytes <= 2 * gemm.m * gemm.k + _SPARE_SCRATCH_BYTES
            fits &= program.launches[-1].shared_bytes <= CTA_SHARED_BYTES
            if fits and all(map(is_launchable, program.launches)):
                yield plan
    if ExactPlan.suits(gemm):
        yield ExactPlan.for_sizes(*sizes)


def chains(call: Call, sms: int) -> Iterator[ChainPlan]:
    """There is none if the second product is best left to make its own tiles."""
    first, second = (next(ranked(gemm, sms), None) for gemm in call.products)
    if not (can_chain(call) and isinstance(first, TiledPlan) and isinstance(second, TiledPlan)):
        return
    if isinstance(second, PersistentPlan) or not second.fused:
        yield ChainPlan(first, second)


def choose(gemm: Gemm, sms: int) -> Plan:
    return next(ranked(gemm, sms))
