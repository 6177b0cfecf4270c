"""The cost model: how long a plan is expected to take, in microseconds."""

import json
import math
from pathlib import Path
from typing import NamedTuple

from mxfp4._backends.hopper.plans import (
    FINE_GRAIN,
    MOST_WARPGROUPS,
    MOST_WHOLE_TILE_TOKENS,
    WARPGROUP_THREADS,
    PersistentPlan,
    SplitKPlan,
    StreamKPlan,
    TiledPlan,
)
from mxfp4._backends.nvidia.launches import WARP
from mxfp4._backends.nvidia.staging import K_BLOCK
from mxfp4._core.integers import ceil_div

H100_SMS = 132
# How many clusters of each size an H100 runs at once, with a CTA an SM. A cluster must fit within
# one GPC, so large ones leave SMs unused.
H100_CLUSTERS = {1: 132, 2: 66, 3: 39, 4: 30, 6: 17, 8: 15}

COSTS_FILE = Path(__file__).with_name("costs.json")

_K_BLOCK_FEATURE_BYTES = 68
# The fit has only plain products. After a norm, each split on an SM costs so many µs more.
_NORM_FUSED_SPLIT, _NORM_STAGED_SPLIT = 0.2, 0.1


class Costs(NamedTuple):
    """Fitted to times of the candidates on an H100. Only their order of merit is to be trusted."""

    fused_launch: float
    staged_launches: float
    stage_value: float
    row_staging: float  # beyond that, for per-token scales
    late_start: float  # when the next kernel finds no room beside this one
    ring_warp: float  # for each warp of a CTA whose ring of tiles is refilled
    weight_depth: float  # for each k-block in flight on an SM: the first tiles queue behind them
    # For each k-block of a split:
    split_scales: float  # they are all read before the first product
    crowded: float  # when a CTA has the most warps that it may
    # For reading the weights:
    hbm_byte: float
    in_flight: float  # k-blocks of a warp tile, over the whole GPU, that give half of HBM's speed
    tail: float  # the share of a wave by which its last CTAs lag
    # For each wave of gemm_split_k's CTAs:
    wave: float
    cluster: float
    warp: float
    cluster_sum: float  # for each value of a tile
    partial_sum: float
    quantize_value: float
    # For each of its k-blocks:
    latency: float
    latency_token: float
    warpgroup: float
    warpgroup_token: float
    memory_latency: float  # shared by the k-blocks in flight
    copied_byte: float
    per_token_scales: float  # a ratio
    # For gemm_persistent:
    persistent_launches: float
    persistent_cluster: float
    persistent_hbm_byte: float
    persistent_stage_value: float
    tile_value: float
    # For each of its k-blocks:
    persistent_k_block: float
    persistent_token: float
    large_k_block: float  # these two instead, if the tile is too large to multiply whole
    large_token: float
    branches: float  # if the grain of its splits is fine
    # For a tile that it splits:
    split: float
    split_value: float  # for each sum that a CTA sends
    # For stream-K:
    stream: float
    stream_value: float  # for each sum that a CTA hands over or takes
    stream_work: float  # a ratio: its CTAs share less in L2, and leave no SM's power to the others


# By the bytes of a value in a tile. benchmarks/fit_costs.py writes the file.
COSTS = {
    int(value_bytes): Costs(**constants)
    for value_bytes, constants in json.loads(COSTS_FILE.read_text()).items()
}


