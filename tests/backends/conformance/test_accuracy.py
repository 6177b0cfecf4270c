"""The accuracy contract."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mxfp4
from tests.support import (
    CONTRACT,
    FLOATS,
    MODES,
    RANKED_SHAPES,
    RULES,
    TEST_SHAPES,
    answer,
    assert_right,
    relative_error,
    spread,
    values_of,
)

# 16-bit W4A4 results may come from FP8 tensor cores, which keep 14 bits within a sum of 128.
FP8_SUM_TOLERANCE = 2e-3


@pytest.mark.parametrize(("m", "n", "k"), TEST_SHAPES + RANKED_SHAPES)
def test_normal_input_passes_the_leaderboard_test(target, m, n, k):
    x, weight = target.randn(m, k), target.weight(n, k)
    expected = answer(x, weight)
    result = target.linear(x, weight)
    torch.testing.assert_close(result, expected.bfloat16(), rtol=1e-2, atol=1e-2)
    assert_right(result, expected)


@pytest.mark.parametrize("case", CONTRACT)
@pytest.mark.parametrize("activations", MODES)
@pytest.mark.parametrize(("m", "n", "k"), [(5, 200, 512), (70, 330, 4128)])
def test_contract(target, case, activations, m, n, k):
    x, w = CONTRACT[case](target.randn(m, k), target.randn(n, k))
    weight = mxfp4.pack(target.quantize(w))
    expected = answer(x, weight, activations=activations)
    result = target.linear(x, weight, activations=activations, out_dtype=torch.float32)
    assert relative_error(result, expected) <= 1e-4
    assert_right(target.linear(x, weight, activations=activations), expected)


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("m", [7, 150])
@pytest.mark.parametrize("exponent", [0, 3, 6, 8, 40])
def test_no_operand_is_rounded_again(target, out_dtype, m, exponent):
    """Against one-hot rows, every value of the other operand must come out as it is."""
    k = 384
    identity = torch.eye(k, device=target.device, dtype=torch.bfloat16)
    x = spread(target.randn(m, k), exponent)
    q = target.quantize(x)
    picked = target.linear(x, mxfp4.pack(target.quantize(identity)), out_dtype=out_dtype)
    assert torch.equal(picked.double(), values_of(q))
    picked = target.linear(identity, mxfp4.pack(q), out_dtype=out_dtype)
    assert torch.equal(picked.double(), values_of(q).T)


@pytest.mark.parametrize("dtype", FLOATS)
def test_unquantized_activations_are_not_rounded(target, dtype):
    x = target.randn(9, 128, dtype=dtype)
    if dtype != torch.float16:
        x = spread(x, 100)
    identity = mxfp4.pack(target.quantize(torch.eye(128)))
    assert torch.equal(target.linear(x, identity, activations="unquantized"), x)


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32])
def test_every_weight_scale(target, out_dtype):
    scales = torch.arange(2, 253, dtype=torch.uint8)[:, None]
    codes = torch.randint(256, (len(scales), 16), dtype=torch.uint8)
    weight = mxfp4.MXFP4Tensor(codes, scales).to(target.device)
    identity = torch.eye(32, device=target.device, dtype=torch.bfloat16)
    picked = target.linear(identity, weight, out_dtype=out_dtype)
    assert torch.equal(picked.double(), values_of(weight).T)
    picked = target.linear(weight, target.quantize(identity), out_dtype=out_dtype)
    assert torch.equal(picked.double(), values_of(weight))


@pytest.mark.parametrize("m", [6, 130])
@pytest.mark.parametrize("bad", ["nan", "inf"])
def test_nan_reaches_exactly_the_outputs_that_it_feeds(target, m, bad):
    x, w = target.randn(m, 1056), target.randn(90, 1056)
    w[:, 1024:] = 0  # not even zeros may hide it
    x[:, 32:64] = 0
    clean = target.linear(x, mxfp4.pack(target.quantize(w)))
    x[3, 1040] = w[77, 40] = float(bad)
    result = target.linear(x, mxfp4.pack(target.quantize(w)))
    fed = torch.zeros_like(result, dtype=torch.bool)
    fed[3] = fed[:, 77] = True
    assert torch.equal(result.isnan(), fed)
    assert torch.equal(result[~fed], clean[~fed])


@pytest.mark.parametrize("dtype", FLOATS)
def test_unquantized_infinity_stays_infinite(target, dtype):
    x = target.randn(3, 64, dtype=dtype)
    x[1, 5] = float("inf")
    weight = target.quantize(torch.ones(4, 64))
    result = target.linear(x, weight, activations="unquantized")
    assert result[1].isposinf().all()
    assert result[::2].isfinite().all()


@pytest.mark.parametrize(("m", "n", "k"), [(16, 2112, 7168), (100, 500, 2048)])
@pytest.mark.parametrize("case", ["outliers", "wide-both"])
def test_same_bits_every_time(target, m, n, k, case):
    x, w = CONTRACT[case](target.randn(m, k), target.randn(n, k))
    weight = mxfp4.pack(target.quantize(w))
    first = target.linear(x, weight)
    for _ in range(2 if target.backend == "reference" else 50):
        assert torch.equal(target.linear(x, weight), first)


@given(
    m=st.integers(1, 300),
    n=st.integers(1, 700),
    blocks=st.integers(1, 80),
    x_spread=st.sampled_from([0, 2, 5, 20]),
    w_spread=st.sampled_from([0, 2, 5, 20]),
    offset=st.integers(-90, 90),
    rule=st.sampled_from(RULES),
    activations=st.sampled_from(MODES),
)
def test_random_shapes_and_scales(
    target, m, n, blocks, x_spread, w_spread, offset, rule, activations
):
    torch.manual_seed(m * n)
    x = spread(target.randn(m, 32 * blocks), x_spread) * 2.0**offset
    w = spread(target.randn(n, 32 * blocks), w_spread) * 2.0**-offset
    weight = mxfp4.pack(target.quantize(w))
    options = {"activations": activations, "rule": rule}
    expected = answer(x, weight, **options)
    result = target.linear(x, weight, out_dtype=torch.float32, **options)
    assert relative_error(result, expected) <= 1e-4
    result = target.linear(x, weight, **options)
    tolerance = FP8_SUM_TOLERANCE if x_spread or w_spread else 1e-4
    assert_right(result.flatten(), expected.flatten(), tolerance)
