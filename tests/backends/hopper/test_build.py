"""Each kernel family compiles for sm_90a. None of this needs a GPU."""

import re
from dataclasses import replace

import pytest
import torch

from mxfp4._backends import for_target, trials
from mxfp4._backends.backward_trials import backward_call
from mxfp4._backends.call import Call
from mxfp4._backends.gemm import FP4, Gemm
from mxfp4._backends.hopper import Hopper, build, planner
from mxfp4._backends.hopper.costs import H100_SMS
from mxfp4._backends.hopper.plans import PersistentPlan, SplitKPlan
from mxfp4._backends.nvidia import conversions
from mxfp4._core.layouts import PLAIN, SHUFFLED
from mxfp4._ops import planning
from mxfp4._runtime import nvrtc, structs
from mxfp4._tools.cli import compile
from tests.backends.hopper.sample_plans import SAMPLE_PLANS, sample
from tests.backends.hopper.stand_in import stand_in_gpu
from tests.experts import OTHER_GATES
from tests.support import ALL_MODES, FLOATS, RANKED_SHAPES

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
# A few values are saved around the call of the exact path, which is outside the main loop.
MOST_SPILLED_BYTES = 64


def spilled_bytes(kernel):
    options = [*kernel.options, "--ptxas-options=-v"]
    main = f"{kernel.name}.cu"
    cubin, log = nvrtc.compile_with_log(
        structs.with_assertions(build.sources(), main), main, options
    )
    assert cubin.startswith(b"\x7fELF")
    assert f"'{kernel.name}' for 'sm_90a'" in log
    assert "warning" not in log.lower()
    assert "Performance Loss" not in log  # how ptxas says that it has serialised wgmma
    return max(map(int, re.findall(r"(\d+) bytes spill stores", log)))


def most_spilled(plan, gemm):
    return max(map(spilled_bytes, plan.program(gemm).kernels))


@pytest.mark.parametrize("activations", ALL_MODES)
@pytest.mark.parametrize("shape", [*RANKED_SHAPES, (1, 8192, 8192), (4096, 4096, 4096)])
def test_the_chosen_plans_compile_and_keep_to_their_registers(shape, activations):
    gemm = Gemm.dense(*shape, CUDA, activations=activations)
    assert most_spilled(planner.choose(gemm, H100_SMS), gemm) <= MOST_SPILLED_BYTES


@pytest.mark.thorough
@pytest.mark.parametrize("bias_dtype", [None, torch.bfloat16])
@pytest.mark.parametrize(
    ("tokens", "cluster", "k"),
    [(256, 1, 8192), (256, 1, 2880), (256, 2, 14336), (224, 2, 4096), (224, 1, 1024)],
)
def test_the_largest_tiles_keep_to_their_registers(tokens, cluster, k, bias_dtype):
    gemm = Gemm.dense(1024, 4096, k, CUDA, SHUFFLED, bias_dtype=bias_dtype)
    kernel = PersistentPlan(1, tokens, 128, H100_SMS, cluster).program(gemm).kernels[-1]
    # The epilogue of a split may spill a little. Spills in the main loop run to hundreds of bytes.
    assert spilled_bytes(kernel) <= 2 * MOST_SPILLED_BYTES


@pytest.mark.parametrize("k", [128, 2880, 4096])
def test_promoting_in_runs_is_not_serialised(k):
    gemm = Gemm.dense(1024, 4096, k, CUDA, activations="fp8")
    assert most_spilled(PersistentPlan(1, 144, 128, H100_SMS), gemm) <= MOST_SPILLED_BYTES


@pytest.mark.parametrize("name", SAMPLE_PLANS)
def test_each_kind_of_plan_compiles(name):
    """The kernels' static assertions check the plans' map of shared memory."""
    plan, gemm = sample(name, bias_dtype=torch.bfloat16)
    assert most_spilled(plan, gemm) <= 2 * MOST_SPILLED_BYTES


@pytest.mark.parametrize("activations", ALL_MODES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, FP4])
@pytest.mark.parametrize("m", [3, 300])
def test_each_type_compiles(m, dtype, activations):
    bias_dtype = None if dtype == FP4 else dtype
    gemm = Gemm.dense(m, 77, 1056, CUDA, SHUFFLED, dtype, activations, bias_dtype=bias_dtype)
    assert most_spilled(planner.choose(gemm, H100_SMS), gemm) <= 2 * MOST_SPILLED_BYTES


@pytest.mark.parametrize("name", ["exact", "fused-cluster", "fused-16", "staged", "persistent"])
def test_a_norm_a_gate_and_a_residual_compile(name):
    plan, gemm = sample(name)
    assert most_spilled(plan, trials.with_every_step(gemm)) <= 2 * MOST_SPILLED_BYTES


@pytest.mark.thorough
@pytest.mark.parametrize("glu", OTHER_GATES, ids=repr)
def test_each_gate_keeps_to_the_largest_tiles_registers(glu):
    gemm = Gemm.dense(4096, 8192, 4096, CUDA, activations="unquantized", glu=glu)
    assert most_spilled(PersistentPlan(2, 256, 128, H100_SMS), gemm) <= MOST_SPILLED_BYTES


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ["fused", "staged"])
def test_the_rotation_compiles(name, dtype):
    plan, gemm = sample(name, x_dtype=dtype, rotation="hadamard32")
    assert most_spilled(plan, gemm) <= 2 * MOST_SPILLED_BYTES


@pytest.mark.parametrize(
    ("rows", "shape", "dtype", "rotation"),
    [(5, (1, 1001, 96), torch.bfloat16, "hadamard32"), (300, (8, 64, 96), torch.float32, None)],
)
def test_the_backward_pass_compiles_and_spills_nothing(rows, shape, dtype, rotation):
    backend = for_target("sm_90")
    call = backward_call(CUDA, rows, shape, SHUFFLED, dtype, rotation=rotation)
    kernels = backend.kernels(call, next(backend.plans(call)))
    assert list(map(spilled_bytes, kernels)) == [0] * 3


def test_the_first_use_check_has_a_chain_to_try():
    assert list(for_target("sm_90").plans(trials.small_chain(CUDA, SHUFFLED, "unquantized")))


def test_the_small_kernels_compile():
    shuffle = conversions.shuffle_program(
        build.CudaKernel, Gemm.dense(1, 16, 32, CUDA, PLAIN)
    ).kernels
    kernels = *shuffle, *for_target("sm_90").quantize_kernels(CUDA)
    assert list(map(spilled_bytes, kernels)) == [0] * 4


def test_a_plan_whose_wgmma_is_serialised_is_passed_over(monkeypatch, tmp_path):
    monkeypatch.setenv("MXFP4_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Hopper, "is_proven", lambda *_: True)
    gemm = Gemm.dense(128, 256, 2048, CUDA)
    sound = SplitKPlan(1, 128, 64, False, 1, 1, 4, 2, 224)
    starved = replace(sound, registers=96)
    monkeypatch.setattr(planner, "ranked", lambda *_: iter([starved, sound]))
    assert compile._build(for_target("sm_90"), [Call(gemm)])[-1] == sound.program(gemm).kernels[-1]
    with stand_in_gpu() as loaded:
        planning.prepare(Call(replace(gemm, device=CPU)), "hopper")
    assert sound.program(gemm).kernels[-1] in loaded
    assert starved.program(gemm).kernels[-1] not in loaded
