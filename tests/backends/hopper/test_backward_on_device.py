"""What only Hopper's backward pass has: a main loop for each width, splits, and a ring."""

import pytest
import torch

import mxfp4
from mxfp4._backends import BACKENDS
from mxfp4._backends.backward_trials import backward_call
from mxfp4._backends.hopper.backward import BackwardPlan
from mxfp4._core.layouts import SHUFFLED
from tests.backends.conformance.test_backward import upright
from tests.backends.hopper.test_on_device import HOPPER, pytestmark  # noqa: F401
from tests.support import assert_right, operands_of, values_of


def gradient_by(plan, incoming, weight):
    """Nothing after the last row may be written."""
    m, (n, k) = len(incoming), weight.shape
    call = backward_call(incoming.device, m, (1, n, k), SHUFFLED, rotation=weight.rotation)
    out = incoming.new_full((m + 128, k), torch.nan)
    BACKENDS["hopper"].prepare(call, plan)(operands_of(incoming, weight), out[:m])
    assert out[m:].isnan().all()
    return out[:m].cpu()


@pytest.mark.parametrize(("n", "splits"), [(40, 1), (704, 1), (711, 3)])
def test_each_width_of_the_backward_pass_on_ragged_shapes(n, splits):
    """With two CTAs, each takes several tiles and goes round its ring."""
    weight = HOPPER.weight(n, 544)
    for m in 1, 33, 64, 65, 96, 111, 128, 300:
        incoming = HOPPER.randn(m, n)
        actual = gradient_by(BackwardPlan(2, splits), incoming, weight)
        assert_right(actual, incoming.double().cpu() @ upright(weight), 1e-5)


@pytest.mark.parametrize("splits", [1, 2])
def test_a_rotation_is_undone_on_the_sums_of_ragged_shapes(splits):
    weight = mxfp4.pack(mxfp4.quantize(HOPPER.randn(200, 288), rotation="hadamard32"))
    incoming = HOPPER.randn(150, 200)
    actual = gradient_by(BackwardPlan(3, splits), incoming, weight)
    assert_right(actual, incoming.double().cpu() @ upright(weight), 1e-5)


def test_the_backward_pass_takes_every_code_at_every_finite_scale():
    codes = torch.randint(256, (253, 128), dtype=torch.uint8, device="cuda")
    scales = (torch.arange(253, device="cuda")[:, None] + torch.arange(8, device="cuda")) % 253
    weight = mxfp4.pack(mxfp4.MXFP4Tensor(codes, scales.to(torch.uint8)))
    actual = gradient_by(BackwardPlan(132), torch.eye(253).to("cuda", torch.bfloat16), weight)
    assert torch.equal(actual.double(), values_of(weight).cpu())
