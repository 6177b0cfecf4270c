"""Builds the kernels for GPUs that are not here, and reads what came out."""

import functools
import itertools
import re

import pytest
import torch

from mxfp4._backends.backward_trials import backward_call
from mxfp4._backends.conversion import Dequantization, Quantization
from mxfp4._backends.gemm import Gemm
from mxfp4._backends.triton import backward_plans, conversions, expert_plans, planner
from mxfp4._backends.triton.chips import TYPICAL
from mxfp4._core.layouts import PLAIN, SHUFFLED
from mxfp4._tools.cli import main
from tests.experts import GPT_OSS, Mixture
from tests.support import thorough

pytest.importorskip("triton")

from mxfp4._backends.triton.kernels import main_loop
from tests.backends.triton import loops

RAGGED = Gemm.dense(37, 70, 1376, torch.device("cuda"), SHUFFLED)
# The instruction that multiplies W4A4, as the compiler's assembly spells it.
MATRIX_INSTRUCTIONS = {
    "sm_80": r"mma\.sync\S+bf16",
    "sm_90": r"mma\S+bf16",
    "sm_100": r"tcgen05\.mma\S+kind::mxf4\S*\.block_scale",
    "sm_120": r"mma\.sync\S+kind::mxf4\S*\.block_scale",
    "gfx942": r"v_mfma_f32_\w+bf16",
    "gfx950": r"v_mfma_scale_f32_\w+_f8f6f4 .* cbsz:4 blgp:4",
}

# Triton has no mixed product for sm_120, so there the weights become E4M3 first.
FP8_INSTRUCTIONS = MATRIX_INSTRUCTIONS | {
    "sm_100": r"tcgen05\.mma\S+kind::mxf8f6f4\.block_scale",
    "sm_120": r"mma\.sync\S+kind::mxf8f6f4\.block_scale\S+e4m3\.e4m3",
    "gfx950": r"(?m)v_mfma_scale_f32_\w+_f8f6f4 .*\] (cbsz|blgp):4$",  # one operand alone is FP4
}


@functools.cache
def build(architecture, gemm, staged, split):
    """The first such plan's GEMM as assembly, after compiling its other kernels too."""
    chip = TYPICAL[architecture]
    ranked = planner.ranked(gemm, chip)
    plan = next(plan for plan in ranked if (plan.staged, plan.splits > 1) == (staged, split))
    compiled = {kernel.name: kernel.compile() for kernel in plan.program(gemm, chip).kernels}
    assert len(compiled) == 1 + staged + split
    assert compiled["gemm"].metadata.shared <= planner.shared_bytes(plan, gemm)
    return compiled["gemm"].asm["ptx" if chip.capability else "amdgcn"]


@pytest.mark.parametrize("launches", [1, 3])
@pytest.mark.parametrize("architecture", MATRIX_INSTRUCTIONS)
def test_w4a4_uses_the_best_matrix_instruction(architecture, launches):
    assembly = build(architecture, RAGGED, staged=launches > 1, split=launches > 1)
    assert re.search(MATRIX_INSTRUCTIONS[architecture], assembly)


@pytest.mark.parametrize("architecture", FP8_INSTRUCTIONS)
def test_w4a8_uses_the_best_matrix_instruction(architecture):
    gemm = Gemm.dense(37, 70, 1376, RAGGED.device, activations="fp8")
    assembly = build(architecture, gemm, staged=True, split=False)
    assert re.search(FP8_INSTRUCTIONS[architecture], assembly)


@pytest.mark.parametrize("architecture", MATRIX_INSTRUCTIONS)
def test_unquantised_activations_are_multiplied_in_bf16(architecture):
    half = torch.float16
    gemm = Gemm.dense(37, 70, 1376, RAGGED.device, PLAIN, half, "unquantized", bias_dtype=half)
    assembly = build(architecture, gemm, staged=False, split=False)
    assert re.search(r"mma\S+bf16|tcgen05\.mma\S+kind::f16|v_mfma_f32_\w+bf16", assembly)
    assert not re.search("block_scale|v_mfma_scale", assembly)


