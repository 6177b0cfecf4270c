"""Estimates a launch's cycles from a chip's SMs, shared memory, bandwidth and tensor rate."""

import json
from pathlib import Path
from typing import NamedTuple

import torch

from mxfp4._backends.gemm import Gemm
from mxfp4._backends.mma.chips import Chip
from mxfp4._backends.mma.tiling import LEAST_TILE_TOKENS, Schedule, Tiling
from mxfp4._backends.nvidia.staging import FRAGMENT_TOKENS, K_BLOCK, WARP_TILE
from mxfp4._core.integers import ceil_div

_SCHEDULERS = 4  # in an SM
_WEIGHT_BYTES = 17 / 32
_FRAGMENT_MULTIPLY_ADDS = WARP_TILE * FRAGMENT_TOKENS * K_BLOCK
# By the activations' bits, the instructions that ready the weights, as a share of the other cores'.
_BLOCK_SCALED_DECODING = {8: 0.5, 4: 0.1}
# What each step of tile/late_rows.cuh adds to `copied_row`, and the cycles that it saves.
_LATE_ROUNDING, _LATE_ROTATION, _LATE_NORM, _LATE_GAIN = 30, 45, 45, 12
_STAGING_LAUNCH = 1500


class Costs(NamedTuple):
    """In cycles. benchmarks/fit_mma_costs.py fits them on an H100."""

    launch: float
    weight_byte: float  # as a multiple of the least that the bandwidth allows
    # A warp's instructions for one k-block, beside its MMAs.
    k_block: float
    warp_tile: float
    fragment: float
    copied_row: float
    copied_byte: float  # from L2 into one SM
    stall: float  # in each k-block, which other warps can hide
    barrier: float  # in each k-block, which only other teams can hide
    latency: float  # of a stage's copies
    # For each CTA.
    start: float
    warp_start: float
    output_fragment: float
    reduced_fragment: float
    # For a tile that CTAs share.
    hand_over: float
    handed_fragment: float
    restart: float  # in the next tile
    # The norms that combine limits which overlap.
    sm_norm: float
    chip_norm: float


COSTS_FILE = Path(__file__).with_name("costs.json")
COSTS = Costs(**json.loads(COSTS_FILE.read_text()))


def _overlapped(norm: float, *cycles: float) -> float:
    total: float = sum(each**norm for each in cycles) ** (1 / norm)
    return total


def _together(tiling: Tiling, ctas: int, k_blocks: int, chip: Chip, costs: Costs) -> float:
    """For CTAs that are on one SM at the same time."""
    fragments, warps = tiling.warp_fragments, ceil_div(ctas * tiling.warps, _SCHEDULERS)
    decoding = _BLOCK_SCALED_DECODING[tiling.bits] if tiling.is_block_scaled(chip) else 1
    own = (
        fragments * _FRAGMENT_MULTIPLY_ADDS * _SCHEDULERS / chip.rate(tiling.bits)
        + costs.k_block
        + costs.warp_tile * tiling.warp_tiles * decoding
        + costs.fragment * fragments / tiling.warp_tiles
        + costs.copied_row * tiling.tokens / tiling.team_warps * tiling.bits / 16
    )
    steps = ceil_div(k_blocks, tiling.teams)
    start = costs.start + costs.output_fragment * fragments * tiling.team_warps
    issued = costs.warp_start + costs.reduced_fragment * fragments * (tiling.teams > 1)
    return _overlapped(
        costs.sm_norm,
        warps * (steps * own + issued) + steps * costs.barrier / (ctas * tiling.teams),
        ctas * k_blocks * (tiling.tokens_bytes + tiling.weights_bytes) * costs.copied_byte,
        steps * max(own + costs.stall, costs.latency / (tiling.stages - 1)) + start,
    )


def _in_turn(tiling: Tiling, ctas: int, k_blocks: int, chip: Chip, costs: Costs) -> float:
    """For the SM that gets the most of a grid's CTAs."""
    resident = tiling.resident(chip)
    waves, rest = divmod(ceil_div(ctas, chip.sms), resident)
    whole = waves and waves * _together(tiling, resident, k_blocks, chip, costs)
    return whole + (rest and _together(tiling, rest, k_blocks, chip, costs))


def reading_cycles(weights: float, chip: Chip, costs: Costs = COSTS) -> float:
    return weights * _WEIGHT_BYTES / chip.bytes_per_cycle * costs.weight_byte


def late_costs(gemm: Gemm, tokens: int) -> Costs:
    """For a plan whose main loop prepares so many rows. `COSTS` leave out the staging launch."""
    norm = gemm.prologue.norm
    cycles = _LATE_ROUNDING * (gemm.x.format != "unquantized")
    cycles += _LATE_ROTATION * (gemm.prologue.rotation is not None)
    if norm:
        scales_sums = not cycles and gemm.x.dtype == norm.gain_dtype == torch.bfloat16
        cycles += _LATE_GAIN if scales_sums else _LATE_NORM
    live = min(1, tokens / LEAST_TILE_TOKENS)
    return COSTS._replace(
        launch=COSTS.launch - _STAGING_LAUNCH, copied_row=COSTS.copied_row + live * cycles
    )


def estimate(
    tiling: Tiling, schedule: Schedule, features: int, k: int, chip: Chip, costs: Costs = COSTS
) -> float:
    """`features` counts all the weight rows that are read from device memory."""
    k_blocks = ceil_div(k, K_BLOCK)
    busy, after = _in_turn(tiling, schedule.whole_tiles, k_blocks, chip, costs), 0.0
    if schedule.shared_tiles:
        busy += _in_turn(tiling, schedule.sharing_ctas, schedule.share, chip, costs)
        busy += costs.restart * (schedule.span % schedule.share > 0)
        handed = ceil_div(k_blocks, schedule.share) * tiling.warp_fragments * tiling.team_warps
        after = costs.hand_over + costs.handed_fragment * handed
    reading = reading_cycles(features * k, chip, costs)
    return costs.launch + _overlapped(costs.chip_norm, busy, reading) + after
