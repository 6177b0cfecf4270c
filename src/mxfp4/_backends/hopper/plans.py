"""The ways to run a product: each plan's kernels, grids and memory, as pure functions."""

from dataclasses import dataclass

from mxfp4._backends.gemm import Gemm
from mxfp4._backends.hopper.build import CTA_SHARED_BYTES, CudaKernel
from mxfp4._backends.hopper.launches import (
    CTA_RESERVED_BYTES,
    SM_SHARED_BYTES,
    WARP,
    operand_macros,
    spread_over,
)
from mxfp4._backends.hopper.operands import gemm_operands
from mxfp4._backends.hopper.staging import (
    FRAGMENT_TOKENS,
    K_BLOCK,
    WARP_TILE,
    Tiles,
)
from mxfp4._core.integers import ceil_div, round_up
from mxfp4._runtime.program import Launch, Program

WARPGROUP_THREADS = 128
WARPGROUP_FEATURES = 64
MOST_WARPGROUPS = 4  # in a CTA of gemm_split_k
SM_REGISTERS = 65536

# These mirror the kernels' constants. The kernels assert that their shared memory fits ours.
_FRAGMENT_BYTES = 512
_WARP_TILE_K_BLOCK_BYTES = 1024
_WARP_TILE_SCALE_BYTES = 128
_WEIGHT_TABLE_BYTES = 16
_WEIGHT_TABLES_BYTES = 256 * _WEIGHT_TABLE_BYTES
_K_BLOCK_SCALE_BYTES = 64
_BARRIER_BYTES = 8

_RASTER_GROUP_TILES = 8
_MOST_PERSISTENT_STAGES = 8
# More would make the activations queue behind the weights.
_PREFETCHED_K_BLOCKS = 2


@dataclass(frozen=True)
class ExactPlan:
    """gemm_exact.cu: a CTA's warps share one tile of the output, and split K."""

    tokens: int
    warp_tiles: int
    k_warps: int

    def program(self, gemm: Gemm) -> Program:
        kernel = CudaKernel.of(
            "gemm_exact",
            tokens=self.tokens,
            warp_tiles=self.warp_tiles,
            k_warps=self.k_warps,
            **operand_macros(gemm),
        )
        tiles = ceil_div(gemm.m, self.tokens) * ceil_div(gemm.n, self.warp_tiles * WARP_TILE)
        operands = gemm_operands(gemm)
        return Program((Launch(kernel, operands, (tiles, 1, 1), self.k_warps * WARP),), {})


