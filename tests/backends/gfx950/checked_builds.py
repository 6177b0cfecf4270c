"""Checks the wait states of every gfx950 kernel that any test builds, native or Triton's.

tests/conftest.py installs this, so a new kernel is covered as soon as a test builds it. The HIP
runtime's double checks those that were built in another way.
"""

import contextlib
import functools
import importlib.util
import threading
from unittest import mock

from mxfp4._backends.gfx950.build import HipKernel
from mxfp4._backends.triton.build import TritonKernel

_DISASSEMBLER = threading.Lock()  # kernels may be built in several threads


@functools.cache
def check(code_object):
    from tests.backends.gfx950.emulator import Kernel, wait_states

    with _DISASSEMBLER:
        wait_states.check(Kernel(code_object))


@contextlib.contextmanager
def checked_builds():
    """Does nothing where the disassembler is not installed."""
    build, compile_ = HipKernel.build, TritonKernel.compile

    def checked_build(kernel):
        check(code_object := build(kernel))
        return code_object

    def checked_compile(kernel):
        compiled = compile_(kernel)
        if kernel.chip.architecture == "gfx950":
            check(compiled.kernel)
        return compiled

    with contextlib.ExitStack() as stack:
        if importlib.util.find_spec("rocm"):
            stack.enter_context(mock.patch.object(HipKernel, "build", checked_build))
            stack.enter_context(mock.patch.object(TritonKernel, "compile", checked_compile))
        yield
