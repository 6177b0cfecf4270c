"""Experts with any gate, gradients or adapters. steps.py does what follows each product."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mxfp4._backends.reference import Reference
from mxfp4._core.experts import ExpertWeights
from mxfp4._core.gates import is_described
from mxfp4._ops import checks, composition, planning, steps
from mxfp4._ops.grouped import grouped_linear
from mxfp4._ops.low_rank import LowRank, Tiles


def moe_in_pieces(
    x: Tensor,
    experts: ExpertWeights,
    ids: Tensor,
    weights: Tensor,
    *options: Any,
    low_rank: Sequence[LowRank] = (),
) -> Tensor:
    """`moe` within the bound on scratch memory, for a call that nothing traces."""
    out, step = torch.empty_like(x), planning.unfused_piece_tokens(experts, ids.shape[1])
    for first in range(0, len(x), step):
        rows = slice(first, first + step)
        out[rows] = moe(x[rows], experts, ids[rows], weights[rows], *options, low_rank=low_rank)
    return out


def moe(
    x: Tensor,
    experts: ExpertWeights,
    ids: Tensor,
    weights: Tensor,
    *options: Any,
    low_rank: Sequence[LowRank] = (),
) -> Tensor:
    """The tensors are matrices. `options` are the activations, the rule and the back end."""
    gate_up, down, interleaved, glu, _ = experts
    count, _, intermediate = down.shape
    tiles = Tiles(ids, count) if low_rank else None

    def product(index: int, x: Tensor, ids: Tensor) -> Tensor:
        sums = grouped_linear(x, (gate_up, down)[index], ids, *options)
        terms = [term for term in low_rank if term.product == index]
        return sums if tiles is None else tiles.add(sums, x, ids.shape[1], terms)

    def checked_glu(gate: Tensor, up: Tensor) -> Tensor:
        checks.check_gated(gated := glu(gate, up), (len(gate), intermediate))
        return gated

    # Torch does both steps round a plain function, so that a traced call gives the same bits.
    gate, backend = (glu, options[-1]) if is_described(glu) else (checked_glu, Reference.name)
    layer = count, (gate_up.bias, down.bias), interleaved, gate
    form = x.dtype, backend
    both = partial(steps.gate_picks, *form), partial(steps.sum_picks, *form)
    return composition.mixture(x, ids, weights, product, *layer, both)
