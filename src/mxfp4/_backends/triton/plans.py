"""The ways to run a product: each plan's kernels and grids, as pure functions."""

from dataclasses import dataclass

import torch

from mxfp4._backends.gemm import Gemm
from mxfp4._backends.triton.build import TritonKernel
from mxfp4._backends.triton.chips import Chip
from mxfp4._core.format import BLOCK, RULE_CARRIES, Rule
from mxfp4._core.integers import ceil_div
from mxfp4._core.memory import ALIGNMENT
from mxfp4._runtime.program import Launch, Program

_QUANTIZE_TOKENS = 4
_QUANTIZE_BLOCKS = 8
_ADDED_FEATURES = 256


def _quantize(
    chip: Chip,
    x: torch.dtype,
    out: torch.dtype,
    m: int,
    k: int,
    rule: Rule,
    to: tuple[str, int | str],
) -> Launch:
    """Writes codes and scales, or else dequantised values, to the buffers that `to` names."""
    kernel = TritonKernel.of(
        "quantize",
        chip,
        warps=2,
        x=x,
        out=out,
        scales=torch.uint8,
        TOKENS=_QUANTIZE_TOKENS,
        TILE_BLOCKS=_QUANTIZE_BLOCKS,
    )
    programs = ceil_div(m, _QUANTIZE_TOKENS) * ceil_div(k, BLOCK * _QUANTIZE_BLOCKS)
    return kernel.launch((programs, 1), "x", *to, m, "row_vectors", k // BLOCK, RULE_CARRIES[rule])


def quantize_program(dtype: torch.dtype, rows: int, k: int, rule: Rule, chip: Chip) -> Program:
    return Program((_quantize(chip, dtype, torch.uint8, rows, k, rule, ("codes", "scales")),), {})


def uses_fp4_units(gemm: Gemm, chip: Chip) -> bool:
    return chip.has_fp4_units and gemm.x.format == "mxfp4"


def staged_dtype(gemm: Gemm, chip: Chip) -> torch.dtype:
    """What a separate quantiser writes: codes, or values that then need no widening."""
    return torch.uint8 if uses_fp4_units(gemm, chip) else torch.bfloat16


@dataclass(frozen=True)
class Plan:
    staged: bool  # whether a launch of its own quantises the activations
    tokens: int
    features: int
    depth: int  # values of K in a step of the loop
    slices: int
    warps: int
    stages: int  # steps whose loads are in flight

    def slice_steps(self, k: int) -> int:
        return ceil_div(k, self.depth * self.slices)

    def tiles(self, m: int, n: int) -> int:
        return ceil_div(m, self.tokens) * ceil_div(n, self.features)

    def program(self, gemm: Gemm, chip: Chip) -> Program:
        m, n, k, rule = gemm.m, gemm.n, gemm.k, gemm.x.rule
        codes = torch.uint8 if uses_fp4_units(gemm, chip) else torch.uint32
        bias = gemm.epilogue.bias_dtype or torch.float32
        has_bias = gemm.epilogue.bias_dtype is not None
        launches, scratch = [], {}
        x = gemm.x.dtype if gemm.x.is_float else codes
        x_buffers: tuple[str, int | str] = "x", "x_scales"
        row_vectors: int | str = "row_vectors"
        if self.staged:
            assert rule
            x = staged_dtype(gemm, chip)
            row_bytes = k // 2 if x == torch.uint8 else k * x.itemsize
            scratch["staged"], row_vectors = m * row_bytes, row_bytes // ALIGNMENT
            x_buffers = "staged", 0
            if x == torch.uint8:
                scratch["staged_scales"], x_buffers = m * k // BLOCK, ("staged", "staged_scales")
            launches.append(_quantize(chip, gemm.x.dtype, x, m, k, rule, x_buffers))
        kernel = TritonKernel.of(
            "gemm",
            chip,
            self.warps,
            self.stages,
            x=x,
            x_scales=torch.uint8,
            w_codes=codes,
            w_scales=torch.uint8,
            bias=bias,
            out=gemm.epilogue.out_dtype if self.slices == 1 else torch.float32,
            N=n,
            BLOCKS=k // BLOCK,
            SHUFFLED=gemm.weight.is_shuffled,
            QUANTIZE=gemm.x.rule is not None and not self.staged,
            FP4_UNITS=uses_fp4_units(gemm, chip),
            HAS_BIAS=has_bias and self.slices == 1,
            TOKENS=self.tokens,
            FEATURES=self.features,
            STEP_BLOCKS=self.depth // BLOCK,
            SLICE_STEPS=self.slice_steps(k),
        )
        sums = "out" if self.slices == 1 else "partial_sums"
        values = *x_buffers, "codes", "scales", "bias", sums, m, row_vectors
        grid = self.tiles(m, n), self.slices
        launches.append(kernel.launch(grid, *values, RULE_CARRIES[rule] if rule else 0))
        if self.slices > 1:
            scratch[sums] = self.slices * m * n * torch.float32.itemsize
            adder = TritonKernel.of(
                "add_slices",
                chip,
                warps=2,
                partials=torch.float32,
                bias=bias,
                out=gemm.epilogue.out_dtype,
                N=n,
                SLICES=self.slices,
                HAS_BIAS=has_bias,
                FEATURES=_ADDED_FEATURES,
            )
            grid = m * ceil_div(n, _ADDED_FEATURES), 1
            launches.append(adder.launch(grid, sums, "bias", "out", m))
        return Program(tuple(launches), scratch)
