"""Executes the back end's gfx950 build in the emulator, through its real planner and launcher."""

import pytest
import torch

import mxfp4
from mxfp4._backends import BACKENDS
from mxfp4._backends.first_use import Subject
from mxfp4._backends.triton import planner
from mxfp4._backends.triton.chips import Chip
from tests.backends.conformance import test_accuracy as accuracy
from tests.backends.conformance import test_fp8 as fp8
from tests.backends.conformance import test_known_faults as known_faults
from tests.backends.conformance import test_linear as linear
from tests.backends.conformance import test_quantize as quantize
from tests.backends.triton import emulated
from tests.backends.triton.emulated import TARGET
from tests.support import CONTRACT, FLOATS, answer, relative_error, thorough, values_of

install, decoding = emulated.install, emulated.decoding


@pytest.mark.parametrize("split", [False, True], ids=["whole", "split"])
@pytest.mark.parametrize("staged", [False, True], ids=["fused", "staged"])
def test_each_kind_of_plan(install, staged, split):
    launched = install((staged, split))
    linear.test_ragged_shapes(TARGET, 17, 35, 800, "mxfp4")
    accuracy.test_nan_reaches_exactly_the_outputs_that_it_feeds(TARGET, 6, "nan")
    assert "gemm" in launched
    assert ("sum_splits" in launched) == split


@pytest.mark.parametrize("case", CONTRACT)
def test_contract(install, case):
    launched = install()
    accuracy.test_contract(TARGET, case, "mxfp4", 5, 24, 288)
    assert "gemm" in launched


@pytest.mark.parametrize("activations", ["mxfp4", "unquantized"])
def test_poisoned_padding_in_both_layouts(install, activations):
    launched = install()
    known_faults.test_scales_surrounded_by_nan(TARGET, 5, 21, 96, activations)
    assert "gemm" in launched


@pytest.mark.parametrize("dtype", FLOATS)
def test_unquantized_activations_are_not_rounded(install, dtype):
    launched = install()
    accuracy.test_unquantized_activations_are_not_rounded(TARGET, dtype)
    assert "gemm" in launched


@pytest.mark.parametrize(
    ("dtype", "packed"),
    [(torch.bfloat16, True), thorough(torch.float16, False), thorough(torch.float32, True)],
)
def test_w4a16_decodes_every_code_with_every_scale(decoding, dtype, packed):
    """One-hot tokens pick each weight out. The largest scales get only codes that stay finite."""
    scales = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 2)
    scales[:, 1] = scales[:, 1].roll(100).clamp(max=252)
    nibbles = torch.rand(256, 64).argsort().to(torch.uint8) % 16
    nibbles[253:, :32] &= torch.tensor([[0b1101], [0b1011], [0b1111]], dtype=torch.uint8)
    weight = mxfp4.MXFP4Tensor(nibbles[:, 0::2] | nibbles[:, 1::2] << 4, scales)
    expected = values_of(weight).T
    expected[:, 255] = torch.nan
    picked = TARGET.linear(
        torch.eye(64, dtype=dtype),
        mxfp4.pack(weight) if packed else weight,
        activations="unquantized",
        out_dtype=torch.float32,
    )
    torch.testing.assert_close(picked.double(), expected, rtol=0, atol=0, equal_nan=True)
    assert "gemm" in decoding


@pytest.mark.parametrize(
    ("m", "n", "k"), [(5, 128, 1024), (3, 70, 1376), thorough(20, 128, 512), thorough(70, 40, 96)]
)
def test_w4a16_with_and_without_masks(decoding, m, n, k):
    x, w = CONTRACT["wide-both"](TARGET.randn(m, k), TARGET.randn(n, k))
    w[7, -1] = torch.nan
    x[:, -32:] = 0  # which must not hide it
    weight = mxfp4.pack(TARGET.quantize(w))
    result = TARGET.linear(x, weight, activations="unquantized", out_dtype=torch.float32)
    expected, is_kept = answer(x, weight, activations="unquantized"), torch.arange(n) != 7
    assert result[:, 7].isnan().all()
    assert relative_error(result[:, is_kept], expected[:, is_kept]) <= 1e-4
    assert "gemm" in decoding


@pytest.mark.parametrize("dtype", FLOATS)
def test_quantizer(install, dtype):
    launched = install()
    quantize.test_ties_go_to_even(TARGET, dtype)
    quantize.test_non_finite_blocks_become_nan(TARGET, dtype, "inf")
    assert launched == {"quantize", "expand"}


@pytest.fixture
def fp8_launched(request, install, monkeypatch):
    """gfx950 also stands in for the chips that multiply W4A8 in the other two ways."""
    monkeypatch.setattr(Chip, "has_mixed_product", request.param == "mixed")
    monkeypatch.setattr(Chip, "has_fp4_units", request.param != "bf16")
    for name, size in {"SIDE": 128, "N": 18, "K": 2080}.items():  # K is over one quantiser tile
        monkeypatch.setattr(fp8, name, size)
    planner._ranked.cache_clear()
    yield install()
    planner._ranked.cache_clear()


@pytest.mark.parametrize(
    ("fp8_launched", "dtype"),
    [
        ("mixed", torch.float32),
        thorough("fp8-only", torch.bfloat16),
        thorough("bf16", torch.float16),
    ],
    indirect=["fp8_launched"],
)
def test_fp8_rounding(fp8_launched, dtype):
    fp8.test_fp8_rounds_once_with_ties_to_even(TARGET, dtype, 9)
    fp8.test_fp8_scale_doubles_just_above_448(TARGET, dtype, 9)
    fp8.test_fp8_activations_are_not_rounded_again(TARGET, 9, 8)
    fp8.test_fp8_leaves_the_weights_as_they_are(TARGET, 9, 40)
    assert {"quantize_fp8", "gemm"} <= fp8_launched


@pytest.mark.parametrize("fp8_launched", ["mixed", thorough("bf16")], indirect=True)
def test_fp8_products(fp8_launched):
    for case in "largest-x", "largest-w":
        fp8.test_fp8_contract(TARGET, case, 5)
    fp8.test_fp8_tiny_huge_and_zero_tokens_side_by_side(TARGET, 5)
    fp8.test_fp8_nan_reaches_exactly_the_outputs_that_it_feeds(TARGET, 5, "inf")
    assert {"quantize_fp8", "gemm"} <= fp8_launched


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["mxfp4", "fp8", "unquantized"])
def test_the_first_use_check_finds_no_fault(install, mode):
    install()
    assert list(BACKENDS["triton"].faults(Subject(torch.device("cpu"), mode))) == []
