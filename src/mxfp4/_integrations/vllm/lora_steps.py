"""The steps after each of the experts' products, with the adapters' terms added in.

`torch.compile` makes a launch or two of each. Step by step they would take dozens. A skipped pick's
sums were never written, and so may be anything.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mxfp4._core.gates import Glu
from mxfp4._ops import composition


class Factors(NamedTuple):
    """The adapters of one weight, in vLLM's slots. A slot that is not in use holds zeros."""

    a: Tensor  # [slots, experts, rank, K]. Experts that share a factor have it only once.
    b: Tensor  # [slots, experts, N, rank]


class Picks(NamedTuple):
    ids: Tensor  # [T, top_k]
    experts: int
    slots: Tensor  # [T], with -1 for no adapter

    def kept(self, sums: Tensor) -> Tensor:
        return sums.where(composition.is_kept(self.ids, self.experts).reshape(-1, 1), 0)

    def _own(self, factor: Tensor) -> Tensor:
        """Inductor reads it in place, and makes no copy for each pick."""
        slots, experts = factor.shape[:2]
        return factor[self.slots.clamp(0, slots - 1)[:, None], self.ids.clamp(0, experts - 1)]

    def terms(self, x: Tensor, factors: Factors) -> Tensor:
        """[T * top_k, N], from x [T, top_k or 1, K]."""
        low = (self._own(factors.a) * x[:, :, None].float()).sum(3)
        terms = (self._own(factors.b) * low[:, :, None]).sum(3)
        has_term = composition.is_kept(self.ids, self.experts)
        has_term &= composition.is_kept(self.slots, len(factors.a))[:, None]
        return terms.where(has_term[:, :, None], 0).flatten(0, 1)


def gates_and_ups(rows: Tensor, alternate: bool, dim: int) -> tuple[Tensor, ...]:
    if alternate:
        return torch.unflatten(rows, dim, (-1, 2)).unbind(dim + 1)
    return rows.chunk(2, dim)


@torch.compile
def gate(
    sums: Tensor,
    terms: tuple[Tensor, ...] | tuple[Factors, ...],
    x: Tensor,
    picks: Picks,
    bias: Tensor | None,
    interleaved: bool,
    glu: Glu,
) -> Tensor:
    """It is given the terms of the gates and of the ups, or else the factors to make them from."""
    for_gates, for_ups = (
        each if isinstance(each, Tensor) else picks.terms(x[:, None], each) for each in terms
    )

    def adapted(gates: Tensor, ups: Tensor) -> Tensor:
        return glu(gates + for_gates, ups + for_ups)

    layer = picks.ids, picks.experts, bias, interleaved
    return composition.gate_picks(picks.kept(sums), *layer, adapted).to(x.dtype)


@torch.compile
def total(
    sums: Tensor,
    terms: Tensor | Factors,
    gated: Tensor,
    picks: Picks,
    weights: Tensor,
    bias: Tensor | None,
) -> Tensor:
    """It is given terms [T, top_k, N] that are weighted already, or else their factors."""
    layer, sums = (picks.ids, weights, picks.experts, bias), picks.kept(sums)
    if isinstance(terms, Tensor):
        result = composition.sum_picks(sums, *layer) + terms.sum(1, dtype=torch.float32)
    else:
        x = gated.view(*picks.ids.shape, gated.shape[1])
        result = composition.sum_picks(sums + picks.terms(x, terms), *layer)
    return result.to(gated.dtype)
