"""The steps of `mxfp4 report`. Each runs in a worker, so takes and returns only what pickles."""

import functools
import importlib.metadata
import platform
from collections.abc import Sequence

import torch

import mxfp4
from mxfp4._backends import BACKENDS, backward_trials, trials
from mxfp4._backends.call import Call
from mxfp4._backends.fields import unimplemented
from mxfp4._backends.first_use import CheckedBackend, Subject
from mxfp4._backends.gemm import Gemm
from mxfp4._core.format import STORED_ACTIVATIONS
from mxfp4._tools.bench import contestants, moe, run
from mxfp4._tools.bench.entries import Contestant, Setting
from mxfp4._tools.bench.results import Results
from mxfp4._tools.bench.suites import RANKED_SHAPES, Case, MoeShape

_PACKAGES_OF_INTEREST = ("triton", "aiter", "flydsl", "humming", "ziglang")


def software() -> str:
    installed = {(each.name or "", each.version) for each in importlib.metadata.distributions()}
    versions = [
        ("mxfp4", mxfp4.__version__),
        (platform.system(), platform.machine()),
        ("Python", platform.python_version()),
        ("torch", torch.__version__),
        ("HIP", torch.version.hip),
        ("CUDA", torch.version.cuda),
        *sorted(each for each in installed if any(w in each[0] for w in _PACKAGES_OF_INTEREST)),
    ]
    return ", ".join(f"{name} {version}" for name, version in versions if version)


def _checked(backend: str) -> CheckedBackend:
    checked = BACKENDS[backend]
    assert isinstance(checked, CheckedBackend)
    return checked


def environment(backend: str, device: torch.device) -> str:
    return _checked(backend).environment(device)


def faults(backend: str, subject: Subject) -> list[str] | None:
    """All that the first-use check finds, even if waived. None if there are no such kernels."""
    checked, (device, mode, has_picks, *_) = _checked(backend), subject
    if subject.task == "backward":
        call = next(backward_trials.small_calls(device, checked.layout, has_picks))
    elif has_picks:
        call = next(trials.small_experts(device, checked.layout, mode))
    else:
        call = Call(Gemm.dense(*RANKED_SHAPES[0], device, checked.layout, activations=mode))
    return None if unimplemented(call, checked.implements) else list(checked.faults(subject))


@functools.cache
def _contestants(device: torch.device, is_moe: bool) -> dict[str, Contestant]:
    ours = [moe.ours(mode) if is_moe else contestants.ours(mode) for mode in STORED_ACTIVATIONS]
    peers = moe.peers(device, STORED_ACTIVATIONS[0]) if is_moe else contestants.peers(device)
    return {contestant.name: contestant for contestant in ours + peers}


def empty_results(shapes: Sequence[Case], device: torch.device, setting: Setting) -> Results:
    entrants = _contestants(device, isinstance(shapes[0], MoeShape))
    return run.empty_results(shapes, list(entrants.values()), device, setting)


_latest_workload = functools.lru_cache(maxsize=1)(run.new_workload)


def times(
    name: str, shape: Case, group: tuple[Case, ...], device: torch.device, setting: Setting
) -> dict[str, float]:
    """Of one contestant, after a check of its result. The shapes in `group` share a weight."""
    contestant = _contestants(device, isinstance(shape, MoeShape))[name]
    return run.measure(contestant, _latest_workload(group, device, setting), shape[0])
