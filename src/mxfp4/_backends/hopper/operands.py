"""The kernels' argument structs, as operands.cuh, quantize.cu and shuffle.cu declare them."""

from typing import NamedTuple

from mxfp4._backends.gemm import Gemm
from mxfp4._core.format import BLOCK, FP8_CARRY, RULE_CARRIES, Rule
from mxfp4._runtime.program import Arguments

# Scratch buffers.
STAGED = "staged"
SHUFFLED_WEIGHT = "shuffled_codes", "shuffled_scales"

ACTIVATIONS_FORMAT = "QQIII4x"
OPERANDS_FORMAT = f"{ACTIVATIONS_FORMAT} QQ QQ QIII4x III4x"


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
_X = "x", "x_scales", "row_bytes"


def _carry_pair(float32_carry: int) -> int:
    carry = float32_carry >> 16  # for a bf16 value
    return carry << 16 | carry


def rule_carry(gemm: Gemm) -> int:
    # The floor rule leaves values that are MXFP4 already as they are.
    return _carry_pair(
        FP8_CARRY if gemm.x.format == "fp8" else RULE_CARRIES[gemm.x.rule or "floor"]
    )


def gemm_operands(
    gemm: Gemm, staging: Staging = _UNSTAGED, schedule: Schedule = _UNSCHEDULED
) -> Arguments:
    weight = ("codes", "scales") if gemm.weight.is_shuffled else SHUFFLED_WEIGHT
    values = *_X, gemm.m, rule_carry(gemm), *weight, "out", "bias", *staging, *schedule
    return Arguments(values, f"={OPERANDS_FORMAT}")


def quantize_operands(rows: int, k: int, rule: Rule) -> Arguments:
    values = *_X, rows, _carry_pair(RULE_CARRIES[rule]), "codes", "scales", k // BLOCK
    return Arguments(values, f"={ACTIVATIONS_FORMAT} QQ I4x")


def shuffle_operands(n: int, k: int) -> Arguments:
    return Arguments(("codes", "scales", *SHUFFLED_WEIGHT, n, k // BLOCK), "=QQ QQ II")
