"""The contract of `activations="fp8"`.

A back end may choose a scale for each token, for each 128 values or for each 32, and its sums may
keep only 14 bits, whatever the output's type. Every test here allows both. They share two weight
shapes, because a GPU compiles kernels for each.
"""

import pytest
import torch

import mxfp4
from tests.backends.conformance.test_rotation import ROTATION, rotated
from tests.support import (
    CONTRACT,
    FLOATS,
    answer,
    fp8_values,
    relative_error,
    spread,
    values_of,
    with_outliers,
)

BF16, FP16, FP32 = FLOATS
BOUNDS = {BF16: 2e-3, FP16: 1e-3, FP32: 1e-3}  # the output's own rounding included
N, K = 330, 4128
SIDE = 384  # of the one-hot operands
# Hopper's kernels differ above about 48 tokens, and again above 130.
BATCHES = [7, 70, 150]
each_batch = pytest.mark.parametrize("m", BATCHES)
# Every finite E4M3 value from zero up.
E4M3 = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()


def w4a8(target, x, weight, **options):
    return target.linear(x, weight, activations="fp8", **options)


def assert_within_bound(result, expected):
    assert result.shape == expected.shape
    assert relative_error(result, expected) <= BOUNDS[result.dtype]


def same_at_any_scale(x):
    """Rounds beforehand the values whose rounding depends on how many share a scale."""
    is_large = x.double().abs() >= x.double().abs().amax(-1, keepdim=True) * 2.0**-13
    return x.where(is_large, fp8_values(x).to(x.dtype))


def as_multiplied(target, x):
    """The values that [m, SIDE] activations become, read off their product by the identity."""
    identity = mxfp4.pack(target.quantize(torch.eye(SIDE)))
    return w4a8(target, x.to(target.device), identity).double().cpu()


