"""The programs that only convert a tensor: quantize.cu and shuffle.cu."""

import math

import torch

from mxfp4._backends.enumerators import TYPE_NAMES
from mxfp4._backends.gemm import Gemm
from mxfp4._backends.nvidia.build import NvidiaKernel
from mxfp4._backends.nvidia.operands import SHUFFLED_WEIGHT, quantize_operands, shuffle_operands
from mxfp4._core.format import BLOCK, Rule
from mxfp4._core.integers import ceil_div
from mxfp4._core.layouts import SHUFFLED
from mxfp4._runtime.program import Launch, Program

_THREADS = 256
_QUANTIZE_LANE_VALUES = 16


def quantize_program(
    kernels: type[NvidiaKernel], dtype: torch.dtype, rows: int, k: int, rule: Rule
) -> Program:
    kernel = kernels.of("quantize", input=TYPE_NAMES[dtype], rotate=False, threads=_THREADS)
    grid = ceil_div(rows * k, _THREADS * _QUANTIZE_LANE_VALUES), 1, 1
    return Program((Launch(kernel, quantize_operands(rows, k, rule), grid, _THREADS),), {})


def shuffle_program(kernels: type[NvidiaKernel], gemm: Gemm) -> Program:
    """Brings a plain weight into the shuffled layout, anew for each call."""
    if gemm.weight.is_shuffled:
        return Program((), {})
    shapes = SHUFFLED.shapes(gemm.n, gemm.k)
    grid = ceil_div(shapes[0][0] * gemm.k // BLOCK, _THREADS), 1, 1
    kernel = kernels.of("shuffle", threads=_THREADS)
    launch = Launch(kernel, shuffle_operands(gemm.n, gemm.k), grid, _THREADS)
    return Program(
        (launch,), dict(zip(SHUFFLED_WEIGHT.values(), map(math.prod, shapes), strict=True))
    )
