"""Packs tensors into the kernels' arguments and calls them."""

import ctypes
import math
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mxfp4._backends.base import Multiply
from mxfp4._backends.cpu.threads import THREAD_POOL, thread_pool
from mxfp4._backends.gemm import FP4, Gemm
from mxfp4._backends.moe import Mix, Moe
from mxfp4._core.experts import Stack, SwiGLU
from mxfp4._core.format import BLOCK, RULE_CARRIES, Rule
from mxfp4._core.memory import address
from mxfp4._core.tensor import MXFP4Tensor, PackedWeight

# The enumerators and structs of operands.h.
_TYPES = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2, FP4: 3, None: 3}
_MODES = {"unquantized": 0, "mxfp4": 1, "fp8": 2}
_ACTIVATIONS, _WEIGHT, _OUTPUT = "QQqqqqqq", "QQqq", "QqQq"
_MULTIPLY_OPERANDS = struct.Struct(f"={THREAD_POOL}{_ACTIVATIONS}{_WEIGHT}{_OUTPUT}q")
_QUANTIZE_OPERANDS = struct.Struct(f"={THREAD_POOL}{_ACTIVATIONS}QQ")
_PICKS, _STACK, _GATE = "QqqqQq", f"{_WEIGHT}Qqq", "dddq"
_MOE_OPERANDS = struct.Struct(f"={THREAD_POOL}{_ACTIVATIONS}{_PICKS}{_STACK}{_STACK}{_GATE}Qq")


def _rows(tensor: Tensor) -> tuple[Tensor, int]:
    """The tensor as evenly spaced rows, and the bytes from one to the next."""
    if not tensor.is_contiguous():
        tensor = tensor.reshape(-1, tensor.shape[-1])
        if tensor.stride(1) == 1:
            return tensor, tensor.stride(0) * tensor.itemsize
        tensor = tensor.contiguous()
    return tensor, tensor.shape[-1] * tensor.itemsize


def prepare(gemm: Gemm, library: ctypes.CDLL) -> Multiply:
    call, pack = library.mxfp4_multiply, _MULTIPLY_OPERANDS.pack
    m, n, k, mode = gemm.m, gemm.n, gemm.k, _MODES[gemm.x.format]
    x_form = m, k // BLOCK, _TYPES[gemm.x.dtype], RULE_CARRIES[gemm.x.rule or "floor"]
    shuffled, prequantized = gemm.weight.is_shuffled, not gemm.x.is_float
    rotate = gemm.x.rotation is not None
    out_type, bias_type = _TYPES[gemm.epilogue.out_dtype], _TYPES[gemm.epilogue.bias_dtype]

    # Copies stay in locals until the call returns.
    def multiply(
        x: Any, weight: MXFP4Tensor | PackedWeight, bias: Tensor | None, out: Tensor
    ) -> None:
        x_scales_address = bias_address = 0
        if prequantized:
            x, x_scales = x.codes, x.scales.contiguous()
            x_scales_address = x_scales.data_ptr()
        x, row_bytes = _rows(x)
        codes, scales = weight._codes, weight._scales
        if not shuffled:
            codes, scales = codes.contiguous(), scales.contiguous()
        if bias is not None:
            bias = bias.contiguous()
            bias_address = bias.data_ptr()
        operands = pack(
            *thread_pool(),
            x.data_ptr(),
            x_scales_address,
            row_bytes,
            *x_form,
            rotate,
            codes.data_ptr(),
            scales.data_ptr(),
            n,
            shuffled,
            out.data_ptr(),
            out_type,
            bias_address,
            bias_type,
            mode,
        )
        if not call(operands):
            raise MemoryError(f"no memory for the activations of a {m}x{n}x{k} product")

    return multiply


def prepare_moe(moe: Moe, library: ctypes.CDLL) -> Mix:
    first = moe.first
    glu = first.epilogue.glu or SwiGLU()
    x_form = moe.tokens, first.k // BLOCK, _TYPES[first.x.dtype]
    carry, mode = RULE_CARRIES[first.x.rule or "floor"], _MODES[first.x.format]
    picks_form = moe.ids_dtype.itemsize, moe.top_k, first.groups
    gate = glu.alpha, glu.limit or math.inf, glu.up_offset, first.epilogue.bias_is_halves
    forms = [
        (p.n, p.weight.is_shuffled, _TYPES[p.epilogue.bias_dtype], p.x.rotation is not None)
        for p in moe.products
    ]

    def mix(
        x: Tensor,
        stacks: Sequence[Stack],
        ids: Tensor,
        weights: Tensor | None,
        out: Tensor,
    ) -> None:
        fields = [0] * (2 * len(_STACK))
        for start, stack, form in zip((0, len(_STACK)), stacks, forms, strict=False):
            n, shuffled, *rest = form
            weight = stack.codes.data_ptr(), stack.scales.data_ptr(), n, shuffled
            fields[start : start + len(_STACK)] = *weight, address(stack.bias), *rest
        packed = _MOE_OPERANDS.pack(
            *thread_pool(),
            *(x.data_ptr(), 0, first.k * x.itemsize, *x_form, carry, False),
            *(ids.data_ptr(), *picks_form, address(weights), _TYPES[moe.routing_dtype]),
            *fields,
            *gate,
            out.data_ptr(),
            mode,
        )
        if not library.mxfp4_moe(packed):
            raise MemoryError(f"no memory to take {moe.tokens} tokens through their experts")

    return mix


def quantize(x: Tensor, rule: Rule, library: ctypes.CDLL, rotate: bool = False) -> MXFP4Tensor:
    *leading, k = x.shape
    codes, scales = (x.new_empty((*leading, k // per), dtype=torch.uint8) for per in (2, BLOCK))
    values, row_bytes = _rows(x)
    form = math.prod(leading), k // BLOCK, _TYPES[x.dtype], RULE_CARRIES[rule], rotate
    library.mxfp4_quantize(
        _QUANTIZE_OPERANDS.pack(
            *thread_pool(),
            values.data_ptr(),
            0,
            row_bytes,
            *form,
            codes.data_ptr(),
            scales.data_ptr(),
        )
    )
    return MXFP4Tensor(codes, scales)
