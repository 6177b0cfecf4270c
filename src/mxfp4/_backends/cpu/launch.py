"""Calls the library's entry points, as programs of one launch each."""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mxfp4._backends.call import WEIGHT_OPERANDS, Call, Run
from mxfp4._backends.cpu import build, threads
from mxfp4._backends.entry import QUANTIZER_ENTRY, as_rows, call_entry
from mxfp4._backends.enumerators import GATE_NAMES, MODE_NAMES, TYPE_NAMES, gate_constants
from mxfp4._backends.gemm import FP4, Epilogue, Gemm
from mxfp4._core.format import BLOCK, RULE_CARRIES, Rule
from mxfp4._core.layouts import PLAIN, SHUFFLED
from mxfp4._core.tensor import MXFP4Tensor, PackedWeight
from mxfp4._runtime.launcher import Bound, Entry, Start, bind
from mxfp4._runtime.program import Launch, Program

Members = dict[str, Any]  # of a struct in operands.h


_CPU = torch.device("cpu")
_POOL = {"parallel_for": "parallel_for", "threads": "threads"}


def _type(dtype: torch.dtype | None) -> str:
    return TYPE_NAMES[dtype or FP4]  # the type of an absent tensor is never read


def _activations(dtype: torch.dtype, rows: int, k: int, rule: Rule | None, rotate: bool) -> Members:
    return {
        "data": "x",
        "scales": "x_scales",
        "row_bytes": "row_bytes",
        "rows": rows,
        "blocks": k // BLOCK,
        "type": _type(dtype),
        "rule_carry": RULE_CARRIES[rule or "floor"],
        "rotate": rotate,
    }


def _stack(gemm: Gemm, product: int) -> Members:
    codes, scales, bias = WEIGHT_OPERANDS[product]
    weight = {"codes": codes, "scales": scales, "rows": gemm.n, "shuffled": gemm.weight.is_shuffled}
    return {
        "first": weight,
        "bias": bias,
        "bias_type": _type(gemm.epilogue.bias_dtype),
        "rotate": gemm.prologue.rotation is not None,
    }


def _gate(epilogue: Epilogue) -> Members:
    assert epilogue.glu
    return {
        "kind": GATE_NAMES[epilogue.glu._kind],
        **gate_constants(epilogue.glu, no_limit=math.inf),
        "bias_is_halves": epilogue.bias_is_halves,
    }


def _picks(call: Call) -> Members:
    return {
        "ids": "ids",
        "id_bytes": call.ids_dtype and call.ids_dtype.itemsize,
        "top_k": call.top_k,
        "experts": call.first.groups,
        "weights": "routing_weights",
        "weight_type": _type(call.routing_dtype),
    }


def _experts(call: Call) -> Members:
    return {
        "picks": _picks(call),
        "gate_up": _stack(call.first, 0),
        "down": call.second and _stack(call.second, 1),
        "gate": call.second and _gate(call.first.epilogue),
        "out": "out",
    }


def _dense(gemm: Gemm) -> Members:
    types = {"type": _type(gemm.epilogue.out_dtype), "bias_type": _type(gemm.epilogue.bias_dtype)}
    return {"weight": _stack(gemm, 0)["first"], "out": {"data": "out", "bias": "bias", **types}}


def _fused(gemm: Gemm) -> Members:
    norm, epilogue = gemm.prologue.norm, gemm.epilogue
    return {
        **_dense(gemm),
        "norm": norm and {"gain": "gain", "gain_type": _type(norm.gain_dtype), "eps": norm.eps},
        "is_gated": epilogue.glu is not None,
        "gate": epilogue.glu and _gate(epilogue),
        "residual": "residual",
        "residual_type": _type(epilogue.residual_dtype),
    }


def _backward(call: Call) -> Members:
    gemm = call.first
    return {
        "gradient": "x",
        "gradient_type": _type(gemm.x.dtype),
        "rows": gemm.m,
        "picks": _picks(call),
        "weight": _stack(gemm, 0)["first"],
        "blocks": gemm.k // BLOCK,
        "rotated": gemm.prologue.rotation is not None,
        "out": "out",
        "out_type": _type(call.out_dtype),
    }