@dataclass(frozen=True)
class SplitKPlan:
    """gemm_split_k.cu, which draws how a tile is shared out."""

    value_bytes: int  # as in Tiles
    tokens: int  # a fused plan may have fewer than the 8 of the smallest tile
    features: int
    fused: bool  # whether the GEMM makes its own tiles, or follows a staging kernel
    cta_splits: int  # splits of K within a CTA
    cluster_blocks: int  # CTAs that share a tile, each with its own splits
    stages: int  # k-blocks in a round of the main loop, and tiles in a staged split's ring
    weight_depth: int  # k-blocks of weights that a warp has in flight
    registers: int
    per_token_scales: bool = False  # as in Tiles

    @property
    def tiles(self) -> Tiles:
        return Tiles(self.value_bytes, max(self.tokens, FRAGMENT_TOKENS), self.per_token_scales)

    @property
    def warps(self) -> int:
        return self.cta_splits * self.features // WARP_TILE

    @property
    def splits(self) -> int:
        return self.cta_splits * self.cluster_blocks

    def split_k_blocks(self, k: int) -> int:
        """The length of the longest split."""
        return ceil_div(k, K_BLOCK * self.splits)

    def shared_bytes(self, k: int) -> int:
        tiles = self.tiles
        fragments = tiles.tokens // FRAGMENT_TOKENS
        ring = self.stages * tiles.padded_bytes()
        stages = self.cta_splits * (
            tiles.padded_bytes(self.split_k_blocks(k)) if self.fused else ring
        )
        warp_buffer = max(fragments * _FRAGMENT_BYTES, self.weight_depth * _WARP_TILE_K_BLOCK_BYTES)
        warp_buffers = self.warps * round_up(warp_buffer, _WARP_TILE_K_BLOCK_BYTES)
        received_fragments = round_up(fragments * self.features // WARP_TILE, self.cluster_blocks)
        receive_buffer = received_fragments * _FRAGMENT_BYTES if self.cluster_blocks > 1 else 0
        # Scales come in pairs of k-blocks, so a split may keep one more at each end.
        scales = self.warps * (self.split_k_blocks(k) + 2) * _K_BLOCK_SCALE_BYTES
        barriers = (2 * self.cta_splits * self.stages + 1) * _BARRIER_BYTES
        return stages + warp_buffers + receive_buffer + _WEIGHT_TABLES_BYTES + scales + barriers

    def ctas_per_sm(self, k: int) -> int:
        by_registers = SM_REGISTERS // (self.warps * WARP * self.registers)
        return min(by_registers, SM_SHARED_BYTES // (self.shared_bytes(k) + CTA_RESERVED_BYTES))

    def fits(self, k: int) -> bool:
        """Whether the kernel can be built for this K."""
        # A ring of one stage cannot be refilled.
        refills = self.stages > 1 and self.stages % self.weight_depth == 0
        return (
            self.splits <= ceil_div(k, K_BLOCK)
            and (refills or self.split_k_blocks(k) <= self.stages)
            and self.shared_bytes(k) <= CTA_SHARED_BYTES
        )

    @property
    def _prefetched_k_blocks(self) -> int:
        if self.fused:
            return _PREFETCHED_K_BLOCKS
        # The staging kernel's loads and stores would have to queue behind any more.
        return 0 if self.per_token_scales else 1

    def program(self, gemm: Gemm) -> Program:
        shared_bytes = self.shared_bytes(gemm.k)
        kernel = CudaKernel.of(
            "gemm_split_k",
            fused=self.fused,
            live_tokens=self.tokens,
            per_token_scales=self.per_token_scales,
            features=self.features,
            cta_splits=self.cta_splits,
            cluster_blocks=self.cluster_blocks,
            stages=self.stages,
            weight_depth=self.weight_depth,
            prefetch_k_blocks=self._prefetched_k_blocks,
            max_registers=self.registers,
            shared_bytes=shared_bytes,
            cores=self.tiles.cores(gemm),
            tokens=self.tiles.tokens,
            **operand_macros(gemm),
        )
        token_tiles = ceil_div(gemm.m, self.tokens)
        groups = ceil_div(token_tiles, _RASTER_GROUP_TILES)
        group_ctas = ceil_div(token_tiles, groups) * self.cluster_blocks
        grid = group_ctas, ceil_div(gemm.n, self.features), groups
        launches, scratch = ((), {}) if self.fused else self.tiles.program(gemm)
        operands = launches[0].arguments if launches else gemm_operands(gemm)
        threads = self.warps * WARP
        launch = Launch(kernel, operands, grid, threads, shared_bytes, self.cluster_blocks)
        return Program((*launches, launch), scratch)


@dataclass(frozen=True)
class PersistentPlan:
    """gemm_persistent.cu."""

    value_bytes: int  # as in Tiles
    tokens: int
    features: int
    most_blocks: int  # one for each SM that a cluster can use
    cluster_blocks: int = 1  # CTAs that split K for a tile of the last round

    @property
    def tiles(self) -> Tiles:
        return Tiles(self.value_bytes, self.tokens, per_token_scales=self.value_bytes == 1)

    @property
    def _stage_bytes(self) -> int:
        weights = self.features // WARP_TILE * (_WARP_TILE_K_BLOCK_BYTES + _WARP_TILE_SCALE_BYTES)
        return self.tiles.padded_bytes() + weights + _BARRIER_BYTES

    @property
    def stages(self) -> int:
        # The receive buffer's barrier and the tables' alignment take up to one table more.
        room = CTA_SHARED_BYTES - _WEIGHT_TABLES_BYTES - _WEIGHT_TABLE_BYTES
        most = min(_MOST_PERSISTENT_STAGES, room // self._stage_bytes)
        # E4M3 k-blocks take turns in two sets of registers.
        return most - most % 2 if self.value_bytes == 1 else most

    def fits(self, k: int) -> bool:
        """Whether K can be split evenly, between tiles of scales."""
        return self.cluster_blocks == 1 or k % (2 * K_BLOCK * self.cluster_blocks) == 0

    def rounds(self, m: int, n: int) -> tuple[int, bool]:
        """How many whole tiles the busiest CTA takes, and whether a split one follows."""
        rounds, left_over = divmod(self.output_tiles(m, n), self.most_blocks)
        splits = self.cluster_blocks > 1 and 0 < left_over * self.cluster_blocks <= self.most_blocks
        return rounds + (left_over > 0 and not splits), splits

    def output_tiles(self, m: int, n: int) -> int:
        return ceil_div(m, self.tokens) * ceil_div(n, self.features)

    def program(self, gemm: Gemm) -> Program:
        cores = self.tiles.cores(gemm)
        ring_bytes = round_up(self.stages * self._stage_bytes + _BARRIER_BYTES, _WEIGHT_TABLE_BYTES)
        shared_bytes = ring_bytes + _WEIGHT_TABLES_BYTES
        kernel = CudaKernel.of(
            "gemm_persistent",
            features=self.features,
            cluster_blocks=self.cluster_blocks,
            prefetch_k_blocks=_PREFETCHED_K_BLOCKS,
            stages=self.stages,
            shared_bytes=shared_bytes,
            cores=cores,
            tokens=self.tokens,
            **operand_macros(gemm),
        )
        wanted_ctas = self.output_tiles(gemm.m, gemm.n) * self.cluster_blocks
        grid = min(wanted_ctas, self.most_blocks), 1, 1
        threads = WARPGROUP_THREADS + self.features // WARP_TILE * WARP
        # CTAs of the two kernels never share an SM, so the first may take all its memory.
        (staging,), scratch = self.tiles.program(gemm, finds_max_scales=cores != "kBf16")
        staging = spread_over(staging, self.most_blocks)
        launch = Launch(kernel, staging.arguments, grid, threads, shared_bytes, self.cluster_blocks)
        return Program((staging, launch), scratch)


Plan = ExactPlan | SplitKPlan | PersistentPlan
