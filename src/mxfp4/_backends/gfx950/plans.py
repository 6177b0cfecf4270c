"""The ways to run a product: each plan's kernels, grids and memory, as pure functions."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import torch

from mxfp4._backends.enumerators import TYPE_NAMES, epilogue_macros
from mxfp4._backends.gemm import FP4, Gemm
from mxfp4._backends.gfx950.build import HipKernel
from mxfp4._backends.gfx950.chip import K_TILE, LANES, PAIR_ROWS, VECTOR_VALUES
from mxfp4._core.format import BLOCK, RULE_CARRIES, Rule
from mxfp4._core.integers import ceil_div
from mxfp4._core.layouts import SHUFFLED
from mxfp4._runtime.program import Launch, Program

_QUANTIZE_THREADS = 256
_LANE_FEATURES = 4
_FLOAT4_BYTES = 16

Members = dict[str, Any]  # of a struct in operands.hpp

_GIVEN = {"codes": "codes", "scales": "scales"}
# Scratch buffers.
_QUANTIZED_X = {"codes": "quantized_codes", "scales": "quantized_scales"}
_SHUFFLED_WEIGHT = {"codes": "shuffled_codes", "scales": "shuffled_scales"}


def _activations(rows: int, k: int, rule: Rule | None) -> Members:
    return {
        "values": "x",
        "scales": "x_scales",
        "row_bytes": "row_bytes",
        "tokens": rows,
        "blocks": k // BLOCK,
        "rule_carry": RULE_CARRIES[rule] if rule else 0,
    }


def _conversion(x: Members, result: Members) -> Members:
    unused = dict.fromkeys(("weight", "out", "bias", "partial_sums"))
    return {"x": x, "quantized_x": result, **unused}


def _output_macros(gemm: Gemm) -> dict[str, int | str]:
    return epilogue_macros(gemm) | {"shape_n": gemm.n}


def _launch(kernel: HipKernel, arguments: Members, workgroups: int, threads: int) -> Launch:
    return Launch(kernel, arguments, (workgroups, 1, 1), threads)


def _quantize(dtype: torch.dtype, rows: int, k: int, shuffled: bool, arguments: Members) -> Launch:
    """quantize.hip, which only rearranges what is MXFP4 already."""
    kernel = HipKernel.of(
        "quantize", input=TYPE_NAMES[dtype], shuffled=shuffled, threads=_QUANTIZE_THREADS
    )
    return _launch(
        kernel, arguments, ceil_div(rows, PAIR_ROWS) * ceil_div(k, K_TILE), _QUANTIZE_THREADS
    )


def quantize_program(dtype: torch.dtype, rows: int, k: int, rule: Rule) -> Program:
    arguments = _conversion(_activations(rows, k, rule), _GIVEN)
    return Program((_quantize(dtype, rows, k, False, arguments),), {})


def _shuffled_buffers(names: Members, rows: int, k: int) -> dict[str, int]:
    return dict(zip(names.values(), map(math.prod, SHUFFLED.shapes(rows, k)), strict=True))


def _shuffle(gemm: Gemm) -> Program:
    """Brings a plain weight into the shuffled layout, anew for each call."""
    if gemm.weight.is_shuffled:
        return Program((), {})
    n, k = gemm.n, gemm.k
    plain = _activations(n, k, None) | {"values": "codes", "scales": "scales", "row_bytes": k // 2}
    launch = _quantize(FP4, n, k, True, _conversion(plain, _SHUFFLED_WEIGHT))
    return Program((launch,), _shuffled_buffers(_SHUFFLED_WEIGHT, n, k))


def _operands(
    gemm: Gemm, quantized_x: Members | None = None, partial_sums: str | None = None
) -> Members:
    return {
        "x": _activations(gemm.m, gemm.k, gemm.x.rule),
        "quantized_x": quantized_x,
        "weight": _GIVEN if gemm.weight.is_shuffled else _SHUFFLED_WEIGHT,
        "out": "out",
        "bias": "bias",
        "partial_sums": partial_sums,
    }


@dataclass(frozen=True)
class FusedPlan:
    """gemm_fused.hip, which draws how a tile is shared out."""

    tokens: int
    waves: int
    feature_waves: int
    k_waves: int
    wave_k_tiles: int
    splits: int = 1
    raster_group: int = 1

    @property
    def features(self) -> int:
        return self.feature_waves * PAIR_ROWS

    @property
    def round_k_tiles(self) -> int:
        return self.k_waves * self.wave_k_tiles

    @property
    def lane_vectors(self) -> int:
        """The vectors of x that a lane quantises in a round."""
        return ceil_div(
            self.tokens * self.round_k_tiles * K_TILE // VECTOR_VALUES, self.waves * LANES
        )

    def rounds(self, k: int) -> int:
        return ceil_div(k, K_TILE * self.splits * self.round_k_tiles)

    def workgroups(self, m: int, n: int) -> int:
        return ceil_div(m, self.tokens) * ceil_div(n, self.features) * self.splits

    def program(self, gemm: Gemm) -> Program:
        m, n, output = gemm.m, gemm.n, _output_macros(gemm)
        x_type, float4s = TYPE_NAMES[gemm.x.dtype], m * ceil_div(n, _LANE_FEATURES)
        arguments = _operands(gemm, partial_sums="partial_sums" if self.splits > 1 else None)
        kernel = HipKernel.of("gemm_fused", input=x_type, shape_k=gemm.k, **output, **asdict(self))
        multiply = _launch(kernel, arguments, self.workgroups(m, n), self.waves * LANES)
        if self.splits == 1:
            return _shuffle(gemm).then(Program((multiply,), {}))
        # There is little to add, so workgroups of one wave spread it over the most compute units.
        kernel = HipKernel.of("sum_splits", splits=self.splits, threads=LANES, **output)
        add = _launch(kernel, arguments, ceil_div(float4s, LANES), LANES)
        scratch = {"partial_sums": self.splits * float4s * _FLOAT4_BYTES}
        return _shuffle(gemm).then(Program((multiply, add), scratch))


@dataclass(frozen=True)
class TiledPlan:
    """quantize.hip, then gemm_tiled.hip, which draws how a tile is shared out."""

    token_waves: int
    feature_waves: int
    wave_token_pairs: int
    wave_feature_pairs: int
    raster_group: int = 1

    @property
    def tokens(self) -> int:
        return self.token_waves * self.wave_token_pairs * PAIR_ROWS

    @property
    def features(self) -> int:
        return self.feature_waves * self.wave_feature_pairs * PAIR_ROWS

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
