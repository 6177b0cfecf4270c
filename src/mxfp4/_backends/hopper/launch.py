"""Packs tensors into the kernels' arguments and launches them."""

import math
from typing import Any

import torch
from torch import Tensor

from mxfp4._backends.base import Multiply, Problem
from mxfp4._backends.hopper.build import Kernel, load
from mxfp4._backends.hopper.operands import (
    OPERANDS,
    QUANTIZE_OPERANDS,
    SHUFFLE_OPERANDS,
    bf16_carries,
)
from mxfp4._backends.hopper.plans import Plan
from mxfp4._backends.shared import aligned_rows, input_type
from mxfp4._core.format import BLOCK, Rule
from mxfp4._core.integers import ceil_div
from mxfp4._core.layouts import SHUFFLED
from mxfp4._core.tensor import ALIGNMENT, MXFP4Tensor, PackedWeight, dense
from mxfp4._runtime.cuda_driver import Launch, launcher
from mxfp4._runtime.torch_internals import allocator, current_stream

_THREADS = 256
_QUANTIZE_LANE_VALUES = 16

SHUFFLE = Kernel.of("shuffle", threads=_THREADS)


def quantize_kernel(dtype: torch.dtype) -> Kernel:
    return Kernel.of("quantize", input=input_type(dtype), rotate=False, threads=_THREADS)


def _shuffling_first(problem: Problem, multiply: Multiply) -> Multiply:
    """Brings a plain weight into the shuffled layout, anew for each call."""
    n, k, device = problem.n, problem.k, problem.device
    shapes = SHUFFLED.shapes(n, k)
    new_codes, new_scales = (allocator(shape, torch.uint8, device) for shape in shapes)
    grid = ceil_div(shapes[0][0] * k // BLOCK, _THREADS), 1, 1
    launch = launcher(Launch(load(SHUFFLE, device.index), grid, _THREADS))

    def shuffle_and_multiply(
        x: Any, weight: MXFP4Tensor | PackedWeight, bias: Tensor | None, out: Tensor
    ) -> None:
        tensors = dense(weight._codes), weight._scales.contiguous(), new_codes(), new_scales()
        argument = SHUFFLE_OPERANDS.pack(*(t.data_ptr() for t in tensors), n, k // BLOCK)
        launch(argument, current_stream(device.index))
        multiply(x, PackedWeight._wrap(*tensors[2:], (n, k), SHUFFLED), bias, out)

    return shuffle_and_multiply


def prepare(problem: Problem, plan: Plan) -> Multiply:
    """Builds and loads all that `plan` needs, so that a call only launches."""
    m, index, pack = problem.m, problem.device.index, OPERANDS.pack
    launch = launcher(*(step.loaded(index) for step in plan.steps(problem)))
    scratch_bytes = plan.scratch_bytes(problem)
    new_scratch = allocator((scratch_bytes,), torch.uint8, problem.device)
    dense_row_bytes = problem.k * problem.x_dtype.itemsize if problem.x_dtype else 0
    # The floor rule leaves values that are MXFP4 already as they are.
    carry = bf16_carries(problem.rule or "floor")

    # Every eager call pays for each line here. Temporaries stay in locals until the launch, after
    # which torch's allocator hands their memory only to later work on the same stream.
    def multiply(
        x: Any, weight: MXFP4Tensor | PackedWeight, bias: Tensor | None, out: Tensor
    ) -> None:
        row_bytes, x_scales_address, bias_address, scratch_address = dense_row_bytes, 0, 0, 0
        if not dense_row_bytes:
            x_scales = x.scales.contiguous()
            x_scales_address = x_scales.data_ptr()
            x, row_bytes = aligned_rows(x.codes)
        elif not x.is_contiguous() or x.data_ptr() % ALIGNMENT:
            x, row_bytes = aligned_rows(x)
        if bias is not None:
            bias = bias.contiguous()
            bias_address = bias.data_ptr()
        if scratch_bytes:
            scratch = new_scratch()
            scratch_address = scratch.data_ptr()
        operands = pack(
            x.data_ptr(),
            x_scales_address,
            row_bytes,
            m,
            carry,
            weight._codes.data_ptr(),
            weight._scales.data_ptr(),
            out.data_ptr(),
            bias_address,
            scratch_address,
        )
        launch(operands, current_stream(index))

    return multiply if problem.layout is SHUFFLED else _shuffling_first(problem, multiply)


def quantize(x: Tensor, rule: Rule) -> MXFP4Tensor:
    index = x.device.index
    grid = ceil_div(x.numel(), _THREADS * _QUANTIZE_LANE_VALUES), 1, 1
    launch = launcher(Launch(load(quantize_kernel(x.dtype), index), grid, _THREADS))
    *leading, k = x.shape
    values, row_bytes = aligned_rows(x)
    codes = x.new_empty((*leading, k // 2), dtype=torch.uint8)
    scales = x.new_empty((*leading, k // BLOCK), dtype=torch.uint8)
    activations = values.data_ptr(), 0, row_bytes, math.prod(leading), bf16_carries(rule)
    outputs = codes.data_ptr(), scales.data_ptr()
    launch(QUANTIZE_OPERANDS.pack(*activations, *outputs, k // BLOCK), current_stream(index))
    return MXFP4Tensor(codes, scales)