def _bind(function: str, members: Members, entry: Entry, kernel: str) -> Bound:
    def load(launches: Sequence[Launch], gpu: int) -> Start:
        run = getattr(build.load(kernel), function)
        run.restype = ctypes.c_bool

        def start(packed: bytes, queue: int) -> None:
            if not run(packed):
                rows = members.get("x", members)["rows"]
                raise MemoryError(f"no memory for the activations of {rows} tokens")

        return start

    entry = entry._replace(
        lines=[*entry.lines, "parallel_for, threads = thread_pool()"],
        scope={**entry.scope, "thread_pool": threads.thread_pool},
    )
    launch = Launch(build.LibraryFunction(function, (kernel,)), {"pool": _POOL, **members})
    return bind(Program((launch,), {}), entry, load, _CPU, 0, int)  # a CPU has no queues


def prepare(call: Call, kernel: str) -> Run:
    gemm, entry = call.first, call_entry(call, 1, math.inf)
    if gemm.is_backward:
        return _bind("mxfp4_backward", _backward(call), entry, kernel)
    rotate = bool(gemm.prologue.rotation) and not call.has_picks  # each stack says so for itself
    x = _activations(gemm.x.dtype, call.tokens, gemm.k, gemm.x.rule, rotate)
    if call.has_picks:
        function, members = "mxfp4_moe", _experts(call)
    elif gemm.is_fused:
        function, members = "mxfp4_fused", _fused(gemm)
    else:
        function, members = "mxfp4_multiply", _dense(gemm)
    return _bind(function, {"x": x, "mode": MODE_NAMES[gemm.x.format], **members}, entry, kernel)


@functools.lru_cache(maxsize=256)
def _quantizer(
    dtype: torch.dtype, k: int, rule: Rule, rotate: bool, is_transposed: bool, kernel: str
) -> Bound:
    x = _activations(dtype, 0, k, rule, rotate) | {"rows": "rows"}
    entry = QUANTIZER_ENTRY._replace(parameters=(*QUANTIZER_ENTRY.parameters, "rows"))
    members = {"x": x, "codes": "codes", "scales": "scales", "is_transposed": is_transposed}
    return _bind("mxfp4_quantize", members, entry, kernel)


def quantize(x: Tensor, rule: Rule, kernel: str, rotate: bool = False) -> MXFP4Tensor:
    *leading, k = x.shape
    codes, scales = (x.new_empty((*leading, k // per), dtype=torch.uint8) for per in (2, BLOCK))
    is_transposed = x.ndim == 2 and x.stride(0) == 1 and x.stride(1) != 1
    lines, line_bytes = as_rows(x.T if is_transposed else x, 1, math.inf)
    run = _quantizer(x.dtype, k, rule, rotate, is_transposed, kernel)
    run(lines.data_ptr(), line_bytes, codes.data_ptr(), scales.data_ptr(), math.prod(leading))
    return MXFP4Tensor(codes, scales)


@functools.cache
def _dequantizer(dtype: torch.dtype, is_shuffled: bool, is_rotated: bool, kernel: str) -> Bound:
    weight = {"codes": "codes", "scales": "scales", "rows": "rows", "shuffled": is_shuffled}
    others = {name: name for name in ("row_blocks", "first_block", "blocks", "out")}
    members = {"weight": weight, "rotated": is_rotated, "type": _type(dtype), **others}
    return _bind("mxfp4_dequantize", members, Entry(("codes", "scales", "rows", *others)), kernel)


def expand(weight: PackedWeight, kernel: str, first_block: int, out: Tensor) -> None:
    """An `expanded.Expand`, which undoes any rotation."""
    run = _dequantizer(out.dtype, weight._layout is SHUFFLED, bool(weight.rotation), kernel)
    (n, k), addresses = weight.shape, (weight._codes.data_ptr(), weight._scales.data_ptr())
    run(*addresses, n, k // BLOCK, first_block, out.shape[-1] // BLOCK, out.data_ptr())


def dequantize(x: MXFP4Tensor, dtype: torch.dtype, kernel: str) -> Tensor:
    codes, scales = (tensor.reshape(-1, tensor.shape[-1]) for tensor in (x.codes, x.scales))
    weight = PackedWeight._wrap(codes, scales, (len(codes), x.shape[-1]), PLAIN, x.rotation)
    expand(weight, kernel, 0, out := x.codes.new_empty(x.shape, dtype=dtype))
    return out
