"""A CTA's share of a product, as tile/shape.cuh draws it, and what that takes of an SM."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from mxfp4._backends.gemm import Gemm
from mxfp4._backends.mma import rows
from mxfp4._backends.mma.chips import Chip
from mxfp4._backends.nvidia.launches import CTA_RESERVED_BYTES, WARP, Macros
from mxfp4._backends.nvidia.operands import Members
from mxfp4._backends.nvidia.staging import (
    FRAGMENT_BYTES,
    FRAGMENT_TOKENS,
    K_BLOCK,
    TOKEN_SCALE_BYTES,
    WARP_TILE,
    WARP_TILE_K_BLOCK_BYTES,
)
from mxfp4._core.integers import ceil_div, round_up
from mxfp4._runtime.program import Launch

LEAST_TILE_TOKENS = 4  # of a dense product
_SCALE_TILE_BYTES = 256
_BANKS_BYTES = 128
_SUM_BYTES = 4
_TABLES_BYTES = 4096  # of the rescale
_NARROW_WARPS = 8  # in an SM. More would leave the narrow cores' kernels too few registers
_NARROW_STAGES = 4, 3


@dataclass(frozen=True)
class Tiling:
    tokens: int
    warp_tiles: int  # of each warp
    team_warps: int
    teams: int
    stages: int
    ctas_per_sm: int  # at most, which caps the registers
    bits: int = 16  # of an activation, on the tensor cores

    @property
    def features(self) -> int:
        return self.team_warps * self.warp_tiles * WARP_TILE

    @property
    def warps(self) -> int:
        return self.teams * self.team_warps

    @property
    def warp_fragments(self) -> int:
        return self.warp_tiles * ceil_div(self.tokens, FRAGMENT_TOKENS)

    @property
    def tokens_bytes(self) -> int:
        """In one stage."""
        scales = TOKEN_SCALE_BYTES if self.bits < 16 else 0
        return round_up(self.tokens * (K_BLOCK * self.bits // 8 + scales), _BANKS_BYTES)

    @property
    def weights_bytes(self) -> int:
        """In one stage."""
        scales = ceil_div(self.warp_tiles, 2) * _SCALE_TILE_BYTES
        return self.team_warps * (self.warp_tiles * WARP_TILE_K_BLOCK_BYTES + scales)

    def is_block_scaled(self, chip: Chip) -> bool:
        return self.bits < 16 and chip.kernels.has_block_scales

    def shared_bytes(self, chip: Chip) -> int:
        """As tile/stage.cuh draws them, or else for the teams' sums."""
        rings = self.stages * self.tokens_bytes + (self.stages - 1) * self.weights_bytes
        tables = _TABLES_BYTES if self.bits == 8 and not self.is_block_scaled(chip) else 0
        sums = self.warps * self.warp_fragments * FRAGMENT_BYTES if self.teams > 1 else 0
        return max(self.teams * rings + tables, sums)

    def norm_bytes(self, gemm: Gemm) -> int:
        """What tile/late_rows.cuh adds, if x is not staged."""
        return bool(gemm.prologue.norm) * self.warps * self.tokens * _SUM_BYTES

    def fits(self, chip: Chip) -> bool:
        return self.shared_bytes(chip) <= chip.kernels.most_shared_bytes

    def resident(self, chip: Chip) -> int:
        """The CTAs that an SM holds at once."""
        room = chip.sm_shared_bytes // (self.shared_bytes(chip) + CTA_RESERVED_BYTES)
        return min(self.ctas_per_sm, room)

    def narrowed(self, bits: int, chip: Chip) -> "Tiling":
        """The same tile on narrower cores. Their k-blocks pass sooner, so it wants more stages."""
        shallow = replace(self, stages=2, ctas_per_sm=_NARROW_WARPS // self.warps, bits=bits)
        wanted = max(1, shallow.resident(chip))
        deeper = (replace(shallow, stages=stages) for stages in _NARROW_STAGES)
        return next((tiling for tiling in deeper if tiling.resident(chip) >= wanted), shallow)

    def launch(
        self,
        chip: Chip,
        name: str,
        gemm: Gemm,
        arguments: Members,
        grid: tuple[int, int, int],
        macros: Macros,
    ) -> Launch:
        shared_bytes = self.shared_bytes(chip) + (
            0 if macros["is_staged"] else self.norm_bytes(gemm)
        )
        kernel = chip.kernels.of(
            name,
            tokens=self.tokens,
            warp_tiles=self.warp_tiles,
            team_warps=self.team_warps,
            teams=self.teams,
            stages=self.stages,
            ctas_per_sm=self.resident(chip),
            shared_bytes=shared_bytes,
            bits=self.bits,
            cores=rows.tiles(self.bits).cores(gemm),
            is_block_scaled=self.is_block_scaled(chip),
            **macros,
        )
        return Launch(kernel, arguments, grid, self.warps * WARP, shared_bytes)


class Schedule(NamedTuple):
    """How CTAs share out the tiles, as gemm_tiles.cu's TiledOperands has it."""

    token_tiles: int
    whole_tiles: int
    shared_tiles: int
    span: int
    share: int

    @property
    def sharing_ctas(self) -> int:
        return ceil_div(self.shared_tiles * self.span, self.share)
