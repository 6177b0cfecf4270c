"""Lists the plans that can run a dense product, in the order of a cost model's estimates.

The model counts bytes and instructions. Our kernels have never been timed, so its figures serve
only to rank plans.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from mxfp4._backends.base import batch_bucket
from mxfp4._backends.gemm import Gemm
from mxfp4._backends.gfx950 import chip
from mxfp4._backends.gfx950.chip import (
    K_TILE,
    K_TILE_BYTES,
    LANES,
    MFMA_ROWS,
    PAIR_ROWS,
    SIMDS,
    VECTOR_VALUES,
)
from mxfp4._backends.gfx950.formats import Format, format_of
from mxfp4._backends.gfx950.plans import FusedPlan, Plan, TiledPlan
from mxfp4._core.integers import ceil_div, round_up

# `tiling_fits` says which of these a format has room for.
TILINGS = (
    *(TiledPlan(1, SIMDS, *pairs) for pairs in itertools.product(range(1, 9), range(1, 5))),
    *(TiledPlan(1, 2, tokens, 1) for tokens in (1, 2, 3)),
    # These read half as much from LDS, and load each weight twice.
    *(TiledPlan(2, 2, 2, pairs) for pairs in (2, 4)),
)

_MIDDLE_BATCHES, _MIDDLE_STEP = range(257, 2049), 128
_FUSED_TOKENS = (8, 16, 32, 64)
_MOST_WAVES = 8  # two on each SIMD, with 256 registers each
_MOST_WAVE_K_TILES = 4
_MOST_SPLITS = 32
_LARGEST_RASTER_GROUP = 8
_MOST_LOADED_REGISTERS = 128
_MOST_LANE_VECTORS = 8
_MOST_STAGED_TILE_BYTES = 1 << 30  # offsets have 31 bits, and loads run on past the end
_WEIGHT_K_TILE_REGISTERS = 17
_FRAGMENT_BYTES = 1024
_ROUND_PADDING_BYTES = 36  # for each token

# Counted in the compiled kernels.
_ROTATING_INSTRUCTIONS = 60  # for a vector
_WIDENING_INSTRUCTIONS = 17  # for a k-block of an MFMA tile

# From aiter's 1,414 tuned times for its f4gemm binaries, in its *a4w4_blockscale_tuned_gemm.csv at
# commit e4048607a5. A least-squares fit of relative errors makes a launch take a fixed 3.8 us, plus
# the busiest compute unit's bytes at this rate, plus 0.9 of its MFMAs' time at the peak rate, which
# we round to 1. The fit's error is 8% at the median, and 28% at the 90th percentile.
_LOAD_BYTES_PER_CYCLE = 31
_LAUNCH = 3.0  # those 3.8 us, less the two trips to memory that the costs below count themselves

# Assumptions, in microseconds.
_MEMORY_LATENCY = 0.4
_WAVE_START = 0.01


class Product(NamedTuple):
    """All that a product's plans depend on, besides its rows."""

    n: int
    k: int
    x_bytes: float  # of a value in memory
    format: Format
    rotates: bool
    compute_units: int

    @classmethod
    def of(cls, gemm: Gemm, compute_units: int) -> "Product":
        x_bytes = gemm.x.dtype.itemsize if gemm.x.is_float else K_TILE_BYTES / K_TILE
        rotates = bool(gemm.prologue.rotation)
        return cls(gemm.n, gemm.k, x_bytes, format_of(gemm), rotates, compute_units)


def _loading(nbytes: float) -> float:
    return nbytes / _LOAD_BYTES_PER_CYCLE / chip.CLOCK_MHZ


def _staging(product: Product, values: float) -> float:
    instructions = product.format.staging_instructions + product.rotates * _ROTATING_INSTRUCTIONS
    cycles = values / (VECTOR_VALUES * LANES) * instructions * chip.VECTOR_INSTRUCTION_CYCLES
    return cycles / SIMDS / chip.CLOCK_MHZ


def _multiplying(format: Format, tokens: int, features: int, waves: int) -> float:
    """For one k-tile."""
    widening = 0 if format.has_scales else _WIDENING_INSTRUCTIONS * chip.VECTOR_INSTRUCTION_CYCLES
    cycles = ceil_div(tokens, MFMA_ROWS) * format.mfma_cycles + widening
    return 2 * features // MFMA_ROWS * cycles / min(waves, SIMDS) / chip.CLOCK_MHZ


def fused_cost(plan: FusedPlan, product: Product, tiles: int, weights: int = 1) -> float:
    """For `tiles` tiles of rows, which read that many `weights` from HBM."""
    n, k, x_bytes, format, _, units = product
    rounds, k_tiles = plan.rounds(k), ceil_div(k, K_TILE * plan.splits)
    loads = _loading(k_tiles * (plan.tokens * K_TILE * x_bytes + plan.features * K_TILE_BYTES))
    arithmetic = _staging(product, plan.tokens * K_TILE) + _multiplying(
        format, plan.tokens, plan.features, plan.feature_waves * plan.k_waves
    )
    waits = (rounds + 1) / 2 * _MEMORY_LATENCY  # two rounds are in flight at a time
    workgroup = plan.waves * _WAVE_START + waits + loads + rounds * plan.round_k_tiles * arithmetic
    reading = weights * n * k / K_TILE * K_TILE_BYTES / chip.HBM_BYTES_PER_US
    # A soft maximum: HBM works alongside the compute units, but never perfectly.
    gemm = math.hypot(ceil_div(tiles * plan.columns(n), units) * workgroup, reading)
    if plan.splits == 1:
        return gemm
    partial_bytes = plan.splits * tiles * plan.tokens * n * torch.float32.itemsize
    return gemm + _LAUNCH + 2 * partial_bytes / chip.HBM_BYTES_PER_US


