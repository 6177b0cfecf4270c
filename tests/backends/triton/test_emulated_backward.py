"""Executes the gfx950 build of the backward pass and of the conversions in the emulator."""

import pytest
import torch

import mxfp4
from mxfp4._backends import BACKENDS, expanded
from mxfp4._backends.first_use import Subject
from mxfp4._backends.triton import backward_plans
from tests.backends.conformance import test_backward as backward
from tests.backends.triton import emulated
from tests.backends.triton.emulated import TARGET
from tests.support import assert_right, assert_same_bytes, thorough

install = emulated.install
CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("m", "n", "k", "out_dtype", "splits"),
    [(3, 333, 96, torch.bfloat16, True), (19, 40, 160, torch.float32, False)],
)
def test_ragged_shapes(install, m, n, k, out_dtype, splits):
    launched = install()
    backward.test_a_ragged_gradient_beside_nan(TARGET, m, n, k, out_dtype)
    assert "backward_gemm" in launched
    assert ("sum_splits" in launched) == splits


@pytest.mark.parametrize(
    ("dtype", "rotation"), [(torch.float32, "hadamard32"), thorough(torch.float16, None)]
)
def test_wide_gradients_in_both_layouts(install, dtype, rotation):
    launched = install()
    backward.test_the_input_gradient(TARGET, 3, 70, 96, dtype, rotation)
    assert "backward_gemm" in launched


@pytest.mark.parametrize(
    ("picks", "ids_dtype", "dtype"),
    [
        (5, torch.int32, torch.bfloat16),
        (40, torch.int64, torch.bfloat16),
        thorough(100, torch.int64, torch.float32),
    ],
)
def test_picks(install, picks, ids_dtype, dtype):
    launched = install()
    backward.test_each_pick_passes_through_its_own_expert(TARGET, picks, ids_dtype, dtype, None)
    assert "backward_gemm" in launched
    assert ("sort_picks" in launched) == (picks > 5)


@pytest.mark.parametrize("pack", [mxfp4.pack, thorough(lambda plain: plain)])
def test_many_rows_take_pieces_that_start_at_any_block(install, pack, monkeypatch):
    launched = install()
    monkeypatch.setattr(backward_plans, "_LEAST_EXPANDED_ROWS", 2)
    monkeypatch.setattr(expanded, "_CPU_PIECE_ELEMENTS", 40 * 32 * 11)
    weight = pack(mxfp4.quantize(torch.randn(40, 32 * 31), backend="reference"))
    stack, incoming = backward.dense_stack(weight), TARGET.randn(2, 40)
    actual = backward.input_gradient(incoming, stack, None, torch.bfloat16, "triton")
    assert_right(actual, incoming.double() @ backward.upright(weight), 1e-5)
    assert launched == {"expand"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "has_picks", "kernels"),
    [
        ("dequantize", False, {"expand"}),
        ("backward", False, {"backward_gemm", "sum_splits", "expand"}),
        ("backward", True, {"backward_gemm", "sum_splits", "sort_picks"}),
    ],
)
def test_the_first_use_check_finds_no_fault(install, task, has_picks, kernels):
    launched = install()
    assert not list(BACKENDS["triton"].faults(Subject(CPU, "unquantized", has_picks, task=task)))
    assert launched == kernels


def test_dequantize(install):
    launched = install()
    codes = torch.randint(256, (8, 512), dtype=torch.uint8)
    scales = torch.arange(256, dtype=torch.uint8).view(8, 32)
    x = mxfp4.MXFP4Tensor(codes, scales, rotation="hadamard32")
    actual = BACKENDS["triton"].dequantize(x, torch.float32)
    torch.testing.assert_close(actual, x._decoded(torch.float32), rtol=0, atol=0, equal_nan=True)
    assert launched == {"expand"}


def test_the_quantiser_rotates_and_transposes_in_one_pass(install):
    launched = install()
    x = TARGET.randn(2, 96, 37).mT
    expected = mxfp4.quantize(x, rotation="hadamard32", backend="reference")
    for view, kernel in (x, "quantize_columns"), (x.contiguous(), "quantize"):
        launched.clear()
        assert_same_bytes(mxfp4.quantize(view, rotation="hadamard32", backend="triton"), expected)
        assert launched == {kernel}
