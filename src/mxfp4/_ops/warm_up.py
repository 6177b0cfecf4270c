"""Prepares products for every batch size, before their first call."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from mxfp4._backends import candidates, moe_candidates
from mxfp4._backends.base import Backend
from mxfp4._backends.gemm import Gemm
from mxfp4._backends.moe import FEW_PICKS, Layer, Moe, describe_layer, describe_product
from mxfp4._backends.tuning import dispatch
from mxfp4._core.experts import SwiGLU
from mxfp4._core.format import FLOAT_DTYPES
from mxfp4._core.integers import next_power_of_two
from mxfp4._ops import grouped, planning
from mxfp4._runtime.builders import fill_cache
from mxfp4._runtime.program import Kernel


def _at_each_batch_size(largest: Gemm) -> Iterator[Gemm]:
    """Any other batch up to the largest shares its plan with one of these."""
    backend, most = candidates(None, largest.device)[0], largest.m
    tuned = (min(m, most) for m in dispatch.tuned_batch_sizes())
    for m in sorted({*backend.batch_sizes(most), *tuned}):
        yield replace(largest, m=m)


def _ids(tokens: int, top_k: int) -> Tensor:
    return torch.empty((tokens, top_k), dtype=torch.int64, device="meta")


def _routings(most_picks: int) -> Iterator[Tensor]:
    """Ids of each shape that `Backend.moe_kernels` may tell apart."""
    for power in range(next_power_of_two(most_picks).bit_length()):
        picks = 1 << power
        for top_k_power in range(power + 1 if picks <= FEW_PICKS else 1):
            yield _ids(picks >> top_k_power, 1 << top_k_power)


def moe_calls(
    layer: Layer, dtype: torch.dtype, max_tokens: int, backend: Backend | None = None
) -> Iterator[Moe]:
    """Calls that between them need every kernel that the layer can, whatever its routing is."""
    gate_up, down, _, glu, activations, rule = layer
    experts, device = down.shape[0], down.codes.device
    x = torch.empty(0, dtype=dtype, device=device)
    # With a larger top_k, the picks share more of a piece's memory, so it may hold more of them.
    most_tokens = grouped.piece_tokens(layer, x, _ids(1, experts), backend) + 1
    for ids in _routings(min(max_tokens, most_tokens) * experts):
        if type(glu) is SwiGLU:
            yield from (describe_layer(layer, x, ids, ids.to(kind)) for kind in FLOAT_DTYPES)
        else:
            yield from (describe_product(x, s, ids, activations, rule) for s in (gate_up, down))


def prepare_up_to(largest: Iterable[Gemm], moes: Iterable[Moe] = ()) -> None:
    """Builds and loads what each product needs at its own M or a smaller one, and each `Moe`."""
    products = (gemm for gemm in dict.fromkeys(largest) if not gemm.is_empty)
    by_kernels: dict[object, Gemm] = {}
    kernels: list[Kernel] = []
    for product in products:
        kernels += candidates(None, product.device)[0].first_use_kernels(product.device)
        for gemm in _at_each_batch_size(product):
            needed = planning.likely_kernels(gemm)
            kernels += needed
            by_kernels[product, needed] = gemm
    mixes: dict[object, Moe] = {}
    for moe in dict.fromkeys(moes):
        needed = moe_candidates(None, moe.first.device)[0].moe_kernels(moe)
        kernels += needed
        mixes[moe.first.device, needed] = moe
    fill_cache(kernels)
    for gemm in by_kernels.values():
        planning.prepare(gemm, None)
    for moe in mixes.values():
        grouped.prepare(moe, None)
