"""Executes the gfx950 build of the kernels for experts in the emulator.

Each new shape is another build, so only a few cases run by default. `-m slow` runs the whole
conformance suite.
"""

import inspect
import itertools

import pytest
import torch

import mxfp4
from mxfp4._backends import BACKENDS, first_use
from tests.conformance import test_moe as moe
from tests.experts import GPT_OSS, Mixture, gelu_gate
from tests.support import ALL_MODES
from tests.triton import emulated
from tests.triton.emulated import TARGET

install = emulated.install


@pytest.fixture
def launched(install, monkeypatch):
    monkeypatch.setattr(first_use, "moe_faults", lambda *arguments: iter(()))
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


def test_a_back_end_that_fails_its_check_gives_way(install, monkeypatch):
    launched = install()
    monkeypatch.setattr(BACKENDS["triton"], "prepare_moe_unchecked", lambda moe: lambda *_: None)
    monkeypatch.setattr(BACKENDS["triton"], "environment", lambda device: "emulated")
    layer = Mixture()
    x, ids, weights = layer.inputs(3)
    with pytest.warns(RuntimeWarning, match="its experts had a relative error of 1.0e"):
        result = mxfp4.moe(x, layer.pack(), ids, weights)
    assert torch.equal(result, mxfp4.moe(x, layer.pack(), ids, weights, backend="cpu"))
    assert "grouped_gemm" not in launched


def test_a_call_during_capture_does_not_keep_the_stand_in(launched, monkeypatch):
    ours = []
    monkeypatch.setattr(
        BACKENDS["triton"], "prepare_moe_unchecked", lambda moe: lambda *_: ours.append(moe)
    )
    layer = Mixture()
    x, *routing = (tensor.contiguous() for tensor in layer.inputs(3))
    with monkeypatch.context() as patch:
        patch.setattr(first_use, "_is_capturing", lambda device: True)
        with pytest.warns(RuntimeWarning, match="before a graph is captured"):
            mxfp4.moe(x, layer.pack(), *routing)
    assert not ours
    mxfp4.moe(x, layer.pack(), *routing)
    assert ours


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
    launched, layer = install(), Mixture(1, 32, 32, glu=gelu_gate)
    moe.check(TARGET, layer, *layer.inputs(1), activations)
    assert {"sort_picks", "rotate", "sum_picks"} <= launched
