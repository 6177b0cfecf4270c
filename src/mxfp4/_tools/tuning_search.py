"""Builds, checks and times candidate plans."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

import torch

from mxfp4._backends import trials
from mxfp4._backends.base import Backend
from mxfp4._backends.call import TOKEN_OPERANDS, Call
from mxfp4._backends.tuning.dispatch import record_of
from mxfp4._backends.tuning.file import Record
from mxfp4._core.errors import BuildError
from mxfp4._runtime.builders import fill_cache
from mxfp4._tools.bench import clocks


class Candidate(NamedTuple):
    backend: Backend
    plan: Any


class Outcome(NamedTuple):
    candidate: Candidate
    microseconds: float | None = None
    fault: str | None = None  # why it has no time


def candidates(call: Call, backends: list[Backend], most: int) -> list[Candidate]:
    """Each back end's most promising plans. The first is what an untuned call takes."""
    return [
        Candidate(backend, plan)
        for backend in backends
        for plan in itertools.islice(backend.plans(call), most)
    ]


def _with_other_weights(call: Call, operands: trials.Operands) -> Iterator[list[torch.Tensor]]:
    """Enough copies that a GPU's cache holds none when its turn comes again."""
    weights = {name: tensor for name, tensor in operands.items() if name not in TOKEN_OPERANDS}
    read_share = min(1, call.first.m / call.first.groups)
    read_bytes = int(read_share * sum(tensor.nbytes for tensor in weights.values()))
    for _ in range(clocks.copies_needed(read_bytes) if call.device.type == "cuda" else 1):
        yield [t.clone() if name in weights else t for name, t in operands.items()]


def measure(call: Call, entrants: list[Candidate]) -> Iterator[Outcome]:
    # All are built before any is timed, so that no compiler disturbs a clock.
    fill_cache(kernel for backend, plan in entrants for kernel in backend.kernels(call, plan))
    operands = trials.random_operands(call, torch.Generator(call.device).manual_seed(0))
    expected, copies = trials.expected(call, operands), list(_with_other_weights(call, operands))
    for candidate in entrants:
        try:
            run = candidate.backend.prepare(call, candidate.plan)
        except BuildError as error:
            yield Outcome(candidate, fault=f"could not be built: {error}")
            continue
        out = trials.result_of(run, call, operands)
        if difference := trials.difference(call, out, expected):
            yield Outcome(candidate, fault=f"gave a wrong answer: it {difference}")
            continue
        runs = [partial(run, copy, out) for copy in copies]
        yield Outcome(candidate, clocks.graph(runs) if out.is_cuda else clocks.wall(runs[0]))


def winners(call: Call, outcomes: Iterable[Outcome]) -> list[Record]:
    """The best plan of each back end that has a right one, fastest first."""
    records = [
        record_of(call, backend, asdict(plan), microseconds)
        for (backend, plan), microseconds, _ in outcomes
        if microseconds is not None
    ]
    best: dict[str, Record] = {}
    for record in sorted(records, key=lambda record: record.microseconds):
        best.setdefault(record.backend, record)
    return list(best.values())
