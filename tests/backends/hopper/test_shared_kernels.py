"""The kernels under _backends/nvidia serve older GPUs too, with none of Hopper's files."""

import ctypes

import pytest
import torch

from mxfp4._backends.enumerators import GATE_NAMES
from mxfp4._backends.hopper import build
from mxfp4._backends.nvidia.build import NvidiaKernel
from mxfp4._runtime import nvrtc
from mxfp4._runtime.sources import read_kernels
from tests.backends.hopper.test_on_device import pytestmark as needs_hopper

SHARED = NvidiaKernel.sources()
# Every macro that the shared code reads.
MACROS = {"shape_n": 96, "shape_k": 416, "input": "kBf16", "output": "kBf16", "bias": "kBf16"}
MACROS |= {"rotate": True, "threads": 256, "tokens": 16, "features": 128, "experts": 8}
MACROS |= {"row_warps": 2, "warp_tiles": 1, "k_warps": 4, "bias_is_halves": False, "is_second": 0}
MACROS |= {"alpha": 1, "limit": 7, "up_offset": 1, "gated": True, "stages_output": False}
MACROS |= {"tiles_output": False, "gate": "kSwiglu", "gate_cap": 0, "up_cap": 0}
MACROS |= {"is_shuffled": True, "thread_vectors": 4, "thread_values": 4, "part_ratio": 256}
MACROS |= {"rows": 64, "blocks": 2, "terms": 3}
FP8_MACROS = {"cores": "kE4m3", "activations": "kFp8", "per_token_scales": True}
BF16_MACROS = {"cores": "kBf16", "activations": "kMxfp4", "per_token_scales": False}
KERNELS = [name.removesuffix(".cu") for name in SHARED if name.endswith(".cu")]


class Sm80Kernel(NvidiaKernel):
    architecture = "sm_80"


class Sm89Kernel(NvidiaKernel):
    architecture = "sm_89"


def compile_quietly(kernel, files=SHARED):
    cubin, log = nvrtc.compile_with_log(files, f"{kernel.name}.cu", kernel.options)
    assert not log.strip()
    assert f".text.{kernel.name}".encode() in cubin


@pytest.mark.parametrize("name", KERNELS)
def test_a_shared_kernel_compiles_for_sm_80(name):
    compile_quietly(Sm80Kernel.of(name, **MACROS, **BF16_MACROS))


@pytest.mark.parametrize("name", [name for name in KERNELS if name.startswith("stage_")])
def test_staging_in_fp8_compiles_for_sm_89(name):
    compile_quietly(Sm89Kernel.of(name, **MACROS, **FP8_MACROS))


@pytest.mark.parametrize("gate", GATE_NAMES.values())
def test_every_shared_header_compiles_for_sm_80(gate):
    includes = "".join(f'#include "{name}"\n' for name in SHARED if name.endswith(".cuh"))
    kernel = 'extern "C" __global__ void all(float* x) { x[0] = apply_gate(x[0], x[1]); }'
    macros = MACROS | {"gate": gate, "gate_cap": 4, "up_cap": 25}
    compile_quietly(
        Sm80Kernel.of("all", **macros, **BF16_MACROS), SHARED | {"all.cu": includes + kernel}
    )


def test_no_file_of_hopper_hides_a_shared_one():
    assert not SHARED.keys() & read_kernels(build.CudaKernel.package, ".cu", ".cuh").keys()


PAIR_OPERATIONS = {
    "max_uint16(a, b)": torch.int16,
    "add_then_max_int16(a, b, c)": torch.int16,
    "sub_bf16(a, b)": torch.bfloat16,
    "mul_bf16(a, b)": torch.bfloat16,
    "max_magnitude_bf16(a, b)": torch.bfloat16,
    "min_magnitude_bf16(a, b)": torch.bfloat16,
}


def apply_to_pairs(operation, operands, use_sm90):
    from cuda.bindings import driver

    source = f"""#include "ptx/portable.cuh"
        extern "C" __global__ void apply(const uint3* operands, Pair* results) {{
          const u32 i = blockIdx.x * blockDim.x + threadIdx.x;
          const auto [a, b, c] = operands[i];
          results[i] = {operation};
        }}"""
    options = build.CudaKernel.of("apply", use_sm90=use_sm90).options
    cubin = nvrtc.compile_cubin(SHARED | {"apply.cu": source}, "apply.cu", options)
    results = operands.new_empty(len(operands), 2)
    _, module = driver.cuModuleLoadData(cubin)
    _, function = driver.cuModuleGetFunction(module, b"apply")
    arguments = (operands.data_ptr(), results.data_ptr()), (ctypes.c_void_p,) * 2
    grid, threads = (len(operands) // 256, 1, 1), (256, 1, 1)
    (status,) = driver.cuLaunchKernel(function, *grid, *threads, 0, 0, arguments, 0)
    assert status == driver.CUresult.CUDA_SUCCESS
    return results


@needs_hopper
@pytest.mark.parametrize(("operation", "dtype"), PAIR_OPERATIONS.items())
def test_the_older_gpus_code_gives_the_bits_of_sm_90(operation, dtype):
    generator = torch.Generator().manual_seed(0)
    operands = torch.randint(-(2**15), 2**15, (1 << 20, 3, 2), generator=generator).short()
    edges = torch.tensor([0, 1e-40, 1, 3e38, torch.inf, torch.nan]).bfloat16()
    edges = torch.cat([edges, -edges]).view(torch.int16)
    operands[: len(edges) ** 2, :2, 0] = torch.cartesian_prod(edges, edges)
    older, native = (apply_to_pairs(operation, operands.cuda(), use) for use in (False, True))
    both_nan = older.view(dtype).isnan() & native.view(dtype).isnan()
    assert ((older == native) | both_nan).all()
