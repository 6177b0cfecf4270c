"""Each kernel family compiles for sm_90a. None of this needs a GPU."""

import re
from dataclasses import replace

import pytest
import torch

from mxfp4._backends.base import Problem
from mxfp4._backends.hopper import Hopper, build, launch, planner
from mxfp4._backends.hopper.costs import H100_SMS
from mxfp4._backends.hopper.plans import PersistentPlan, SlicedPlan
from mxfp4._core.layouts import SHUFFLED
from mxfp4._runtime import nvrtc
from tests.hopper.sample_plans import SAMPLE_PLANS, sample
from tests.support import FLOATS, RANKED_SHAPES

CUDA = torch.device("cuda")
# A few values are saved around the call of the exact path, which is outside the main loop.
MOST_SPILLED_BYTES = 64


def spilled_bytes(kernel):
    options = [*kernel.options, "--ptxas-options=-v"]
    cubin, log = nvrtc.compile_with_log(build.sources(), f"{kernel.name}.cu", options)
    assert cubin.startswith(b"\x7fELF")
    assert f"'{kernel.name}' for 'sm_90a'" in log
    assert "warning" not in log.lower()
    assert "Performance Loss" not in log  # how ptxas says that it has serialised wgmma
    return max(map(int, re.findall(r"(\d+) bytes spill stores", log)))


@pytest.mark.parametrize("rule", ["even", None])
@pytest.mark.parametrize("shape", [*RANKED_SHAPES, (1, 8192, 8192), (4096, 4096, 4096)])
def test_the_chosen_plans_compile_and_keep_to_their_registers(shape, rule):
    problem = Problem(*shape, CUDA, SHUFFLED, rule=rule)
    for step in planner.choose(problem, H100_SMS).steps(problem):
        assert spilled_bytes(step.kernel) <= MOST_SPILLED_BYTES


@pytest.mark.parametrize("bias_dtype", [None, torch.bfloat16])
@pytest.mark.parametrize(
    ("tokens", "cluster", "k"), [(256, 1, 8192), (256, 1, 2880), (256, 2, 14336), (224, 2, 4096)]
)
def test_the_largest_tiles_keep_to_their_registers(tokens, cluster, k, bias_dtype):
    problem = Problem(1024, 4096, k, CUDA, SHUFFLED, bias_dtype=bias_dtype)
    gemm = PersistentPlan(1, tokens, 128, H100_SMS, cluster).steps(problem)[-1]
    # The epilogue of a split may spill a little. Spills in the main loop run to hundreds of bytes.
    assert spilled_bytes(gemm.kernel) <= 2 * MOST_SPILLED_BYTES


@pytest.mark.parametrize("name", SAMPLE_PLANS)
def test_each_kind_of_plan_compiles(name):
    """The kernels' static assertions check the plans' map of shared memory."""
    plan, problem = sample(name, bias_dtype=torch.bfloat16)
    for step in plan.steps(problem):
        spilled_bytes(step.kernel)


@pytest.mark.parametrize("rule", ["even", None])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, None])
@pytest.mark.parametrize("m", [3, 300])
def test_each_type_compiles(m, dtype, rule):
    problem = Problem(m, 77, 1056, CUDA, SHUFFLED, dtype, rule, dtype, dtype or torch.bfloat16)
    for step in planner.choose(problem, H100_SMS).steps(problem):
        spilled_bytes(step.kernel)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ["fused", "staged"])
def test_the_rotation_compiles(name, dtype):
    plan, problem = sample(name, x_dtype=dtype, rotate_x=True)
    for step in plan.steps(problem):
        spilled_bytes(step.kernel)


@pytest.mark.parametrize("kernel", [launch.SHUFFLE, *map(launch.quantize_kernel, FLOATS)])
def test_the_small_kernels_compile(kernel):
    assert spilled_bytes(kernel) == 0


def test_a_plan_whose_wgmma_is_serialised_is_passed_over(monkeypatch, tmp_path):
    monkeypatch.setenv("MXFP4_CACHE_DIR", str(tmp_path))
    problem = Problem(128, 256, 2048, CUDA, SHUFFLED)
    sound = SlicedPlan(1, 128, 64, False, 1, 1, 4, 2, 224)
    starved = replace(sound, registers=96)
    monkeypatch.setattr(planner, "ranked", lambda *_: iter([starved, sound]))
    names = [name for name, _ in Hopper().compile("sm_90", [(128, 256, 2048)])]
    assert sound.steps(problem)[-1].kernel.file_name in names
    assert starved.steps(problem)[-1].kernel.file_name not in names

    def build_only(problem, plan):
        plan.steps(problem)[-1].kernel.cubin()
        return plan

    monkeypatch.setattr(Hopper, "plans", planner.ranked)
    monkeypatch.setattr(launch, "prepare", build_only)
    assert Hopper().prepare(problem) is sound


def test_preparing_leaves_building_to_the_launcher(monkeypatch):
    """It keeps loaded kernels, so a new M need not go back to the disk cache or the compiler."""
    monkeypatch.setattr(Hopper, "plans", lambda _, problem: planner.ranked(problem, H100_SMS))
    monkeypatch.setattr(launch, "prepare", lambda _, plan: plan)
    monkeypatch.setattr(build.Kernel, "cubin", lambda _: pytest.fail("a kernel was built"))
    problem = Problem(100, 256, 2048, CUDA, SHUFFLED)
    assert Hopper().prepare(problem) == planner.choose(problem, H100_SMS)
