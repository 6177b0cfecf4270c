"""Activations as the tiles that `wgmma` reads, and the launch that stages them."""

from dataclasses import dataclass

from mxfp4._backends.base import Problem
from mxfp4._backends.hopper.build import Kernel
from mxfp4._backends.hopper.steps import WARP, Macros, Step, input_macros
from mxfp4._backends.shared import input_type
from mxfp4._core.integers import ceil_div, round_up

# These mirror the kernels' constants.
CHUNK = 128
STRIP = 16
PATCH_TOKENS = 8
_SWIZZLE_ATOM_BYTES = 1024
_FACTOR_BYTES = 4
_STRIP_TOPS_BYTES = 128
_TOP_STRIPS, _TOP_SLICES = 2, 4
_LANE_VALUES = 16

_TILE_WARPS = 8
# Few tokens are staged soonest by many warps, each with one trip along the row.
_FEW_TOKENS = 1024
_FEW_TOKENS_WARPS, _MANY_TOKENS_WARPS = 16, 4
_MOST_ROW_TRIPS = 4
_MOST_BLOCK_WARPS = 32
# stage_rows holds a token in one block's registers.
LONGEST_SHARED_FACTORS_K = _MOST_BLOCK_WARPS * WARP * _MOST_ROW_TRIPS * _LANE_VALUES
# More would push the weights' beginning out of L2 again.
_LARGEST_PREFETCH_BYTES = 24 << 20


def prefetches_weights(problem: Problem) -> bool:
    """Whether the staging kernel sends for all the weights. It moves 3 bytes a value itself."""
    return (problem.n // 2 + 3 * problem.m) * problem.k <= _LARGEST_PREFETCH_BYTES


@dataclass(frozen=True)
class Tiles:
    """tiles.cuh draws one tile, and scratch.cuh all of them."""

    value_bytes: int  # 1 for quantised activations, 2 for unquantised ones
    tokens: int
    shared_factors: bool  # whether a token's chunks all have the same factor
    has_tops: bool  # whether the weights' largest scales come first

    @property
    def bytes(self) -> int:
        return self.tokens * (CHUNK + _FACTOR_BYTES if self.value_bytes == 1 else 2 * CHUNK)

    def padded_bytes(self, count: int = 1) -> int:
        """In shared memory. Several need padding only once, with their factors set apart."""
        return round_up(count * self.bytes, _SWIZZLE_ATOM_BYTES)

    def scratch_bytes(self, problem: Problem) -> int:
        tops = round_up(ceil_div(problem.n, STRIP) * _STRIP_TOPS_BYTES, _SWIZZLE_ATOM_BYTES)
        count = ceil_div(problem.m, self.tokens) * ceil_div(problem.k, CHUNK)
        return self.has_tops * tops + count * self.bytes

    def macros(self, problem: Problem) -> Macros:
        cores = "kE4m3" if self.value_bytes == 1 else input_type(problem.x_dtype)
        return {"cores": cores, "tokens": self.tokens, "stages_tops": self.has_tops}

    def step(self, problem: Problem) -> Step:
        """Any shared memory at all selects the GEMM's split of L1, so the two can share an SM."""
        tokens, warp_values = round_up(problem.m, self.tokens), WARP * _LANE_VALUES
        if self.shared_factors:
            trips = ceil_div(problem.k, warp_values)
            wanted = _FEW_TOKENS_WARPS if problem.m <= _FEW_TOKENS else _MANY_TOKENS_WARPS
            warps = max(min(trips, wanted), ceil_div(trips, _MOST_ROW_TRIPS))
            name, blocks, shared_bytes = "stage_rows", tokens, _FACTOR_BYTES * warps
        else:
            name, warps = "stage_tiles", _TILE_WARPS
            blocks = (
                tokens // PATCH_TOKENS * ceil_div(problem.k * PATCH_TOKENS, warps * warp_values)
            )
            shared_bytes = 2 * warps * warp_values if self.value_bytes == 2 else _FACTOR_BYTES
        kernel = Kernel.of(
            name,
            threads=warps * WARP,
            prefetch_weights=prefetches_weights(problem),
            **self.macros(problem),
            **input_macros(problem),
        )
        blocks += self.has_tops * ceil_div(
            ceil_div(problem.n, _TOP_STRIPS * STRIP) * _TOP_SLICES, warps
        )
        return Step(kernel, (blocks, 1, 1), warps * WARP, shared_bytes)
