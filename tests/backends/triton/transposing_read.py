"""The emulator's LDS read for an operand whose sum runs down its columns."""

import numpy as np

from tests.backends.gfx950.emulator.opcodes import opcode
from tests.backends.gfx950.emulator.transfers import _lds_addresses, _receive


@opcode("ds_read_b64_tr_b16", modifiers=("offset",))
def _read_transposed(wave, instruction):
    """Sixteen lanes address a matrix of 4 x 16 halves by rows, and each receives a column."""
    destination, address = instruction.operands
    assert wave.active.all()
    data, access = wave.lds.read(wave.number, _lds_addresses(wave, instruction, address, 8)[0], 8)
    columns = data.view(np.uint16).reshape(-1, 4, 16).transpose(0, 2, 1).copy()
    _receive(wave, destination, columns.view(np.uint8).reshape(-1, 8), wave.counters.lds, access)
