"""Every back end must rotate exactly as `_core/rotation.py` says, in its kernels or before them."""

import numpy
import pytest
import torch

import mxfp4
from tests.support import (
    CONTRACT,
    FLOATS,
    MODES,
    RULES,
    answer,
    assert_right,
    assert_same_bytes,
    relative_error,
    spread,
    values_of,
)

ROTATION = "hadamard32"
SIGNS = [[(-1) ** (i & j).bit_count() for j in range(32)] for i in range(32)]
HADAMARD = torch.tensor(SIGNS, dtype=torch.float64) / 32**0.5


def rotated(x):
    """The specification's butterflies in numpy, sharing no code with the library."""
    values = x.float().cpu().numpy()
    for stride in 1, 2, 4, 8, 16:
        pairs = values.reshape(-1, 2, stride)
        values = numpy.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], 1)
    result = torch.from_numpy(values * numpy.float32(32**-0.5)).view(x.shape).to(x.device)
    return result.bfloat16() if x.dtype == torch.bfloat16 else result


def quantize(target, x, rule="even"):
    return mxfp4.quantize(x, rule, rotation=ROTATION, backend=target.backend)


def test_the_butterflies_are_the_normalised_hadamard_matrix():
    x = torch.randn(5, 32)
    torch.testing.assert_close(rotated(x), (x.double() @ HADAMARD).float())


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("rule", RULES)
def test_quantising_gives_the_specified_bytes(target, dtype, rule):
    x = spread(target.randn(3, 700, 64, dtype=dtype), 8)  # more blocks than one slab
    result = quantize(target, x, rule)
    assert result.rotation == ROTATION
    assert_same_bytes(result, mxfp4.quantize(rotated(x), rule, backend="reference"))


@pytest.mark.parametrize("activations", MODES)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(1, 48, 96), (19, 70, 1056), (130, 256, 512)], ids=str)
def test_a_rotated_weight_rotates_x(target, activations, dtype, shape):
    m, n, k = shape
    x, bias = target.randn(m, k, dtype=dtype), target.randn(n)
    weight = mxfp4.pack(quantize(target, target.randn(n, k)))
    result = target.linear(x, weight, bias, activations=activations)
    assert result.dtype == dtype
    assert_right(result, answer(rotated(x), weight, bias, activations))


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("case", ["outliers", "wide-both", "tiny-x-huge-w", "huge-x-tiny-w"])
def test_the_accuracy_contract_holds(target, case, out_dtype):
    x, w = CONTRACT[case](target.randn(9, 1024), target.randn(64, 1024))
    weight = mxfp4.pack(quantize(target, w))
    assert_right(target.linear(x, weight, out_dtype=out_dtype), answer(rotated(x), weight))


def test_strided_and_quantised_inputs(target):
    x, weight = target.randn(6, 256)[::2, 32:160], quantize(target, target.randn(16, 128))
    expected = answer(rotated(x), weight)
    assert_right(target.linear(x, weight), expected)
    assert_right(target.linear(quantize(target, x), weight), expected)


def test_float16_does_not_overflow(target):
    x = torch.full((1, 32), 60_000.0, dtype=torch.float16, device=target.device)
    weight = quantize(target, target.randn(16, 32) * 2**-10)
    assert_right(target.linear(x, weight), answer(rotated(x), weight))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_reaches_only_its_token(target, poison):
    x = target.randn(3, 64)
    x[1, 40] = poison
    result = target.linear(x, quantize(target, target.randn(16, 64)))
    assert result[1].isnan().all()
    assert result[[0, 2]].isfinite().all()


def test_operands_must_agree(target):
    x, w = target.randn(2, 64), target.randn(16, 64)
    for pair in (
        (quantize(target, x), target.quantize(w)),
        (target.quantize(x), quantize(target, w)),
    ):
        with pytest.raises(ValueError, match="quantise x with rotation="):
            target.linear(*pair)


def test_dequantising_undoes_it():
    w = torch.randn(8, 64)
    q = mxfp4.quantize(w, rotation=ROTATION)
    expected = (values_of(q).view(-1, 32) @ HADAMARD).view(8, 64)
    torch.testing.assert_close(q.dequantize(torch.float64), expected)
    assert relative_error(q.dequantize(), w.double()) < 0.15


@pytest.mark.parametrize("rotation", [True, "hadamard", "hadamard64"])
def test_an_unknown_rotation_is_refused(rotation):
    with pytest.raises(ValueError, match="choose 'hadamard32' or None"):
        mxfp4.quantize(torch.randn(1, 32), rotation=rotation)
