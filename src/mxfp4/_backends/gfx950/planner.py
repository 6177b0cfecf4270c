"""Lists the plans that can run a product, in the order of a cost model's estimates.

The model counts bytes and instructions against the chip's published rates. It has never been
compared with a clock, so its figures serve only to rank plans.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from mxfp4._backends.base import batch_bucket
from mxfp4._backends.gemm import Gemm
from mxfp4._backends.gfx950 import chip
from mxfp4._backends.gfx950.chip import LANES, PANEL, PIECE, STEP, STEP_BYTES, STRIP
from mxfp4._backends.gfx950.plans import FusedPlan, Plan, TiledPlan
from mxfp4._core.integers import ceil_div

TILINGS = (TiledPlan(2, 2, 2, 2), TiledPlan(2, 2, 2, 4), TiledPlan(2, 4, 4, 2))

_FUSED_TOKENS = (8, 16, 32, 64)
# Up to here one tile has all the tokens, so that no weight is read twice.
_MOST_TOKENS_IN_ONE_PASS = 32
_MOST_WAVES = 8  # two on each SIMD, with 256 registers each
_MOST_WAVE_STEPS = 4
_MOST_SPLITS = 32
_MOST_BAND_TILES = 8
_MOST_LOADED_REGISTERS = 128
_MOST_LANE_PIECES = 8
_PANEL_STEP_REGISTERS = 17
_PATCH_BYTES = 1024
_ROUND_PADDING_BYTES = 36  # for each token
_PIECE_INSTRUCTIONS = 32  # counted in the compiled kernel

# Assumptions, in microseconds.
_LAUNCH = 2.0
_MEMORY_LATENCY = 0.4
_WAVE_START = 0.01


def _loading(nbytes: float) -> float:
    return nbytes / chip.LOAD_BYTES_PER_CYCLE / chip.CLOCK_MHZ


def _quantizing(values: float) -> float:
    cycles = values / (PIECE * LANES) * _PIECE_INSTRUCTIONS * chip.VECTOR_INSTRUCTION_CYCLES
    return cycles / chip.SIMDS / chip.CLOCK_MHZ


def _multiplying(tokens: int, features: int, steps: int, waves: int) -> float:
    mfmas = ceil_div(tokens, STRIP) * features // STRIP * steps * 2
    return mfmas * chip.MFMA_CYCLES / min(waves, chip.SIMDS) / chip.CLOCK_MHZ


def _fused_cost(plan: FusedPlan, m: int, n: int, k: int, x_bytes: float, units: int) -> float:
    rounds, steps = plan.rounds(k), ceil_div(k, STEP * plan.splits)
    padded_steps = rounds * plan.round_steps
    loads = _loading(steps * (plan.tokens * STEP * x_bytes + plan.features * STEP_BYTES))
    arithmetic = _quantizing(plan.tokens * padded_steps * STEP) + _multiplying(
        plan.tokens, plan.features, padded_steps, plan.panel_waves * plan.k_waves
    )
    waits = (rounds + 1) / 2 * _MEMORY_LATENCY  # two rounds are in flight at a time
    workgroup = plan.waves * _WAVE_START + waits + loads + arithmetic
    weights = n * k / STEP * STEP_BYTES / chip.HBM_BYTES_PER_US
    # A soft maximum: HBM works alongside the compute units, but never perfectly.
    gemm = math.hypot(ceil_div(plan.workgroups(m, n), units) * workgroup, weights)
    if plan.splits == 1:
        return gemm
    partial_bytes = plan.splits * m * n * torch.float32.itemsize
    return gemm + _LAUNCH + _MEMORY_LATENCY + 2 * partial_bytes / chip.HBM_BYTES_PER_US


def _tiled_cost(plan: TiledPlan, m: int, n: int, k: int, x_bytes: float, units: int) -> float:
    quantizer = max(_quantizing(m * k / units), m * k * x_bytes / chip.HBM_BYTES_PER_US)
    step = max(
        _MEMORY_LATENCY,  # one stage is in flight at a time
        _loading((plan.tokens + plan.features) * STEP_BYTES),
        _multiplying(plan.tokens, plan.features, 1, chip.SIMDS),
    )
    workgroup = _MEMORY_LATENCY + ceil_div(k, STEP) * step
    gemm = ceil_div(plan.workgroups(m, n), units) * workgroup
    return _MEMORY_LATENCY + quantizer + _LAUNCH + gemm


def _fits(plan: FusedPlan, k: int, x_bytes: float) -> bool:
    sides = min(plan.rounds(k), 2)
    piece_registers = max(2, int(PIECE * x_bytes) // 4)
    loaded = plan.lane_pieces * piece_registers + plan.wave_steps * _PANEL_STEP_REGISTERS
    rounds = sides * plan.tokens * (plan.round_steps * STEP_BYTES + _ROUND_PADDING_BYTES)
    patches = plan.k_waves * ceil_div(plan.tokens, STRIP) * plan.features // STRIP
    return (
        plan.lane_pieces <= _MOST_LANE_PIECES
        and sides * loaded <= _MOST_LOADED_REGISTERS
        and rounds + patches * _PATCH_BYTES <= chip.LDS_BYTES
    )


def _fused_candidates(m: int, n: int, k: int, x_bytes: float, units: int) -> Iterator[FusedPlan]:
    if m <= _MOST_TOKENS_IN_ONE_PASS:
        tile_tokens = [next(tokens for tokens in _FUSED_TOKENS if tokens >= m)]
    else:
        tile_tokens = [tokens for tokens in _FUSED_TOKENS if tokens >= STRIP]
    steps = ceil_div(k, STEP)
    for tokens, panel_waves in itertools.product(tile_tokens, range(1, _MOST_WAVES + 1)):
        tiles = ceil_div(m, tokens) * ceil_div(n, panel_waves * PANEL)
        most_splits = min(_MOST_SPLITS, steps, ceil_div(units, tiles))
        for splits, k_waves, wave_steps in itertools.product(
            range(1, most_splits + 1),
            range(1, _MOST_WAVES // panel_waves + 1),
            range(1, _MOST_WAVE_STEPS + 1),
        ):
            split_steps, round_steps = ceil_div(steps, splits), k_waves * wave_steps
            if (splits - 1) * split_steps >= steps or round_steps - wave_steps >= split_steps:
                continue  # a split or a wave would have nothing to do
            # A second wave on each SIMD hides the first one's waits, if there is work for it.
            quantizing_waves = tokens * round_steps * STEP // (PIECE * LANES)
            busy_waves = max(panel_waves * k_waves, quantizing_waves)
            waves = _MOST_WAVES if busy_waves > chip.SIMDS else chip.SIMDS
            plan = FusedPlan(tokens, waves, panel_waves, k_waves, wave_steps, splits)
            if _fits(plan, k, x_bytes):
                yield plan


@functools.lru_cache(maxsize=1024)
def _ranked(m: int, n: int, k: int, x_bytes: float, units: int) -> tuple[Plan, ...]:
    sizes = m, n, k, x_bytes, units
    costs: dict[Plan, float] = {
        plan: _fused_cost(plan, *sizes) for plan in _fused_candidates(*sizes)
    }
    if m > _MOST_TOKENS_IN_ONE_PASS:
        costs |= {plan: _tiled_cost(plan, *sizes) for plan in TILINGS}
    return tuple(
        replace(plan, band_tiles=min(_MOST_BAND_TILES, ceil_div(m, plan.tokens)))
        for plan in sorted(costs, key=costs.__getitem__)
    )


def ranked(gemm: Gemm, compute_units: int) -> tuple[Plan, ...]:
    """Batches in one bucket share their plans, and so their kernels."""
    x_bytes = gemm.x.dtype.itemsize if gemm.x.is_float else STEP_BYTES / STEP
    return _ranked(batch_bucket(gemm.m), gemm.n, gemm.k, x_bytes, compute_units)
