"""Packs tensors into the kernels' argument and launches them."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from mxfp4._backends.base import Multiply, Problem
from mxfp4._backends.gfx950 import planner
from mxfp4._backends.gfx950.build import load
from mxfp4._backends.gfx950.chip import COMPUTE_UNITS, STEP
from mxfp4._backends.gfx950.operands import pack_operands
from mxfp4._backends.gfx950.plans import Plan, Step, quantize_step
from mxfp4._backends.shared import aligned_rows
from mxfp4._core.format import BLOCK, RULE_CARRIES, Rule
from mxfp4._core.layouts import SHUFFLED
from mxfp4._core.tensor import MXFP4Tensor, PackedWeight
from mxfp4._runtime.hip_runtime import MOST_LAUNCH_THREADS, Launch, launcher
from mxfp4._runtime.torch_internals import allocator, current_stream

# Offsets within a tile have 31 bits, and a tile has up to 64 rows.
_LARGEST_ROW_BYTES = 1 << 24
_LARGEST_K = _LARGEST_ROW_BYTES // torch.float32.itemsize


def _within_limits(k: int, *steps: Step) -> bool:
    return k <= _LARGEST_K and all(s.workgroups * s.threads <= MOST_LAUNCH_THREADS for s in steps)


def launchable_plans(problem: Problem, compute_units: int = COMPUTE_UNITS) -> Iterator[Plan]:
    """The best first. There are none for unquantised activations, or past the kernels' limits."""
    shuffle = quantize_step(None, problem.n, problem.k, shuffled=True)
    if problem.w4a4 and _within_limits(problem.k, shuffle):
        for plan in planner.ranked(problem, compute_units):
            if _within_limits(problem.k, *plan.steps(problem)):
                yield plan


def can_quantize(x: Tensor) -> bool:
    k = x.shape[-1]
    return _within_limits(k, quantize_step(x.dtype, x.numel() // k, k, shuffled=False))


def _launcher(gpu: int, *steps: Step) -> Callable[[bytes, int], None]:
    return launcher(gpu, *(Launch(load(kernel, gpu), *grid) for kernel, *grid in steps))


class _Rows:
    """Floats or plain MXFP4, as the kernels' `Activations`. It keeps any copies alive."""

    __slots__ = ("fields", "scales", "values")

    def __init__(self, x: Tensor | MXFP4Tensor | PackedWeight, rows: int, k: int, carry: int):
        if isinstance(x, Tensor):
            values, scales_address = x, 0
        else:
            values, self.scales = x._codes, x._scales.contiguous()
            scales_address = self.scales.data_ptr()
        self.values, row_bytes = aligned_rows(values, _LARGEST_ROW_BYTES)
        self.fields = self.values.data_ptr(), scales_address, row_bytes, rows, k // BLOCK, carry


def _shuffler(problem: Problem, gpu: int) -> Callable[[Any], tuple[Tensor, Tensor]]:
    """A function that brings a plain weight into the shuffled layout, anew for each call."""
    n, k = problem.n, problem.k
    launch = _launcher(gpu, quantize_step(None, n, k, shuffled=True))
    new_codes, new_scales = (
        allocator(shape, torch.uint8, problem.device) for shape in SHUFFLED.shapes(n, k)
    )

    def shuffle(weight: MXFP4Tensor | PackedWeight) -> tuple[Tensor, Tensor]:
        rows, codes, scales = _Rows(weight, n, k, 0), new_codes(), new_scales()
        operands = pack_operands(rows.fields, (codes.data_ptr(), scales.data_ptr()))
        launch(operands, current_stream(gpu))
        return codes, scales

    return shuffle


def prepare(problem: Problem, plan: Plan, gpu: int) -> Multiply:
    """Builds and loads all that `plan` needs, so that a call only launches."""
    m, k, carry = problem.m, problem.k, RULE_CARRIES[problem.rule] if problem.rule else 0
    launch = _launcher(gpu, *plan.steps(problem))
    shuffle = None if problem.layout is SHUFFLED else _shuffler(problem, gpu)
    scratch_bytes, scales_offset = plan.scratch(problem)
    new_scratch = allocator((scratch_bytes,), torch.uint8, problem.device)

    # Temporaries stay in locals until the launch, after which torch's allocator hands their memory
    # only to later work on the same stream.
    def multiply(
        x: Any, weight: MXFP4Tensor | PackedWeight, bias: Tensor | None, out: Tensor
    ) -> None:
        rows = _Rows(x, m, k, carry)
        codes, scales = shuffle(weight) if shuffle else (weight._codes, weight._scales)
        bias = None if bias is None else bias.contiguous()
        scratch = new_scratch() if scratch_bytes else None
        scratch_address = 0 if scratch is None else scratch.data_ptr()
        operands = pack_operands(
            rows.fields,
            (scratch_address, scratch_address + scales_offset),
            (codes.data_ptr(), scales.data_ptr()),
            out.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            scratch_address,
        )
        launch(operands, current_stream(gpu))

    return multiply


def quantize(x: Tensor, rule: Rule, gpu: int) -> MXFP4Tensor:
    *leading, width = x.shape
    # Blocks are independent, so dense rows can be cut anew to fill every workgroup.
    k = STEP if x.is_contiguous() and x.numel() % STEP == 0 else width
    count = x.numel() // k
    launch = _launcher(gpu, quantize_step(x.dtype, count, k, shuffled=False))
    rows = _Rows(x if k == width else x.view(count, k), count, k, RULE_CARRIES[rule])
    codes = x.new_empty((*leading, width // 2), dtype=torch.uint8)
    scales = x.new_empty((*leading, width // BLOCK), dtype=torch.uint8)
    launch(pack_operands(rows.fields, (codes.data_ptr(), scales.data_ptr())), current_stream(gpu))
    return MXFP4Tensor(codes, scales)
