"""The scaled converts, to and from FP4 and FP8. Quotations are from AMD's CDNA4 ISA guide.

Each takes `scale = 32'U(exponent(S.f32))` from its last source, and uses that as an E8M0 byte.
"""

import ml_dtypes
import numpy as np

from .faults import Unsupported
from .opcodes import opcode
from .wave import WORD

_E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float64)
E2M1_PAIRS = np.stack([np.tile(_E2M1, 16), np.repeat(_E2M1, 16)], 1)  # by byte, low nibble first
E8M0 = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e8m0fnu).astype(np.float64)
_MANTISSA_BITS = 23
_NARROW = {"fp4": ml_dtypes.float4_e2m1fn, "fp8": ml_dtypes.float8_e4m3fn}
_WIDE = {"bf16": ml_dtypes.bfloat16, "f32": np.float32}


def _exponents(wave, scale):
    return wave.vector(scale) >> _MANTISSA_BITS & 0xFF


def _narrowed(values, exponents, dtype):
    """Where AMD's documents leave the result open, this gives a wrong code on purpose.

    That is so for NaN, for a scale whose exponent is all zeros or all ones, and for a subnormal
    that would round otherwise if it were flushed first. FP8's overflow depends on a mode bit.
    """
    limits, scaled = ml_dtypes.finfo(dtype), values / E8M0[exponents]
    rounded = scaled.clip(float(limits.min), float(limits.max)).astype(np.float32).astype(dtype)
    codes = rounded.view(np.uint8).astype(np.uint32)
    is_subnormal = np.abs(values) < np.finfo(np.float32).tiny
    is_open = np.isnan(values) | (is_subnormal & (rounded != 0))
    is_open |= (exponents == 0) | (exponents == 0xFF)
    is_open |= (limits.bits == 8) & (np.abs(scaled) > float(limits.max))
    return np.where(is_open, codes ^ 0b0101, codes)


@opcode(
    *(f"v_cvt_scalef32_pk_{narrow}_{wide}" for narrow in _NARROW for wide in ("f32", "bf16")),
    modifiers=("op_sel",),
)
def _narrow(wave, instruction):
    """Divides two values by the scale, and puts their codes in one part of the destination:

    tmp0 = f32_to_fp8_scale(S0.f32, scale.u8); tmp1 = f32_to_fp8_scale(S1.f32, scale.u8);
    dstword = OPSEL[3].i32 * 16; VGPR[laneId][VDST.u32][dstword + 15 : dstword].b16 = { tmp1, tmp0 }

    For FP4 the part is a byte, which OPSEL[3 : 2] chooses.
    """
    destination, *sources, scale = instruction.operands
    *_, narrow, wide = instruction.opcode.split("_")
    if wide == "bf16":
        pair = wave.vector(*sources, 2)
        bits = np.stack([pair << 16, pair >> 16 << 16])
    else:
        bits = np.stack([wave.vector(source) for source in sources])
    low, high = _narrowed(bits.view(np.float32), _exponents(wave, scale), _NARROW[narrow])
    width, part_bits = (4, 2) if narrow == "fp4" else (8, 1)
    selection = instruction.modifiers.get("op_sel", [0] * 4)
    if len(selection) < 2 + part_bits or any(selection[:-part_bits]):
        raise Unsupported("a selection among the sources of a convert")
    shift = 2 * width * sum(bit << place for place, bit in enumerate(selection[-part_bits:]))
    others = wave.vector(destination) & (WORD ^ (1 << 2 * width) - 1 << shift)
    wave.set_vector(destination, others | (low | high << width) << shift)


@opcode(*(f"v_cvt_scalef32_pk_{wide}_fp4" for wide in _WIDE), modifiers=("op_sel",))
def _widen(wave, instruction):
    """Multiplies the two codes in one byte of a register by the scale:

    srcbyte = OPSEL[1 : 0].i32 * 8; src = VGPR[laneId][SRC0.u32][srcbyte + 7 : srcbyte].b8;
    D0[15 : 0].bf16 = fp4_to_bf16_scale(src[3 : 0].fp4, scale.u8), and the next from src[7 : 4]

    The guide does not spell that function out. Here byte 0 is 2^-127 and byte 255 is NaN, which
    Composable Kernel's test_mx_fp4.cpp demands of the hardware's convert to float32.
    """
    destination, source, scale = instruction.operands
    low, high, *others = instruction.modifiers.get("op_sel", [0, 0])
    if any(others):
        raise Unsupported("a selection in the destination of a convert")
    pairs = E2M1_PAIRS[wave.vector(source) >> 8 * (low + 2 * high) & 0xFF]
    values = (pairs * E8M0[_exponents(wave, scale), None]).astype(np.float32)
    wave.set_vector(destination, values.astype(_WIDE[instruction.opcode.split("_")[-2]]))
