"""Activations as the tiles that the tensor cores read, and the launch that stages them."""

from dataclasses import dataclass

import torch

from mxfp4._backends.enumerators import TYPE_NAMES
from mxfp4._backends.gemm import Gemm
from mxfp4._backends.nvidia.build import NvidiaKernel
from mxfp4._backends.nvidia.launches import WARP, input_macros
from mxfp4._backends.nvidia.operands import STAGED, Schedule, Staging, gemm_operands
from mxfp4._core.integers import ceil_div, round_up
from mxfp4._runtime.program import Launch, Program

# These mirror the kernels' constants.
K_BLOCK = 128
WARP_TILE = 16
FRAGMENT_TOKENS = 8
FRAGMENT_BYTES = 512
FLAG_BYTES = 8  # as in hand_over.cuh
WARP_TILE_K_BLOCK_BYTES = 1024
_SWIZZLE_ATOM_BYTES = 1024
TOKEN_SCALE_BYTES = 4
_WARP_TILE_MAX_SCALES_BYTES = 128
_MAX_SCALE_WARP_TILES, _MAX_SCALE_SPLITS = 2, 4
VECTOR_VALUES, LANE_VALUES = 8, 16
_WARP_REDUCTION_BYTES = 8

_TILE_WARPS = 8
# Few tokens are staged soonest by many warps, each with one trip along the row.
_FEW_TOKENS = 1024
_FEW_TOKENS_WARPS, _MANY_TOKENS_WARPS = 16, 4
MOST_ROW_TRIPS = 4
_MOST_CTA_WARPS = 32
# stage_rows holds a token in one CTA's registers.
LONGEST_PER_TOKEN_SCALES_K = _MOST_CTA_WARPS * WARP * MOST_ROW_TRIPS * LANE_VALUES
# With more, the GEMM's own first loads queue behind the prefetch for longer than it saves.
_LARGEST_PREFETCH_BYTES = 8 << 20


def _prefetches_weights(gemm: Gemm) -> bool:
    """Whether the staging kernel sends for all the weights. It moves 3 bytes a value itself."""
    return (gemm.n // 2 + 3 * gemm.m) * gemm.k <= _LARGEST_PREFETCH_BYTES


@dataclass(frozen=True)
class Tiles:
    """tiles.cuh draws one tile, and scratch.cuh all of them."""

    value_bytes: int  # 1 for the FP8 tensor cores, 2 for the 16-bit ones
    tokens: int
    per_token_scales: bool  # whether a token's k-blocks all have the same token scale

    @property
    def bytes(self) -> int:
        return self.tokens * (K_BLOCK + TOKEN_SCALE_BYTES if self.value_bytes == 1 else 2 * K_BLOCK)

    def padded_bytes(self, count: int = 1) -> int:
        """In shared memory. Several need padding only once, with their token scales set apart."""
        return round_up(count * self.bytes, _SWIZZLE_ATOM_BYTES)

    def cores(self, gemm: Gemm) -> str:
        """An enumerator of `Cores`, in ptx/mma.cuh."""
        if self.value_bytes == 1:
            return "kE4m3"
        return TYPE_NAMES[gemm.x.dtype] if gemm.x.format == "unquantized" else "kBf16"

    def program(
        self,
        kernels: type[NvidiaKernel],
        gemm: Gemm,
        schedule: Schedule | None = None,
        parked_bytes: int = 0,
        may_prefetch: bool = False,
    ) -> Program:
        """The staging kernel's launch. The GEMM takes the same arguments.

        gemm_persistent gives its `schedule`, and the scratch memory that it may park sums in.
        """
        tokens = round_up(gemm.m, max(self.tokens, FRAGMENT_TOKENS))
        warp_values = WARP * LANE_VALUES
        macros = input_macros(gemm)
        if self.per_token_scales or gemm.prologue.norm:
            macros["per_token_scales"] = self.per_token_scales
            trips = ceil_div(gemm.k, warp_values)
            wanted = _FEW_TOKENS_WARPS if gemm.m <= _FEW_TOKENS else _MANY_TOKENS_WARPS
            warps = max(min(trips, wanted), ceil_div(trips, MOST_ROW_TRIPS))
            name, ctas = "stage_rows", tokens
        else:
            name, warps = "stage_tiles", _TILE_WARPS
            ctas_along_k = ceil_div(gemm.k * FRAGMENT_TOKENS, warps * warp_values)
            ctas = tokens // FRAGMENT_TOKENS * ctas_along_k
        threads = warps * WARP
        shared_bytes = warps * (warp_values * self.value_bytes + _WARP_REDUCTION_BYTES)
        kernel = kernels.of(name, threads=threads, cores=self.cores(gemm), **macros)

        max_scale_warps = ceil_div(gemm.n, _MAX_SCALE_WARP_TILES * WARP_TILE) * _MAX_SCALE_SPLITS
        rescales = self.cores(gemm) != "kBf16"
        finds_max_scales = schedule is not None and rescales
        max_scale_ctas = finds_max_scales * ceil_div(max_scale_warps, warps)
        prefetches = may_prefetch and _prefetches_weights(gemm)
        staging = Staging(STAGED, self.tokens, max_scale_ctas, int(prefetches))
        operands = gemm_operands(gemm, staging, schedule)
        launch = Launch(kernel, operands, (max_scale_ctas + ctas, 1, 1), threads, shared_bytes)

        max_scales_bytes = rescales * ceil_div(gemm.n, WARP_TILE) * _WARP_TILE_MAX_SCALES_BYTES
        has_wide_tokens = self.per_token_scales and gemm.x.format == "mxfp4"
        tile_bytes = self.bytes + has_wide_tokens * self.tokens * K_BLOCK
        tiles_bytes = tokens // self.tokens * ceil_div(gemm.k, K_BLOCK) * tile_bytes
        scratch_bytes = round_up(max_scales_bytes, _SWIZZLE_ATOM_BYTES) + tiles_bytes + parked_bytes
        return Program((launch,), {STAGED: scratch_bytes})


def can_rotate(gemm: Gemm) -> bool:
    """Unquantised and rotated, any other type than bf16 becomes float32, which no tile holds."""
    is_widened = gemm.x.format == "unquantized" and gemm.x.dtype != torch.bfloat16
    return not (gemm.prologue.rotation and is_widened)