def tokens_of(values, largest, m):
    """Cycles the values, with both signs, through m tokens. Each block starts with `largest`."""
    signed = torch.stack([values, -values], 1).flatten()
    x = signed[torch.arange(m * SIDE // 32 * 31) % len(signed)].view(m, -1, 31)
    return torch.cat([torch.full((m, SIDE // 32, 1), largest), x], -1).flatten(1)


@each_batch
@pytest.mark.parametrize("case", CONTRACT)
def test_fp8_contract(target, case, m):
    x, w = CONTRACT[case](target.randn(m, K), target.randn(N, K))
    if case == "wide-both":  # where huge weights meet a token's least values
        x = same_at_any_scale(x)
    weight = mxfp4.pack(target.quantize(w))
    expected = answer(x, weight, activations="fp8")
    for out_dtype in FP32, BF16:
        assert_within_bound(w4a8(target, x, weight, out_dtype=out_dtype), expected)


@each_batch
@pytest.mark.parametrize("case", ["normal", "outliers"])
def test_fp8_contract_in_float16(target, case, m):
    x, w = CONTRACT[case](target.randn(m, K, dtype=FP16), target.randn(N, K))
    weight = mxfp4.pack(target.quantize(w))
    result = w4a8(target, x, weight)
    assert result.dtype == FP16
    assert_within_bound(result, answer(x, weight, activations="fp8"))


@pytest.mark.parametrize("m", BATCHES[::2])
@pytest.mark.parametrize("dtype", FLOATS)
def test_fp8_rounds_once_with_ties_to_even(target, dtype, m):
    """Just beside a tie, a value that was first rounded to a narrower type goes the wrong way."""
    ties = ((E4M3[:-1] + E4M3[1:]) / 2).to(dtype)
    evens = E4M3[(torch.arange(len(ties)) + 1) // 2 * 2]
    below, above = ties.nextafter(ties * 0), ties.nextafter(ties * 2)
    x = tokens_of(torch.cat([E4M3, ties, below, above]), 448.0, m)
    expected = tokens_of(torch.cat([E4M3, evens, E4M3[:-1], E4M3[1:]]), 448.0, m)
    for scale in 1, 2.0**-2, 2.0**7:
        assert torch.equal(as_multiplied(target, (x * scale).to(dtype)), expected.double() * scale)


@pytest.mark.parametrize("m", BATCHES[::2])
@pytest.mark.parametrize("dtype", FLOATS)
def test_fp8_scale_doubles_just_above_448(target, dtype, m):
    """The least subnormal shows the scale: under twice the scale it is a tie, and goes to zero."""
    limit, least = torch.tensor(448, dtype=dtype), E4M3[1:2]
    just_above = limit.nextafter(limit * 2).item()
    for largest, rounded, kept in (448.0, 448.0, 1), (just_above, 448.0, 0), (500.0, 512.0, 0):
        x, expected = tokens_of(least, largest, m), tokens_of(least * kept, rounded, m)
        assert torch.equal(as_multiplied(target, x.to(dtype)), expected.double())


@each_batch
@pytest.mark.parametrize("exponent", [0, 3, 6, 8, 40])
def test_fp8_activations_are_not_rounded_again(target, m, exponent):
    x = spread(torch.randn(m, SIDE).bfloat16(), exponent)
    allowed = torch.stack([fp8_values(x.view(-1, run)).view(m, SIDE) for run in (SIDE, 128, 32)])
    assert (as_multiplied(target, x) == allowed).any(0).all()


@each_batch
@pytest.mark.parametrize("exponent", [0, 3, 6, 8, 40])
def test_fp8_leaves_the_weights_as_they_are(target, m, exponent):
    weight = mxfp4.pack(target.quantize(spread(target.randn(SIDE, SIDE), exponent)))
    columns = torch.linspace(0, SIDE - 1, m, device=target.device).long()
    one_hot = torch.eye(SIDE, device=target.device, dtype=BF16)[columns]
    assert torch.equal(w4a8(target, one_hot, weight).double(), values_of(weight).T[columns])


@each_batch
def test_fp8_tiny_huge_and_zero_tokens_side_by_side(target, m):
    sizes = 2.0 ** torch.linspace(-110, 110, m, device=target.device).round()[:, None]
    x, weight = (target.randn(m, K) * sizes).bfloat16(), target.weight(N, K)
    x[2], x[4] = 0.0, -0.0
    result = w4a8(target, x, weight, out_dtype=FP32)
    assert_within_bound(result / sizes, answer(x, weight, activations="fp8") / sizes)
    assert not result[[2, 4]].any()


@each_batch
@pytest.mark.parametrize("bad", ["nan", "inf", "-inf"])
def test_fp8_nan_reaches_exactly_the_outputs_that_it_feeds(target, m, bad):
    x, w = target.randn(m, K), target.randn(N, K)
    w[:, -32:] = x[:, 32:64] = 0  # not even zeros may hide it
    clean = w4a8(target, x, mxfp4.pack(target.quantize(w)))
    x[3, -9] = x[-1, 0] = w[17, 40] = float(bad)
    result = w4a8(target, x, mxfp4.pack(target.quantize(w)))
    fed = torch.zeros_like(result, dtype=torch.bool)
    fed[3] = fed[-1] = fed[:, 17] = True
    assert torch.equal(result.isnan(), fed)
    assert torch.equal(result[~fed], clean[~fed])


@pytest.mark.parametrize(("m", "dtype"), [*((m, BF16) for m in BATCHES), (7, FP16), (150, FP32)])
def test_fp8_rounds_after_the_rotation(target, m, dtype):
    x = with_outliers(target.randn(m, K, dtype=dtype))
    weight = mxfp4.quantize(target.randn(N, K), rotation=ROTATION, backend=target.backend)
    result = w4a8(target, x, mxfp4.pack(weight))
    assert result.dtype == dtype
    assert_within_bound(result, answer(rotated(x), weight, activations="fp8"))


@each_batch
def test_fp8_gives_the_same_bits_every_time(target, m):
    x, weight = with_outliers(target.randn(m, K)), target.weight(N, K)
    first = w4a8(target, x, weight)
    for _ in range(20 if target.device == "cuda" else 1):
        assert torch.equal(w4a8(target, x, weight), first)
