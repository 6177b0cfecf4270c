"""The arguments of the dense kernels and the conversions, as members of their structs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from mxfp4._backends.gemm import Gemm
from mxfp4._core.format import BLOCK, FP8_CARRY, RULE_CARRIES, Rule

Members = dict[str, Any]

# Scratch buffers.
STAGED = "staged"
SHUFFLED_WEIGHT = {"codes": "shuffled_codes", "scales": "shuffled_scales"}


class Staging(NamedTuple):
    scratch: int | str = 0
    tile_tokens: int = 0
    max_scale_ctas: int = 0
    prefetches_weights: int = 0


class Schedule(NamedTuple):
    token_tiles: int
    whole_tiles: int
    last_group_reciprocal: int


class Output(NamedTuple):
    values: str = "out"
    bias: str = "bias"
    residual: int | str = 0
    tile_tokens: int = 0
    tile_reciprocal: int = 0


def renamed(members: Any, names: Mapping[str, object]) -> Any:
    """With other values in place of some that are named."""
    if isinstance(members, Mapping):
        return {key: renamed(value, names) for key, value in members.items()}
    return names.get(members, members) if isinstance(members, str) else members


def _activations(tokens: int, float32_carry: int) -> Members:
    carry = float32_carry >> 16  # for each bf16 value of a pair
    places = {"values": "x", "scales": "x_scales", "gain": 0, "row_bytes": "row_bytes"}
    return {**places, "tokens": tokens, "rule_carry": carry << 16 | carry}


def activations(gemm: Gemm) -> Members:
    # The floor rule leaves values that are MXFP4 already as they are.
    carry = FP8_CARRY if gemm.x.format == "fp8" else RULE_CARRIES[gemm.x.rule or "floor"]
    return _activations(gemm.m, carry) | ({"gain": "gain"} if gemm.prologue.norm else {})


def weight_operands(gemm: Gemm) -> Members:
    return {"codes": "codes", "scales": "scales"} if gemm.weight.is_shuffled else SHUFFLED_WEIGHT


def gemm_operands(
    gemm: Gemm, staging: Staging | None = None, schedule: Schedule | None = None
) -> Members:
    return {
        "x": activations(gemm),
        "weights": weight_operands(gemm),
        "out": Output(residual="residual" if gemm.epilogue.residual_dtype else 0)._asdict(),
        "staging": staging and staging._asdict(),
        "schedule": schedule and schedule._asdict(),
    }


def quantize_operands(rows: int, k: int, rule: Rule) -> Members:
    x = _activations(rows, RULE_CARRIES[rule])
    return {"x": x, "codes": "codes", "scales": "scales", "blocks": k // BLOCK}


def shuffle_operands(n: int, k: int) -> Members:
    plain = {"plain_codes": "codes", "plain_scales": "scales"}
    return {**plain, **SHUFFLED_WEIGHT, "features": n, "blocks": k // BLOCK}
