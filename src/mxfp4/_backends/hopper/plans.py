"""The ways to run a product: each plan's kernels, grids and memory, as pure functions."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass

from mxfp4._backends.call import Call
from mxfp4._backends.gemm import Gemm
from mxfp4._backends.hopper.build import CTA_SHARED_BYTES, CudaKernel
from mxfp4._backends.hopper.launches import SM_SHARED_BYTES, spread_over
from mxfp4._backends.nvidia import exact, fusion
from mxfp4._backends.nvidia.launches import (
    CTA_RESERVED_BYTES,
    SM_REGISTERS,
    WARP,
    dense_epilogue_macros,
    operand_macros,
)
from mxfp4._backends.nvidia.operands import STAGED, Members, Schedule, gemm_operands
from mxfp4._backends.nvidia.staging import (
    FLAG_BYTES,
    FRAGMENT_BYTES,
    FRAGMENT_TOKENS,
    K_BLOCK,
    WARP_TILE,
    WARP_TILE_K_BLOCK_BYTES,
    Tiles,
)
from mxfp4._core.integers import ceil_div, round_up
from mxfp4._runtime.program import Launch, Program

WARPGROUP_THREADS = 128
WARPGROUP_FEATURES = 64
MOST_WARPGROUPS = 4  # in a CTA of gemm_split_k
PERSISTENT_FEATURES = 128

# These mirror the kernels' constants. The kernels assert that their shared memory fits ours.
_WARP_TILE_SCALE_BYTES = 128
_WEIGHT_TABLE_BYTES = 16
_WEIGHT_TABLES_BYTES = 256 * _WEIGHT_TABLE_BYTES
_K_BLOCK_SCALE_BYTES = 64
_BARRIER_BYTES = 8
_SUM_BYTES = 4

_RASTER_GROUP_TILES = 8
_MOST_PERSISTENT_STAGES = 8
_SHALLOW_STAGES = 4
MOST_WHOLE_TILE_TOKENS = 144  # consumer.cuh multiplies more in parts
FINE_GRAIN, _COARSE_GRAIN = 2, 4
_MOST_LATENCY_BOUND_TOKENS, _LARGEST_TILE_TOKENS = 112, 256
# In one long block of code, ptxas moves these tiles' work about until it spills.
_SPILLING_WITHOUT_BRANCHES = (208, 224)
_SERIALIZED_WITHOUT_BRANCHES = 192  # likewise, but only with stream-K
_MOST_SPLITS = 4
# More would make the activations queue behind the weights.
_PREFETCHED_K_BLOCKS = 2


def _has_long_runs(gemm: Gemm) -> bool:
    """Whether a dense kernel may promote less often: see consumer.cuh."""
    return gemm.x.format == "fp8" and not exact.has_exact_output(gemm)


@dataclass(frozen=True)
class ExactPlan(exact.ExactPlan):
    def program(self, gemm: Gemm) -> Program:
        return self.compiled_as(CudaKernel, gemm)


@dataclass(frozen=True)
class SplitKPlan:
    """gemm_split_k.cu. split_k.cuh draws how a tile is shared out."""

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

    @functools.cached_property
    def tiles(self) -> Tiles:
        return Tiles(self.value_bytes, max(self.tokens, FRAGMENT_TOKENS), self.per_token_scales)

    @functools.cached_property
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
        warp_buffer = max(fragments * FRAGMENT_BYTES, self.weight_depth * WARP_TILE_K_BLOCK_BYTES)
        warp_buffers = self.warps * round_up(warp_buffer, WARP_TILE_K_BLOCK_BYTES)
        received_fragments = round_up(fragments * self.features // WARP_TILE, self.cluster_blocks)
        receive_buffer = received_fragments * FRAGMENT_BYTES if self.cluster_blocks > 1 else 0
        # Scales come in pairs of k-blocks, so a split may keep one more at each end.
        scales = self.warps * (self.split_k_blocks(k) + 2) * _K_BLOCK_SCALE_BYTES
        barriers = (2 * self.cta_splits * self.stages + 1) * _BARRIER_BYTES
        return stages + warp_buffers + receive_buffer + _WEIGHT_TABLES_BYTES + scales + barriers

    @functools.lru_cache(maxsize=4096)  # noqa: B019  (plans are small values)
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

    def norm_bytes(self, gemm: Gemm) -> int:
        """The shared memory that shared_squares.cuh adds."""
        if not (self.fused and gemm.prologue.norm):
            return 0
        return _BARRIER_BYTES + self.tokens * ceil_div(gemm.k, K_BLOCK) * _SUM_BYTES

    def kernel_key(self, k: int) -> Hashable:
        return self

    @property
    def _prefetched_k_blocks(self) -> int:
        if self.fused:
            return _PREFETCHED_K_BLOCKS
        # The staging kernel's loads and stores would have to queue behind any more.
        return 0 if self.per_token_scales else 1

    def launch(
        self,
        name: str,
        gemm: Gemm,
        operands: Members,
        grid: tuple[int, int, int],
        summed_products: int,
        **macros: int | str,
    ) -> Launch:
        """Of a kernel that is built on split_k.cuh."""
        shared_bytes = self.shared_bytes(summed_products * round_up(gemm.k, K_BLOCK))
        shared_bytes += self.norm_bytes(gemm)
        kernel = CudaKernel.of(
            name,
            summed_products=summed_products,
            fused=self.fused,
            live_tokens=self.tokens,
            per_token_scales=self.per_token_scales,
            has_long_runs=self.per_token_scales and _has_long_runs(gemm),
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
            **macros,
        )
        return Launch(kernel, operands, grid, self.warps * WARP, shared_bytes, self.cluster_blocks)

    def program(self, gemm: Gemm, next_tile_tokens: int = 0) -> Program:
        token_tiles = ceil_div(gemm.m, self.tokens)
        groups = ceil_div(token_tiles, _RASTER_GROUP_TILES)
        group_ctas = ceil_div(token_tiles, groups) * self.cluster_blocks
        grid = group_ctas, ceil_div(gemm.n, self.features), groups
        launches, scratch = (
            ((), {}) if self.fused else self.tiles.program(CudaKernel, gemm, may_prefetch=True)
        )
        operands = launches[0].arguments if launches else gemm_operands(gemm)
        macros = dense_epilogue_macros(gemm, next_tile_tokens)
        launch = self.launch("gemm_split_k", gemm, operands, grid, 1, **macros)
        return Program((*launches, launch), scratch)


@dataclass(frozen=True)
class Ring:
    """A persistent kernel's shared memory: stage_ring.cuh's stages, other things, and tables."""

    tiles: Tiles
    features: int
    most_bytes: int
    other_bytes: int

    @property
    def _stage_bytes(self) -> int:
        weights = self.features // WARP_TILE * (WARP_TILE_K_BLOCK_BYTES + _WARP_TILE_SCALE_BYTES)
        return self.tiles.padded_bytes() + weights + _BARRIER_BYTES

    def _bytes_with(self, stages: int) -> int:
        before_tables = stages * self._stage_bytes + self.other_bytes
        return round_up(before_tables, _WEIGHT_TABLE_BYTES) + _WEIGHT_TABLES_BYTES

    @functools.cached_property
    def stages(self) -> int:
        counts = range(_MOST_PERSISTENT_STAGES, 0, -1)
        most = next(count for count in counts if self._bytes_with(count) <= self.most_bytes)
        if self.tiles.value_bytes == 2:
            return most
        # E4M3 k-blocks take turns in two sets of registers. Large tiles gain nothing from a deep
        # ring, and their loop is shorter with a shallow one.
        return most - most % 2 if self.tiles.tokens <= MOST_WHOLE_TILE_TOKENS else _SHALLOW_STAGES

    @property
    def shared_bytes(self) -> int:
        return self._bytes_with(self.stages)

    @property
    def threads(self) -> int:
        return WARPGROUP_THREADS + self.features // WARP_TILE * WARP

    def parked_bytes(self, gemm: Gemm, ctas: int) -> int:
        """Only rescaled weights can leave sums to repair."""
        rescales = self.tiles.cores(gemm) != "kBf16"
        return rescales * ctas * self.tiles.tokens * self.features * _SUM_BYTES


@dataclass(frozen=True)
class PersistentPlan:
    """gemm_persistent.cu."""

    value_bytes: int  # as in Tiles
    tokens: int
    features: int
    most_blocks: int  # one for each SM that a cluster can use
    cluster_blocks: int = 1  # CTAs that split K for a tile of the last round

    @functools.cached_property
    def tiles(self) -> Tiles:
        return Tiles(self.value_bytes, self.tokens, per_token_scales=self.value_bytes == 1)

    @functools.cached_property
    def _ring(self) -> Ring:
        return Ring(self.tiles, self.features, CTA_SHARED_BYTES, other_bytes=_BARRIER_BYTES)

    @property
    def stages(self) -> int:
        return self._ring.stages

    @property
    def _splits(self) -> bool:
        return self.cluster_blocks > 1

    def split_grain(self, k: int) -> int:
        """Splits of K start at multiples of this many k-blocks. If that is all, none does.

        A coarser grain leaves fewer branches in the main loop. Where that gains little, one kernel
        serves every size of cluster.
        """
        k_blocks = ceil_div(k, K_BLOCK)
        is_e4m3, is_short = self.value_bytes == 1, k_blocks <= _MOST_SPLITS * _COARSE_GRAIN
        if is_e4m3 and self.tokens in _SPILLING_WITHOUT_BRANCHES:
            return FINE_GRAIN
        is_largest = self.tokens == _LARGEST_TILE_TOKENS
        is_small = is_e4m3 and self.tokens <= _MOST_LATENCY_BOUND_TOKENS
        if not self._splits and (is_short or is_largest or is_small):
            return k_blocks
        if is_short or is_largest:
            return FINE_GRAIN
        return FINE_GRAIN if self.stages % _COARSE_GRAIN else _COARSE_GRAIN

    def kernel_key(self, k: int) -> Hashable:
        """Plans for one weight share their GEMM kernel if this is the same."""
        return self.tokens, self.split_grain(k)

    def fits(self, k: int) -> bool:
        """Whether each CTA of a cluster can have some of K."""
        return self.cluster_blocks <= ceil_div(k, self.split_grain(k) * K_BLOCK)

    def rounds(self, m: int, n: int) -> tuple[int, bool]:
        """How many whole tiles the busiest CTA takes, and whether a split one follows."""
        rounds, left_over = divmod(self.output_tiles(m, n), self.most_blocks)
        splits = self.cluster_blocks > 1 and 0 < left_over * self.cluster_blocks <= self.most_blocks
        return rounds + (left_over > 0 and not splits), splits

    def output_tiles(self, m: int, n: int) -> int:
        return ceil_div(m, self.tokens) * ceil_div(n, self.features)

    def _schedule(self, gemm: Gemm) -> Schedule:
        token_tiles, tiles = ceil_div(gemm.m, self.tokens), self.output_tiles(gemm.m, gemm.n)
        rounds, splits = self.rounds(gemm.m, gemm.n)
        whole_tiles = rounds * self.most_blocks if splits else tiles
        last_group = (token_tiles - 1) % _RASTER_GROUP_TILES + 1
        return Schedule(token_tiles, whole_tiles, ceil_div(1 << 31, last_group))

    def program(self, gemm: Gemm, next_tile_tokens: int = 0) -> Program:
        wanted_ctas = self.output_tiles(gemm.m, gemm.n) * self.cluster_blocks
        return self._program(gemm, next_tile_tokens, min(wanted_ctas, self.most_blocks))

    def _program(self, gemm: Gemm, next_tile_tokens: int, ctas: int, **macros: int) -> Program:
        threads, shared_bytes = self._ring.threads, self._ring.shared_bytes
        kernel = CudaKernel.of(
            "gemm_persistent",
            features=self.features,
            prefetch_k_blocks=_PREFETCHED_K_BLOCKS,
            stages=self.stages,
            split_grain=self.split_grain(gemm.k),
            shared_bytes=shared_bytes,
            cores=self.tiles.cores(gemm),
            tokens=self.tokens,
            has_long_runs=_has_long_runs(gemm),
            **operand_macros(gemm),
            **dense_epilogue_macros(gemm, next_tile_tokens),
            **macros,
        )
        grid, parked_bytes = (ctas, 1, 1), self._ring.parked_bytes(gemm, ctas)
        # Here a prefetch of the weights would hold the staging up by more than it saves.
        (staging,), scratch = self.tiles.program(
            CudaKernel, gemm, self._schedule(gemm), parked_bytes
        )
        # CTAs of the two kernels never share an SM, so the first may take all its memory.
        staging = spread_over(staging, self.most_blocks)
        launch = Launch(kernel, staging.arguments, grid, threads, shared_bytes, self.cluster_blocks)
        return Program((staging, launch), scratch)


@dataclass(frozen=True)
class StreamKPlan(PersistentPlan):
    """gemm_persistent.cu, with the K of its last tiles shared evenly among all the CTAs."""

    is_stream_k: bool = True  # which tells the two plans apart in a tuning file

    @property
    def _splits(self) -> bool:
        return True

    def split_grain(self, k: int) -> int:
        is_serialized = self.value_bytes == 1 and self.tokens == _SERIALIZED_WITHOUT_BRANCHES
        return FINE_GRAIN if is_serialized else super().split_grain(k)

    def kernel_key(self, k: int) -> Hashable:
        return self

    def fits(self, k: int) -> bool:
        return ceil_div(k, K_BLOCK) > _MOST_SPLITS * _COARSE_GRAIN

    def rounds(self, m: int, n: int) -> tuple[int, bool]:
        """The last full round is streamed too, so that at most two CTAs share a tile."""
        return max(0, self.output_tiles(m, n) // self.most_blocks - 1), True

    def program(self, gemm: Gemm, next_tile_tokens: int = 0) -> Program:
        ctas = self.most_blocks
        launches, scratch = self._program(gemm, next_tile_tokens, ctas, stream_ctas=ctas)
        warp_bytes = self.tokens * WARP_TILE * _SUM_BYTES + FLAG_BYTES
        handed_bytes = ctas * self.features // WARP_TILE * warp_bytes
        return Program(launches, {STAGED: scratch[STAGED] + handed_bytes})


TiledPlan = SplitKPlan | PersistentPlan
Plan = ExactPlan | TiledPlan


@dataclass(frozen=True)
class ChainPlan:
    """Two products, with no staging between them: the gate writes the second's tiles."""

    first: TiledPlan
    second: TiledPlan

    def program(self, call: Call) -> Program:
        gate_up, down = call.products
        tokens = self.second.tiles.tokens
        return fusion.chained(
            self.first.program(gate_up, tokens), self.second.program(down), tokens
        )
