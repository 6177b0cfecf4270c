"""The matrix instructions.

An MFMA of side D multiplies A by B transposed. Lane l gives both operands row l % D, and the
(l // D)-th run of K. Its results are in column l % D, in runs of four rows:

    D = 16   register r has row 4 * (l // 16) + r
    D = 32   register r has row 4 * (l // 32) + r % 4 + 8 * (r // 4)

FP8 lies otherwise: a lane has the (l // D)-th run of 16 values from each half of K. Its scale is
still that of the (l // D)-th block of 32, as for FP4.

Sums are exact here until they are rounded to float32. The hardware may round sooner.
"""

import ml_dtypes
import numpy as np

from .converts import E2M1_PAIRS, E8M0
from .faults import InactiveLanes, Unsupported
from .opcodes import opcode
from .wave import LANES

_E4M3_FORMAT, _FP4_FORMAT = 0, 4
_FP4_SIZES = "16x16x128", "32x32x64"
_FLOATS = {"bf16": ml_dtypes.bfloat16, "f32": np.float32}
_E4M3 = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float64)
_RUN_ROWS = 4


def _lane_bytes(wave, operand):
    return np.ascontiguousarray(wave.rows(operand).T).view(np.uint8)


def _in_blocks(fp8_codes, side):
    """Rearranges FP8 so that, as with FP4, each lane has one whole block."""
    groups = LANES // side
    rows = fp8_codes.reshape(groups, side, 2, 16).transpose(1, 2, 0, 3)
    return rows.reshape(side, groups, 32).transpose(1, 0, 2).reshape(LANES, 32)


def _multiply_add(wave, instruction, a, b):
    """`a` and `b` are [lanes, values]."""
    if not wave.active.all():
        raise InactiveLanes(f"an MFMA with only {wave.active.sum()} lanes active")
    destination, _, _, addend = instruction.operands[:4]
    side = 32 if "32x32" in instruction.opcode else 16
    groups = LANES // side
    a, b = (x.reshape(groups, side, -1).transpose(1, 0, 2).reshape(side, -1) for x in (a, b))
    product = (a @ b.T).reshape(-1, groups, _RUN_ROWS, side)
    by_register = product.transpose(0, 2, 1, 3).reshape(-1, LANES)
    sums = wave.rows(addend) if addend.is_vector else wave.vector(addend)
    result = (by_register + sums.view(np.float32)).astype(np.float32)
    wave.rows(destination)[:] = result.view(np.uint32)


@opcode(
    *(f"v_mfma{kind}_f32_{size}_f8f6f4" for kind in ("", "_scale") for size in _FP4_SIZES),
    modifiers=("cbsz", "blgp", "op_sel", "op_sel_hi"),
)
def _scaled_mfma(wave, instruction):
    modifiers = instruction.modifiers
    formats = [modifiers.get(name, 0) for name in ("cbsz", "blgp")]
    if not set(formats) <= {_E4M3_FORMAT, _FP4_FORMAT}:
        raise Unsupported("an MFMA on another format than FP4 or E4M3")

    def values(side):
        codes = _lane_bytes(wave, instruction.operands[1 + side])
        if formats[side] == _FP4_FORMAT:
            elements = E2M1_PAIRS.take(codes, 0).reshape(LANES, -1)
        else:
            elements = _E4M3[_in_blocks(codes, 32 if "32x32" in instruction.opcode else 16)]
        if "scale" not in instruction.opcode:
            return elements
        scales = instruction.operands[4 + side]
        if not scales.is_vector:
            raise Unsupported("a scale that is not in a vector register")
        low, high = (modifiers.get(name, [0, 0])[side] for name in ("op_sel", "op_sel_hi"))
        return elements * E8M0[_lane_bytes(wave, scales)[:, low + 2 * high, None]]

    _multiply_add(wave, instruction, values(0), values(1))


@opcode("v_mfma_f32_16x16x32_bf16", "v_mfma_f32_32x32x16_bf16", "v_mfma_f32_16x16x4_f32")
def _float_mfma(wave, instruction):
    """In AMD's CDNA4 ISA guide each is `D = A (16x32) * B (32x16) + C (16x16)`, with its sizes."""
    dtype = _FLOATS[instruction.opcode.rpartition("_")[2]]
    a, b = (
        _lane_bytes(wave, operand).view(dtype).astype(np.float64)
        for operand in instruction.operands[1:3]
    )
    _multiply_add(wave, instruction, a, b)
