"""The limits on a launch, and the macros that tell its kernel of the product."""

from dataclasses import replace

import torch

from mxfp4._backends.enumerators import (
    GATE_NAMES,
    MODE_NAMES,
    TYPE_NAMES,
    epilogue_macros,
    gate_constants,
    gate_kind,
)
from mxfp4._backends.gemm import Gemm
from mxfp4._runtime.program import Launch

WARP = 32
SM_REGISTERS = 65536
CTA_RESERVED_BYTES = 1024
_LARGEST_GRID_YZ = 65535

Macros = dict[str, int | str]


def is_launchable(launch: Launch) -> bool:
    return max(launch.grid[1:]) <= _LARGEST_GRID_YZ


def _float_macro(value: float) -> str:
    largest = torch.finfo(torch.float32).max
    return repr(max(-largest, min(value, largest)))


def input_macros(gemm: Gemm) -> Macros:
    """All that a staging kernel is told of the product."""
    macros: Macros = {
        "input": TYPE_NAMES[gemm.x.dtype],
        "activations": MODE_NAMES[gemm.x.format],
        "rotate": gemm.prologue.rotation is not None,
        "shape_n": gemm.n,
        "shape_k": gemm.k,
    }
    if norm := gemm.prologue.norm:
        macros |= {"gain": TYPE_NAMES[norm.gain_dtype], "eps": _float_macro(norm.eps)}
    if gemm.epilogue.weight_is_halves:
        macros["weight_is_halves"] = True
    return macros


def operand_macros(gemm: Gemm) -> Macros:
    return epilogue_macros(gemm) | input_macros(gemm)


def gate_macros(gemm: Gemm) -> Macros:
    glu = gemm.epilogue.glu
    constants = gate_constants(glu, no_limit=0.0)
    return {
        "gated": glu is not None,
        "gate": GATE_NAMES[gate_kind(glu)],
        "bias_is_halves": gemm.epilogue.bias_is_halves,
        **{name: _float_macro(value) for name, value in constants.items()},
    }


def dense_epilogue_macros(gemm: Gemm, next_tile_tokens: int = 0) -> Macros:
    """For epilogue/dense.cuh. A gate may write the next product's tiles, of so many tokens."""
    macros: Macros = {}
    if gemm.epilogue.glu:
        macros |= gate_macros(gemm)
        macros |= {"stages_output": next_tile_tokens > 0, "tiles_output": next_tile_tokens > 1}
    if residual := gemm.epilogue.residual_dtype:
        macros["residual"] = TYPE_NAMES[residual]
    return macros


def with_output(gemm: Gemm, dtype: torch.dtype) -> Gemm:
    return replace(gemm, epilogue=replace(gemm.epilogue, out_dtype=dtype))
