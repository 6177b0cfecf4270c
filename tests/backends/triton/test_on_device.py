"""Each kind of plan, whichever the planner prefers, and the first-use check."""

import pytest
import torch

import mxfp4
from mxfp4._backends import BACKENDS
from mxfp4._backends.call import Call
from mxfp4._backends.first_use import Subject
from mxfp4._backends.gemm import Gemm
from mxfp4._core.layouts import SHUFFLED
from tests.support import ALL_MODES, CONTRACT, Target, answer, operands_of, relative_error

BACKEND, TRITON, GPU = BACKENDS["triton"], Target("triton", "cuda"), torch.device("cuda", 0)

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or bool(BACKEND.refusal(GPU)), reason="needs a GPU and Triton"
)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("staged", [False, True])
def test_each_kind_of_plan_meets_the_contract_on_ragged_shapes(staged, split):
    m, n, k = 21, 131, 1824
    gemm = Gemm.dense(m, n, k, GPU, SHUFFLED, bias_dtype=torch.bfloat16, out_dtype=torch.float32)
    plan = next(p for p in BACKEND.plans(Call(gemm)) if (p.staged, p.splits > 1) == (staged, split))
    multiply = BACKEND.prepare(Call(gemm), plan)
    for case, make in CONTRACT.items():
        x, w = make(TRITON.randn(m, k), TRITON.randn(n, k))
        weight, bias = mxfp4.pack(TRITON.quantize(w)), TRITON.randn(n)
        out = torch.full((m, n), torch.nan, device=GPU)
        multiply(operands_of(x, weight, bias), out)
        assert relative_error(out, answer(x, weight, bias)) <= 1e-4, case


@pytest.mark.parametrize("has_picks", [False, True], ids=["dense", "experts"])
@pytest.mark.parametrize("mode", ALL_MODES)
def test_the_first_use_check_finds_no_fault(mode, has_picks):
    assert list(BACKEND.faults(Subject(GPU, mode, has_picks))) == []


@pytest.mark.parametrize(
    ("task", "has_picks"),
    [("backward", False), ("backward", True), ("quantize", False), ("dequantize", False)],
)
def test_the_other_first_use_checks_find_no_fault(task, has_picks):
    assert list(BACKEND.faults(Subject(GPU, "unquantized", has_picks, task=task))) == []
