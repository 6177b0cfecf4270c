"""Turns a kernel's name and compile-time constants into code on a device."""

import functools
from typing import Any

from mxfp4._core.errors import BuildError, RejectedBuildError
from mxfp4._runtime import cache, hip_clang, hip_runtime, structs
from mxfp4._runtime.program import Kernel, Packing, macro_options
from mxfp4._runtime.sources import read_kernels

_OPTIONS = (
    *("--offload-arch=gfx950", "-mcode-object-version=5", "-O3", "-std=c++20"),
    # The parameters that operands.hpp declares as scalars arrive in registers.
    *("-mllvm", "-amdgpu-kernarg-preload-count=9"),
    # clang 22 would take a loop's sums apart, and then copy or spill them in every iteration.
    *("-mllvm", "-amdgpu-codegenprepare-break-large-phis=0"),
)
_REFUSE_SPILLS = "-Wframe-larger-than=0", "-Werror=frame-larger-than"


@functools.cache
def sources() -> dict[str, str]:
    return read_kernels(__package__, ".hip", ".hpp")


def _compile_without_spills(files: dict[str, str], main: str, options: tuple[str, ...]) -> bytes:
    """The largest tiles take every register, and another plan is quicker than one that spills."""
    try:
        return hip_clang.compile_hip(files, main, (*options, *_REFUSE_SPILLS))
    except BuildError as error:
        if "frame-larger-than" in str(error).partition("\n")[2]:
            raise RejectedBuildError(f"{main} spills registers with {' '.join(options)}") from None
        raise


class HipKernel(Kernel):
    """The function `name` in kernels/`name`.hip. Its options are the compiler's."""

    suffix = "hsaco"

    @classmethod
    def of(cls, name: str, **macros: int | str) -> "HipKernel":
        return cls(name, _OPTIONS + macro_options(**macros))

    def build(self) -> bytes:
        files = structs.with_assertions(sources(), main := f"{self.name}.hip")
        inputs = [hip_clang.toolchain().version, main, *self.options, *files, *files.values()]
        build = functools.partial(_compile_without_spills, files, main, self.options)
        return cache.get_or_build(inputs, build, " ".join([main, *self.options]))

    def packing(self, arguments: Any) -> Packing:
        return structs.packing(sources(), "run", arguments)  # which every kernel calls


@functools.cache
def function(kernel: Kernel, gpu: int) -> hip_runtime.Function:
    return hip_runtime.Function(kernel.build(), kernel.name, gpu)
