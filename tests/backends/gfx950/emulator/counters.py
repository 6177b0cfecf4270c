"""What a wave has in flight, and what `s_waitcnt` proves to have arrived.

The emulator moves data at once. This bookkeeping forbids looking at it before the hardware is sure
to have it.
"""

from collections import deque
from dataclasses import dataclass

from .faults import MissingWait
from .lds import Access


@dataclass(eq=False, slots=True)
class Transfer:
    queue: deque
    registers: range
    lds_access: Access | None


class Counters:
    """Vector memory completes in order, under `vmcnt`. LDS does so too, and shares `lgkmcnt` with
    scalar loads, which complete in any order."""

    def __init__(self):
        self.vector_memory, self.lds, self.scalar_memory = deque(), deque(), deque()
        self._awaited = {}  # by register, the last transfer into it

    def start(self, queue, registers=range(0), lds_access=None):
        for register in registers:
            earlier = self._awaited.get(register)
            if earlier and (earlier.queue is not queue or queue is self.scalar_memory):
                raise MissingWait("an earlier load into this register may arrive after this one")
        queue.append(transfer := Transfer(queue, registers, lds_access))
        self._awaited.update(dict.fromkeys(registers, transfer))

    def check_arrived(self, registers):
        if self._awaited and not self._awaited.keys().isdisjoint(registers):
            raise MissingWait("a register is used while a load into it may be in flight")

    def wait(self, vmcnt=None, lgkmcnt=None):
        if vmcnt is not None:
            self._drain(self.vector_memory, vmcnt)
        if lgkmcnt is not None:
            self._drain(self.lds, lgkmcnt)
        if lgkmcnt == 0:
            self._drain(self.scalar_memory, 0)

    def lds_accesses_in_flight(self):
        return [t.lds_access for t in (*self.vector_memory, *self.lds) if t.lds_access]

    def _drain(self, queue, most_left):
        while len(queue) > most_left:
            transfer = queue.popleft()
            if transfer.lds_access:
                transfer.lds_access.complete()
            for register in transfer.registers:
                if self._awaited[register] is transfer:
                    del self._awaited[register]
