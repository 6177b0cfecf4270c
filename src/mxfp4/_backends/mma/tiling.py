"""A CTA's share of a product, as tile/shape.cuh draws it, and what that takes of an SM."""

from dataclasses import dataclass
from typing import NamedTuple

from mxfp4._backends.gemm import Gemm
from mxfp4._backends.mma.chips import Chip
from mxfp4._backends.nvidia.launches import CTA_RESERVED_BYTES, WARP, Macros
from mxfp4._backends.nvidia.operands import Members
from mxfp4._backends.nvidia.staging import (
    FRAGMENT_BYTES,
    FRAGMENT_TOKENS,
    WARP_TILE,
    WARP_TILE_K_BLOCK_BYTES,
    Tiles,
)
from mxfp4._core.integers import ceil_div
from mxfp4._runtime.program import Launch

_SCALE_TILE_BYTES = 256
# Activations are staged as rows, which are tiles of one token.
ROWS = Tiles(value_bytes=2, tokens=1, per_token_scales=False)


def needs_staging(gemm: Gemm) -> bool:
    return gemm.x.format != "unquantized" or gemm.prologue.rotation is not None


@dataclass(frozen=True)
class Tiling:
    tokens: int
    warp_tiles: int  # of each warp
    team_warps: int
    teams: int
    stages: int
    ctas_per_sm: int  # at most, which caps the registers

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
    def stage_bytes(self) -> int:
        scales = ceil_div(self.warp_tiles, 2) * _SCALE_TILE_BYTES
        weights = self.warp_tiles * WARP_TILE_K_BLOCK_BYTES + scales
        return self.tokens * ROWS.bytes + self.team_warps * weights

    @property
    def shared_bytes(self) -> int:
        sums = self.warps * self.warp_fragments * FRAGMENT_BYTES if self.teams > 1 else 0
        return max(self.teams * self.stages * self.stage_bytes, sums)

    def fits(self, chip: Chip) -> bool:
        return self.shared_bytes <= chip.kernels.most_shared_bytes

    def resident(self, chip: Chip) -> int:
        """The CTAs that an SM holds at once."""
        return min(
            self.ctas_per_sm, chip.sm_shared_bytes // (self.shared_bytes + CTA_RESERVED_BYTES)
        )

    def launch(
        self,
        chip: Chip,
        name: str,
        gemm: Gemm,
        arguments: Members,
        grid: tuple[int, int, int],
        macros: Macros,
    ) -> Launch:
        kernel = chip.kernels.of(
            name,
            tokens=self.tokens,
            warp_tiles=self.warp_tiles,
            team_warps=self.team_warps,
            teams=self.teams,
            stages=self.stages,
            ctas_per_sm=self.resident(chip),
            shared_bytes=self.shared_bytes,
            cores=ROWS.cores(gemm),
            **macros,
        )
        return Launch(kernel, arguments, grid, self.warps * WARP, self.shared_bytes)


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
