"""Executes gfx950 code objects on the CPU, one instruction of one 64-lane wave at a time.

    memory = Memory()
    address = memory.map(array)  # any contiguous numpy array, which the kernel changes in place
    arguments = struct.pack("Q", address)
    run(Kernel(code_object), grid=(4,), threads=256, arguments=arguments, memory=memory)

It knows nothing of mxfp4. Where hardware would go on with a wrong value, it raises a Fault. It
models neither time, nor wait states between instructions, nor the matrix unit's inner rounding.

    banks.py                                        LDS bank conflicts in a finished launch
    kernel.py, syntax.py                            code object -> instructions
    dispatch.py                                     the grid, barriers, and the loop
    wave.py, counters.py, memory.py, lds.py         state, and the guards on it
    scalar.py, vector.py, matrix.py, converts.py,
    transfers.py                                    what each opcode does, listed in opcodes.py
"""

from . import faults
from .dispatch import run
from .kernel import Kernel
from .memory import Memory

__all__ = ["Kernel", "Memory", "faults", "run"]