def clusters_at_once(cluster_blocks: int, sms: int) -> int:
    return max(1, H100_CLUSTERS[cluster_blocks] * sms // H100_SMS)


def _overlapped(*times: float) -> float:
    """A soft maximum: work on different units overlaps, but never perfectly."""
    return math.hypot(*times)


def _reading(n: int, k: int, byte_cost: float) -> float:
    return n * k / K_BLOCK * _K_BLOCK_FEATURE_BYTES * byte_cost


def norm_time(plan: SplitKPlan, m: int, n: int, sms: int) -> float:
    """What to add to the estimate for a few tokens with a norm."""
    tiles = ceil_div(m, plan.tokens) * ceil_div(n, plan.features)
    splits = ceil_div(tiles, clusters_at_once(plan.cluster_blocks, sms)) * plan.cta_splits
    return splits * (_NORM_FUSED_SPLIT if plan.fused else _NORM_STAGED_SPLIT)


def _split_k(plan: SplitKPlan, m: int, n: int, k: int, sms: int, costs: Costs) -> float:
    """The busiest SM runs its CTAs in waves of as many as fit."""
    cluster, capacity = plan.cluster_blocks, plan.ctas_per_sm(k)
    places = clusters_at_once(cluster, sms)
    tiles = ceil_div(m, plan.tokens) * ceil_div(n, plan.features)
    blocks = ceil_div(tiles, places)
    waves = ceil_div(blocks, capacity)
    together = blocks / waves
    cta_splits, warps = together * plan.cta_splits, together * plan.warps
    tokens, warpgroups = plan.tiles.tokens, warps * WARP / WARPGROUP_THREADS

    copied_bytes = plan.features * _K_BLOCK_FEATURE_BYTES + (0 if plan.fused else plan.tiles.bytes)
    k_block = _overlapped(
        costs.latency + costs.latency_token * tokens + costs.memory_latency / plan.weight_depth,
        warpgroups * (costs.warpgroup + costs.warpgroup_token * tokens),
        cta_splits * copied_bytes * costs.copied_byte,
    )
    k_block *= costs.per_token_scales if plan.per_token_scales else 1
    k_blocks, tile = plan.split_k_blocks(k), tokens * plan.features
    wave = (
        costs.wave + warps * costs.warp + k_blocks * k_block + cta_splits * tile * costs.partial_sum
    )
    if cluster > 1:
        wave += costs.cluster + together * tile * costs.cluster_sum
    if plan.fused:
        wave += cta_splits * k_blocks * K_BLOCK * plan.tokens * costs.quantize_value

    start = costs.fused_launch if plan.fused else costs.staged_launches + m * k * costs.stage_value
    start += costs.split_scales * k_blocks + costs.row_staging * plan.per_token_scales
    start += costs.ring_warp * plan.warps * (k_blocks > plan.stages)
    start += costs.weight_depth * plan.weight_depth * warps * (not plan.fused)
    start += costs.crowded * k_blocks * (plan.warps * WARP == MOST_WARPGROUPS * WARPGROUP_THREADS)
    start += costs.late_start * (blocks >= capacity)

    in_flight = min(tiles, places * capacity) * cluster * plan.warps * plan.weight_depth
    byte = costs.hbm_byte * (1 + costs.in_flight / in_flight + costs.tail / waves)
    return start + _overlapped(waves * wave, _reading(n, k, byte))


def _persistent(plan: PersistentPlan, m: int, n: int, k: int, costs: Costs) -> float:
    rounds, splits = plan.rounds(m, n)
    cluster, values = plan.cluster_blocks, plan.tokens * plan.features
    if plan.tokens <= MOST_WHOLE_TILE_TOKENS:
        k_block = costs.persistent_k_block + costs.persistent_token * plan.tokens
    else:
        k_block = costs.large_k_block + costs.large_token * plan.tokens
    k_blocks, grain = ceil_div(k, K_BLOCK), plan.split_grain(k)
    k_block += costs.branches * (grain == FINE_GRAIN)
    start = costs.persistent_launches + m * k * costs.persistent_stage_value
    start += (cluster > 1) * costs.persistent_cluster
    work = rounds * (k_blocks * k_block + values * costs.tile_value)
    if isinstance(plan, StreamKPlan):
        ctas = plan.most_blocks
        tiles = plan.output_tiles(m, n) - rounds * ctas
        stretch = ceil_div(tiles * ceil_div(k_blocks, grain), ctas) * grain
        start += costs.stream + (1 + ceil_div(ctas, tiles)) * values * costs.stream_value
        work += stretch * k_block + ceil_div(tiles, ctas) * values * costs.tile_value
        work *= costs.stream_work
    elif splits:
        start += costs.split + values * (1 - 1 / cluster) * costs.split_value
        work += ceil_div(k_blocks, grain * cluster) * grain * k_block
        work += values / cluster * costs.tile_value
    return start + _overlapped(work, _reading(n, k, costs.persistent_hbm_byte))


def estimate(plan: TiledPlan, m: int, n: int, k: int, sms: int, costs: Costs) -> float:
    if isinstance(plan, SplitKPlan):
        return _split_k(plan, m, n, k, sms, costs)
    return _persistent(plan, m, n, k, costs)
