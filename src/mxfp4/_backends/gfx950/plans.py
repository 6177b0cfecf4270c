"""The ways to run a product: each plan's kernels, grids and memory, as pure functions."""

import math
from dataclasses import asdict, dataclass
from typing import NamedTuple

import torch

from mxfp4._backends.base import Problem
from mxfp4._backends.gfx950.build import Kernel
from mxfp4._backends.gfx950.chip import LANES, PANEL, PIECE, STEP
from mxfp4._backends.shared import input_type, output_macros
from mxfp4._core.integers import ceil_div
from mxfp4._core.layouts import SHUFFLED

_QUANTIZE_THREADS = 256
_QUAD = 4
_QUAD_BYTES = 16


class Step(NamedTuple):
    """One launch."""

    kernel: Kernel
    workgroups: int
    threads: int


class Scratch(NamedTuple):
    """The memory between a plan's two launches."""

    nbytes: int = 0
    scales_offset: int = 0  # if it holds quantised activations


def _output_macros(problem: Problem) -> dict[str, int | str]:
    return output_macros(problem) | {"shape_n": problem.n}


def quantize_step(dtype: torch.dtype | None, rows: int, k: int, shuffled: bool) -> Step:
    """quantize.hip. A `dtype` of None stands for plain MXFP4."""
    kernel = Kernel.of(
        "quantize", input=input_type(dtype), shuffled=int(shuffled), threads=_QUANTIZE_THREADS
    )
    return Step(kernel, ceil_div(rows, PANEL) * ceil_div(k, STEP), _QUANTIZE_THREADS)


@dataclass(frozen=True)
class FusedPlan:
    """gemm_fused.hip, which draws how a tile is shared out."""

    tokens: int
    waves: int
    panel_waves: int
    k_waves: int
    wave_steps: int
    splits: int = 1
    band_tiles: int = 1

    @property
    def features(self) -> int:
        return self.panel_waves * PANEL

    @property
    def round_steps(self) -> int:
        return self.k_waves * self.wave_steps

    @property
    def lane_pieces(self) -> int:
        """The pieces of x that a lane quantises in a round."""
        return ceil_div(self.tokens * self.round_steps * STEP // PIECE, self.waves * LANES)

    def rounds(self, k: int) -> int:
        return ceil_div(k, STEP * self.splits * self.round_steps)

    def workgroups(self, m: int, n: int) -> int:
        return ceil_div(m, self.tokens) * ceil_div(n, self.features) * self.splits

    def scratch(self, problem: Problem) -> Scratch:
        quads = problem.m * ceil_div(problem.n, _QUAD)
        return Scratch(self.splits * quads * _QUAD_BYTES if self.splits > 1 else 0)

    def steps(self, problem: Problem) -> tuple[Step, ...]:
        m, n, output = problem.m, problem.n, _output_macros(problem)
        x_type = input_type(problem.x_dtype)
        kernel = Kernel.of("gemm_fused", input=x_type, shape_k=problem.k, **output, **asdict(self))
        gemm = Step(kernel, self.workgroups(m, n), self.waves * LANES)
        if self.splits == 1:
            return (gemm,)
        # There is little to add, so workgroups of one wave spread it over the most compute units.
        kernel = Kernel.of("sum_splits", splits=self.splits, threads=LANES, **output)
        return gemm, Step(kernel, ceil_div(m * ceil_div(n, _QUAD), LANES), LANES)


@dataclass(frozen=True)
class TiledPlan:
    """quantize.hip, then gemm_tiled.hip, which draws how a tile is shared out."""

    token_waves: int
    feature_waves: int
    wave_token_panels: int
    wave_feature_panels: int
    band_tiles: int = 1

    @property
    def tokens(self) -> int:
        return self.token_waves * self.wave_token_panels * PANEL

    @property
    def features(self) -> int:
        return self.feature_waves * self.wave_feature_panels * PANEL

    def workgroups(self, m: int, n: int) -> int:
        return ceil_div(m, self.tokens) * ceil_div(n, self.features)

    def scratch(self, problem: Problem) -> Scratch:
        codes, scales = map(math.prod, SHUFFLED.shapes(problem.m, problem.k))
        return Scratch(codes + scales, scales_offset=codes)

    def steps(self, problem: Problem) -> tuple[Step, ...]:
        m, n, k = problem.m, problem.n, problem.k
        kernel = Kernel.of("gemm_tiled", shape_k=k, **_output_macros(problem), **asdict(self))
        gemm = Step(kernel, self.workgroups(m, n), self.token_waves * self.feature_waves * LANES)
        return quantize_step(problem.x_dtype, m, k, shuffled=True), gemm


Plan = FusedPlan | TiledPlan
