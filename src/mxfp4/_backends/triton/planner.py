"""Lists the plans that can run a product, in the order of a cost model's estimates."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from mxfp4._backends.base import batch_bucket
from mxfp4._backends.gemm import Gemm
from mxfp4._backends.triton.chips import Chip
from mxfp4._backends.triton.plans import Plan, uses_fp4_units
from mxfp4._core.format import BLOCK
from mxfp4._core.integers import ceil_div

_TILE_TOKENS = (16, 32, 64, 128)
_TILE_FEATURES = (32, 64, 128)
TILE_KS = (64, 128, 256, 512)
_SPLITS = (1, 2, 3, 4, 6, 7, 8, 14, 16)
_WARPS = (4, 8)
_MOST_LANE_VALUES = 192  # of both operands in one k-tile; more would spill
_MOST_LANE_SUMS = 64
_MOST_PARTIAL_SUMS = 1 << 22
_PROCESSOR_REGISTERS = 65536
_BASE_REGISTERS = 48
_FP4_UNIT_K = 128
_WAVE_LANES = 64
_MOST_MFMA_ROWS = 32
_TENSOR_MEMORY_ROWS = 128  # sm_100 multiplies scaled blocks only in tiles this tall
_WEIGHT_BYTES = 17 / 32


class Costs(NamedTuple):
    """Microseconds, fitted by least squares to graph-clock times of the candidates on an H100."""

    launch: float = 2.5
    quantize_launch: float = 1.68
    add_launch: float = 0.418
    partial_sum: float = 3.9e-07
    hbm_byte: float = 1.2e-07
    wave: float = 0.0126
    warp: float = 0.00546
    # For each k-tile:
    latency: float = 0.481
    lane_value: float = 0.00317
    dequantized_value: float = 3.18e-05
    quantized_value: float = 2.38e-05
    loaded_value: float = 1.9e-05
    product: float = 7.17e-08
    crowding: float = 0.0045  # a lane that holds more values is slower at each


def _converts_x(plan: Plan, gemm: Gemm) -> bool:
    """Whether activations pass through registers on their way to the matrix units."""
    return not plan.staged and (gemm.x.format == "mxfp4" or gemm.x.dtype != torch.bfloat16)


def shared_bytes(plan: Plan, gemm: Gemm) -> int:
    """An upper bound on what Triton allocates: its ring of loads, and operands changing layout."""
    x_bytes = gemm.x.dtype.itemsize if gemm.x.is_float and not plan.staged else 2
    ring = plan.stages * plan.tile_k * (plan.tokens * x_bytes + plan.features * 5 // 8)
    terms = 3 if gemm.x.format == "unquantized" else 1
    converted = plan.features + _converts_x(plan, gemm) * terms * plan.tokens
    return max(ring + 2 * plan.tile_k * converted, 4 * plan.tokens * plan.features) + 1024


def estimate(plan: Plan, gemm: Gemm, chip: Chip, costs: Costs) -> float:
    """Microseconds. A processor's programs are bound by latency in waves, or by their work."""
    programs = ceil_div(plan.tiles(gemm.m, gemm.n) * plan.splits, chip.processors)
    lanes, converts = plan.warps * chip.warp_lanes, _converts_x(plan, gemm)
    lane_values = plan.tile_k * (plan.features + converts * 3 * plan.tokens) / lanes
    registers = _BASE_REGISTERS + lane_values + plan.tokens * plan.features / lanes
    capacity = min(
        max(1, int(_PROCESSOR_REGISTERS / (registers * lanes))),
        chip.shared_bytes // shared_bytes(plan, gemm),
    )
    latency = costs.latency + lane_values * costs.lane_value
    work = plan.features * (costs.dequantized_value + plan.tokens * costs.product)
    work += plan.tokens * (costs.quantized_value if converts else costs.loaded_value)
    work *= 1 + lane_values * costs.crowding
    k_tiles = plan.split_k_tiles(gemm.k)
    time = costs.launch + plan.staged * costs.quantize_launch
    if plan.splits > 1:
        time += costs.add_launch + plan.splits * gemm.m * gemm.n * costs.partial_sum
    return time + math.hypot(
        ceil_div(programs, capacity) * (costs.wave + k_tiles * latency),
        programs * (plan.warps * costs.warp + k_tiles * plan.tile_k * work),
        gemm.n * gemm.k * _WEIGHT_BYTES * costs.hbm_byte,
    )


def _decodes_in_place(tokens: int, chip: Chip) -> bool:
    """Whether weights can go from their load through `dequantize` to an MFMA in a lane's registers.

    Taller tiles are split among the waves by tokens too, so their weights pass through LDS.
    """
    return chip.warp_lanes == _WAVE_LANES and not chip.has_fp4_units and tokens <= _MOST_MFMA_ROWS


def _suits(plan: Plan, gemm: Gemm, chip: Chip) -> bool:
    lanes = plan.warps * chip.warp_lanes
    in_registers = plan.features + _converts_x(plan, gemm) * 2 * plan.tokens
    if uses_fp4_units(gemm, chip):
        is_too_short = chip.has_tensor_memory and plan.features < _TENSOR_MEMORY_ROWS
        if plan.tile_k < _FP4_UNIT_K or is_too_short:
            return False
    # An MFMA has as many features as tokens. Each wave needs its own, and each lane a whole block.
    if _decodes_in_place(plan.tokens, chip) and (
        plan.features < plan.warps * plan.tokens or plan.tokens * plan.tile_k < _WAVE_LANES * BLOCK
    ):
        return False
    return (
        plan.tile_k * in_registers <= _MOST_LANE_VALUES * lanes
        and plan.tokens * plan.features <= _MOST_LANE_SUMS * lanes
        and (plan.splits - 1) * plan.split_k_tiles(gemm.k) * plan.tile_k < gemm.k
        and (plan.splits - 1) * gemm.m * gemm.n <= _MOST_PARTIAL_SUMS
        and shared_bytes(plan, gemm) <= chip.shared_bytes
    )


def covering_tile(m: int) -> int:
    """The tokens of the least tile that holds `m`, or else of the largest."""
    return next((tokens for tokens in _TILE_TOKENS if tokens >= m), _TILE_TOKENS[-1])


def _candidates(gemm: Gemm, chip: Chip) -> Iterator[Plan]:
    covering = covering_tile(gemm.m)
    heights = [tokens for tokens in _TILE_TOKENS if covering // 2 <= tokens <= covering]
    # An FP8 scale depends on the whole token, which no program of the GEMM sees beforehand.
    stagings = (False, True) if gemm.x.rule else (gemm.x.format == "fp8",)
    for staged, tokens, features, tile_k, splits, warps in itertools.product(
        stagings, heights, _TILE_FEATURES, TILE_KS, _SPLITS, _WARPS
    ):
        # Stages that wait in registers have to be moved up in every k-tile.
        stages = min(2 if _decodes_in_place(tokens, chip) else 3, ceil_div(gemm.k, tile_k * splits))
        plan = Plan(staged, tokens, features, tile_k, splits, warps, stages)
        if _suits(plan, gemm, chip):
            yield plan


@functools.lru_cache(maxsize=1024)
def _ranked(gemm: Gemm, chip: Chip) -> tuple[Plan, ...]:
    costs = Costs()
    return tuple(sorted(_candidates(gemm, chip), key=lambda p: estimate(p, gemm, chip, costs)))


def ranked(gemm: Gemm, chip: Chip) -> tuple[Plan, ...]:
    return _ranked(dataclasses.replace(gemm, m=batch_bucket(gemm.m)), chip)
