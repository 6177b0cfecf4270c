"""The specification, in plain torch, on any device."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from mxfp4._backends.base import Backend, Multiply
from mxfp4._backends.gemm import Gemm
from mxfp4._backends.moe import Mix, Moe
from mxfp4._core.experts import Stack, alternate
from mxfp4._core.format import BLOCK, Rule, decode, encode, round_to_fp8
from mxfp4._core.layouts import PLAIN
from mxfp4._core.rotation import rotate
from mxfp4._core.tensor import MXFP4Tensor, PackedWeight

# Work is done on about this many elements at a time, to bound the temporaries.
_CPU_SLAB_ELEMENTS = 1 << 21
_GPU_SLAB_ELEMENTS = 1 << 25


def _slabs(rows: int, width: int, device: torch.device) -> list[slice]:
    elements = _CPU_SLAB_ELEMENTS if device.type == "cpu" else _GPU_SLAB_ELEMENTS
    step = max(1, elements // width)
    return [slice(start, start + step) for start in range(0, rows, step)]


def _widest(device: torch.device) -> torch.dtype:
    # Neither autocast nor TF32 touches float64. Apple's GPUs lack it.
    return torch.float32 if device.type == "mps" else torch.float64


def _multiply(
    gemm: Gemm,
    x: Tensor | MXFP4Tensor,
    weight: MXFP4Tensor | PackedWeight,
    bias: Tensor | None,
    out: Tensor,
) -> None:
    m, n, k, device = gemm.m, gemm.n, gemm.k, gemm.device
    wide = _widest(device)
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


def _expert_product(gemm: Gemm, x: Tensor, stack: Stack, expert: int) -> Tensor:
    """x [rows, K] through one expert, with any gate, and not yet rounded."""
    out = x.new_empty((len(x), gemm.n), dtype=_widest(x.device))
    if (bias := stack.bias) is not None:
        bias = (alternate(bias) if gemm.epilogue.bias_is_halves else bias)[expert]
    weight = stack.packed()._rows(expert * gemm.n, gemm.n)
    _multiply(replace(gemm, m=len(x)), rotate(x) if gemm.x.rotation else x, weight, bias, out)
    return glu(out[:, 0::2], out[:, 1::2]) if (glu := gemm.epilogue.glu) else out


def _mix(
    moe: Moe,
    x: Tensor,
    stacks: Sequence[Stack],
    ids: Tensor,
    weights: Tensor | None,
    out: Tensor,
) -> None:
    # Twice N, since the gate has temporaries of its own.
    for slab in _slabs(len(x), 2 * max(moe.first.n, moe.first.k), x.device):
        totals = torch.zeros_like(x[slab], dtype=_widest(x.device))
        for expert in range(moe.first.groups):
            picked = ids[slab] == expert
            # A GPU would have to synchronise to find the tokens, so there all are multiplied.
            tokens = picked.any(1).nonzero().squeeze(1) if x.is_cpu else slice(None)
            if not len(picked := picked[tokens]):
                continue
            y = _expert_product(moe.first, x[slab][tokens], stacks[0], expert)
            if moe.second is None or weights is None:
                picks = out.view(*ids.shape, -1)[slab]
                picks[tokens] = y[:, None].to(out.dtype).where(picked[..., None], picks[tokens])
                continue
            y = _expert_product(moe.second, y.to(x.dtype), stacks[1], expert)
            shares = weights[slab][tokens].to(y.dtype).where(picked, 0).sum(1, keepdim=True)
            totals[tokens] += (shares * y).where(picked.any(1, keepdim=True), 0)
        if moe.second:
            out[slab] = totals


class Reference(Backend):
    name = "reference"
    layout = PLAIN
    status = "the specification, in plain torch; slow"
    runs_experts = True

    def refusal(self, device: torch.device) -> None:
        return None

    def prepare(self, gemm: Gemm) -> Multiply:
        return partial(_multiply, gemm)

    def prepare_moe(self, moe: Moe) -> Mix:
        return partial(_mix, moe)

    def quantize(self, x: Tensor, rule: Rule) -> MXFP4Tensor:
        *leading, k = x.shape
        rows = x.reshape(-1, k)
        codes = rows.new_empty((len(rows), k // 2), dtype=torch.uint8)
        scales = rows.new_empty((len(rows), k // BLOCK), dtype=torch.uint8)
        for slab in _slabs(len(rows), k, x.device):
            codes[slab], scales[slab] = encode(rows[slab], rule)
        return MXFP4Tensor(codes.view(*leading, -1), scales.view(*leading, -1))