@pytest.mark.parametrize(
    ("architecture", "activations"),
    [
        ("sm_90", "unquantized"),
        ("sm_100", "mxfp4"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in itertools.product(MATRIX_INSTRUCTIONS, ["mxfp4", "fp8"])
        ),
    ],
)
def test_experts_use_the_best_matrix_instruction(architecture, activations):
    mixture = Mixture(bias=torch.bfloat16, glu=GPT_OSS, rotation="hadamard32")
    call, _ = mixture.described(*mixture.inputs(20), activations)
    chip = TYPICAL[architecture]
    wanted = (FP8_INSTRUCTIONS if activations == "fp8" else MATRIX_INSTRUCTIONS)[architecture]
    for kernel in next(expert_plans.ranked(call, chip)).program(call, chip).kernels:
        compiled = kernel.compile()
        assert compiled.metadata.shared <= chip.shared_bytes
        if kernel.name == "grouped_gemm":
            assert re.search(wanted, compiled.asm["ptx" if chip.capability else "amdgcn"])


@pytest.mark.parametrize("experts", [False, True], ids=["dense", "experts"])
@pytest.mark.parametrize(
    ("architecture", "most"),
    [
        ("gfx950", 3),
        ("gfx942", 3),
        ("sm_90", 4),
        thorough("sm_80", 4),
        thorough("sm_100", 4),
        thorough("sm_120", 4),
    ],
)
def test_w4a16_takes_few_vector_instructions_a_weight(architecture, most, experts):
    if TYPICAL[architecture].has_fp4_units and not main_loop.TRUSTS_CONVERT:
        pytest.skip("these bounds are for the hardware's convert, which this Triton is not given")
    count = loops.vector_instructions_a_weight(architecture, experts)
    assert 0.5 <= count <= most  # the hardware's convert takes two weights


@pytest.mark.parametrize(
    ("rows", "experts", "dtype"), [(4096, 32, torch.bfloat16), thorough(4096, 1, torch.float32)]
)
@pytest.mark.parametrize(
    "architecture", ["sm_89", "gfx942", *map(thorough, ["sm_80", "sm_90", "sm_120", "gfx950"])]
)
def test_the_largest_backward_tiles_fit_the_chip(architecture, rows, experts, dtype):
    chip = TYPICAL[architecture]
    call = backward_call(RAGGED.device, rows, (experts, 5760, 2880), SHUFFLED, dtype, dtype)
    kernel = next(backward_plans.ranked(call, chip)).program(call, chip).kernels[-1]
    assembly = loops.assembly(kernel)
    assert re.search(r"MMA\S+BF16|v_mfma_f32_\w+bf16", assembly)
    assert not re.search(r"\bSTL\b|scratch_store", assembly)
    assert kernel.compile().metadata.shared <= chip.shared_bytes


def test_rotating_conversions_fuse_no_rounding_away():
    chip = TYPICAL["sm_90"]
    for program in (
        conversions.dequantize_program(Dequantization(torch.float32, 8, 64, 64, True), chip),
        conversions.quantize_program(Quantization(torch.float32, 8, 64, rotates=True), chip),
    ):
        products = re.findall(r"(\w+) R.*0\.1767766", loops.assembly(program.kernels[0]))
        assert set(products) == {"FMUL"}


def test_the_compile_command(tmp_path):
    assert (
        main(["compile", "--target", "sm_100", "--out", str(tmp_path), "--shapes", "4x64x128"]) == 0
    )
    files = list(tmp_path.iterdir())
    assert {file.name.partition("-")[0] for file in files} >= {"gemm", "quantize"}
    assert all(file.read_bytes().startswith(b"\x7fELF") for file in files)
