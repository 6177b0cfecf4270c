"""Counts LDS bank conflicts on reads.

A read is served in phases, each for a fixed set of lanes. Lanes of one phase conflict if they want
different words of one bank. Reads of 16 bytes have four phases, and the others two.
"""

import numpy as np

from .wave import LANE_NUMBERS

_WORD_BYTES = 4
_HALVES = LANE_NUMBERS // 32
# The first phase has lanes 0-3, 12-15 and 20-27, and the second the rest of that half.
_QUARTERS = 2 * _HALVES + np.array([0, 1, 1, 0, 1, 0, 0, 1])[LANE_NUMBERS % 32 // 4]


def _conflicts(size, active, addresses):
    phases, banks = (_QUARTERS if size > 8 else _HALVES)[active], 64 if size > 4 else 32
    for part in addresses.reshape(len(phases), -1).T:  # `read2` makes two reads
        for phase in np.unique(phases):
            first = part[phases == phase, None] // _WORD_BYTES
            words = np.unique(first + np.arange(-(-size // _WORD_BYTES)))
            yield int(np.bincount(words % banks).max()) - 1


def read_conflicts(memory):
    """The extra cycles of a launch's distinct reads."""
    return sum(
        sum(_conflicts(size, np.frombuffer(active, bool), np.frombuffer(addresses, np.uint32)))
        for size, active, addresses in memory.lds_reads
        if addresses
    )
