"""The list of back ends, and the choice among them."""

import threading
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from mxfp4._backends.base import Backend
from mxfp4._backends.cpu import Cpu
from mxfp4._backends.gfx950 import Gfx950
from mxfp4._backends.gpu import GpuBackend
from mxfp4._backends.hopper import Hopper
from mxfp4._backends.mma import Mma
from mxfp4._backends.reference import Reference
from mxfp4._backends.triton import Triton
from mxfp4._core.errors import BuildError, PostponedError
from mxfp4._core.layouts import Layout
from mxfp4._core.tensor import PackedWeight

T = TypeVar("T")

# Fastest first. The last takes every device and builds nothing.
BACKENDS: dict[str, Backend] = {
    backend.name: backend for backend in (Hopper(), Mma(), Gfx950(), Triton(), Cpu(), Reference())
}

_warned: set[str] = set()
_warned_lock = threading.Lock()


def candidates(name: str | None, device: torch.device) -> list[Backend]:
    """The back ends to try for a call, in order: the one that is named, and those after it."""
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
    later = list(BACKENDS.values())[list(BACKENDS).index(name) + 1 :]
    return [BACKENDS[name], *(backend for backend in later if backend.refusal(device) is None)]


def targets() -> list[str]:
    return sorted(
        {name for b in BACKENDS.values() if isinstance(b, GpuBackend) for name in b.targets}
    )


def for_target(name: str) -> GpuBackend[Any]:
    """The fastest back end for such a GPU, which plans for it with none present."""
    kinds = (type(backend) for backend in BACKENDS.values() if isinstance(backend, GpuBackend))
    return next(kind(name) for kind in kinds if name in kind.targets)


def fastest_layout(device: torch.device) -> Layout:
    return candidates(None, device)[0].layout


PackedWeight._fastest_layout = fastest_layout


def first_able(backends: list[Backend], action: Callable[[Backend], T | None], named: object) -> T:
    """Applies `action` to each in turn, until one neither declines, with None, nor fails to build.

    Only the back end that the caller `named`, and the last, may raise.
    """
    for backend, fallback in zip(backends, [*backends[1:], None], strict=True):
        try:
            if (result := action(backend)) is not None:
                return result
        except BuildError as error:
            is_postponed = isinstance(error, PostponedError)
            if not fallback or (backend.name == named and not is_postponed):
                raise
            if is_postponed or _is_first_warning(backend):
                warnings.warn(
                    f"mxfp4's {backend.name!r} back end cannot be used, so the slower "
                    f"{fallback.name!r} is: {error}",
                    RuntimeWarning,
                    stacklevel=3,
                )
    raise NotImplementedError("no back end implements this call")


def _is_first_warning(backend: Backend) -> bool:
    with _warned_lock:
        is_first = backend.name not in _warned
        _warned.add(backend.name)
    return is_first
