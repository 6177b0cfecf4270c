"""Builds, checks and times candidate plans."""

import itertools
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mxfp4._backends.base import Backend, Multiply
from mxfp4._backends.gemm import Epilogue, Gemm
from mxfp4._backends.reference import Reference
from mxfp4._backends.tuning.dispatch import kind_of
from mxfp4._backends.tuning.file import Record
from mxfp4._core.accuracy import TOLERANCES, excess_error
from mxfp4._core.errors import BuildError
from mxfp4._core.tensor import PackedWeight
from mxfp4._ops.quantize import pack, quantize
from mxfp4._tools.bench import clocks

_MOST_COMPILERS = 16


@dataclass(frozen=True)
class Candidate:
    backend: Backend
    plan: Any


@dataclass(frozen=True)
class Outcome:
    candidate: Candidate
    microseconds: float | None = None
    fault: str | None = None  # why it has no time


def candidates(gemm: Gemm, backends: list[Backend], most: int) -> list[Candidate]:
    """Each back end's most promising plans. The first is what an untuned call takes."""
    return [
        Candidate(backend, plan)
        for backend in backends
        for plan in itertools.islice(backend.plans(gemm), most)
    ]


def _build(gemm: Gemm, candidate: Candidate) -> Multiply | BuildError:
    try:
        return candidate.backend.prepare_plan(gemm, candidate.plan)
    except BuildError as error:
        return error


class _Trial:
    """Random operands for a product, and the reference's answer."""

    def __init__(self, gemm: Gemm) -> None:
        m, n, k, device = gemm.m, gemm.n, gemm.k, gemm.device
        generator = torch.Generator(device).manual_seed(0)
        x, w = (torch.randn(rows, k, generator=generator, device=device) for rows in (m, n))
        self.x, weight = x.to(gemm.epilogue.out_dtype), quantize(w)
        copies = clocks.copies_needed(weight.nbytes) if x.is_cuda else 1
        self.weights: list[PackedWeight] = [pack(weight) for _ in range(copies)]
        self.out: Tensor = self.x.new_empty((m, n))
        self.expected, self.tolerance = x.new_empty((m, n)), TOLERANCES[gemm.x.format]
        reference = Reference().prepare(replace(gemm, epilogue=Epilogue(self.expected.dtype)))
        reference(self.x, self.weights[0], None, self.expected)

    def run(self, candidate: Candidate, multiply: Multiply) -> Outcome:
        calls = [partial(multiply, self.x, weight, None, self.out) for weight in self.weights]
        self.out.fill_(torch.nan)
        calls[0]()
        error = excess_error(self.out, self.expected)
        if not error <= self.tolerance:
            return Outcome(candidate, fault=f"gave a wrong answer (relative error {error:.1e})")
        return Outcome(candidate, clocks.graph(calls) if self.x.is_cuda else clocks.wall(calls[0]))


def measure(gemm: Gemm, entrants: list[Candidate]) -> Iterator[Outcome]:
    # All are built before any is timed, so that no compiler disturbs a clock.
    with ThreadPoolExecutor(min(_MOST_COMPILERS, os.cpu_count() or 1)) as pool:
        built = list(pool.map(partial(_build, gemm), entrants))
    trial = _Trial(gemm)
    for candidate, multiply in zip(entrants, built, strict=True):
        if isinstance(multiply, BuildError):
            yield Outcome(candidate, fault=f"could not be built: {multiply}")
        else:
            yield trial.run(candidate, multiply)


def winners(gemm: Gemm, outcomes: Iterable[Outcome]) -> list[Record]:
    """The best plan of each back end that has a right one, fastest first."""
    product = gemm.m, gemm.n, gemm.k, *kind_of(gemm)
    records = [
        Record(*product, o.candidate.backend.name, asdict(o.candidate.plan), o.microseconds)
        for o in outcomes
        if o.microseconds is not None
    ]
    best: dict[str, Record] = {}
    for record in sorted(records, key=lambda record: record.microseconds):
        best.setdefault(record.backend, record)
    return list(best.values())
