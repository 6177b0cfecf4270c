"""The ways to run a product: each plan's kernels, grids and memory, as pure functions."""

import math
from dataclasses import asdict, dataclass

import torch

from mxfp4._backends.gemm import FP4, Gemm
from mxfp4._backends.gfx950.build import HipKernel
from mxfp4._backends.gfx950.chip import LANES, PANEL, PIECE, STEP
from mxfp4._backends.gfx950.operands import Value, operands
from mxfp4._backends.gpu import TYPE_NAMES, epilogue_macros
from mxfp4._core.format import BLOCK, RULE_CARRIES, Rule
from mxfp4._core.integers import ceil_div
from mxfp4._core.layouts import SHUFFLED
from mxfp4._runtime.program import Arguments, Launch, Program

_QUANTIZE_THREADS = 256
_QUAD = 4
_QUAD_BYTES = 16


# Scratch buffers.
_QUANTIZED_X = "quantized_codes", "quantized_scales"
_SHUFFLED_WEIGHT = "shuffled_codes", "shuffled_scales"


def _output_macros(gemm: Gemm) -> dict[str, int | str]:
    return epilogue_macros(gemm) | {"shape_n": gemm.n}


def _launch(kernel: HipKernel, arguments: Arguments, workgroups: int, threads: int) -> Launch:
    return Launch(kernel, arguments, (workgroups, 1, 1), threads)


def _quantize(
    dtype: torch.dtype, rows: int, k: int, shuffled: bool, arguments: Arguments
) -> Launch:
    """quantize.hip, which only rearranges what is MXFP4 already."""
    kernel = HipKernel.of(
        "quantize", input=TYPE_NAMES[dtype], shuffled=shuffled, threads=_QUANTIZE_THREADS
    )
    return _launch(kernel, arguments, ceil_div(rows, PANEL) * ceil_div(k, STEP), _QUANTIZE_THREADS)


def quantize_program(dtype: torch.dtype, rows: int, k: int, rule: Rule) -> Program:
    x = "x", 0, "row_bytes", rows, k // BLOCK, RULE_CARRIES[rule]
    return Program((_quantize(dtype, rows, k, False, operands(x, ("codes", "scales"))),), {})


def _shuffled_buffers(names: tuple[str, str], rows: int, k: int) -> dict[str, int]:
    return dict(zip(names, map(math.prod, SHUFFLED.shapes(rows, k)), strict=True))


def _shuffle(gemm: Gemm) -> Program:
    """Brings a plain weight into the shuffled layout, anew for each call."""
    if gemm.weight.is_shuffled:
        return Program((), {})
    n, k = gemm.n, gemm.k
    arguments = operands(("codes", "scales", k // 2, n, k // BLOCK, 0), _SHUFFLED_WEIGHT)
    launch = _quantize(FP4, n, k, True, arguments)
    return Program((launch,), _shuffled_buffers(_SHUFFLED_WEIGHT, n, k))


def _operands(
    gemm: Gemm, quantized_x: tuple[Value, Value] = (0, 0), partial_sums: Value = 0
) -> Arguments:
    carry = RULE_CARRIES[gemm.x.rule] if gemm.x.rule else 0
    x = "x", "x_scales", "row_bytes", gemm.m, gemm.k // BLOCK, carry
    weight = ("codes", "scales") if gemm.weight.is_shuffled else _SHUFFLED_WEIGHT
    return operands(x, quantized_x, weight, ("out", "bias"), partial_sums)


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

    def program(self, gemm: Gemm) -> Program:
        m, n, output = gemm.m, gemm.n, _output_macros(gemm)
        x_type, quads = TYPE_NAMES[gemm.x.dtype], m * ceil_div(n, _QUAD)
        arguments = _operands(gemm, partial_sums="partial_sums" if self.splits > 1 else 0)
        kernel = HipKernel.of("gemm_fused", input=x_type, shape_k=gemm.k, **output, **asdict(self))
        multiply = _launch(kernel, arguments, self.workgroups(m, n), self.waves * LANES)
        if self.splits == 1:
            return _shuffle(gemm).then(Program((multiply,), {}))
        # There is little to add, so workgroups of one wave spread it over the most compute units.
        kernel = HipKernel.of("sum_splits", splits=self.splits, threads=LANES, **output)
        add = _launch(kernel, arguments, ceil_div(quads, LANES), LANES)
        scratch = {"partial_sums": self.splits * quads * _QUAD_BYTES}
        return _shuffle(gemm).then(Program((multiply, add), scratch))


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

    def program(self, gemm: Gemm) -> Program:
        m, n, k, arguments = gemm.m, gemm.n, gemm.k, _operands(gemm, _QUANTIZED_X)
        kernel = HipKernel.of("gemm_tiled", shape_k=k, **_output_macros(gemm), **asdict(self))
        threads = self.token_waves * self.feature_waves * LANES
        launches = (
            _quantize(gemm.x.dtype, m, k, True, arguments),
            _launch(kernel, arguments, self.workgroups(m, n), threads),
        )
        return _shuffle(gemm).then(Program(launches, _shuffled_buffers(_QUANTIZED_X, m, k)))


Plan = FusedPlan | TiledPlan
