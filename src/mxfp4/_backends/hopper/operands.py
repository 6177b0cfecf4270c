"""The kernels' argument structs, as operands.cuh, quantize.cu and shuffle.cu declare them."""

from mxfp4._backends.gemm import Gemm
from mxfp4._core.format import BLOCK, RULE_CARRIES, Rule
from mxfp4._runtime.program import Arguments

# Scratch buffers.
STAGED = "staged"
SHUFFLED_WEIGHT = "shuffled_codes", "shuffled_scales"

_ACTIVATIONS = "QQIII4x"


def _activations(tokens: int, rule: Rule) -> tuple[int | str, ...]:
    carry = RULE_CARRIES[rule] >> 16  # for a bf16 value
    return "x", "x_scales", "row_bytes", tokens, carry << 16 | carry


def gemm_operands(gemm: Gemm, is_staged: bool) -> Arguments:
    # The floor rule leaves values that are MXFP4 already as they are.
    x = _activations(gemm.m, gemm.x.rule or "floor")
    weight = ("codes", "scales") if gemm.weight.is_shuffled else SHUFFLED_WEIGHT
    values = *x, *weight, "out", "bias", STAGED if is_staged else 0
    return Arguments(values, f"={_ACTIVATIONS} QQ QQ Q")


def quantize_operands(rows: int, k: int, rule: Rule) -> Arguments:
    values = *_activations(rows, rule), "codes", "scales", k // BLOCK
    return Arguments(values, f"={_ACTIVATIONS} QQ I4x")


def shuffle_operands(n: int, k: int) -> Arguments:
    return Arguments(("codes", "scales", *SHUFFLED_WEIGHT, n, k // BLOCK), "=QQ QQ II")
