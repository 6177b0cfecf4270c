"""Turns a CUDA kernel's name and compile-time constants into code on a device."""

import functools
from typing import Any, ClassVar, TypeVar

from mxfp4._runtime import cuda_driver, nvrtc, structs
from mxfp4._runtime.program import Kernel, Packing, macro_options
from mxfp4._runtime.sources import read_kernels

# Without the last flag, every helper function would need its own __device__.
_OPTIONS = ("--std=c++17", "--device-as-default-execution-space")
_Self = TypeVar("_Self", bound="NvidiaKernel")


@functools.cache
def _sources_in(package: str) -> dict[str, str]:
    return read_kernels(package, ".cu", ".cuh")


class NvidiaKernel(Kernel):
    """The function `name` in kernels/`name`.cu. Its options are the compiler's.

    A back end's subclass names its GPU, and a package whose kernels/ joins the one here, as two
    folders on an include path do.
    """

    suffix = "cubin"
    package: ClassVar[str] = __package__
    architecture: ClassVar[str]
    most_shared_bytes: ClassVar[int]
    constants: ClassVar[tuple[str, ...]] = ()  # options that define macros for every kernel

    @classmethod
    def of(cls: type[_Self], name: str, **macros: int | str) -> _Self:
        target = f"--gpu-architecture={cls.architecture}"
        return cls(name, (target, *_OPTIONS, *cls.constants, *macro_options(**macros)))

    @classmethod
    def sources(cls) -> dict[str, str]:
        return _sources_in(__package__) | _sources_in(cls.package)

    def build(self) -> bytes:
        main = f"{self.name}.cu"
        return nvrtc.compile_cached(
            structs.with_assertions(self.sources(), main), main, self.options
        )

    def packing(self, arguments: Any) -> Packing:
        return structs.packing(self.sources(), self.name, arguments)


@functools.cache
def function(kernel: Kernel, gpu: int, has_dynamic_shared: bool) -> cuda_driver.Function:
    assert isinstance(kernel, NvidiaKernel)
    most_shared_bytes = kernel.most_shared_bytes if has_dynamic_shared else 0
    return cuda_driver.Function(kernel.build(), kernel.name, gpu, most_shared_bytes)
