"""The Hopper back end on CPU tensors. It plans, builds and loads, but its launches do nothing."""

import contextlib
import functools
import sys

import pytest

from mxfp4._backends import BACKENDS, gpu
from mxfp4._backends.hopper import Hopper, build
from mxfp4._backends.hopper.costs import H100_SMS
from mxfp4._runtime import cuda_driver


class _HopperOnCpu(Hopper):
    def refusal(self, device):
        return None

    def chip(self, device):
        return H100_SMS

    def is_proven(self, chip):
        return True

    experts_are_proven = is_proven


@contextlib.contextmanager
def stand_in_gpu():
    """Yields the list of the kernels that have been loaded."""
    loaded = []

    @functools.cache
    def function(kernel, gpu, has_dynamic_shared):
        kernel.build()
        loaded.append(kernel)

    def launcher(launches):
        list(launches)
        return lambda argument, stream: None

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(BACKENDS, "hopper", _HopperOnCpu(BACKENDS["reference"]))
        patch.setattr(build, "function", function)
        patch.setattr(cuda_driver, "launcher", launcher)
        patch.setattr(gpu, "current_stream", lambda index: 0)
        for module in "mxfp4._ops.linear", "mxfp4._ops.moe":
            patch.setattr(sys.modules[module], "_prepared", {})
        yield loaded
