"""Looks products up in the tuning file. Nothing here times anything, or writes."""

import functools
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mxfp4._backends.base import Backend, Multiply, Problem
from mxfp4._backends.tuning import file
from mxfp4._backends.tuning.file import Record

_warned: set[Path] = set()


class Tuned(NamedTuple):
    plan: Any
    record: Record


def kind_of(problem: Problem) -> tuple[str, str]:
    """A record's `dtype` and `activations`."""
    dtype = str(problem.out_dtype).removeprefix("torch.")
    return dtype, "mxfp4" if problem.w4a4 else "unquantized"


def _pass_over(path: Path, reason: str) -> None:
    if path not in _warned:
        _warned.add(path)
        warnings.warn(f"{reason}, so mxfp4 uses untuned plans", RuntimeWarning, stacklevel=2)


@functools.cache
def _records(path: Path) -> file.Records:
    """Read once, so that a process keeps giving the same bits for the same call."""
    try:
        records = file.read(path)
    except file.TuningFileError as error:
        _pass_over(path, str(error))
        return {}
    if records:
        gpus = (torch.device("cuda", index) for index in range(torch.cuda.device_count()))
        if records.keys().isdisjoint(map(file.device_key, (torch.device("cpu"), *gpus))):
            _pass_over(path, f"{path} was tuned for other devices ({', '.join(records)})")
    return records


def find(backend: Backend, problem: Problem) -> Tuned | None:
    """The plan that was tuned for this M, or else for the nearest in its bucket."""
    path = file.location()
    if not (by_device := _records(path)) or problem.x_dtype != problem.out_dtype:
        return None
    wanted = problem.n, problem.k, *kind_of(problem), backend.name
    bucket = backend.tuning_bucket(problem.m)
    matches = (
        record
        for record in by_device.get(file.device_key(problem.device), ())
        if record.key[1:] == wanted and backend.tuning_bucket(record.m) == bucket
    )
    record = min(matches, key=lambda record: abs(record.m - problem.m), default=None)
    if record is None:
        return None
    # Only a plan that the back end itself offers is safe to launch.
    for plan in backend.plans(problem):
        if asdict(plan) == record.plan:
            return Tuned(plan, record)
    shape = f"{record.m}x{record.n}x{record.k}"
    _pass_over(path, f"{path} has a stale plan for {shape} (run `mxfp4 tune` again)")
    return None


def ordered(backends: list[Backend], problem: Problem) -> list[Backend]:
    """Moves a back end to the front if it was measured to beat the usual first choice."""
    if not find(backends[0], problem):
        return backends
    times = {b: tuned.record.microseconds for b in backends if (tuned := find(b, problem))}
    fastest = min(times, key=times.__getitem__)
    return [fastest, *(backend for backend in backends if backend is not fastest)]


def prepare(backend: Backend, problem: Problem) -> Multiply:
    tuned = find(backend, problem)
    return backend.prepare_plan(problem, tuned.plan) if tuned else backend.prepare(problem)
