"""Instructions that only Triton's kernels use."""

import numpy as np

from . import lanewise
from .opcodes import opcode
from .vector import _F32, _HALF, _PACKED, _fma, _packed, _sources
from .wave import WORD


@opcode("v_fmamk_f32", "v_fmaak_f32")
def _multiply_add(wave, instruction):
    """One operand is a literal. In the text they stand in the order of a * b + c."""
    destination, *operands = instruction.operands
    result = _fma(*_sources(wave, instruction, operands, [_F32] * 3))
    lanewise.write(wave, instruction, destination, result)


@opcode("v_max3_u16")
def _largest_of_three(wave, instruction):
    """Like every instruction that can select a half, it leaves the other as it is."""
    destination, *operands = instruction.operands
    largest = np.maximum.reduce([wave.vector(operand, 2) & _HALF for operand in operands])
    wave.set_vector(destination, largest | wave.vector(destination) & (WORD ^ _HALF))


_PACKED["v_pk_lshlrev_b16"] = lambda count, a: a << (count & 15)
opcode("v_pk_lshlrev_b16", modifiers=("op_sel", "op_sel_hi"))(_packed)
