"""Looks products up in the tuning file. Nothing here times anything, or writes."""

import contextlib
import functools
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from mxfp4 import _backends
from mxfp4._backends.base import Backend, Multiply
from mxfp4._backends.gemm import Gemm
from mxfp4._backends.tuning import file
from mxfp4._backends.tuning.file import Record
from mxfp4._core.errors import RejectedBuildError

_warned: set[Path] = set()


class Tuned(NamedTuple):
    plan: Any
    record: Record


def kind_of(gemm: Gemm) -> tuple[str, str]:
    """A record's `dtype` and `activations`."""
    return str(gemm.x.dtype).removeprefix("torch."), gemm.x.format


def _can_be_tuned(gemm: Gemm) -> bool:
    """Records are for output of the input's type. A partial sum is computed as that would be."""
    return gemm.epilogue.out_dtype == gemm.x.dtype or gemm.epilogue.is_partial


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
    return records


def find(backend: Backend, gemm: Gemm) -> Tuned | None:
    """The plan that was tuned for this M, or else for the nearest in its bucket."""
    path = file.location()
    if not (by_device := _records(path)) or not _can_be_tuned(gemm):
        return None
    # Only this call's device is asked its name: asking a GPU would initialise CUDA.
    device = file.device_key(gemm.device)
    if device not in by_device and any(file.is_for(gemm.device, key) for key in by_device):
        _pass_over(path, f"{path} was tuned for other devices ({', '.join(by_device)})")
    records = by_device.get(device, ())
    # A later release may know the name, so the file's other records still serve.
    if unknown := {record.backend for record in records} - _backends.BACKENDS.keys():
        _pass_over(path, f"{path} has records for the unknown back end {min(unknown)!r}")
    wanted = gemm.n, gemm.k, *kind_of(gemm), backend.name
    bucket = backend.tuning_bucket(gemm.m)
    matches = (
        record
        for record in records
        if record.key[1:] == wanted and backend.tuning_bucket(record.m) == bucket
    )
    record = min(matches, key=lambda record: abs(record.m - gemm.m), default=None)
    if record is None:
        return None
    # Only a plan that the back end itself offers is safe to launch.
    for plan in backend.plans(gemm):
        if asdict(plan) == record.plan:
            return Tuned(plan, record)
    if not gemm.epilogue.is_partial:  # whose wider output may rule a good plan out
        shape = f"{record.m}x{record.n}x{record.k}"
        _pass_over(path, f"{path} has a stale plan for {shape} (run `mxfp4 tune` again)")
    return None


def ordered(backends: list[Backend], gemm: Gemm) -> list[Backend]:
    """Moves a back end to the front if it was measured to beat the usual first choice."""
    if not find(backends[0], gemm):
        return backends
    times = {b: tuned.record.microseconds for b in backends if (tuned := find(b, gemm))}
    fastest = min(times, key=times.__getitem__)
    return [fastest, *(backend for backend in backends if backend is not fastest)]


def tuned_batch_sizes() -> set[int]:
    return {record.m for records in _records(file.location()).values() for record in records}


def first_plan(backend: Backend, gemm: Gemm) -> Any:
    tuned = find(backend, gemm)
    return tuned.plan if tuned else next(iter(backend.plans(gemm)))


def prepare(backend: Backend, gemm: Gemm) -> Multiply:
    if tuned := find(backend, gemm):
        with contextlib.suppress(RejectedBuildError):  # it was tuned under another compiler
            return backend.prepare_plan(gemm, tuned.plan)
    return backend.prepare(gemm)
