"""Turns a kernel's name and compile-time constants into code on a device."""

import functools
import hashlib
from typing import NamedTuple

from mxfp4._runtime import cache, hip_clang, hip_runtime
from mxfp4._runtime.sources import read_kernels

_OPTIONS = ("--offload-arch=gfx950", "-mcode-object-version=5", "-O3", "-std=c++20")


@functools.cache
def sources() -> dict[str, str]:
    return read_kernels(__package__, ".hip", ".hpp")


class Kernel(NamedTuple):
    """The function `name` in kernels/`name`.hip, and the options to compile it with."""

    name: str
    options: tuple[str, ...]

    @classmethod
    def of(cls, name: str, **macros: int | str) -> "Kernel":
        return cls(name, (*_OPTIONS, *(f"-D{key.upper()}={macros[key]}" for key in macros)))

    @property
    def file_name(self) -> str:
        return f"{self.name}-{hashlib.sha256(repr(self.options).encode()).hexdigest()[:8]}.hsaco"

    def code_object(self) -> bytes:
        files, main = sources(), f"{self.name}.hip"
        inputs = [hip_clang.toolchain().version, main, *self.options, *files, *files.values()]
        return cache.get_or_build(inputs, lambda: hip_clang.compile_hip(files, main, self.options))


@functools.cache
def load(kernel: Kernel, device_index: int) -> hip_runtime.Function:
    return hip_runtime.Function(kernel.code_object(), kernel.name, device_index)
