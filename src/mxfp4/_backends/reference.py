"""The specification, in plain torch, on any device."""

from functools import partial

import torch
from torch import Tensor

from mxfp4._backends.base import Backend, Multiply
from mxfp4._backends.gemm import Gemm
from mxfp4._core.format import BLOCK, Rule, decode, encode, round_to_fp8
from mxfp4._core.layouts import PLAIN
from mxfp4._core.tensor import MXFP4Tensor, PackedWeight

# Work is done on about this many elements at a time, to bound the temporaries.
_CPU_SLAB_ELEMENTS = 1 << 21
_GPU_SLAB_ELEMENTS = 1 << 25


def _slabs(rows: int, width: int, device: torch.device) -> list[slice]:
    elements = _CPU_SLAB_ELEMENTS if device.type == "cpu" else _GPU_SLAB_ELEMENTS
    step = max(1, elements // width)
    return [slice(start, start + step) for start in range(0, rows, step)]


def _multiply(
    gemm: Gemm,
    x: Tensor | MXFP4Tensor,
    weight: MXFP4Tensor | PackedWeight,
    bias: Tensor | None,
    out: Tensor,
) -> None:
    m, n, k, device = gemm.m, gemm.n, gemm.k, gemm.device
    # Neither autocast nor TF32 touches float64. Apple's GPUs lack it.
    wide = torch.float32 if device.type == "mps" else torch.float64
    codes, scales = gemm.weight.layout.unpack(weight._codes, weight._scales, n, k)
    if isinstance(x, MXFP4Tensor):
        x = MXFP4Tensor(x.codes.reshape(m, -1), x.scales.reshape(m, -1))
    else:
        x = x.reshape(m, k)
    rule = gemm.x.rule

    for tokens in _slabs(m, k, device):
        if isinstance(x, MXFP4Tensor):
            values = decode(x.codes[tokens], x.scales[tokens])
        elif rule:
            values = decode(*encode(x[tokens], rule))
        else:
            values = round_to_fp8(x[tokens]) if gemm.x.format == "fp8" else x[tokens]
        values = values.to(wide)
        for features in _slabs(n, max(k, len(values)), device):
            product = values @ decode(codes[features], scales[features]).to(wide).T
            if bias is not None:
                product += bias[features]
            out.view(m, n)[tokens, features] = product


class Reference(Backend):
    name = "reference"
    layout = PLAIN
    status = "the specification, in plain torch; slow"

    def refusal(self, device: torch.device) -> None:
        return None

    def prepare(self, gemm: Gemm) -> Multiply:
        return partial(_multiply, gemm)

    def quantize(self, x: Tensor, rule: Rule) -> MXFP4Tensor:
        *leading, k = x.shape
        rows = x.reshape(-1, k)
        codes = rows.new_empty((len(rows), k // 2), dtype=torch.uint8)
        scales = rows.new_empty((len(rows), k // BLOCK), dtype=torch.uint8)
        for slab in _slabs(len(rows), k, x.device):
            codes[slab], scales[slab] = encode(rows[slab], rule)
        return MXFP4Tensor(codes.view(*leading, -1), scales.view(*leading, -1))
