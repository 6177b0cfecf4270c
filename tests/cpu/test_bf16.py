"""The bf16 product, on the real instructions if this CPU has them, and else on an emulation."""

import functools
from pathlib import Path

import pytest
import torch

import mxfp4
from mxfp4._backends.cpu import build
from tests.conformance import test_accuracy as accuracy
from tests.conformance import test_fp8 as fp8
from tests.conformance import test_moe as moe
from tests.cpu import test_kernels as kernels
from tests.experts import GPT_OSS
from tests.support import CONTRACT, Target, answer

TARGET = Target("cpu", "cpu")
_emulated_library = functools.cache(build._library_or_fault.__wrapped__)


@pytest.fixture(autouse=True)
def _bf16_kernel(monkeypatch):
    if "avx512_bf16" in build.supported_kernels():
        monkeypatch.setenv(build.KERNEL_VARIABLE, "avx512_bf16")
        return
    header = Path(__file__).with_name("emulated_bf16.h")
    sources = build.sources() | {header.name: header.read_text("utf-8")}
    monkeypatch.setattr(build, "sources", lambda: sources)
    monkeypatch.setattr(build, "chosen_kernel", lambda: header.stem)
    monkeypatch.setattr(build, "_library_or_fault", _emulated_library)
    monkeypatch.setitem(build.KERNELS, header.stem, ())


@pytest.mark.parametrize("case", CONTRACT)
def test_the_contract(case):
    accuracy.test_contract(TARGET, case, "unquantized", 9, 40, 544)
    fp8.test_fp8_contract(TARGET, case, 5)


@pytest.mark.parametrize("activations", ["unquantized", "fp8"])
def test_every_height_of_tile_and_experts(activations):
    kernels.test_a_row_gets_the_same_bits_in_any_batch(TARGET, activations)
    moe.test_moe_rotates_both_inputs(TARGET, activations, GPT_OSS)


def test_fp8_rounding_and_nan():
    fp8.test_fp8_rounds_once_with_ties_to_even(TARGET, torch.bfloat16, 9)
    fp8.test_fp8_nan_reaches_exactly_the_outputs_that_it_feeds(TARGET, 5, "inf")


@pytest.mark.parametrize("exponent", [*range(-127, -115), *range(117, 123)])
def test_nothing_is_flushed_or_overflows_at_the_ends_of_the_range(exponent):
    """One sum is half a last bit of the activations, and the other is 192 times their size."""
    x = torch.full((1, 32), 2.0**exponent * (2 - 2**-6), dtype=torch.float64)
    x[0, 4] -= 2.0 ** (exponent - 7)
    elements = torch.tensor([[0.5, 0, 0, 0, -0.5, *[0] * 27], [6] * 32])
    weight = mxfp4.quantize(elements * 2.0 ** (-exponent - 4))
    result = TARGET.linear(x.bfloat16(), weight, activations="unquantized", out_dtype=torch.float32)
    assert torch.equal(result.double(), answer(x.bfloat16(), weight, activations="unquantized"))


def test_it_is_the_bf16_product_that_runs():
    """It adds element 4 straight after element 0. In float32's order, 1 would be lost between."""
    x = torch.zeros(1, 32)
    x[0, :5] = torch.tensor([2.0**30, 1, 0, 0, -(2.0**30)])
    weight = mxfp4.quantize(torch.ones(1, 32))
    assert TARGET.linear(x.bfloat16(), weight, activations="unquantized").item() == 1
