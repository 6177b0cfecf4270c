"""The reasons for which the emulator stops."""


class Fault(Exception):
    """The message says where, and at which instruction."""


class Unsupported(Fault):
    """An opcode, modifier or mode that is not modelled. Nothing is ever skipped."""


class BadLaunch(Fault):
    """The launch does not fit what the code object declares."""


class OutOfBounds(Fault):
    """An access outside every mapped array, the LDS or the registers that the kernel has."""


class UnwrittenLds(Fault):
    """A read of LDS that the workgroup has not written."""


class MissingWait(Fault):
    """A use of a load's destination before the `s_waitcnt` that covers it."""


class MissingBarrier(Fault):
    """Two waves touched the same LDS, one of them writing, and no barrier lay between."""


class InactiveLanes(Fault):
    """A matrix instruction in a branch that some lanes skip. It reads their stale registers."""


class Runaway(Fault):
    """A wave that does not end."""
