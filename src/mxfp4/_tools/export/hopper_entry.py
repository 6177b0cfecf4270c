"""GPU MODE's amd-mxfp4-mm on an H100: quantise A to MXFP4, and multiply it by B transposed.

NVRTC, which comes with torch, compiles each kernel when its shape first comes.
"""

import torch
from torch import Tensor

from mxfp4._backends.hopper.build import BLOCK_SHARED_BYTES
from mxfp4._backends.hopper.operands import OPERANDS, bf16_carries
from mxfp4._runtime.cuda_driver import Function, Launch, launcher
from mxfp4._runtime.nvrtc import compile_cubin
from mxfp4._runtime.torch_internals import allocator, current_stream
from mxfp4._tools.export.task import Inputs, Product, checked_plan, gpu_of, run_prepared

# Launches as (kernel, compiler options, grid, threads, shared bytes, blocks of a cluster); then the
# bytes of scratch memory between them.
ExportedPlan = tuple[list[tuple[str, list[str], tuple[int, int, int], int, int, int]], int]

# `mxfp4 export` fills these two in.
SOURCES: dict[str, str] = {}
PLANS: dict[tuple[int, int, int], ExportedPlan] = {}


def _prepare(a: Tensor, codes: Tensor, scales: Tensor) -> Product:
    steps, scratch_bytes = checked_plan(PLANS, a, codes, scales)
    (m, k), n, gpu = a.shape, codes.shape[0], gpu_of(a)
    launches = []
    for name, options, grid, threads, shared_bytes, cluster_blocks in steps:
        cubin = compile_cubin(SOURCES, f"{name}.cu", options)
        function = Function(cubin, name, gpu, BLOCK_SHARED_BYTES if shared_bytes else 0)
        launches.append(Launch(function, grid, threads, shared_bytes, cluster_blocks))
    launch = launcher(*launches)
    new_out = allocator((m, n), torch.bfloat16, a.device)
    new_scratch = allocator((scratch_bytes,), torch.uint8, a.device)
    sizes = k * a.itemsize, m, bf16_carries("even")

    def multiply(a: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        out, scratch = new_out(), new_scratch() if scratch_bytes else None
        weight = codes.data_ptr(), scales.data_ptr()
        outputs = out.data_ptr(), 0, 0 if scratch is None else scratch.data_ptr()
        launch(OPERANDS.pack(a.data_ptr(), 0, *sizes, *weight, *outputs), current_stream(gpu))
        return out

    return multiply


def custom_kernel(data: Inputs) -> Tensor:
    """bf16 [M, N] from (A, B, B_q, B_shuffle, B_scale_sh). It reads neither B nor B_q."""
    return run_prepared(_prepare, data)
