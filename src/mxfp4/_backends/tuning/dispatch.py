"""Looks calls up in the tuning file. Nothing here times anything, or writes."""

import functools
import itertools
import warnings
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from mxfp4 import _backends
from mxfp4._backends.base import Backend, picks_bucket
from mxfp4._backends.call import Call
from mxfp4._backends.tuning import file
from mxfp4._backends.tuning.file import Record

_warned: set[Path] = set()


class Tuned(NamedTuple):
    plan: Any
    record: Record


def record_of(call: Call, backend: Backend, plan: dict[str, Any], microseconds: float) -> Record:
    gemm, experts = call.first, call.first.groups if call.has_picks else 0
    kind = str(gemm.x.dtype).removeprefix("torch."), gemm.x.format, backend.name
    return Record(call.tokens, gemm.n, gemm.k, *kind, plan, microseconds, experts, call.top_k)


def can_be_tuned(call: Call) -> bool:
    """Records are for output of the input's type. A partial sum is computed as that would be."""
    if call.has_picks or call.second or call.first.is_backward:
        return call.has_picks and call.second is not None and call.ranks == 1
    return call.out_dtype == call.first.x.dtype or call.first.epilogue.is_partial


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


def has_records() -> bool:
    return bool(_records(file.location()))


def find(backend: Backend, call: Call) -> Tuned | None:
    """The plan that was tuned for this batch, or else for the nearest in its bucket."""
    path = file.location()
    if not (by_device := _records(path)) or not can_be_tuned(call):
        return None
    # Only this call's device is asked its name: asking a GPU would initialise CUDA.
    device = file.device_key(call.device)
    if device not in by_device and any(file.is_for(call.device, key) for key in by_device):
        _pass_over(path, f"{path} was tuned for other devices ({', '.join(by_device)})")
    records = by_device.get(device, ())
    # A later release may know the name, so the file's other records still serve.
    if unknown := {record.backend for record in records} - _backends.BACKENDS.keys():
        _pass_over(path, f"{path} has records for the unknown back end {min(unknown)!r}")

    def bucket(of: Record) -> object:
        return picks_bucket(of.m, of.top_k) if of.experts else backend.tuning_bucket(of.m)

    wanted = record_of(call, backend, {}, 0)
    matches = (r for r in records if r.weights == wanted.weights and bucket(r) == bucket(wanted))
    record = min(matches, key=lambda r: abs(r.m * r.top_k - call.first.m), default=None)
    if record is None:
        return None
    # Only a plan that the back end itself offers is safe to launch.
    plan = None
    for plan in backend.plans(call):
        if asdict(plan) == record.plan:
            return Tuned(plan, record)
    # A wider output, or more to do in the kernel, may rule out a plan that is good for plain calls.
    if plan and (call.has_picks or not (call.first.epilogue.is_partial or call.first.is_fused)):
        shape = f"{record.m}x{record.n}x{record.k}"
        _pass_over(path, f"{path} has a stale plan for {shape} (run `mxfp4 tune` again)")
    return None


def plans(backend: Backend, call: Call) -> Iterator[Any]:
    """The back end's, after any tuned one. That may fail if another compiler built it then."""
    tuned = find(backend, call)
    return itertools.chain([tuned.plan] if tuned else [], backend.plans(call))


def tuned_batch_sizes() -> set[int]:
    """Of dense products."""
    by_device = _records(file.location())
    return {record.m for records in by_device.values() for record in records if not record.experts}
