"""The least that a product can take: only reading as many bytes as the weights have."""

import contextlib
import ctypes
import functools
import struct
from collections.abc import Callable
from importlib import resources

import torch
from torch import Tensor

from mxfp4._backends.cpu import build, threads
from mxfp4._core.errors import BuildError
from mxfp4._core.integers import ceil_div
from mxfp4._core.torch_internals import current_stream
from mxfp4._runtime import cuda_driver, cxx, nvrtc
from mxfp4._runtime.program import Kernel, Launch, macro_options

WORD_BYTES = 16
_THREADS = 256
_THREAD_WORDS = 4
_OPERANDS = struct.Struct("=QQQ")
_OPERANDS_ON_CPU = struct.Struct(f"={threads.THREAD_POOL}Qq")
_FIRST_WITH_DEPENDENT_LAUNCH = (9, 0)


class ReadFloorKernel(Kernel):
    suffix = "cubin"

    @classmethod
    def of(cls, capability: tuple[int, int]) -> "ReadFloorKernel":
        architecture = "--gpu-architecture=sm_{}{}".format(*capability)
        macros = macro_options(threads=_THREADS, thread_words=_THREAD_WORDS)
        return cls("read_floor", (architecture, *macros))

    def build(self) -> bytes:
        name = f"{self.name}.cu"
        source = (resources.files(__package__) / name).read_text(encoding="utf-8")
        return nvrtc.compile_cached({name: source}, name, self.options)


@functools.cache
def _cpu_reader() -> Callable[[Tensor], object]:
    name = "read_floor.cpp"
    files = {**build.sources(), name: (resources.files(__package__) / name).read_text("utf-8")}
    # The widest loads that this CPU has, whichever kernel is being timed.
    options = build.options(build.fastest_kernel())
    read = cxx.load(cxx.compile_cached(files, name, options)).read_floor
    read.restype = ctypes.c_uint64
    return lambda buffer: read(
        _OPERANDS_ON_CPU.pack(*threads.thread_pool(), buffer.data_ptr(), len(buffer))
    )


def reader(words: int, device: torch.device) -> Callable[[Tensor], object]:
    """A function that reads a uint8 buffer of this many 16-byte words."""
    if device.type == "cpu":
        with contextlib.suppress(BuildError):
            return _cpu_reader()
    nvidia = device.type == "cuda" and not torch.version.hip
    if not nvidia or torch.cuda.get_device_capability(device) < _FIRST_WITH_DEPENDENT_LAUNCH:
        return lambda buffer: buffer.view(torch.int32).amax()
    kernel = ReadFloorKernel.of(torch.cuda.get_device_capability(device))
    function = cuda_driver.Function(kernel.build(), kernel.name, device.index)
    grid = ceil_div(words, _THREADS * _THREAD_WORDS), 1, 1
    launch = cuda_driver.launcher([(function, Launch(kernel, (), grid, _THREADS))])
    sink = torch.zeros(1, dtype=torch.int32, device=device)
    return lambda buffer: launch(
        _OPERANDS.pack(buffer.data_ptr(), words, sink.data_ptr()), current_stream(device.index)
    )
