"""Every kind of gate, whether a back end's kernels apply it or torch does."""

import pytest
import torch

import mxfp4
from tests.backends.conformance.test_moe import check, mixture
from tests.experts import OTHER_GATES, by_definition, gated_by_experts, gated_by_linear
from tests.fusion import EVERYTHING, Fused
from tests.support import ALL_MODES

every_gate = pytest.mark.parametrize("glu", OTHER_GATES, ids=repr)
both_calls = pytest.mark.parametrize("gated_by", [gated_by_experts, gated_by_linear])


@every_gate
@pytest.mark.parametrize(("tokens", "interleaved"), [(1, True), (37, False)])
def test_experts_with_each_gate(target, glu, tokens, interleaved):
    layer = mixture(target, bias=torch.bfloat16, interleaved=interleaved, glu=glu)
    x, ids, weights = layer.inputs(tokens, top_k=3)
    ids[::2, 1], weights[::2, 1] = -1, torch.nan
    check(target, layer, x, ids, weights)


@pytest.mark.parametrize("activations", ALL_MODES)
def test_another_gate_in_each_mode(target, activations):
    layer = mixture(target, rotation="hadamard32", glu=mxfp4.GeGLU("tanh"))
    check(target, layer, *layer.inputs(9), activations)


@every_gate
@both_calls
def test_each_gate_value_by_value(target, glu, gated_by):
    """Far closer than GELU's two forms are to each other."""
    sizes = torch.cat((torch.linspace(0, 12, 96), torch.logspace(-12, 12, 32)))
    gate = torch.cat((sizes, -sizes)).view(-1, 32)
    up = gate.flatten()[torch.randperm(gate.numel())].view_as(gate)
    result = gated_by(target, glu, gate, up)
    expected, mirrored = (by_definition(glu, g.double(), up.double()) for g in (gate, gate.abs()))
    # In torch, 1 + erf and 1 + tanh cancel for negative gates.
    assert ((result - expected).abs() <= 2e-5 * expected.abs() + 1e-6 * mirrored.abs()).all()


@every_gate
@both_calls
def test_each_gate_of_infinities_and_nan(target, glu, gated_by):
    """A cap makes an infinity finite, and none may swallow a NaN."""
    values = torch.tensor([torch.nan, torch.inf, -torch.inf, 1.0])
    gate, up = torch.cartesian_prod(values, values).T[..., None].repeat(1, 1, 32)
    result = gated_by(target, glu, gate, up)
    expected = by_definition(glu, gate.double(), up.double())
    is_finite = expected.isfinite()
    assert torch.equal(result.isfinite(), is_finite)
    assert result[expected.isnan()].isnan().all()
    torch.testing.assert_close(result[is_finite], expected[is_finite], rtol=2e-5, atol=0)


@every_gate
def test_dense_products_and_chains_with_each_gate(target, glu):
    call = Fused.random(target, EVERYTHING, 3, 128, 256, "unquantized")
    call.glu = glu
    call.check(call.run())
    down = Fused.random(target, "residual", 3, 64, 128, "unquantized")
    call.residual = None
    expected = down.fed_by(call.run()).run()
    torch.testing.assert_close(call.run_chained(down), expected, rtol=2e-2, atol=2e-2)