def staging_cost(product: Product, rows: int) -> float:
    """Of the launch that comes before a tiled product."""
    values = rows * product.k
    moved = values * (product.x_bytes + product.format.value_bytes)
    arithmetic = _staging(product, values / product.compute_units)
    return _LAUNCH + max(arithmetic, moved / chip.HBM_BYTES_PER_US)


def tiled_cost(plan: TiledPlan, product: Product, tiles: int) -> float:
    k_tile = _loading(plan.k_tile_bytes(product.format)) + _multiplying(
        product.format,
        plan.tokens // plan.token_waves,
        plan.features * plan.token_waves,
        plan.waves,
    )
    workgroup = _MEMORY_LATENCY + ceil_div(product.k, K_TILE) * k_tile
    return ceil_div(tiles * plan.columns(product.n), product.compute_units) * workgroup


def tiling_fits(plan: TiledPlan, product: Product) -> bool:
    tile_bytes = plan.tokens * product.k * product.format.value_bytes
    return bool(plan.stages(product.format, product.k)) and tile_bytes <= _MOST_STAGED_TILE_BYTES


def _fused_fits(plan: FusedPlan, product: Product, stages: int) -> bool:
    vector_registers = max(2, int(VECTOR_VALUES * product.x_bytes) // 4)
    loaded = plan.lane_vectors * vector_registers + plan.wave_k_tiles * _WEIGHT_K_TILE_REGISTERS
    row_bytes = plan.round_k_tiles * K_TILE * product.format.value_bytes + _ROUND_PADDING_BYTES
    fragments = plan.k_waves * ceil_div(plan.tokens, MFMA_ROWS) * plan.features // MFMA_ROWS
    unused_scales = 0 if product.format.has_scales else _FRAGMENT_BYTES  # at most
    lds_bytes = stages * (plan.tokens * row_bytes + unused_scales) + fragments * _FRAGMENT_BYTES
    return (
        plan.lane_vectors <= _MOST_LANE_VECTORS
        and stages * loaded <= _MOST_LOADED_REGISTERS
        and lds_bytes <= chip.LDS_BYTES
    )


def fused_plans(product: Product, tokens: int, tiles: int, may_split: bool) -> Iterator[FusedPlan]:
    """For `tiles` tiles of `tokens` rows."""
    k_tiles = ceil_div(product.k, K_TILE)
    for feature_waves in range(1, _MOST_WAVES + 1):
        workgroups = tiles * ceil_div(product.n, feature_waves * PAIR_ROWS)
        most_splits = min(_MOST_SPLITS, k_tiles, ceil_div(product.compute_units, workgroups))
        for splits, k_waves, wave_k_tiles in itertools.product(
            range(1, most_splits + 1 if may_split else 2),
            range(1, _MOST_WAVES // feature_waves + 1),
            range(1, _MOST_WAVE_K_TILES + 1),
        ):
            split_k_tiles, round_k_tiles = ceil_div(k_tiles, splits), k_waves * wave_k_tiles
            has_idle_split = (splits - 1) * split_k_tiles >= k_tiles
            has_idle_wave = round_k_tiles - wave_k_tiles >= split_k_tiles
            if has_idle_split or has_idle_wave:
                continue
            # A second wave on each SIMD hides the first one's waits, if there is work for it.
            staging_waves = tokens * round_k_tiles * K_TILE // (VECTOR_VALUES * LANES)
            busy_waves = max(feature_waves * k_waves, staging_waves)
            waves = _MOST_WAVES if busy_waves > SIMDS else SIMDS
            plan = FusedPlan(tokens, waves, feature_waves, k_waves, wave_k_tiles, splits)
            # A kernel that sums picks does not know how many rounds it has.
            if _fused_fits(plan, product, 2 if tokens == 1 else min(plan.rounds(product.k), 2)):
                yield plan


def raster_group(rows: int, plan: Plan) -> int:
    return min(_LARGEST_RASTER_GROUP, ceil_div(rows, plan.tokens))


@functools.lru_cache(maxsize=1024)
def _ranked(m: int, product: Product) -> tuple[Plan, ...]:
    costs: dict[Plan, float] = {}
    for tokens in (size for size in _FUSED_TOKENS if min(m, MFMA_ROWS) <= size < 2 * m):
        tiles = ceil_div(m, tokens)
        for fused in fused_plans(product, tokens, tiles, may_split=True):
            costs[fused] = fused_cost(fused, product, tiles)
    for tiled in (each for each in TILINGS if m >= PAIR_ROWS and tiling_fits(each, product)):
        cost = tiled_cost(tiled, product, ceil_div(m, tiled.tokens))
        costs[tiled] = staging_cost(product, m) + cost
    by_cost = sorted(costs, key=costs.__getitem__)
    rows = batch_bucket(m)  # so that a tuned plan is offered throughout its bucket
    return tuple(replace(plan, raster_group=raster_group(rows, plan)) for plan in by_cost)


def planning_bucket(m: int) -> int:
    """Where tiles fill the chip only a few times, one more row of them decides which is best."""
    return round_up(m, _MIDDLE_STEP) if m in _MIDDLE_BATCHES else batch_bucket(m)


def ranked(gemm: Gemm, compute_units: int) -> tuple[Plan, ...]:
    """Batches in one bucket share their plans, and so their kernels."""
    return _ranked(planning_bucket(gemm.m), Product.of(gemm, compute_units))
