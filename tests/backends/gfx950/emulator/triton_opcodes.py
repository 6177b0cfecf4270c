"""Instructions that only Triton's kernels use."""

import numpy as np

from .opcodes import opcode
from .vector import _HALF, _PACKED, _packed
from .wave import WORD


@opcode("v_max3_u16")
def _largest_of_three(wave, instruction):
    """Like every instruction that can select a half, it leaves the other as it is."""
    destination, *operands = instruction.operands
    largest = np.maximum.reduce([wave.vector(operand, 2) & _HALF for operand in operands])
    wave.set_vector(destination, largest | wave.vector(destination) & (WORD ^ _HALF))


_PACKED["v_pk_lshlrev_b16"] = lambda count, a: a << (count & 15)
opcode("v_pk_lshlrev_b16", modifiers=("op_sel", "op_sel_hi"))(_packed)
