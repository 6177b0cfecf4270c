"""The ways to run a product: each plan's kernels and grids, as pure functions."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from mxfp4._backends.gemm import Gemm
from mxfp4._backends.triton.build import TritonKernel
from mxfp4._backends.triton.chips import Chip
from mxfp4._core.format import BLOCK, FP8_CARRY, RULE_CARRIES, Rule
from mxfp4._core.integers import ceil_div
from mxfp4._core.memory import ALIGNMENT
from mxfp4._core.rotation import NORMALIZER
from mxfp4._runtime.program import Launch, Program

_QUANTIZE_TOKENS = 4
_QUANTIZE_BLOCKS = 8
_QUANTIZE_FP8_BLOCKS = 64
_ADDED_FEATURES = 256
_ROUNDED_FEATURES = 1024


class Rows(NamedTuple):
    """Activations in memory. Each place is a launch's argument."""

    dtype: torch.dtype
    buffer: str = "x"
    scales: int | str = "x_scales"
    row_vectors: int | str = "row_vectors"


def quantize_rows(
    chip: Chip,
    out: torch.dtype,
    m: int,
    k: int,
    rule: Rule,
    source: Rows,
    to: tuple[str, int | str],
    rotates: bool = False,
) -> Launch:
    """Writes codes and scales, or else dequantised values, to the buffers that `to` names."""
    kernel = TritonKernel.of(
        "quantize",
        chip,
        warps=2,
        x=source.dtype,
        out=out,
        scales=torch.uint8,
        NORMALIZER=normalizer(rotates),
        TOKENS=_QUANTIZE_TOKENS,
        TILE_BLOCKS=_QUANTIZE_BLOCKS,
    )
    programs = ceil_div(m, _QUANTIZE_TOKENS) * ceil_div(k, BLOCK * _QUANTIZE_BLOCKS)
    values = source.buffer, *to, m, source.row_vectors, k // BLOCK, RULE_CARRIES[rule]
    return kernel.launch((programs, 1), *values)


