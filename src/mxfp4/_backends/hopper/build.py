"""Turns a kernel's name and compile-time constants into code on a device."""

import functools
import hashlib
from dataclasses import dataclass

from mxfp4._runtime import cuda_driver, nvrtc
from mxfp4._runtime.sources import read_kernels

BLOCK_SHARED_BYTES = 227 * 1024


@functools.cache
def sources() -> dict[str, str]:
    return read_kernels(__package__, ".cu", ".cuh")


@dataclass(frozen=True)
class Kernel:
    """The function `name` in kernels/`name`.cu, compiled with some macros."""

    name: str
    macros: tuple[str, ...]

    @classmethod
    def of(cls, name: str, **macros: int | str) -> "Kernel":
        values = {k: v if isinstance(v, str) else int(v) for k, v in macros.items()}
        return cls(name, tuple(f"{key.upper()}={value}" for key, value in values.items()))

    @property
    def options(self) -> list[str]:
        # Without the last flag, every helper would need its own __device__.
        common = ["--gpu-architecture=sm_90a", "--std=c++17", "--device-as-default-execution-space"]
        return common + [f"-D{macro}" for macro in self.macros]

    @property
    def file_name(self) -> str:
        return f"{self.name}-{hashlib.sha256(repr(self.macros).encode()).hexdigest()[:8]}.cubin"

    def cubin(self) -> bytes:
        return nvrtc.compile_cached(sources(), f"{self.name}.cu", self.options)


@functools.cache
def load(kernel: Kernel, device_index: int, dynamic_shared: bool = False) -> cuda_driver.Function:
    most_shared_bytes = BLOCK_SHARED_BYTES if dynamic_shared else 0
    return cuda_driver.Function(kernel.cubin(), kernel.name, device_index, most_shared_bytes)
