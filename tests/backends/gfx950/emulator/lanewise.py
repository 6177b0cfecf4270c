"""How a vector instruction gets its operands and leaves its result, whatever it computes.

register -> another lane's (DPP) -> a byte or half of it (SDWA) -> as a type -> abs, negate
"""

import numpy as np

from .faults import Unsupported
from .wave import LANE_NUMBERS, WORD

_DPP = ("quad_perm", "row_shr", "row_shl", "row_ror", "row_mirror", "row_half_mirror")
MODIFIERS = (
    *_DPP,
    "row_bcast",
    *("row_mask", "bank_mask", "bound_ctrl"),
    *("src0_sel", "src1_sel", "dst_sel", "dst_unused"),
)

_ROW_LANES, _BANK_LANES = 16, 4
# The first bit and the width.
_PARTS = {"DWORD": (0, 32), "WORD_0": (0, 16), "WORD_1": (16, 16)}
_PARTS |= {f"BYTE_{index}": (8 * index, 8) for index in range(4)}


def flush_subnormals(values):
    return np.where(np.abs(values) < np.finfo(np.float32).tiny, np.copysign(0, values), values)


def _dpp(wave, modifiers):
    """The lane that each lane reads, whether that is valid, and whether it writes its result."""
    lanes = LANE_NUMBERS.astype(int)
    in_row = lanes % _ROW_LANES
    if "quad_perm" in modifiers:
        source = in_row & ~3 | np.array(modifiers["quad_perm"])[lanes % 4]
    elif "row_mirror" in modifiers:
        source = in_row ^ 15
    elif "row_half_mirror" in modifiers:
        source = in_row ^ 7
    elif "row_ror" in modifiers:
        source = (in_row - modifiers["row_ror"]) % _ROW_LANES
    else:
        source = in_row + modifiers.get("row_shl", 0) - modifiers.get("row_shr", 0)
    source_lanes = lanes - in_row + source % _ROW_LANES
    valid = (source >= 0) & (source < _ROW_LANES) & wave.active[source_lanes]
    if last := modifiers.get("row_bcast"):  # the last of each 16 or 32 lanes, to the next as many
        source_lanes = lanes // (last + 1) * (last + 1) - 1
        valid = (source_lanes >= 0) & wave.active[source_lanes]
    enabled = modifiers["row_mask"] >> lanes // _ROW_LANES
    enabled &= modifiers["bank_mask"] >> in_row // _BANK_LANES
    return source_lanes, valid, (enabled & 1 == 1) & (valid | ("bound_ctrl" in modifiers))


def read(wave, instruction, operand, position, dtype):
    """Source number `position` in each lane, as a numpy type."""
    modifiers, size = instruction.modifiers, dtype.itemsize
    bits = wave.vector(operand, size)
    if modifiers:
        if position == 0 and "row_mask" in modifiers:
            source_lanes, valid, _ = _dpp(wave, modifiers)
            bits = bits[source_lanes] * valid
        if part := modifiers.get(f"src{position}_sel"):
            first, width = _PARTS[part]
            top = bits << 32 - first - width
            bits = (top.view(np.int32) if operand.sign_extended else top) >> 32 - width
    values = (bits.astype(np.uint16) if size == 2 else bits).view(dtype)
    if operand.absolute or operand.negated:
        values = _change_sign(values, operand)
    return (
        flush_subnormals(values) if dtype == np.float32 and wave.kernel.flushes_float32 else values
    )


def _change_sign(values, operand):
    """The hardware works on the sign bit, also in `v_cndmask_b32`."""
    floats = values.view(f"f{values.itemsize}")
    floats = np.abs(floats) if operand.absolute else floats
    return (-floats if operand.negated else floats).view(values.dtype)


def write(wave, instruction, operand, values):
    """A 16-bit result clears the register's upper half."""
    modifiers = instruction.modifiers
    if values.dtype == np.float32 and wave.kernel.flushes_float32:
        values = flush_subnormals(values)
    bits = values.view(np.uint16).astype(np.uint32) if values.itemsize == 2 else values
    if "dst_sel" in modifiers:
        first, width = _PARTS[modifiers["dst_sel"]]
        mask = (1 << width) - 1 << first
        bits = bits.view(np.uint32) << first & mask
        if modifiers["dst_unused"] == "UNUSED_PRESERVE":
            bits |= wave.vector(operand) & (WORD ^ mask)
        elif modifiers["dst_unused"] != "UNUSED_PAD":
            raise Unsupported(f"unknown modifier {modifiers['dst_unused']}")
    elif "row_mask" in modifiers:
        bits = np.where(_dpp(wave, modifiers)[2], bits.view(np.uint32), wave.vector(operand))
    wave.set_vector(operand, bits)
