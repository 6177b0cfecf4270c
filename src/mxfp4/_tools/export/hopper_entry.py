"""GPU MODE's amd-mxfp4-mm on an H100: quantise A to MXFP4, and multiply it by B transposed.

NVRTC, which comes with torch, compiles each kernel when its shape first comes.
"""

import functools
from collections.abc import Sequence

from torch import Tensor

from mxfp4._backends.hopper.build import CTA_SHARED_BYTES
from mxfp4._core.torch_internals import current_stream
from mxfp4._runtime.cuda_driver import Function, launcher
from mxfp4._runtime.launcher import Start
from mxfp4._runtime.nvrtc import compile_cubin
from mxfp4._runtime.program import Kernel, Launch
from mxfp4._tools.export.task import ExportedProgram, Inputs, product, run_prepared

# `mxfp4 export` fills these two in.
SOURCES: dict[str, str] = {}
PLANS: dict[tuple[int, int, int], ExportedProgram] = {}


class ExportedKernel(Kernel):
    suffix = "cubin"

    def build(self) -> bytes:
        return compile_cubin(SOURCES, f"{self.name}.cu", self.options)


def _function(launch: Launch, gpu: int) -> Function:
    most_shared_bytes = CTA_SHARED_BYTES if launch.shared_bytes else 0
    return Function(launch.kernel.build(), launch.kernel.name, gpu, most_shared_bytes)


def _load(launches: Sequence[Launch], gpu: int) -> Start:
    return launcher((_function(launch, gpu), launch) for launch in launches)


_prepare = functools.partial(product, PLANS, ExportedKernel, _load, current_stream)


def custom_kernel(data: Inputs) -> Tensor:
    """bf16 [M, N] from (A, B, B_q, B_shuffle, B_scale_sh). It reads neither B nor B_q."""
    return run_prepared(_prepare, data)
