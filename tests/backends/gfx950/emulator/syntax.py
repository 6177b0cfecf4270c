"""Parses one line of LLVM's disassembly."""

import ast
import re
from dataclasses import dataclass, field

from .faults import Unsupported

# All registers share one numbering. Below 128 it is the hardware's own.
VCC, M0, EXEC = 106, 124, 126
FIRST_VGPR, FIRST_AGPR, REGISTERS = 256, 512, 768

_FILES = {"s": 0, "v": FIRST_VGPR, "a": FIRST_AGPR}
_NAMED = {
    "vcc": range(VCC, VCC + 2),
    "vcc_lo": range(VCC, VCC + 1),
    "vcc_hi": range(VCC + 1, VCC + 2),
    "m0": range(M0, M0 + 1),
    "exec": range(EXEC, EXEC + 2),
    "exec_lo": range(EXEC, EXEC + 1),
    "exec_hi": range(EXEC + 1, EXEC + 2),
}
_REGISTER = re.compile(r"([sva])\[?(\d+)(?::(\d+))?\]?")
_NUMBER = re.compile(r"-?(0x[\da-f]+|\d+(\.\d+)?)")
_COUNTER = re.compile(r"(\w+cnt)\((\d+)\)")
_ENCODING = re.compile(r"_(e32|e64|sdwa|dpp)$")


@dataclass(frozen=True, slots=True)
class Operand:
    """Registers or a constant. With neither, it is `off`."""

    registers: range = range(0)
    constant: int | float | None = None
    negated: bool = False
    absolute: bool = False
    sign_extended: bool = False

    @property
    def is_vector(self):
        return self.registers.start >= FIRST_VGPR

    @property
    def is_off(self):
        return not self.registers and self.constant is None

    def word(self, index):
        return Operand(self.registers[index : index + 1])


@dataclass(slots=True)
class Instruction:
    text: str
    opcode: str  # without the suffix that names its encoding
    operands: list[Operand] = field(default_factory=list)
    modifiers: dict = field(default_factory=dict)


def named(name):
    return Operand(_NAMED[name])


def _operand(word, **flags):
    """None if the word is no operand."""
    if word == "off":
        return Operand()
    if word in _NAMED:
        return Operand(_NAMED[word], **flags)
    if match := _REGISTER.fullmatch(word):
        base, first, last = _FILES[match[1]], int(match[2]), int(match[3] or match[2])
        return Operand(range(base + first, base + last + 1), **flags)
    if _NUMBER.fullmatch(word):
        return Operand(constant=ast.literal_eval(word), **flags)
    for flag, pattern in (
        ("negated", r"-(.+)"),
        ("negated", r"neg\((.+)\)"),
        ("absolute", r"\|(.+)\|"),
        ("sign_extended", r"sext\((.+)\)"),
    ):
        if match := re.fullmatch(pattern, word):
            return _operand(match[1], **flags, **{flag: True})
    return None


def _modifier(word):
    """`offen` is True, `offset:16` a number, `op_sel:[0,1]` a list and `dst_sel:WORD_1` a name."""
    if match := _COUNTER.fullmatch(word):
        return match[1], int(match[2])
    name, _, value = word.partition(":")
    if not value:
        return name, True
    return name, value if value[0].isalpha() else ast.literal_eval(value)


def parse(text):
    mnemonic, *words = text.replace(", ", " ").split()
    instruction = Instruction(text, _ENCODING.sub("", mnemonic))
    for word in words:
        if operand := _operand(word):
            instruction.operands.append(operand)
        elif word[0].isalpha():
            instruction.modifiers.update([_modifier(word)])
        else:
            raise Unsupported(f"unknown operand {word}")
    return instruction
