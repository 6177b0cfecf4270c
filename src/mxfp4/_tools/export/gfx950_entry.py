"""GPU MODE's amd-mxfp4-mm on the MI355X: quantise A to MXFP4, and multiply it by B transposed.

The kernels are verified by emulation, and were never run or timed on AMD hardware. ROCm's clang
compiles each when its shape first comes, and all work goes on the default queue.
"""

import functools
from collections.abc import Sequence

from torch import Tensor

from mxfp4._runtime.hip_clang import compile_hip
from mxfp4._runtime.hip_runtime import Function, launcher
from mxfp4._runtime.launcher import Start
from mxfp4._runtime.program import Kernel, Launch
from mxfp4._tools.export.task import ExportedProgram, Inputs, product, run_prepared

# `mxfp4 export` fills these two in.
SOURCES: dict[str, str] = {}
PLANS: dict[tuple[int, int, int], ExportedProgram] = {}

_DEFAULT_QUEUE = 0


class ExportedKernel(Kernel):
    suffix = "hsaco"

    def build(self) -> bytes:
        return compile_hip(SOURCES, f"{self.name}.hip", self.options)


@functools.cache
def _function(kernel: Kernel, gpu: int) -> Function:
    return Function(kernel.build(), kernel.name, gpu)


def _load(launches: Sequence[Launch], gpu: int) -> Start:
    return launcher(gpu, [(_function(launch.kernel, gpu), launch) for launch in launches])


_prepare = functools.partial(product, PLANS, ExportedKernel, _load, lambda gpu: _DEFAULT_QUEUE)


def custom_kernel(data: Inputs) -> Tensor:
    """bf16 [M, N] from (A, B, B_q, B_shuffle, B_scale_sh). It reads neither B nor B_q."""
    return run_prepared(_prepare, data)
