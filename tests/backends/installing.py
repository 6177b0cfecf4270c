"""Stands made-up and emulated back ends in for the real ones."""

import contextlib

import pytest

from mxfp4 import _backends
from mxfp4._backends import BACKENDS, gpu
from mxfp4._ops import prepared


@contextlib.contextmanager
def installed(backend, stream=0):
    """Puts a back end in the place of its namesake."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(BACKENDS, backend.name, backend)
        patch.setattr(prepared, "calls", {})
        patch.setattr(_backends, "_warned", set())
        patch.setattr(gpu, "current_stream", lambda index: stream)
        yield backend
