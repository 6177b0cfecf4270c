"""The first-use check of a backward pass and of conversions, on a made-up back end."""

from functools import partial

import pytest
import torch

import mxfp4
from mxfp4._backends import reference
from mxfp4._backends.fields import BACKWARD, DENSE
from mxfp4._backends.first_use import CheckedBackend, Subject
from mxfp4._core.layouts import SHUFFLED
from tests.backends.conformance import test_backward as conformance
from tests.backends.installing import installed
from tests.support import Target, assert_same_bytes

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("error")


class Spoilt(CheckedBackend):
    """The reference, with `spoil` applied to its gradients."""

    name, layout, status = "cpu", SHUFFLED, "made up"
    implements = {"dense": DENSE, **BACKWARD}  # noqa: RUF012

    def __init__(self, spoil=lambda call, out: None):
        super().__init__()
        self.spoil = spoil

    def refusal(self, device):
        return None

    def prepare_unchecked(self, call, plan):
        return partial(self.run, call)

    def run(self, call, operands, out):
        reference.run(call, operands, out)
        if call.first.is_backward:
            self.spoil(call, out)

    def quantize_unchecked(self, x, rule, rotates=False):
        return reference.Reference().quantize(x, rule)  # which is wrong if it `rotates`

    def dequantize_unchecked(self, x, dtype):
        return x._decoded(dtype) + 0.0  # which loses the sign of zero

    def quantize_kernels(self, device):
        return ()

    def trials(self, device, mode):
        return iter(())

    def environment(self, device):
        return "nothing"


def backward_faults(backend, has_picks):
    return list(backend.faults(Subject(CPU, "unquantized", has_picks, task="backward")))


@pytest.mark.parametrize("has_picks", [False, True])
def test_each_trial_passes_right_gradients_and_fails_wrong_ones(has_picks):
    assert not backward_faults(Spoilt(), has_picks)
    for spoil, report in (
        (lambda call, out: out.mul_(1.02), "relative error"),
        (lambda call, out: out.nan_to_num_(), "outputs are NaN"),
    ):
        faults = backward_faults(Spoilt(spoil), has_picks)
        assert len(faults) == 6
        assert all(report in fault for fault in faults)


def test_a_wrong_backward_pass_of_experts_leaves_the_rest_in_use():
    target = Target("cpu", "cpu")
    with installed(Spoilt(lambda call, out: call.has_picks and out.neg_())):
        conformance.test_the_input_gradient(target, 3, 70, 96, torch.float32, None)
        with pytest.warns(RuntimeWarning, match="its backward pass of experts at .* error"):
            conformance.test_each_pick_passes_through_its_own_expert(
                Target(None, "cpu"), 5, torch.int32, torch.float32, None
            )


def test_a_dequantiser_that_loses_the_sign_of_zero_is_not_used():
    x = mxfp4.quantize(torch.full((32,), -0.0), backend="reference")
    with installed(Spoilt()), pytest.warns(RuntimeWarning, match=r"dequantiser got \d+ of"):
        assert x.dequantize().signbit().all()


def test_a_quantiser_that_fails_to_rotate_is_used_only_for_the_rest():
    x, rotation = torch.randn(3, 64), "hadamard32"
    expected = mxfp4.quantize(x, rotation=rotation, backend="reference")
    with installed(Spoilt()):
        with pytest.warns(RuntimeWarning, match="quantiser got a rotated"):
            assert_same_bytes(mxfp4.quantize(x, rotation=rotation), expected)
        mxfp4.quantize(x, backend="cpu")
