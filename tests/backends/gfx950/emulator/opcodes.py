"""The table of opcodes, which the modules of instructions fill in."""

from collections.abc import Callable
from typing import NamedTuple

from .faults import Unsupported


class _Entry(NamedTuple):
    execute: Callable  # of (wave, instruction)
    modifiers: frozenset[str]
    takes_operand_modifiers: bool


_TABLE: dict[str, _Entry] = {}


def opcode(*names, modifiers=(), operand_modifiers=False):
    """Registers a function of (wave, instruction), with the modifiers that it honours."""

    def register(execute):
        for name in names:
            assert name not in _TABLE, name
            _TABLE[name] = _Entry(execute, frozenset(modifiers), operand_modifiers)
        return execute

    return register


def look_up(instruction):
    entry = _TABLE.get(instruction.opcode)
    if entry is None:
        raise Unsupported(f"unknown opcode {instruction.opcode}")
    if unknown := instruction.modifiers.keys() - entry.modifiers:
        raise Unsupported(f"unknown modifier {', '.join(sorted(unknown))}")
    modified = any(o.negated or o.absolute or o.sign_extended for o in instruction.operands)
    if modified and not entry.takes_operand_modifiers:
        raise Unsupported("unknown modifier on an operand")
    return entry.execute
