"""The list of back ends, and the choice among them."""

import itertools
import threading
from collections.abc import Callable
from typing import TypeVar

import torch

from mxfp4._backends.base import Backend
from mxfp4._backends.cpu import Cpu
from mxfp4._backends.gfx950 import Gfx950
from mxfp4._backends.hopper import Hopper
from mxfp4._backends.reference import Reference
from mxfp4._backends.triton import Triton
from mxfp4._core.errors import BuildError
from mxfp4._core.layouts import Layout
from mxfp4._core.tensor import PackedWeight

T = TypeVar("T")

REFERENCE = Reference()
TRITON = Triton(stand_in=REFERENCE)
HOPPER = Hopper(stand_in=TRITON)
GFX950 = Gfx950(stand_in=TRITON)
# Fastest first. The last takes every device and builds nothing.
BACKENDS: dict[str, Backend] = {
    backend.name: backend for backend in (HOPPER, GFX950, TRITON, Cpu(), REFERENCE)
}

_warned: set[str] = set()
_warned_lock = threading.Lock()


def candidates(name: str | None, device: torch.device) -> list[Backend]:
    """The back ends to try for a call, in order."""
    if name is None:
        return [backend for backend in BACKENDS.values() if backend.refusal(device) is None]
    if not isinstance(name, str) or name not in BACKENDS:
        raise ValueError(
            f"unknown backend {name!r}; choose from {', '.join(map(repr, BACKENDS))}, "
            "or None for the fastest"
        )
    if refusal := BACKENDS[name].refusal(device):
        raise ValueError(
            f"backend {name!r} cannot run on {device}: {refusal}; "
            "move the tensors, or pass backend=None"
        )
    return [BACKENDS[name]]


def moe_candidates(name: str | None, device: torch.device) -> list[Backend]:
    """The same, for a call on experts."""
    backends = [backend for backend in candidates(name, device) if backend.runs_experts]
    if not backends:
        raise ValueError(f"backend {name!r} has no kernels for experts; pass backend=None")
    return backends


def fastest_layout(device: torch.device) -> Layout:
    return candidates(None, device)[0].layout


PackedWeight._fastest_layout = fastest_layout


def first_that_builds(backends: list[Backend], action: Callable[[Backend], T]) -> T:
    """Applies `action` to the first back end that can build for it. Only the last may raise."""
    for backend, fallback in itertools.pairwise(backends):
        try:
            return action(backend)
        except BuildError as error:
            with _warned_lock:
                first_time = backend.name not in _warned
                _warned.add(backend.name)
            if first_time:
                backend.warn_unusable(fallback, error, stacklevel=3)
    return action(backends[-1])
