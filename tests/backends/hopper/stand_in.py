"""The Hopper back end on CPU tensors. It plans, builds and loads, but its launches do nothing."""

import contextlib
import functools

import pytest

from mxfp4._backends.hopper import Hopper
from mxfp4._backends.hopper.costs import H100_SMS
from mxfp4._backends.nvidia import build
from mxfp4._runtime import cuda_driver
from tests.backends.installing import installed


class _HopperOnCpu(Hopper):
    def refusal(self, device):
        return None

    def chip(self, device):
        return H100_SMS

    def is_proven(self, device):
        return True


@contextlib.contextmanager
def stand_in_gpu():
    """Yields the list of the kernels that have been loaded."""
    loaded = []

    @functools.cache
    def function(kernel, gpu, has_dynamic_shared):
        kernel.build()
        loaded.append(kernel)

    def launcher(launches, is_dependent):
        list(launches)
        return lambda argument, stream: None

    with pytest.MonkeyPatch.context() as patch, installed(_HopperOnCpu()):
        patch.setattr(build, "function", function)
        patch.setattr(cuda_driver, "launcher", launcher)
        yield loaded
