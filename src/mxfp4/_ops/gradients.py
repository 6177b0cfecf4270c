"""The backward pass. It is plain torch, and passes straight through any activation quantiser.

Weights are dequantised a slab at a time, so no float copy of one is made or kept.
"""

import torch
from torch import Tensor

from mxfp4._core.experts import Stack
from mxfp4._core.format import BLOCK, decode
from mxfp4._core.rotation import unrotate
from mxfp4._core.tensor import PackedWeight

_CPU_SLAB_ELEMENTS = 1 << 21
_GPU_SLAB_ELEMENTS = 1 << 25


def input_gradient(gradient: Tensor, weight: PackedWeight) -> Tensor:
    """`gradient` [M, N] times the weight's values [N, K], as float32."""
    n, k = weight.shape
    # bfloat16 holds every weight exactly, and is what a GPU multiplies quickly.
    is_narrow = gradient.dtype == torch.bfloat16 and not gradient.is_cpu
    gradient = gradient if is_narrow else gradient.float()
    total = gradient.new_zeros((len(gradient), k), dtype=torch.float32)
    elements = _CPU_SLAB_ELEMENTS if gradient.is_cpu else _GPU_SLAB_ELEMENTS
    step = max(1, elements // max(1, k * BLOCK)) * BLOCK
    with torch.autocast(gradient.device.type, enabled=False):
        for first in range(0, n, step):
            slab = weight._rows(first, min(step, n - first)).unpack()
            values = decode(slab.codes, slab.scales, gradient.dtype)
            total += gradient[:, first : first + step] @ values
    return unrotate(total) if weight.rotation else total


def picks_gradient(gradient: Tensor, stack: Stack, ids: Tensor) -> Tensor:
    """`input_gradient` with each row's own expert, and zeros for skipped picks. It synchronises."""
    (count, n, k), weights, ids = stack.shape, stack.packed(), ids.flatten()
    result = gradient.new_zeros((len(ids), k), dtype=torch.float32)
    for expert in set(ids.tolist()):
        if 0 <= expert < count:
            rows = (ids == expert).nonzero().squeeze(1)
            result[rows] = input_gradient(gradient[rows], weights._rows(expert * n, n))
    return result
