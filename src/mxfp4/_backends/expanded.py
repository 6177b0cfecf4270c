"""The backward pass by torch's product, with the weight expanded to floats a piece at a time.

A piece is some of the weight's columns, so each sum is made whole and rounded once.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mxfp4._backends.call import Call
from mxfp4._core.format import BLOCK
from mxfp4._core.integers import ceil_div
from mxfp4._core.tensor import PackedWeight

# Fills a contiguous [N, columns] with one weight's values, from this block of each row on.
Expand = Callable[[int, Tensor], None]
Expander = Callable[[PackedWeight], Expand]

_CPU_PIECE_ELEMENTS = 1 << 22
_GPU_PIECE_ELEMENTS = 1 << 26
_settings_lock = threading.Lock()  # autograd has a thread for each GPU


@contextlib.contextmanager
def _float32_sums() -> Iterator[None]:
    """By default, torch lets cuBLAS round each part of a split sum to bfloat16."""
    settings = torch.backends.cuda.matmul
    with _settings_lock:
        if was_allowed := settings.allow_bf16_reduced_precision_reduction:
            settings.allow_bf16_reduced_precision_reduction = False
        try:
            yield
        finally:
            if was_allowed:
                settings.allow_bf16_reduced_precision_reduction = True


def _multiply(gradient: Tensor, weight: PackedWeight, expander: Expander, out: Tensor) -> None:
    (n, k), expand = weight.shape, expander(weight)
    elements = _CPU_PIECE_ELEMENTS if out.is_cpu else _GPU_PIECE_ELEMENTS
    pieces = ceil_div(k, max(1, elements // (n * BLOCK)) * BLOCK)
    width = ceil_div(k, pieces * BLOCK) * BLOCK  # alike, since a sliver would leave cores idle
    memory = gradient.new_empty(n * width)
    for first in range(0, k, width):
        sums = out[:, first : first + width]
        expand(first // BLOCK, piece := memory[: n * sums.shape[1]].view(n, -1))
        with contextlib.nullcontext() if out.is_cpu else _float32_sums():
            torch.mm(gradient, piece, out=sums)  # which autocast leaves alone


@dataclass(frozen=True)
class ExpandedPlan:
    """A GPU back end's plan to go this way, with its own dequantiser."""


def run(call: Call, expander: Expander, operands: Sequence[Tensor], out: Tensor) -> None:
    """A backward `Run`, which multiplies in the type of `out`. With picks it synchronises."""
    gemm, (gradient, *_, codes, scales) = call.first, operands
    shape, form = (gemm.groups * gemm.n, gemm.k), (gemm.weight.layout, gemm.prologue.rotation)
    weights = PackedWeight._wrap(codes, scales, shape, *form)
    gradient, out = gradient.reshape(gemm.m, gemm.n), out.view(call.out_shape)
    if not call.has_picks:
        _multiply(gradient.to(out.dtype), weights, expander, out)
        return
    ids, order = operands[1].flatten().sort(stable=True)
    starts = torch.searchsorted(ids, torch.arange(gemm.groups + 1, device=ids.device)).tolist()
    for expert in range(gemm.groups):
        if len(rows := order[starts[expert] : starts[expert + 1]]):
            weight, sums = weights._rows(expert * gemm.n, gemm.n), out.new_empty(len(rows), gemm.k)
            _multiply(gradient[rows].to(out.dtype), weight, expander, sums)
            out[rows] = sums
