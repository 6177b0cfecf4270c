"""The ways to run a product: each plan's kernels, grids and memory, as pure functions."""

from dataclasses import dataclass

import torch

from mxfp4._backends.base import Problem
from mxfp4._backends.hopper.build import BLOCK_SHARED_BYTES, Kernel
from mxfp4._backends.hopper.staging import CHUNK, PATCH_TOKENS, STRIP, Tiles, prefetches_weights
from mxfp4._backends.hopper.steps import (
    BLOCK_RESERVED_BYTES,
    SM_SHARED_BYTES,
    WARP,
    Step,
    operand_macros,
)
from mxfp4._core.integers import ceil_div, round_up

WARPGROUP_THREADS = 128
WARPGROUP_FEATURES = 64
MOST_WARPGROUPS = 4  # in a block of gemm_sliced
SM_REGISTERS = 65536

# These mirror the kernels' constants. The kernels assert that their shared memory fits ours.
_PATCH_BYTES = 512
_STRIP_CHUNK_BYTES = 1024
_STRIP_SCALE_BYTES = 128
_WEIGHT_TABLE_BYTES = 16
_WEIGHT_TABLES_BYTES = 256 * _WEIGHT_TABLE_BYTES
_CHUNK_SCALE_BYTES = 64
_BARRIER_BYTES = 8

_BAND_TILES = 8
_MOST_PERSISTENT_STAGES = 8
# More would make the activations queue behind the weights.
_PREFETCHED_CHUNKS = 2


@dataclass(frozen=True)
class ExactPlan:
    """gemm_exact.cu: a block's warps share one tile of the output, and split K."""

    tokens: int
    strips: int
    k_warps: int

    def scratch_bytes(self, problem: Problem) -> int:
        return 0

    def steps(self, problem: Problem) -> tuple[Step, ...]:
        kernel = Kernel.of(
            "gemm_exact",
            tokens=self.tokens,
            strips=self.strips,
            k_warps=self.k_warps,
            quantize=problem.w4a4,
            **operand_macros(problem),
        )
        tiles = ceil_div(problem.m, self.tokens) * ceil_div(problem.n, self.strips * STRIP)
        return (Step(kernel, (tiles, 1, 1), self.k_warps * WARP),)


