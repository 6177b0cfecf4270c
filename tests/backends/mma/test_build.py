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
from mxfp4._backends.mma.tiling import Tiling
from mxfp4._backends.trials import with_every_step
from mxfp4._core.rotation import HADAMARD
from mxfp4._runtime import nvrtc, structs
from tests.backends.mma import as_if
from tests.backends.mma.test_on_device import BF16, FP16, GPU, experts, name_of
from tests.support import thorough

# A target, a mode, and the bits of the cores that it takes there.
NARROW = [("sm_89", "fp8", 8), ("sm_89", "mxfp4", 8), ("sm_120", "fp8", 8), ("sm_120", "mxfp4", 4)]


def assert_no_spill(kernels):
    for kernel in kernels:
        main, options = f"{kernel.name}.cu", [*kernel.options, "--ptxas-options=-v"]
        sources = structs.with_assertions(kernel.sources(), main)
        _, log = nvrtc.compile_with_log(sources, main, options)
        assert f"'{kernel.name}' for '{kernel.architecture}'" in log
        assert "warning" not in log.lower()
        assert set(re.findall(r"(\d+) bytes spill stores", log)) == {"0"}, kernel


@pytest.mark.parametrize("target", as_if.TARGETS)
def test_each_target_builds_what_it_chooses(target):
    backend = for_target(target)
    assert isinstance(backend, Mma)
    calls = [
        Call(Gemm.dense(1, 4096, 2880, GPU, x_dtype=FP16, activations="unquantized")),
        Call(Gemm.dense(2200, 4096, 4096, GPU, activations="fp8", bias_dtype=BF16)),
        experts(1, 4, BF16, "unquantized"),
        experts(64, 2, BF16, "mxfp4"),
    ]
    for call in calls:
        program = backend.program(call, next(backend.plans(call)))
        assert_no_spill(program.kernels)
        assert all(each.kernel.packing(each.arguments).size for each in program.launches)


@pytest.mark.parametrize(
    ("target", "mode", "m", "launches"),
    [
        ("sm_86", "unquantized", 3, 1),
        ("sm_89", "fp8", 3, 1),
        ("sm_120", "mxfp4", 3, 1),
        ("sm_89", "fp8", 200, 2),
        ("sm_120", "mxfp4", 200, 2),
    ],
)
def test_a_norm_a_gate_and_a_residual_add_no_launch(target, mode, m, launches):
    backend, gemm = for_target(target), Gemm.dense(m, 4096, 2880, GPU, activations=mode)
    call = Call(with_every_step(gemm))
    assert_no_spill(kernels := backend.kernels(call, next(backend.plans(call))))
    assert len(kernels) == launches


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


@pytest.mark.parametrize(("target", "mode", "bits"), [thorough(*each) for each in NARROW])
def test_each_narrow_tiling_keeps_to_its_registers(target, mode, bits):
    chip = chips.TYPICAL[target]
    call = Call(Gemm.dense(100, 5000, 2880, GPU, activations=mode, bias_dtype=BF16))
    tilings = (tiling for tiling in planner.narrow_tilings(bits, chip) if tiling.fits(chip))
    programs = [TiledPlan(tiling, 1, 1).program(call, chip) for tiling in tilings]
    for height in expert_planner.HEIGHTS[1:]:
        tilings = height.narrowed(bits, chip).tilings
        plan = SortedPlan(tilings[0], tilings[-1], height.width_step)
        programs.append(plan.program(experts(500, 2, BF16, mode), chip))
    assert_no_spill({kernel for program in programs for kernel in program.kernels})


@pytest.mark.parametrize("target", ["sm_89", "sm_120"])
def test_the_models_of_the_instructions_compile_for_an_h100(target):
    backend = as_if.AsIf(target)
    for mode in "fp8", "mxfp4":
        call = Call(Gemm.dense(64, 4096, 4096, GPU, activations=mode))
        *_, product = backend.kernels(call, next(backend.plans(call)))
        assert b"model_" in product.build()


@pytest.mark.parametrize("target", ["sm_86", "sm_89", "sm_120"])
@pytest.mark.parametrize(("dtype", "mode"), [(FP4, "mxfp4"), (torch.float32, "fp8")])
def test_the_other_types_of_input_compile(dtype, mode, target):
    backend = Mma(target)
    call = Call(Gemm.dense(64, 4099, 1056, GPU, x_dtype=dtype, activations=mode, rotation=HADAMARD))
    assert_no_spill(backend.kernels(call, next(backend.plans(call))))


@pytest.mark.parametrize(("target", "mode", "bits"), [("sm_86", "unquantized", 16), *NARROW])
@pytest.mark.parametrize("has_picks", [False, True])
def test_the_first_use_check_fits_and_tries_each_kind_of_core(has_picks, target, mode, bits):
    backend, tried = Mma(target), set()
    assert not backend.is_proven(GPU)
    for _, call, plans in backend._trials(Subject(GPU, mode, has_picks)):
        plan = next(iter(plans))
        tried |= {field.bits for field in vars(plan).values() if isinstance(field, Tiling)}
        assert (
            max(launch.shared_bytes for launch in backend.program(call, plan).launches) <= 99 << 10
        )
    assert tried == {16, bits}
