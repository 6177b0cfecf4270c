"""Executes the back end's gfx950 build in the emulator, through its real planner and launcher."""

import contextlib
import functools
import itertools

import pytest
import torch

from mxfp4._backends import BACKENDS, triton
from mxfp4._backends.triton.chips import TYPICAL
from tests.conformance import test_accuracy as accuracy
from tests.conformance import test_known_faults as known_faults
from tests.conformance import test_linear as linear
from tests.conformance import test_quantize as quantize
from tests.support import CONTRACT, FLOATS, Target

pytest.importorskip("triton")
pytest.importorskip("rocm")

from tests.gfx950 import emulator, machine, tensors

TARGET, CHIP = Target("triton", "cpu"), TYPICAL["gfx950"]


class EmulatedTriton(triton.Triton):
    """`kind` is whether plans are staged and whether they split K, or None for any."""

    def __init__(self, kind):
        super().__init__(stand_in=BACKENDS["reference"])
        self.kind = kind

    def refusal(self, device):
        return None

    def chip(self, device):
        return CHIP

    def gpu_index(self, device):
        return 0

    def is_proven(self, chip):
        return True

    def plans(self, gemm):
        plans = super().plans(gemm)
        return [p for p in plans if self.kind in (None, (p.staged, p.slices > 1))]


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
        stack.enter_context(machine.installed(EmulatedTriton(kind)))
        return launched

    monkeypatch.setattr(triton.build, "load", load)
    with contextlib.ExitStack() as stack, tensors.addressed_tensors() as new_memory:
        stack.enter_context(tensors.poisoned_allocations())
        yield install


@pytest.mark.parametrize("split", [False, True], ids=["whole", "split"])
@pytest.mark.parametrize("staged", [False, True], ids=["fused", "staged"])
def test_each_kind_of_plan(install, staged, split):
    launched = install((staged, split))
    linear.test_ragged_shapes(TARGET, 17, 35, 800, "mxfp4")
    accuracy.test_nan_reaches_exactly_the_outputs_that_it_feeds(TARGET, 6, "nan")
    assert "gemm" in launched
    assert ("add_slices" in launched) == split


@pytest.mark.parametrize("case", CONTRACT)
def test_contract(install, case):
    launched = install()
    accuracy.test_contract(TARGET, case, "mxfp4", 5, 24, 288)
    assert "gemm" in launched


@pytest.mark.parametrize("activations", ["mxfp4", "unquantized"])
def test_poisoned_padding_in_both_layouts(install, activations):
    launched = install()
    known_faults.test_scales_surrounded_by_nan(TARGET, 5, 21, 96, activations)
    assert "gemm" in launched


@pytest.mark.parametrize("dtype", FLOATS)
def test_unquantized_activations_are_not_rounded(install, dtype):
    launched = install()
    accuracy.test_unquantized_activations_are_not_rounded(TARGET, dtype)
    assert "gemm" in launched


@pytest.mark.parametrize("dtype", FLOATS)
def test_quantizer(install, dtype):
    launched = install()
    quantize.test_ties_go_to_even(TARGET, dtype)
    quantize.test_non_finite_blocks_become_nan(TARGET, dtype, "inf")
    assert launched == {"quantize"}


@pytest.mark.slow
def test_the_first_use_check_finds_no_fault(install):
    install()
    assert list(BACKENDS["triton"]._find_faults(torch.device("cpu"))) == []