def _quantize_fp8(
    chip: Chip, out: torch.dtype, m: int, k: int, source: Rows, to: tuple[str, int | str]
) -> Launch:
    kernel = TritonKernel.of(
        "quantize_fp8",
        chip,
        4,
        x=source.dtype,
        out=out,
        scales=torch.uint8,
        TILE_BLOCKS=_QUANTIZE_FP8_BLOCKS,
    )
    return kernel.launch((m, 1), source.buffer, *to, m, source.row_vectors, k // BLOCK, FP8_CARRY)


def normalizer(rotates: bool) -> float:
    return NORMALIZER if rotates else 0.0


def sum_splits(
    chip: Chip,
    m: int,
    n: int,
    splits: int,
    source: tuple[str, torch.dtype],
    to: tuple[str, torch.dtype],
    bias_dtype: torch.dtype | None = None,
) -> Launch:
    """Adds up [splits, m, n]. With one split it only rounds, and a program takes more."""
    features = _ADDED_FEATURES if splits > 1 else _ROUNDED_FEATURES
    kernel = TritonKernel.of(
        "sum_splits",
        chip,
        warps=2,
        partials=source[1],
        bias=bias_dtype or torch.float32,
        out=to[1],
        N=n,
        SPLITS=splits,
        HAS_BIAS=bias_dtype is not None,
        FEATURES=features,
    )
    return kernel.launch((m * ceil_div(n, features), 1), source[0], "bias", to[0], m)


def uses_fp4_units(gemm: Gemm, chip: Chip) -> bool:
    return chip.has_fp4_units and gemm.x.format != "unquantized"


def staged_dtype(gemm: Gemm, chip: Chip) -> torch.dtype:
    """What a separate quantiser writes: codes, or values that then need no dequantising."""
    return torch.uint8 if uses_fp4_units(gemm, chip) else torch.bfloat16


def codes_dtype(gemm: Gemm, chip: Chip) -> torch.dtype:
    return torch.uint8 if uses_fp4_units(gemm, chip) else torch.uint32


def main_loop_constants(gemm: Gemm, chip: Chip) -> dict[str, Any]:
    """Those that choose its instructions. kernels/main_loop.py explains each."""
    return {
        "FP4_UNITS": uses_fp4_units(gemm, chip),
        "FP8_CODES": uses_fp4_units(gemm, chip) and gemm.x.format == "fp8",
        "MIXED": chip.has_mixed_product,
        "FP4_CONVERT": chip.has_fp4_units,
        "AMD": not chip.capability,
    }


def stage(gemm: Gemm, chip: Chip, m: int, source: Rows, name: str) -> tuple[Program, Rows]:
    """Quantises `m` rows of the product's activations into scratch memory of this name."""
    k, rule, dtype = gemm.k, gemm.x.rule, staged_dtype(gemm, chip)
    row_bytes = k // 2 if dtype == torch.uint8 and rule else k * dtype.itemsize
    scratch = {name: m * row_bytes}
    to: tuple[str, int | str] = name, 0
    if dtype == torch.uint8:
        scratch[f"{name}_scales"], to = m * k // BLOCK, (name, f"{name}_scales")
    if rule:
        launch = quantize_rows(chip, dtype, m, k, rule, source, to)
    else:
        launch = _quantize_fp8(chip, dtype, m, k, source, to)
    return Program((launch,), scratch), Rows(dtype, *to, row_bytes // ALIGNMENT)


@dataclass(frozen=True)
class Plan:
    staged: bool  # whether a launch of its own quantises the activations
    tokens: int
    features: int
    tile_k: int  # values of K in a k-tile, which is one iteration of the main loop
    splits: int  # of K
    warps: int
    stages: int  # k-tiles whose loads are in flight

    def split_k_tiles(self, k: int) -> int:
        return ceil_div(k, self.tile_k * self.splits)

    def tiles(self, m: int, n: int) -> int:
        return ceil_div(m, self.tokens) * ceil_div(n, self.features)

    def program(self, gemm: Gemm, chip: Chip) -> Program:
        m, n, k, rule = gemm.m, gemm.n, gemm.k, gemm.x.rule
        codes = codes_dtype(gemm, chip)
        bias = gemm.epilogue.bias_dtype or torch.float32
        has_bias = gemm.epilogue.bias_dtype is not None
        launches, scratch = [], {}
        staging, x = Program((), {}), Rows(gemm.x.dtype if gemm.x.is_float else codes)
        if self.staged:
            staging, x = stage(gemm, chip, m, x, "staged")
        kernel = TritonKernel.of(
            "gemm",
            chip,
            self.warps,
            self.stages,
            x=x.dtype,
            x_scales=torch.uint8,
            w_codes=codes,
            w_scales=torch.uint8,
            bias=bias,
            out=gemm.epilogue.out_dtype if self.splits == 1 else torch.float32,
            N=n,
            BLOCKS=k // BLOCK,
            SHUFFLED=gemm.weight.is_shuffled,
            QUANTIZE=gemm.x.rule is not None and not self.staged,
            **main_loop_constants(gemm, chip),
            HAS_BIAS=has_bias and self.splits == 1,
            TOKENS=self.tokens,
            FEATURES=self.features,
            TILE_BLOCKS=self.tile_k // BLOCK,
            SPLIT_K_TILES=self.split_k_tiles(k),
        )
        sums = "out" if self.splits == 1 else "partial_sums"
        values = x.buffer, x.scales, "codes", "scales", "bias", sums, m, x.row_vectors
        grid = self.tiles(m, n), self.splits
        launches.append(kernel.launch(grid, *values, RULE_CARRIES[rule] if rule else 0))
        if self.splits > 1:
            scratch[sums] = self.splits * m * n * torch.float32.itemsize
            ends = (sums, torch.float32), ("out", gemm.epilogue.out_dtype)
            launches.append(sum_splits(chip, m, n, self.splits, *ends, gemm.epilogue.bias_dtype))
        return staging.then(Program(tuple(launches), scratch))
