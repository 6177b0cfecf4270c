"""Turns a kernel's name and compile-time constants into code on a device."""

import functools

from mxfp4._runtime import cuda_driver, nvrtc
from mxfp4._runtime.program import Kernel, macro_options
from mxfp4._runtime.sources import read_kernels

CTA_SHARED_BYTES = 227 * 1024
# Without the last flag, every helper would need its own __device__.
_OPTIONS = ("--gpu-architecture=sm_90a", "--std=c++17", "--device-as-default-execution-space")


@functools.cache
def sources() -> dict[str, str]:
    return read_kernels(__package__, ".cu", ".cuh")


class CudaKernel(Kernel):
    """The function `name` in kernels/`name`.cu. Its options are the compiler's."""

    suffix = "cubin"

    @classmethod
    def of(cls, name: str, **macros: int | str) -> "CudaKernel":
        return cls(name, _OPTIONS + macro_options(**macros))

    def build(self) -> bytes:
        return nvrtc.compile_cached(sources(), f"{self.name}.cu", self.options)


@functools.cache
def function(kernel: Kernel, gpu: int, has_dynamic_shared: bool) -> cuda_driver.Function:
    most_shared_bytes = CTA_SHARED_BYTES if has_dynamic_shared else 0
    return cuda_driver.Function(kernel.build(), kernel.name, gpu, most_shared_bytes)
