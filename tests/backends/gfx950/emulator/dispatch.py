"""Runs a grid: workgroups one after another, and within one each wave up to the next barrier."""

import itertools

import numpy as np

from . import matrix, opcodes, scalar, transfers, vector  # noqa: F401 (they register opcodes)
from .faults import BadLaunch, Fault, OutOfBounds, Runaway
from .lds import Lds
from .syntax import FIRST_AGPR, FIRST_VGPR, Operand, named, parse
from .wave import LANE_NUMBERS, LANES, Wave, mask_of

LDS_BYTES = 160 * 1024
_MOST_THREADS = 1024
_MOST_WAVE_INSTRUCTIONS = 500_000
_ARGUMENT_ALIGNMENT = 16
_PRELOAD_PROLOGUE_BYTES = 256


def run(kernel, grid, threads, arguments, memory, *, dynamic_lds=0, only=None):
    """Executes a launch, and returns the number of instructions that its waves executed.

    Args:
        grid: the number of workgroups along one to three axes.
        threads: in a workgroup, which has one axis.
        arguments: the bytes of the kernel's argument segment.
        only: the (x, y, z) of the workgroups to run, if not all.
    """
    lds_bytes = kernel.lds_bytes + dynamic_lds
    _check_launch(kernel, grid, threads, arguments, lds_bytes)
    # LLVM may widen a load up to the segment's alignment.
    padding = b"\xff" * (-len(arguments) % _ARGUMENT_ALIGNMENT)
    arguments_address = memory.map(np.frombuffer(arguments + padding, np.uint8).copy())
    executed = 0
    with np.errstate(all="ignore"):
        for place in only or itertools.product(*map(range, (*grid, 1, 1)[:3])):
            lds = Lds(lds_bytes)
            waves = [Wave(number, kernel, memory, lds) for number in range(-(-threads // LANES))]
            for wave in waves:
                _initialise(wave, place, threads, arguments_address, arguments)
            _run_workgroup(waves, lds, place)
            executed += sum(wave.executed for wave in waves)
    return executed


def _check_launch(kernel, grid, threads, arguments, lds_bytes):
    most_threads = min(_MOST_THREADS, kernel.metadata[".max_flat_workgroup_size"])
    argument_bytes = kernel.metadata[".kernarg_segment_size"]
    if min(grid) < 1 or not 0 < threads <= most_threads:
        raise BadLaunch(f"{grid} workgroups of {threads} threads, where {most_threads} is the most")
    if len(arguments) != argument_bytes:
        raise BadLaunch(f"{len(arguments)} bytes of arguments, not {argument_bytes}")
    if lds_bytes > LDS_BYTES:
        raise BadLaunch(f"{lds_bytes} bytes of LDS, where {LDS_BYTES} is the most")


def _initialise(wave, place, threads, arguments_address, arguments):
    """Preloaded arguments follow their address. The prologue that would load them is skipped."""
    kernel, thread_numbers = wave.kernel, wave.number * LANES + LANE_NUMBERS
    if (first := kernel.arguments_sgpr) is not None:
        wave.set_scalar(Operand(range(first, first + 2)), arguments_address)
    if words := kernel.preloaded_words:
        wave.pc += _PRELOAD_PROLOGUE_BYTES
        for register, word in enumerate(words, kernel.user_sgprs - len(words)):
            wave.sgprs[register] = int.from_bytes(arguments[4 * word : 4 * word + 4], "little")
    for register, axis in enumerate(kernel.workgroup_axes, kernel.user_sgprs):
        wave.sgprs[register] = place[axis]
    wave.vgprs[FIRST_VGPR] = thread_numbers
    wave.set_scalar(named("exec"), mask_of(thread_numbers < threads))


def _run_workgroup(waves, lds, place):
    while running := [wave for wave in waves if not wave.ended]:
        for wave in running:
            _run_to_barrier(wave, place)
        lds.pass_barrier([a for wave in running for a in wave.counters.lds_accesses_in_flight()])


def _run_to_barrier(wave, place):
    kernel, address = wave.kernel, wave.pc
    wave.at_barrier = False
    try:
        while not (wave.at_barrier or wave.ended):
            address = wave.pc
            execute, instruction, size = kernel.decoded.get(address) or _decode(kernel, address)
            wave.pc += size
            execute(wave, instruction)
            wave.executed += 1
            if wave.executed > _MOST_WAVE_INSTRUCTIONS:
                raise Runaway(f"no end after {_MOST_WAVE_INSTRUCTIONS} instructions")
    except Fault as fault:
        where = f"{kernel.name}+{address - kernel.entry:#x}, workgroup {place}, wave {wave.number}"
        if address in kernel.decoded:
            where += f": {kernel.decoded[address][1].text}"
        raise type(fault)(f"{fault} ({where})") from None


def _decode(kernel, address):
    text, size = kernel.disassemble(address)
    instruction = parse(text)
    for registers in (operand.registers for operand in instruction.operands if operand.is_vector):
        if registers.start >= FIRST_AGPR:
            end = FIRST_AGPR + kernel.vector_registers - kernel.vgprs
        else:
            end = FIRST_VGPR + kernel.vgprs
        if registers.stop > end:
            raise OutOfBounds(f"`{text}` names a register that the kernel did not ask for")
    kernel.decoded[address] = opcodes.look_up(instruction), instruction, size
    return kernel.decoded[address]
