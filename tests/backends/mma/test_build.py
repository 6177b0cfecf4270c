"""The kernels compile for every target, and keep to their registers. None of this needs a GPU."""

import re

import pytest
import torch

from mxfp4._backends import for_target
from mxfp4._backends.call import Call
from mxfp4._backends.first_use import Subject
from mxfp4._backends.gemm import FP4, Gemm
from mxfp4._backends.mma import Mma, chips, expert_planner, planner
from mxfp4._backends.mma.plans import SortedPlan, TiledPlan
from mxfp4._runtime import nvrtc, structs
from tests.backends.mma.test_on_device import BF16, FP16, GPU, experts, name_of
from tests.support import thorough

TARGETS = [name for name in chips.TYPICAL if name != "sm_90"]


def assert_no_spill(kernels):
    for kernel in kernels:
        main, options = f"{kernel.name}.cu", [*kernel.options, "--ptxas-options=-v"]
        sources = structs.with_assertions(kernel.sources(), main)
        _, log = nvrtc.compile_with_log(sources, main, options)
        assert f"'{kernel.name}' for '{kernel.architecture}'" in log
        assert "warning" not in log.lower()
        assert set(re.findall(r"(\d+) bytes spill stores", log)) == {"0"}, kernel


@pytest.mark.parametrize("target", TARGETS)
def test_each_target_builds_what_it_chooses(target):
    backend = for_target(target)
    assert isinstance(backend, Mma)
    calls = [
        Call(Gemm.dense(1, 4096, 2880, GPU, x_dtype=FP16, activations="unquantized")),
        Call(Gemm.dense(2200, 4096, 4096, GPU, activations="fp8", bias_dtype=BF16)),
        experts(1, 4, BF16, "unquantized"),
        experts(16, 2, BF16, "mxfp4"),
    ]
    for call in calls:
        assert_no_spill(backend.kernels(call, next(backend.plans(call))))


@pytest.mark.parametrize(
    "tiling",
    [each if each.warps * each.ctas_per_sm >= 32 else thorough(each) for each in planner.TILINGS],
    ids=name_of,
)
def test_each_tiling_keeps_to_its_registers(tiling):
    call = Call(Gemm.dense(100, 5000, 2880, GPU, activations="unquantized", bias_dtype=BF16))
    assert_no_spill(TiledPlan(tiling, 1, 1).program(call, chips.TYPICAL["sm_80"]).kernels)


@pytest.mark.parametrize("height", [thorough(height) for height in expert_planner.HEIGHTS])
def test_each_height_of_experts_keeps_to_its_registers(height):
    plan = SortedPlan(height.tilings[0], height.tilings[-1], height.width_step)
    program = plan.program(experts(500, 2, BF16, "unquantized"), chips.TYPICAL["sm_80"])
    assert_no_spill(program.kernels)


@pytest.mark.parametrize(("dtype", "mode"), [(FP4, "mxfp4"), (torch.float32, "fp8")])
def test_the_other_types_of_input_compile(dtype, mode):
    backend, call = (
        Mma("sm_86"),
        Call(Gemm.dense(3, 77, 1056, GPU, x_dtype=dtype, activations=mode)),
    )
    assert_no_spill(backend.kernels(call, next(backend.plans(call))))


def test_the_first_use_check_is_never_waived_and_fits_the_smallest_gpu():
    backend = Mma("sm_86")
    assert not backend.is_proven(GPU)
    for has_picks in False, True:
        for _, call, plans in backend._trials(Subject(GPU, "unquantized", has_picks)):
            launches = backend.program(call, next(iter(plans))).launches
            assert max(launch.shared_bytes for launch in launches) <= 99 << 10
