"""The kernels' argument structs, as operands.cuh, quantize.cu and shuffle.cu declare them."""

from typing import NamedTuple

from mxfp4._backends.gemm import Gemm
from mxfp4._core.format import BLOCK, FP8_CARRY, RULE_CARRIES, Rule
from mxfp4._runtime.program import Arguments

# Scratch buffers.
STAGED = "staged"
SHUFFLED_WEIGHT = "shuffled_codes", "shuffled_scales"

_ACTIVATIONS = "QQIII4x"


class Staging(NamedTuple):
    scratch: int | str = 0
    tile_tokens: int = 0
    max_scale_ctas: int = 0
    prefetches_weights: int = 0


class Schedule(NamedTuple):
    token_tiles: int = 0
    whole_tiles: int = 0
    last_group_reciprocal: int = 0


_UNSTAGED, _UNSCHEDULED = Staging(), Schedule()


def _activations(tokens: int, float32_carry: int) -> tuple[int | str, ...]:
    carry = float32_carry >> 16  # for a bf16 value
    return "x", "x_scales", "row_bytes", tokens, carry << 16 | carry


def gemm_operands(
    gemm: Gemm, staging: Staging = _UNSTAGED, schedule: Schedule = _UNSCHEDULED
) -> Arguments:
    # The floor rule leaves values that are MXFP4 already as they are.
    carry = FP8_CARRY if gemm.x.format == "fp8" else RULE_CARRIES[gemm.x.rule or "floor"]
    weight = ("codes", "scales") if gemm.weight.is_shuffled else SHUFFLED_WEIGHT
    values = *_activations(gemm.m, carry), *weight, "out", "bias", *staging, *schedule
    return Arguments(values, f"={_ACTIVATIONS} QQ QQ QIII4x III4x")


def quantize_operands(rows: int, k: int, rule: Rule) -> Arguments:
    values = *_activations(rows, RULE_CARRIES[rule]), "codes", "scales", k // BLOCK
    return Arguments(values, f"={_ACTIVATIONS} QQ I4x")


def shuffle_operands(n: int, k: int) -> Arguments:
    return Arguments(("codes", "scales", *SHUFFLED_WEIGHT, n, k // BLOCK), "=QQ QQ II")
