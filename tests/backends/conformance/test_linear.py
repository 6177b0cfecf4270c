"""Every argument of `linear`."""

import pytest
import torch

import mxfp4
from mxfp4._backends.nvidia import terms
from mxfp4._core.rotation import rotate
from tests.support import ALL_MODES, FLOATS, MODES, RULES, TOLERANCES, answer, assert_right


@pytest.mark.parametrize("leading", [(), (1,), (2, 3), (2, 1, 3, 2)])
def test_leading_dimensions(target, leading):
    x, weight = target.randn(*leading, 96), target.weight(24, 96)
    assert_right(target.linear(x, weight), answer(x, weight))


@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 32), (3, 0, 32), (3, 8, 0), (0, 0, 0)])
def test_empty_sizes(target, m, n, k):
    x, weight, bias = target.randn(2, m, k), target.weight(n, k), target.randn(n)
    assert torch.equal(target.linear(x, weight), x.new_zeros(2, m, n))
    assert torch.equal(target.linear(x, weight, bias), bias.expand(2, m, n))


@pytest.mark.parametrize("activations", ALL_MODES)
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 1, 32), (9, 17, 160), (17, 63, 416), (65, 129, 1120), (1100, 35, 288)]
)
def test_ragged_shapes(target, m, n, k, activations):
    x, weight, bias = target.randn(m, k), target.weight(n, k), target.randn(n)
    guarded = torch.full((m * n + 128,), 7.0, dtype=x.dtype, device=target.device)
    out = guarded[64:-64].view(m, n)
    target.linear(x, weight, bias, activations=activations, out=out)
    assert_right(out, answer(x, weight, bias, activations), TOLERANCES[activations])
    assert (guarded[:64] == 7).all()
    assert (guarded[-64:] == 7).all()


@pytest.mark.parametrize("activations", MODES)
@pytest.mark.parametrize("out_dtype", [None, *FLOATS])
@pytest.mark.parametrize("dtype", FLOATS)
def test_types(target, dtype, out_dtype, activations):
    x, weight = target.randn(11, 256, dtype=dtype), target.weight(40, 256)
    bias = target.randn(40, dtype=dtype)
    result = target.linear(x, weight, bias, activations=activations, out_dtype=out_dtype)
    assert result.dtype == (out_dtype or dtype)
    assert_right(result, answer(x, weight, bias, activations))


@pytest.mark.parametrize(
    ("n", "out_dtype", "rotation"), [(77, torch.bfloat16, None), (200, torch.float32, "hadamard32")]
)
def test_float32_in_ragged_pieces(target, n, out_dtype, rotation, monkeypatch):
    monkeypatch.setattr(terms, "_PIECE_BYTES", 1 << 18)
    monkeypatch.setattr(terms, "_LEAST_PRODUCTS", 0)
    weight = mxfp4.pack(mxfp4.quantize(target.randn(n, 288), rotation=rotation))
    x, bias = target.randn(131, 320, dtype=torch.float32)[:, 32:], target.randn(n)
    actual = target.linear(x, weight, bias, activations="unquantized", out_dtype=out_dtype)
    assert_right(actual, answer(rotate(x) if rotation else x, weight, bias, "unquantized"), 1e-5)


def test_bias_is_added_before_rounding(target):
    x, weight = target.randn(1, 512), target.weight(64, 512)
    bias = (0.001 - answer(x, weight)[0]).float()
    assert_right(target.linear(x, weight, bias), answer(x, weight, bias))


@pytest.mark.parametrize("m", [4, 200])
@pytest.mark.parametrize("rule", RULES)
def test_rules_and_prequantized_activations(target, m, rule):
    x, weight = target.randn(m, 1024), target.weight(640, 1024)
    expected = answer(x, weight, rule=rule)
    assert_right(target.linear(x, weight, rule=rule), expected)
    result = target.linear(target.quantize(x, rule), weight, rule="ceil")
    assert result.dtype == torch.bfloat16
    assert_right(result, expected)


@pytest.mark.parametrize("activations", ALL_MODES)
def test_strided_and_misaligned_operands(target, activations):
    x, bias = target.randn(64, 256), target.randn(61)[1::2]
    q = target.quantize(target.randn(60, 128))
    weight = mxfp4.MXFP4Tensor(q.codes[::2, 16:48], q.scales[::2, 1:3])
    views = [x[:, 64:128], x[:, 1:65], x[:, ::4], x.T[:64], x[:1, :64].expand(64, -1)]
    views += [x.view(-1)[3 : 3 + 64 * 64].view(64, 64), x.view(8, 8, 256).transpose(0, 1)[..., :64]]
    for view in views[0].contiguous(), *views:  # what is prepared for the first suits no other
        result = target.linear(view, weight, bias, activations=activations)
        assert_right(result, answer(view, weight, bias, activations), TOLERANCES[activations])


def test_strided_prequantized_activations(target):
    q, weight = target.quantize(target.randn(3, 10, 256)), target.weight(24, 96)
    x = mxfp4.MXFP4Tensor(q.codes[:, ::2, 16:64], q.scales[:, ::2, 1:4])
    assert_right(target.linear(x, weight), answer(x, weight))


def test_out_may_be_strided_or_misaligned(target):
    x, weight = target.randn(10, 64), target.weight(24, 64)
    for out in (
        x.new_empty(24, 10).T,
        x.new_empty(10, 50)[:, 3:27],
        x.new_empty(241)[1:].view(10, 24),
    ):
        assert target.linear(x, weight, out=out) is out
        assert_right(out, answer(x, weight))


def test_out_may_be_the_input(target):
    x, weight = target.randn(40, 2048), target.weight(2048, 2048)
    expected = answer(x, weight)
    assert_right(target.linear(x, weight, out=x), expected)


def test_autocast_changes_nothing(target):
    x, weight = target.randn(4, 64, dtype=torch.float32), target.weight(24, 64)
    with torch.autocast(target.device, torch.bfloat16):
        result = target.linear(x, weight, activations="unquantized")
    assert_right(result, answer(x, weight, activations="unquantized"))


def test_parameters_work_where_no_gradient_is_wanted(target):
    x, weight = target.randn(4, 64).requires_grad_(), target.weight(24, 64)
    bias = torch.nn.Parameter(target.randn(24))
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            result = target.linear(x, weight, bias, out=x.new_empty(4, 24))
            assert_right(result, answer(x, weight, bias))
