"""One wave's registers."""

import numpy as np

from .counters import Counters
from .faults import Unsupported
from .syntax import EXEC, FIRST_VGPR, REGISTERS

LANES = 64
LANE_NUMBERS = np.arange(LANES, dtype=np.uint32)
WORD = 0xFFFFFFFF
# What unwritten registers hold: NaN as any float or scale, and never a valid address.
POISON = 0xFFFFFFFF

_FLOATS_BY_BYTES = {2: np.float16, 4: np.float32, 8: np.float64}


def lanes_of(mask):
    return np.unpackbits(np.array([mask], np.uint64).view(np.uint8), bitorder="little").view(bool)


def mask_of(lanes):
    return int.from_bytes(np.packbits(lanes, bitorder="little").tobytes(), "little")


class Wave:
    def __init__(self, number, kernel, memory, lds):
        self.number, self.kernel, self.memory, self.lds = number, kernel, memory, lds
        self.pc, self.scc = kernel.entry, False
        self.at_barrier = self.ended = False
        self.executed = 0
        self.counters = Counters()
        self.sgprs = [POISON] * FIRST_VGPR
        self.vgprs = np.full((REGISTERS, LANES), POISON, np.uint32)  # by syntax.py's numbers
        self.scratch = np.full((LANES, kernel.scratch_bytes), POISON & 0xFF, np.uint8)
        self.active = lanes_of(0)  # the lanes of `exec`

    def scalar(self, operand, size=4):
        """A scalar operand's bits. `size`, in bytes, is only needed to widen a constant."""
        if isinstance(operand.constant, float):
            return int.from_bytes(_FLOATS_BY_BYTES[size](operand.constant).tobytes(), "little")
        if operand.constant is not None:
            return operand.constant & (1 << 8 * max(size, 4)) - 1
        if operand.is_vector or operand.is_off:
            raise Unsupported("a scalar operand was expected")
        self.counters.check_arrived(operand.registers)
        value = 0
        for register in reversed(operand.registers):
            value = value << 32 | self.sgprs[register]
        return value

    def set_scalar(self, operand, value):
        self.counters.check_arrived(operand.registers)
        for register in operand.registers:
            self.sgprs[register], value = value & WORD, value >> 32
        if operand.registers.stop > EXEC:
            self.active = lanes_of(self.sgprs[EXEC] | self.sgprs[EXEC + 1] << 32)

    def rows(self, operand):
        """A view [registers, lanes] of a vector operand."""
        self.counters.check_arrived(operand.registers)
        return self.vgprs[operand.registers.start : operand.registers.stop]

    def vector(self, operand, size=4):
        """Any operand's bits in each lane: uint64 if `size` is 8 bytes, and otherwise uint32."""
        if not operand.is_vector:
            return np.full(LANES, self.scalar(operand, size), np.uint64 if size == 8 else np.uint32)
        if size == 8:
            low, high = self.rows(operand)
            return high.astype(np.uint64) << 32 | low
        (word,) = self.rows(operand)
        return word

    def set_vector(self, operand, bits):
        """Writes the active lanes, from uint32 or uint64."""
        words = bits.view(np.uint32).reshape(LANES, -1).T
        np.copyto(self.rows(operand), words, where=self.active)
