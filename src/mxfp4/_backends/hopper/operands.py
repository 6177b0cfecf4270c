"""The kernels' argument structs, as operands.cuh, quantize.cu and shuffle.cu declare them."""

import struct

from mxfp4._core.format import RULE_CARRIES, Rule

_ACTIVATIONS = "QQIII4x"
OPERANDS = struct.Struct(f"={_ACTIVATIONS}QQQQQ")
QUANTIZE_OPERANDS = struct.Struct(f"={_ACTIVATIONS}QQI4x")
SHUFFLE_OPERANDS = struct.Struct("=QQQQII")


def bf16_carries(rule: Rule) -> int:
    """The rule's carry for a pair of bf16 values."""
    carry = RULE_CARRIES[rule] >> 16
    return carry << 16 | carry
