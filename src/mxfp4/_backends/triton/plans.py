"""The ways to run a product: each plan's kernels and grids, as pure functions."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from mxfp4._backends.base import Problem
from mxfp4._backends.triton.build import Kernel
from mxfp4._backends.triton.chips import Chip
from mxfp4._core.format import BLOCK
from mxfp4._core.integers import ceil_div
from mxfp4._core.layouts import SHUFFLED

_QUANTIZE_TOKENS = 4
_QUANTIZE_BLOCKS = 8
_ADDED_FEATURES = 256


class Step(NamedTuple):
    """One launch."""

    kernel: Kernel
    grid: tuple[int, int]


def quantize_step(chip: Chip, x: torch.dtype, out: torch.dtype, m: int, k: int) -> Step:
    kernel = Kernel.of(
        "quantize",
        chip,
        warps=2,
        x=x,
        out=out,
        scales=torch.uint8,
        TOKENS=_QUANTIZE_TOKENS,
        TILE_BLOCKS=_QUANTIZE_BLOCKS,
    )
    return Step(kernel, (ceil_div(m, _QUANTIZE_TOKENS) * ceil_div(k, BLOCK * _QUANTIZE_BLOCKS), 1))


def uses_fp4_units(problem: Problem, chip: Chip) -> bool:
    return chip.has_fp4_units and problem.w4a4


def staged_dtype(problem: Problem, chip: Chip) -> torch.dtype:
    """What a separate quantiser writes: codes, or values that then need no widening."""
    return torch.uint8 if uses_fp4_units(problem, chip) else torch.bfloat16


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

    def steps(self, problem: Problem, chip: Chip) -> dict[str, Step]:
        """By kernel, in the order of launch."""
        m, n, k = problem.m, problem.n, problem.k
        codes = torch.uint8 if uses_fp4_units(problem, chip) else torch.uint32
        bias, has_bias = problem.bias_dtype or torch.float32, problem.bias_dtype is not None
        steps = {}
        x = problem.x_dtype or codes
        if self.staged:
            steps["quantize"] = quantize_step(chip, x, staged_dtype(problem, chip), m, k)
            x = staged_dtype(problem, chip)
        gemm = Kernel.of(
            "gemm",
            chip,
            self.warps,
            self.stages,
            x=x,
            x_scales=torch.uint8,
            w_codes=codes,
            w_scales=torch.uint8,
            bias=bias,
            out=problem.out_dtype if self.slices == 1 else torch.float32,
            N=n,
            BLOCKS=k // BLOCK,
            SHUFFLED=problem.layout is SHUFFLED,
            QUANTIZE=problem.rule is not None and not self.staged,
            FP4_UNITS=uses_fp4_units(problem, chip),
            HAS_BIAS=has_bias and self.slices == 1,
            TOKENS=self.tokens,
            FEATURES=self.features,
            STEP_BLOCKS=self.depth // BLOCK,
            SLICE_STEPS=self.slice_steps(k),
        )
        steps["gemm"] = Step(gemm, (self.tiles(m, n), self.slices))
        if self.slices > 1:
            adder = Kernel.of(
                "add_slices",
                chip,
                warps=2,
                partials=torch.float32,
                bias=bias,
                out=problem.out_dtype,
                N=n,
                SLICES=self.slices,
                HAS_BIAS=has_bias,
                FEATURES=_ADDED_FEATURES,
            )
            steps["add_slices"] = Step(adder, (m * ceil_div(n, _ADDED_FEATURES), 1))
        return steps
