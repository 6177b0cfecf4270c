"""Each kind of plan with a norm, a gate and a residual, and beside tokens that hold NaN."""

from dataclasses import replace

import pytest
import torch

from mxfp4._backends import BACKENDS
from mxfp4._backends.call import Call
from mxfp4._backends.hopper.plans import ChainPlan
from tests.backends.fused import expected_of, fused, operands_for, result_of
from tests.backends.hopper.sample_plans import SAMPLE_PLANS, sample
from tests.backends.hopper.test_on_device import modes_of, pytestmark  # noqa: F401
from tests.support import FLOATS, TOLERANCES, assert_right

HOPPER = BACKENDS["hopper"]
BF16, FP16, FP32 = FLOATS


def check(name, parts, other_dtype=None, **options):
    plan, gemm = sample(name, **options)
    call = Call(fused(gemm, parts, other_dtype))
    for is_wide in False, True:
        operands = operands_for(call, is_wide)
        result = result_of(HOPPER, call, plan, operands)
        tolerance = TOLERANCES[gemm.x.format] * (3 if "gate" in parts else 1)  # of two sums
        assert_right(result, expected_of(call, operands), tolerance)


@pytest.mark.parametrize("parts", ["norm gate", "norm residual"])
@pytest.mark.parametrize("name", SAMPLE_PLANS)
def test_each_kind_of_plan_fuses_on_ragged_shapes(name, parts):
    mode = modes_of(name)[(list(SAMPLE_PLANS).index(name) + ("gate" in parts)) % 2]
    check(name, parts, activations=mode, bias_dtype=BF16)


@pytest.mark.parametrize(
    ("dtype", "other_dtype", "rotation"),
    [(FP16, FP32, None), (FP32, BF16, None), (BF16, FP16, "hadamard32")],
)
@pytest.mark.parametrize(
    "name", ["exact-tiled", "fused-cluster", "staged", "persistent-split-four"]
)
def test_each_type_fuses_on_ragged_shapes(name, dtype, other_dtype, rotation):
    check(name, "norm gate residual", other_dtype, x_dtype=dtype, rotation=rotation)


@pytest.mark.parametrize("name", ["fused-16", "staged-16", "persistent-small-16"])
def test_float16_fuses_in_w4a16_on_ragged_shapes(name):
    check(name, "norm gate residual", x_dtype=FP16)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("fused-16", "staged-16"),
        ("staged-16", "persistent-small-16"),
        ("persistent-16", "staged-16"),
        ("persistent-split-16", "persistent-small-16"),
        ("persistent-stream-16", "persistent-stream-16"),
    ],
)
def test_a_gate_writes_the_next_products_tiles_on_ragged_shapes(first, second):
    (first, gate_up), (second, down) = sample(first, bias_dtype=BF16), sample(second)
    gate_up = fused(replace(gate_up, n=2 * down.k), "norm gate")
    call = Call(gate_up, fused(replace(down, m=gate_up.m), "residual"))
    operands = operands_for(call)
    names = {"codes": "second_codes", "scales": "second_scales"}
    gated = result_of(
        HOPPER, Call(gate_up), first, {n: operands[n] for n in Call(gate_up).operands}
    )
    rest = {n: operands[names.get(n, n)] for n in Call(call.second).operands} | {"x": gated}
    result = result_of(HOPPER, call, ChainPlan(first, second), operands)
    assert torch.equal(result, result_of(HOPPER, Call(call.second), second, rest))
    assert_right(result, expected_of(call, operands), 2e-3)


@pytest.mark.parametrize(
    ("name", "mode", "dtype"),
    [
        (n, mode, BF16)
        for n in ("fused-cluster", "staged-large", "persistent")
        for mode in modes_of(n)
    ]
    + [(name, "unquantized", FP16) for name in ("fused-16", "persistent-small-16")],
)
@pytest.mark.parametrize("is_wide", [False, True])
def test_nan_tokens_leave_the_others_as_they_were_on_ragged_shapes(name, mode, dtype, is_wide):
    """They skip the repair, which their neighbours may still need."""
    plan, gemm = sample(name, x_dtype=dtype, activations=mode)
    operands = operands_for(call := Call(gemm), is_wide)
    x = operands["x"]
    x[3, :32] *= 2.0**-17 if is_wide else 1
    expected = result_of(HOPPER, call, plan, operands)
    assert_right(expected, expected_of(call, operands), TOLERANCES[mode])
    x[1], x[2, -1], x[-1, 300] = (torch.nan,) * 3
    expected[[1, 2, -1]] = torch.nan
    result = result_of(HOPPER, call, plan, operands)
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
