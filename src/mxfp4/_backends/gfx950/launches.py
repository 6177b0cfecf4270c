"""What the plans' launches share: the members of kernels/operands.hpp, and quantize.hip."""

import math
from typing import Any

import torch

from mxfp4._backends.call import WEIGHT_OPERANDS
from mxfp4._backends.enumerators import GATE_NAMES, TYPE_NAMES, epilogue_macros, gate_kind
from mxfp4._backends.gemm import FP4, Gemm
from mxfp4._backends.gfx950 import formats
from mxfp4._backends.gfx950.build import HipKernel
from mxfp4._backends.gfx950.chip import K_BLOCK, K_TILE, PAIR_ROWS
from mxfp4._core.format import BLOCK, RULE_CARRIES, Rule
from mxfp4._core.integers import ceil_div
from mxfp4._core.layouts import SHUFFLED
from mxfp4._runtime.program import Launch, Program

LANE_FEATURES = 4
_QUANTIZE_THREADS = 256

Members = dict[str, Any]  # of a struct in operands.hpp


def matrix(name: str) -> Members:
    """Two scratch buffers."""
    return {"codes": f"{name}_codes", "scales": f"{name}_scales"}


def activations(rows: int, k: int, rule: Rule | None) -> Members:
    return {
        "values": "x",
        "scales": "x_scales",
        "row_bytes": "row_bytes",
        "tokens": rows,
        "blocks": k // BLOCK,
        "rule_carry": RULE_CARRIES[rule] if rule else 0,
    }


def operands(x: Members, **given: Any) -> Members:
    """An `Operands`, from its members and those of its `Buffers`. The others are zeros."""
    buffers = {name: given.pop(name, None) for name in ("staged_x", "bias", "partial_sums")}
    return {
        "x": x,
        "buffers": buffers,
        **dict.fromkeys(("weight", "out", "picks", "gate")),
        **given,
    }


def product_operands(gemm: Gemm, index: int = 0, **given: Any) -> Members:
    """Those of a call's first or second product, unless they are `given`."""
    codes, scales, bias = WEIGHT_OPERANDS[index]
    packed = {"codes": codes, "scales": scales}
    weight = packed if gemm.weight.is_shuffled else matrix(f"shuffled_{index}")
    x = activations(gemm.m, gemm.k, gemm.x.rule) | given.pop("x", {})
    return operands(x, **{"weight": weight, "out": "out", "bias": bias, **given})


def output_macros(gemm: Gemm) -> dict[str, int | str]:
    return {
        **epilogue_macros(gemm),
        "shape_n": gemm.n,
        "gated": bool(gemm.epilogue.glu),
        "gate": GATE_NAMES[gate_kind(gemm.epilogue.glu)],
        "bias_is_halves": gemm.epilogue.bias_is_halves,
    }


def launch(kernel: HipKernel, arguments: Members, workgroups: int, threads: int) -> Launch:
    return Launch(kernel, arguments, (workgroups, 1, 1), threads)


def _quantize(dtype: torch.dtype, rows: int, k: int, arguments: Members, **macros: Any) -> Launch:
    usual: Members = {
        "format": formats.FP4.name,
        "tokens": PAIR_ROWS,
        "rotates": False,
        "sorted": False,
    }
    kernel = HipKernel.of(
        "quantize", input=TYPE_NAMES[dtype], threads=_QUANTIZE_THREADS, **usual | macros
    )
    workgroups = ceil_div(rows, PAIR_ROWS) * ceil_div(k, K_TILE)
    return launch(kernel, arguments, workgroups, _QUANTIZE_THREADS)


def quantize_program(
    dtype: torch.dtype, rows: int, k: int, rule: Rule, rotates: bool = False
) -> Program:
    result = {"codes": "codes", "scales": "scales"}
    arguments = operands(activations(rows, k, rule), staged_x=result)
    return Program((_quantize(dtype, rows, k, arguments, layout="kPlain", rotates=rotates),), {})


def staged_buffers(name: str, gemm: Gemm, tiles: int, tile_tokens: int) -> dict[str, int]:
    """For a `StagedMatrix` of the product's activations."""
    rows, format = tiles * tile_tokens, formats.format_of(gemm)
    codes = rows * ceil_div(gemm.k, K_BLOCK) * format.k_block_bytes
    scales = math.prod(SHUFFLED.shapes(rows, gemm.k)[1]) if format.has_scales else 0
    return dict(zip(matrix(name).values(), (codes, scales), strict=True))


def stage(gemm: Gemm, rows: int, tile_tokens: int, arguments: Members) -> Launch:
    """If the arguments have picks, `rows` counts their slots."""
    return _quantize(
        gemm.x.dtype,
        rows,
        gemm.k,
        arguments,
        layout="kStaged",
        format=formats.format_of(gemm).name,
        tokens=tile_tokens,
        rotates=bool(gemm.prologue.rotation),
        sorted=bool(arguments["picks"]),
    )


def shuffle(gemm: Gemm, index: int = 0) -> Program:
    """Brings a plain weight into the shuffled layout, anew for each call."""
    if gemm.weight.is_shuffled:
        return Program((), {})
    rows, k, result = gemm.groups * gemm.n, gemm.k, matrix(f"shuffled_{index}")
    codes, scales, _ = WEIGHT_OPERANDS[index]
    plain = activations(rows, k, None) | {"values": codes, "scales": scales, "row_bytes": k // 2}
    rearrange = _quantize(FP4, rows, k, operands(plain, staged_x=result), layout="kShuffled")
    sizes = map(math.prod, SHUFFLED.shapes(rows, k))
    return Program((rearrange,), dict(zip(result.values(), sizes, strict=True)))
