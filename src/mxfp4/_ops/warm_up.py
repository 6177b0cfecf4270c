"""Prepares products for every batch size, before their first call."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from mxfp4._backends import candidates
from mxfp4._backends.gemm import Gemm
from mxfp4._backends.tuning import dispatch
from mxfp4._ops import planning
from mxfp4._runtime.builders import fill_cache
from mxfp4._runtime.program import Kernel


def _at_each_batch_size(largest: Gemm) -> Iterator[Gemm]:
    """Any other batch up to the largest shares its plan with one of these."""
    backend, most = candidates(None, largest.device)[0], largest.m
    tuned = (min(m, most) for m in dispatch.tuned_batch_sizes())
    for m in sorted({*backend.batch_sizes(most), *tuned}):
        yield replace(largest, m=m)


def prepare_up_to(largest: Iterable[Gemm]) -> None:
    """Builds and loads all that each product needs, at its own M and at any smaller one."""
    products = (gemm for gemm in dict.fromkeys(largest) if not gemm.is_empty)
    by_kernels: dict[object, Gemm] = {}
    kernels: list[Kernel] = []
    for product in products:
        kernels += candidates(None, product.device)[0].first_use_kernels(product.device)
        for gemm in _at_each_batch_size(product):
            needed = planning.likely_kernels(gemm)
            kernels += needed
            by_kernels[product, needed] = gemm
    fill_cache(kernels)
    for gemm in by_kernels.values():
        planning.prepare(gemm, None)
