"""The limits on a launch, and the macros that tell its kernel of the product."""

from dataclasses import replace

import torch

from mxfp4._backends.enumerators import MODE_NAMES, TYPE_NAMES, epilogue_macros
from mxfp4._backends.gemm import Gemm
from mxfp4._core.experts import SwiGLU
from mxfp4._runtime.program import Launch

WARP = 32
SM_REGISTERS = 65536
CTA_RESERVED_BYTES = 1024
_LARGEST_GRID_YZ = 65535

Macros = dict[str, int | str]


def is_launchable(launch: Launch) -> bool:
    return max(launch.grid[1:]) <= _LARGEST_GRID_YZ


def input_macros(gemm: Gemm) -> Macros:
    return {
        "input": TYPE_NAMES[gemm.x.dtype],
        "activations": MODE_NAMES[gemm.x.format],
        "rotate": gemm.prologue.rotation is not None,
        "shape_n": gemm.n,
        "shape_k": gemm.k,
    }


def operand_macros(gemm: Gemm) -> Macros:
    return epilogue_macros(gemm) | input_macros(gemm)


def gate_macros(gemm: Gemm) -> Macros:
    glu, largest = gemm.epilogue.glu or SwiGLU(), torch.finfo(torch.float32).max
    constants = {"alpha": glu.alpha, "limit": glu.limit or 0.0, "up_offset": glu.up_offset}
    return {
        "gated": gemm.epilogue.glu is not None,
        "bias_is_halves": gemm.epilogue.bias_is_halves,
        **{name: repr(max(-largest, min(value, largest))) for name, value in constants.items()},
    }


def with_output(gemm: Gemm, dtype: torch.dtype) -> Gemm:
    return replace(gemm, epilogue=replace(gemm.epilogue, out_dtype=dtype))
