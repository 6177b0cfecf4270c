"""The back end's gfx950 build in the emulator, behind its real planner and launcher."""

import contextlib
import functools
import itertools

import pytest

from mxfp4._backends import triton
from mxfp4._backends.triton import planner
from mxfp4._backends.triton.chips import TYPICAL, Chip
from tests.backends.installing import installed
from tests.support import Target

pytest.importorskip("triton")
pytest.importorskip("rocm")

from tests.backends.gfx950 import emulator, tensors
from tests.backends.gfx950.emulator import triton_opcodes  # noqa: F401 (it registers opcodes)
from tests.backends.triton import transposing_read  # noqa: F401 (so does this)

TARGET, CHIP = Target("triton", "cpu"), TYPICAL["gfx950"]


class EmulatedTriton(triton.Triton):
    """`kind` is whether plans are staged and whether they split K, or None for any."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def refusal(self, device):
        return None

    def chip(self, device):
        return CHIP

    def gpu_index(self, device):
        return 0

    def is_proven(self, device):
        return True

    def ranked(self, call):
        plans = super().ranked(call)
        return [p for p in plans if not self.kind or self.kind == (p.staged, p.splits > 1)]


@functools.cache
def build(kernel):
    compiled = kernel.compile()
    return emulator.Kernel(compiled.kernel), compiled.metadata.shared


def argument_segment(kernel, arguments):
    """Triton adds pointers to scratch memory, which these kernels do not use."""
    segment = bytearray(kernel.metadata[".kernarg_segment_size"])
    for place, number in itertools.zip_longest(kernel.metadata[".args"], arguments, fillvalue=0):
        offset, size = place[".offset"], place[".size"]
        segment[offset : offset + size] = number.to_bytes(size, "little")
    return bytes(segment)


@pytest.fixture
def install(monkeypatch):
    """A function that installs the back end, and returns the names of the kernels as they run."""
    launched = set()

    def load(launches, gpu):
        def start(arguments, stream):
            for launch in launches:
                code, lds = build(launch.kernel)
                segment, memory = argument_segment(code, arguments), new_memory()
                emulator.run(
                    code, launch.grid[:2], launch.threads, segment, memory, dynamic_lds=lds
                )
                launched.add(launch.kernel.name)

        return start

    def install(kind=None):
        stack.enter_context(installed(EmulatedTriton(kind)))
        return launched

    monkeypatch.setattr(triton.build, "load", load)
    with contextlib.ExitStack() as stack, tensors.addressed_tensors() as new_memory:
        stack.enter_context(tensors.poisoned_allocations())
        yield install


@pytest.fixture(params=["convert", "tables"])
def decoding(request, install, monkeypatch):
    """gfx950 also stands in for the MI300, which has no instruction that converts FP4."""
    monkeypatch.setattr(Chip, "has_fp4_units", request.param == "convert")
    planner._ranked.cache_clear()
    yield install()
    planner._ranked.cache_clear()
