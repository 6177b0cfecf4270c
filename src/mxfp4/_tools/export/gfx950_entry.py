"""GPU MODE's amd-mxfp4-mm on the MI355X: quantise A to MXFP4, and multiply it by B transposed.

The kernels are verified by emulation, and were never run or timed on AMD hardware. ROCm's clang
compiles each when its shape first comes, and all work goes on the default queue.
"""

import functools

import torch
from torch import Tensor

from mxfp4._backends.gfx950.operands import pack_operands
from mxfp4._core.format import BLOCK, RULE_CARRIES
from mxfp4._runtime.hip_clang import compile_hip
from mxfp4._runtime.hip_runtime import Function, Launch, launcher
from mxfp4._runtime.torch_internals import allocator
from mxfp4._tools.export.task import Inputs, Product, checked_plan, gpu_of, run_prepared

# Launches as (kernel, compiler options, workgroups, threads); then the bytes of scratch memory
# between them, and where in it the scales of quantised activations start.
ExportedPlan = tuple[list[tuple[str, tuple[str, ...], int, int]], int, int]

# `mxfp4 export` fills these two in.
SOURCES: dict[str, str] = {}
PLANS: dict[tuple[int, int, int], ExportedPlan] = {}

_DEFAULT_QUEUE = 0


@functools.cache
def _load(name: str, options: tuple[str, ...], gpu: int) -> Function:
    return Function(compile_hip(SOURCES, f"{name}.hip", options), name, gpu)


def _prepare(a: Tensor, codes: Tensor, scales: Tensor) -> Product:
    steps, scratch_bytes, scales_offset = checked_plan(PLANS, a, codes, scales)
    (m, k), n, gpu = a.shape, codes.shape[0], gpu_of(a)
    launch = launcher(gpu, *(Launch(_load(name, opts, gpu), *grid) for name, opts, *grid in steps))
    new_out = allocator((m, n), torch.bfloat16, a.device)
    new_scratch = allocator((scratch_bytes,), torch.uint8, a.device)
    sizes = k * a.itemsize, m, k // BLOCK, RULE_CARRIES["even"]

    def multiply(a: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        out, scratch = new_out(), new_scratch() if scratch_bytes else None
        scratch_address = 0 if scratch is None else scratch.data_ptr()
        operands = pack_operands(
            x=(a.data_ptr(), 0, *sizes),
            quantized_x=(scratch_address, scratch_address + scales_offset),
            weight=(codes.data_ptr(), scales.data_ptr()),
            out=out.data_ptr(),
            partial_sums=scratch_address,
        )
        launch(operands, _DEFAULT_QUEUE)
        return out

    return multiply


def custom_kernel(data: Inputs) -> Tensor:
    """bf16 [M, N] from (A, B, B_q, B_shuffle, B_scale_sh). It reads neither B nor B_q."""
    return run_prepared(_prepare, data)
