"""Turns tensors into the kernels' arguments and launches them."""

import math
from typing import Any

import torch
from torch import Tensor

from mxfp4._backends.base import Multiply, Problem
from mxfp4._backends.shared import aligned_rows
from mxfp4._backends.triton.build import launcher
from mxfp4._backends.triton.chips import chip_of
from mxfp4._backends.triton.plans import Plan, quantize_step, staged_dtype
from mxfp4._core.format import BLOCK, RULE_CARRIES, Rule
from mxfp4._core.tensor import ALIGNMENT, MXFP4Tensor, PackedWeight, dense


def _row_vectors(tensor: Tensor) -> tuple[Tensor, int]:
    rows, row_bytes = aligned_rows(tensor)
    return rows, row_bytes // ALIGNMENT


def prepare(problem: Problem, plan: Plan) -> Multiply:
    """Builds and loads all that `plan` needs, so that a call only launches."""
    m, n, k, device = problem.m, problem.n, problem.k, problem.device
    chip = chip_of(device)
    launch = {name: launcher(*s, device.index) for name, s in plan.steps(problem, chip).items()}
    carry = RULE_CARRIES[problem.rule] if problem.rule else 0
    dtype = staged_dtype(problem, chip)
    staged_shape = m, k // 2 if dtype == torch.uint8 else k

    def multiply(
        x: Any, weight: MXFP4Tensor | PackedWeight, bias: Tensor | None, out: Tensor
    ) -> None:
        x_scales = None if problem.x_dtype else x.scales.contiguous()
        x, vectors = _row_vectors(x if problem.x_dtype else x.codes)
        bias = None if bias is None else bias.contiguous()
        codes, scales = dense(weight._codes), weight._scales.contiguous()
        with torch.cuda.device(device):
            if plan.staged:
                staged = out.new_empty(staged_shape, dtype=dtype)
                if dtype == torch.uint8:
                    x_scales = staged.new_empty((m, k // BLOCK))
                launch["quantize"](x, staged, x_scales, m, vectors, k // BLOCK, carry)
                x, vectors = _row_vectors(staged)
            split = plan.slices > 1
            sums = out.new_empty((plan.slices, m, n), dtype=torch.float32) if split else out
            launch["gemm"](x, x_scales, codes, scales, bias, sums, m, vectors, carry)
            if split:
                launch["add_slices"](sums, bias, out, m)

    return multiply


def quantize(x: Tensor, rule: Rule) -> MXFP4Tensor:
    *leading, k = x.shape
    m = math.prod(leading)
    launch = launcher(*quantize_step(chip_of(x.device), x.dtype, torch.uint8, m, k), x.device.index)
    rows, vectors = _row_vectors(x)
    codes = x.new_empty((*leading, k // 2), dtype=torch.uint8)
    scales = x.new_empty((*leading, k // BLOCK), dtype=torch.uint8)
    with torch.cuda.device(x.device):
        launch(rows, codes, scales, m, vectors, k // BLOCK, RULE_CARRIES[rule])
    return MXFP4Tensor(codes, scales)
