"""Executes the gfx950 build of the kernels for experts in the emulator.

Each new shape is another build, so only a few cases run by default. `-m slow` runs the whole
conformance suite.
"""

import inspect
import itertools

import pytest
import torch

from mxfp4._backends import BACKENDS
from mxfp4._backends.first_use import Subject
from tests.backends.conformance import test_gates as gates
from tests.backends.conformance import test_moe as moe
from tests.backends.triton import emulated
from tests.backends.triton.emulated import TARGET
from tests.experts import GPT_OSS, Mixture
from tests.support import ALL_MODES

install, decoding = emulated.install, emulated.decoding


@pytest.fixture
def launched(install):
    return install()


def test_few_picks_are_not_sorted(launched):
    moe.test_moe_skipped_picks_add_nothing(TARGET, 1, GPT_OSS)
    assert launched - {"quantize"} == {"grouped_gemm", "sum_picks"}


def test_sorted_rotated_and_quantised(launched):
    layer = Mixture(3, 32, 32, bias=torch.bfloat16, glu=GPT_OSS, rotation="hadamard32")
    x, ids, weights = layer.inputs(10)
    ids[:, 0], ids[:8, 1], ids[8, 1] = 2, 2, -1  # two tiles for the last expert, and none for some
    moe.check(TARGET, layer, x, ids.int(), weights, "mxfp4")
    assert launched == {"sort_picks", "rotate", "quantize", "grouped_gemm", "sum_picks"}


@pytest.mark.thorough
@gates.every_gate
def test_each_gate_is_fused_and_accurate(launched, glu):
    gates.test_each_gate_value_by_value(TARGET, glu, gates.gated_by_experts)
    gates.test_each_gate_of_infinities_and_nan(TARGET, glu, gates.gated_by_experts)
    assert "sum_picks" in launched


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("hidden", "intermediate", "tokens"), [(96, 32, 10), (256, 128, 1)], ids=["ragged", "whole"]
)
def test_w4a16_by_either_decoding(decoding, hidden, intermediate, tokens):
    layer = Mixture(3, hidden, intermediate, bias=torch.bfloat16, glu=GPT_OSS)
    moe.check(TARGET, layer, *layer.inputs(tokens), "unquantized")
    assert "grouped_gemm" in decoding


def _conformance_cases():
    for name, test in inspect.getmembers(moe, inspect.isfunction):
        if "target" not in inspect.signature(test).parameters or not name.startswith("test_"):
            continue
        if test is moe.test_moe_gives_the_same_bits_again:  # the emulator has only one schedule
            continue
        marks = [mark.args for mark in getattr(test, "pytestmark", ())]
        for values in itertools.product(*(enumerate(choices) for _, choices in marks)):
            arguments = {key: value for (key, _), (_, value) in zip(marks, values, strict=True)}
            yield pytest.param(test, arguments, id="-".join([name, *(str(i) for i, _ in values)]))


@pytest.mark.slow
@pytest.mark.parametrize(("test", "arguments"), list(_conformance_cases()))
def test_conformance(launched, monkeypatch, test, arguments):
    if "monkeypatch" in inspect.signature(test).parameters:
        arguments = arguments | {"monkeypatch": monkeypatch}
    test(TARGET, **arguments)
    assert "grouped_gemm" in launched


@pytest.mark.slow
@pytest.mark.parametrize("activations", ALL_MODES)
def test_the_first_use_check_finds_no_fault(install, activations):
    launched = install()
    assert not list(BACKENDS["triton"].faults(Subject(torch.device("cpu"), activations, True)))
    assert {"sort_picks", "rotate", "sum_picks"} <= launched