@dataclass(frozen=True)
class SlicedPlan:
    """gemm_sliced.cu, which draws how a tile is shared out."""

    value_bytes: int  # as in Tiles
    tokens: int  # a fused plan may have fewer than the 8 of the smallest tile
    features: int
    fused: bool  # whether the GEMM makes its own tiles, or follows a staging kernel
    teams: int  # slices of K within a block
    cluster_blocks: int  # blocks that share a tile, each with its own slices
    stages: int  # chunks in a round of the main loop, and tiles in a staged team's ring
    weight_depth: int  # chunks of weights that a warp has in flight
    registers: int
    shared_factors: bool = False  # as in Tiles

    @property
    def tiles(self) -> Tiles:
        return Tiles(
            self.value_bytes, max(self.tokens, PATCH_TOKENS), self.shared_factors, has_tops=False
        )

    @property
    def warps(self) -> int:
        return self.teams * self.features // STRIP

    @property
    def slices(self) -> int:
        return self.teams * self.cluster_blocks

    def slice_chunks(self, k: int) -> int:
        """The length of the longest slice."""
        return ceil_div(k, CHUNK * self.slices)

    def shared_bytes(self, k: int) -> int:
        tiles = self.tiles
        patches = tiles.tokens // PATCH_TOKENS
        ring = self.stages * tiles.padded_bytes()
        stages = self.teams * (tiles.padded_bytes(self.slice_chunks(k)) if self.fused else ring)
        room = max(patches * _PATCH_BYTES, self.weight_depth * _STRIP_CHUNK_BYTES)
        rooms = self.warps * round_up(room, _STRIP_CHUNK_BYTES)
        inbox_patches = round_up(patches * self.features // STRIP, self.cluster_blocks)
        inbox = inbox_patches * _PATCH_BYTES if self.cluster_blocks > 1 else 0
        # Scales come in pairs of chunks, so a slice may keep one more at each end.
        scales = self.warps * (self.slice_chunks(k) + 2) * _CHUNK_SCALE_BYTES
        barriers = (2 * self.teams * self.stages + 1) * _BARRIER_BYTES
        return stages + rooms + inbox + _WEIGHT_TABLES_BYTES + scales + barriers

    def blocks_per_sm(self, k: int) -> int:
        by_registers = SM_REGISTERS // (self.warps * WARP * self.registers)
        return min(by_registers, SM_SHARED_BYTES // (self.shared_bytes(k) + BLOCK_RESERVED_BYTES))

    def fits(self, k: int) -> bool:
        """Whether the kernel can be built for this K."""
        # A ring of one stage cannot be refilled.
        refills = self.stages > 1 and self.stages % self.weight_depth == 0
        return (
            self.slices <= ceil_div(k, CHUNK)
            and (refills or self.slice_chunks(k) <= self.stages)
            and self.shared_bytes(k) <= BLOCK_SHARED_BYTES
        )

    def scratch_bytes(self, problem: Problem) -> int:
        return 0 if self.fused else self.tiles.scratch_bytes(problem)

    def _prefetched_chunks(self, problem: Problem) -> int:
        if self.fused:
            return _PREFETCHED_CHUNKS
        # The staging kernel's loads and stores would have to queue behind any more.
        return 0 if self.shared_factors or prefetches_weights(problem) else 1

    def steps(self, problem: Problem) -> tuple[Step, ...]:
        shared_bytes = self.shared_bytes(problem.k)
        kernel = Kernel.of(
            "gemm_sliced",
            fused=self.fused,
            live_tokens=self.tokens,
            shared_factors=self.shared_factors,
            features=self.features,
            teams=self.teams,
            cluster_blocks=self.cluster_blocks,
            stages=self.stages,
            weight_depth=self.weight_depth,
            prefetch_chunks=self._prefetched_chunks(problem),
            max_registers=self.registers,
            shared_bytes=shared_bytes,
            **self.tiles.macros(problem),
            **operand_macros(problem),
        )
        token_tiles = ceil_div(problem.m, self.tokens)
        bands = ceil_div(token_tiles, _BAND_TILES)
        band_blocks = ceil_div(token_tiles, bands) * self.cluster_blocks
        grid = band_blocks, ceil_div(problem.n, self.features), bands
        gemm = Step(kernel, grid, self.warps * WARP, shared_bytes, self.cluster_blocks)
        return (gemm,) if self.fused else (self.tiles.step(problem), gemm)


@dataclass(frozen=True)
class PersistentPlan:
    """gemm_persistent.cu."""

    value_bytes: int  # as in Tiles
    tokens: int
    features: int
    most_blocks: int  # one for each SM that a cluster can use
    cluster_blocks: int = 1  # blocks that split K for a tile of the last round

    def _tiles(self, has_tops: bool = True) -> Tiles:
        return Tiles(self.value_bytes, self.tokens, self.value_bytes == 1, has_tops)

    def _tiles_for(self, problem: Problem) -> Tiles:
        return self._tiles(has_tops=problem.w4a4 or problem.x_dtype != torch.bfloat16)

    @property
    def _stage_bytes(self) -> int:
        weights = self.features // STRIP * (_STRIP_CHUNK_BYTES + _STRIP_SCALE_BYTES)
        return self._tiles().padded_bytes() + weights + _BARRIER_BYTES

    @property
    def stages(self) -> int:
        # The inbox's barrier and the tables' alignment take up to one table more.
        room = BLOCK_SHARED_BYTES - _WEIGHT_TABLES_BYTES - _WEIGHT_TABLE_BYTES
        most = min(_MOST_PERSISTENT_STAGES, room // self._stage_bytes)
        # E4M3 chunks take turns in two sets of registers.
        return most - most % 2 if self.value_bytes == 1 else most

    def fits(self, k: int) -> bool:
        """Whether K can be split evenly, between tiles of scales."""
        return self.cluster_blocks == 1 or k % (2 * CHUNK * self.cluster_blocks) == 0

    def rounds(self, m: int, n: int) -> tuple[int, bool]:
        """How many whole tiles the busiest block takes, and whether a split one follows."""
        rounds, left_over = divmod(self.output_tiles(m, n), self.most_blocks)
        splits = self.cluster_blocks > 1 and 0 < left_over * self.cluster_blocks <= self.most_blocks
        return rounds + (left_over > 0 and not splits), splits

    def output_tiles(self, m: int, n: int) -> int:
        return ceil_div(m, self.tokens) * ceil_div(n, self.features)

    def scratch_bytes(self, problem: Problem) -> int:
        return self._tiles_for(problem).scratch_bytes(problem)

    def steps(self, problem: Problem) -> tuple[Step, ...]:
        tiles = self._tiles_for(problem)
        ring_bytes = round_up(self.stages * self._stage_bytes + _BARRIER_BYTES, _WEIGHT_TABLE_BYTES)
        shared_bytes = ring_bytes + _WEIGHT_TABLES_BYTES
        kernel = Kernel.of(
            "gemm_persistent",
            features=self.features,
            cluster_blocks=self.cluster_blocks,
            prefetch_chunks=0 if prefetches_weights(problem) else _PREFETCHED_CHUNKS,
            stages=self.stages,
            shared_bytes=shared_bytes,
            **tiles.macros(problem),
            **operand_macros(problem),
        )
        wanted_blocks = self.output_tiles(problem.m, problem.n) * self.cluster_blocks
        grid = min(wanted_blocks, self.most_blocks), 1, 1
        threads = WARPGROUP_THREADS + self.features // STRIP * WARP
        # Blocks of the two kernels never share an SM, so the first may take all its memory.
        staging = tiles.step(problem).spread_over(self.most_blocks)
        return staging, Step(kernel, grid, threads, shared_bytes, self.cluster_blocks)


Plan = ExactPlan | SlicedPlan | PersistentPlan
