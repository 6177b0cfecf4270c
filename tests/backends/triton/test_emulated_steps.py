"""Executes the gfx950 build of the experts' gate and sum in the emulator."""

import re
from functools import partial
from unittest import mock

import pytest
import torch

from mxfp4._backends import BACKENDS
from mxfp4._backends.step_call import StepCall
from mxfp4._backends.triton import step_plans
from mxfp4._backends.triton.build import TritonKernel
from mxfp4._backends.triton.chips import TYPICAL
from mxfp4._ops import steps
from tests.backends.triton import emulated
from tests.backends.triton import test_steps_on_device as on_device
from tests.backends.triton.test_steps_on_device import BF16, FP16, FP32, GATES, Training
from tests.experts import GPT_OSS
from tests.support import thorough

pytestmark = pytest.mark.filterwarnings("error:mxfp4")

install = emulated.install


@pytest.fixture
def launched(install, monkeypatch):
    """All else is left to the CPU."""
    launched = install()
    monkeypatch.setattr(BACKENDS["triton"], "implements", {})
    monkeypatch.setattr(BACKENDS["triton"], "quantize", lambda *_: None)
    monkeypatch.setattr(BACKENDS["triton"], "environment", lambda _: "an emulator")
    return launched


@pytest.mark.parametrize("glu", [GATES[0], *map(thorough, GATES[1:])], ids=repr)
def test_each_gate(launched, glu):
    on_device.test_the_gate("cpu", glu, FP32, BF16, True, 2112)
    on_device.test_no_gate_swallows_nan("cpu", glu)


@pytest.mark.parametrize(("dtype", "bias_dtype"), [(BF16, FP32), thorough(FP16, None)])
def test_a_bias_in_halves(launched, dtype, bias_dtype):
    on_device.test_the_gate("cpu", GPT_OSS, dtype, bias_dtype, False, 2112)


@pytest.mark.parametrize(
    "types", [(BF16, BF16, FP32, torch.int64), thorough((FP16, None, BF16, torch.int32))], ids=str
)
def test_the_sum(launched, types):
    on_device.test_the_sum("cpu", *types, 1056)


@pytest.mark.parametrize(
    "test",
    [
        on_device.test_a_layer_is_checked_unseen_by_checkpointing_and_gives_the_same_bits,
        on_device.test_second_derivatives_where_the_sums_depend_on_the_routing_weights,
        on_device.test_a_backward_pass_that_is_batched_or_watched,
        on_device.test_what_is_left_to_torch,
        partial(on_device.test_one_node_gives_the_bits_of_a_node_for_each_step, wants=(True, True)),
        on_device.test_a_prepared_node_takes_each_layers_own_weights_and_keeps_none,
        on_device.test_the_routing_weights_gradient_has_a_derivative_in_x,
    ],
)
def test_a_layer(launched, test):
    test("cpu")
    assert launched == {"gate_picks", "sum_picks", "sum_picks_backward"}


@pytest.mark.thorough
def test_compiled_autograd_traces_the_backward_pass(launched):
    layer = Training("cpu")
    with torch._dynamo.compiled_autograd._enable(
        torch.compile(backend="aot_eager", fullgraph=True)
    ):
        results = layer.both_ways(layer)
    assert on_device.kernel_steps(results[0]) == 2
    on_device.assert_all_close(results, layer.both_ways(layer.in_float64))


def test_a_wrong_backward_kernel_leaves_its_step_to_torch(launched, monkeypatch):
    right = step_plans._sum_backward
    monkeypatch.setattr(
        step_plans, "_sum_backward", lambda c, chip: right(c._replace(top_k=4), chip)
    )
    monkeypatch.setattr(StepCall, "picks", 10)  # so that only each pick's token is wrong
    layer = Training("cpu")
    with pytest.warns(RuntimeWarning, match="experts' sum.*sums' gradient had a relative error"):
        results = layer.both_ways(layer)
    assert on_device.kernel_steps(results[0]) == 1
    on_device.assert_all_close(results, layer.both_ways(layer.in_float64))


def test_torch_does_the_steps_where_triton_cannot_build(launched, monkeypatch):
    monkeypatch.setattr(TritonKernel, "_compile", mock.Mock(side_effect=ImportError("broken")))
    monkeypatch.setattr(BACKENDS["triton"], "load", lambda given, _: given[0].kernel.compile())
    monkeypatch.setattr(BACKENDS["triton"], "environment", mock.Mock(side_effect=ImportError))
    layer = Training("cpu")
    with pytest.warns(RuntimeWarning, match="torch does that step.*broken"):
        assert on_device.kernel_steps(layer(*layer.inputs)) == 0


def test_the_check_waits_for_the_end_of_a_capture(launched, monkeypatch):
    layer = Training("cpu")
    for is_capturing, count in (True, 0), (False, 2):
        monkeypatch.setattr(steps, "is_capturing", lambda _, answer=is_capturing: answer)
        assert on_device.kernel_steps(layer(*layer.inputs)) == count


@pytest.mark.parametrize("glu", [thorough(GPT_OSS), thorough(None)], ids=["gate", "sum"])
def test_rows_are_moved_sixteen_bytes_at_a_time(glu):
    types = BF16, torch.device("cuda"), torch.int64, BF16, None if glu else FP32
    for program in step_plans.programs(StepCall(9, 4, 32, 2880, *types, glu), TYPICAL["sm_90"]):
        accesses = re.findall(r"(?:ld|st)\.global\S*", program.kernels[0].compile().asm["ptx"])
        narrow = [each for each in accesses if not each.endswith(".v4.b32")]
        assert 2 <= len(narrow) <= 4  # an id's two words, a routing weight and its gradient
