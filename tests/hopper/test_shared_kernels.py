"""The kernels under _backends/nvidia serve older GPUs too, with none of Hopper's files."""

import pytest

from mxfp4._backends.hopper import build
from mxfp4._backends.nvidia.build import NvidiaKernel
from mxfp4._runtime import nvrtc
from mxfp4._runtime.sources import read_kernels

SHARED = NvidiaKernel.sources()
# Every macro that the shared code reads.
MACROS = {"shape_n": 96, "shape_k": 416, "input": "kBf16", "output": "kBf16", "bias": "kBf16"}
MACROS |= {"rotate": True, "threads": 256, "tokens": 16, "features": 128, "experts": 8}
MACROS |= {"row_warps": 2, "warp_tiles": 1, "k_warps": 4, "bias_is_halves": False}
MACROS |= {"alpha": 1, "limit": 7, "up_offset": 1}
FP8_MACROS = {"cores": "kE4m3", "activations": "kFp8"}
BF16_MACROS = {"cores": "kBf16", "activations": "kMxfp4"}
KERNELS = [name.removesuffix(".cu") for name in SHARED if name.endswith(".cu")]


class Sm80Kernel(NvidiaKernel):
    architecture = "sm_80"


class Sm89Kernel(NvidiaKernel):
    architecture = "sm_89"


def compile_quietly(kernel, files=SHARED):
    cubin, log = nvrtc.compile_with_log(files, f"{kernel.name}.cu", kernel.options)
    assert not log.strip()
    assert f".text.{kernel.name}".encode() in cubin


@pytest.mark.parametrize("name", [name for name in KERNELS if name != "stage_rows"])
def test_a_shared_kernel_compiles_for_sm_80(name):
    compile_quietly(Sm80Kernel.of(name, **MACROS, **BF16_MACROS))


@pytest.mark.parametrize("name", [name for name in KERNELS if name.startswith("stage_")])
def test_staging_in_fp8_compiles_for_sm_89(name):
    compile_quietly(Sm89Kernel.of(name, **MACROS, **FP8_MACROS))


def test_every_shared_header_compiles_for_sm_80():
    includes = "".join(f'#include "{name}"\n' for name in SHARED if name.endswith(".cuh"))
    files = SHARED | {"all.cu": includes + 'extern "C" __global__ void all() {}'}
    compile_quietly(Sm80Kernel.of("all", **MACROS, **BF16_MACROS), files)


def test_no_file_of_hopper_hides_a_shared_one():
    assert not SHARED.keys() & read_kernels(build.CudaKernel.package, ".cu", ".cuh").keys()
