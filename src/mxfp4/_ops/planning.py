"""Turns a checked product into a function that launches it, on the back end that suits it."""

from dataclasses import replace

from torch import Tensor

from mxfp4._backends import candidates, first_that_builds
from mxfp4._backends.base import Backend, Multiply
from mxfp4._backends.gemm import Gemm
from mxfp4._backends.tuning import dispatch
from mxfp4._core.rotation import rotate, rotated_dtype
from mxfp4._runtime.program import Kernel


def prepare(gemm: Gemm, backend: str | None) -> Multiply:
    backends = candidates(backend, gemm.device)
    if gemm.groups != 1:
        raise NotImplementedError("a grouped product needs its picks; describe it in a Moe")
    if gemm.is_empty:
        return _empty_product
    return first_that_builds(dispatch.ordered(backends, gemm), lambda b: _prepare_on(b, gemm))


def likely_kernels(gemm: Gemm) -> tuple[Kernel, ...]:
    """What `prepare` will build, unless a build fails."""
    backend = dispatch.ordered(candidates(None, gemm.device), gemm)[0]
    gemm = as_seen_by(backend, gemm)
    return backend.kernels(gemm, dispatch.first_plan(backend, gemm))


def as_seen_by(backend: Backend, gemm: Gemm) -> Gemm:
    """A back end that does not rotate x gets it rotated."""
    if not gemm.x.rotation or backend.rotates(gemm):
        return gemm
    x = replace(gemm.x, rotation=None, dtype=rotated_dtype(gemm.x.dtype), is_contiguous=False)
    return replace(gemm, x=x)


def _prepare_on(backend: Backend, gemm: Gemm) -> Multiply:
    seen = as_seen_by(backend, gemm)
    multiply = dispatch.prepare(backend, seen)
    if seen is gemm:
        return multiply
    return lambda x, weight, bias, out: multiply(rotate(x), weight, bias, out)


def _empty_product(x: object, weight: object, bias: Tensor | None, out: Tensor) -> None:
    if bias is None:
        out.zero_()
    else:
        out.copy_(bias)
