"""The scalar unit: arithmetic on Python's integers, branches, waits and barriers."""

import operator

from .opcodes import opcode
from .syntax import named
from .wave import WORD

_EXEC, _VCC = named("exec"), named("vcc")
_INSTRUCTION_BYTES = 4


def signed(value, bits=32):
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


# Rules for SCC, from the result before it is cut to size, and the mask that cuts it.
def _nonzero(result, mask):
    return result & mask != 0


def _carry(result, mask):
    return not 0 <= result <= mask


def _overflow(result, mask):
    return result != signed(result)


def _define(name, function, scc=None, reads_scc=False):
    """The name's ending gives the operands' width, and whether they are signed."""
    size, is_signed = int(name[-2:]) // 8, name[-3] == "i"
    mask = (1 << 8 * size) - 1

    @opcode(name)
    def execute(wave, instruction):
        destination, *sources = instruction.operands
        values = [wave.scalar(source, size) for source in sources]
        if is_signed:
            values = [signed(value, 8 * size) for value in values]
        result = function(*values, wave.scc) if reads_scc else function(*values)
        wave.set_scalar(destination, result & mask)
        if scc:
            wave.scc = scc(result, mask)


def _field(value, place):
    """`place` has the first bit in its low half, and the width in its high half."""
    return value >> (place & 31) & (1 << (place >> 16 & 0x7F)) - 1


_LOGIC = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "nor": lambda a, b: ~(a | b),
}
for _bits in 32, 64:
    for _name, _function in _LOGIC.items():
        _define(f"s_{_name}_b{_bits}", _function, _nonzero)
    _define(f"s_not_b{_bits}", operator.invert, _nonzero)
    _define(f"s_mov_b{_bits}", lambda a: a)
    _define(f"s_cselect_b{_bits}", lambda a, b, scc: a if scc else b, reads_scc=True)
    _define(f"s_lshl_b{_bits}", lambda a, b, bits=_bits: a << b % bits, _nonzero)
    _define(f"s_lshr_b{_bits}", lambda a, b, bits=_bits: a >> b % bits, _nonzero)
    _define(f"s_ashr_i{_bits}", lambda a, b, bits=_bits: a >> b % bits, _nonzero)
for _shift in 1, 2, 3, 4:
    _define(f"s_lshl{_shift}_add_u32", lambda a, b, shift=_shift: (a << shift) + b, _carry)
for _type, _rule in ("u32", _carry), ("i32", _overflow):
    _define(f"s_add_{_type}", operator.add, _rule)
    _define(f"s_sub_{_type}", operator.sub, _rule)
    _define(f"s_mul_hi_{_type}", lambda a, b: a * b >> 32)
_define("s_addc_u32", lambda a, b, scc: a + b + scc, _carry, reads_scc=True)
_define("s_subb_u32", lambda a, b, scc: a - b - scc, _carry, reads_scc=True)
_define("s_mul_i32", operator.mul)
_define("s_abs_i32", abs, _nonzero)
_define("s_brev_b32", lambda a: int(f"{a:032b}"[::-1], 2))
_define("s_bfe_u32", _field, _nonzero)
_define("s_bfe_i32", lambda a, b: signed(_field(a, b), b >> 16 & 0x7F or 1), _nonzero)


def _compared(wave, instruction):
    """Two sources as the opcode's type. `s_cmpk` has a 16-bit constant."""
    name = instruction.opcode
    a, b = (wave.scalar(source, int(name[-2:]) // 8) for source in instruction.operands[-2:])
    if name.endswith("i32"):
        return signed(a), signed(b, 16 if name.startswith("s_cmpk") else 32)
    return a, b


@opcode("s_min_u32", "s_min_i32", "s_max_u32", "s_max_i32")
def _choose(wave, instruction):
    a, b = _compared(wave, instruction)
    wave.scc = a < b if "min" in instruction.opcode else a >= b
    wave.set_scalar(instruction.operands[0], (a if wave.scc else b) & WORD)


_RELATIONS = {name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")}
_RELATIONS["lg"] = operator.ne


@opcode(
    *(f"s_{c}_{r}_{t}" for c in ("cmp", "cmpk") for r in _RELATIONS for t in ("u32", "i32")),
    *("s_cmp_eq_u64", "s_cmp_lg_u64"),
)
def _compare(wave, instruction):
    wave.scc = _RELATIONS[instruction.opcode.split("_")[2]](*_compared(wave, instruction))


@opcode("s_bitcmp0_b32", "s_bitcmp1_b32")
def _compare_bit(wave, instruction):
    value, bit = map(wave.scalar, instruction.operands)
    wave.scc = value >> bit % 32 & 1 == (instruction.opcode == "s_bitcmp1_b32")


@opcode("s_bitset0_b32", "s_bitset1_b32")
def _set_bit(wave, instruction):
    value, bit = map(wave.scalar, instruction.operands)
    mask = 1 << bit % 32
    result = value | mask if instruction.opcode == "s_bitset1_b32" else value & ~mask
    wave.set_scalar(instruction.operands[0], result)


@opcode("s_movk_i32", "s_addk_i32", "s_mulk_i32")
def _with_short_constant(wave, instruction):
    register, constant = instruction.operands
    result = signed(constant.constant, 16)
    if instruction.opcode == "s_addk_i32":
        result += signed(wave.scalar(register))
        wave.scc = _overflow(result, WORD)
    elif instruction.opcode == "s_mulk_i32":
        result *= wave.scalar(register)
    wave.set_scalar(register, result & WORD)


@opcode(*(f"s_{name}_saveexec_b64" for name in ("and", "or", "xor", "andn2")))
def _save_exec(wave, instruction):
    destination, source = instruction.operands
    old = wave.scalar(_EXEC)
    new = _LOGIC[instruction.opcode.split("_")[1]](wave.scalar(source, 8), old)
    wave.set_scalar(destination, old)
    wave.set_scalar(_EXEC, new)
    wave.scc = new != 0


_BRANCHES = {
    "s_branch": lambda wave: True,
    "s_cbranch_scc0": lambda wave: not wave.scc,
    "s_cbranch_scc1": lambda wave: wave.scc,
    "s_cbranch_vccz": lambda wave: not wave.scalar(_VCC),
    "s_cbranch_vccnz": lambda wave: wave.scalar(_VCC),
    "s_cbranch_execz": lambda wave: not wave.scalar(_EXEC),
    "s_cbranch_execnz": lambda wave: wave.scalar(_EXEC),
}


@opcode(*_BRANCHES)
def _branch(wave, instruction):
    if _BRANCHES[instruction.opcode](wave):
        wave.pc += signed(instruction.operands[0].constant, 16) * _INSTRUCTION_BYTES


@opcode("s_waitcnt", modifiers=("vmcnt", "lgkmcnt", "expcnt"))  # a compute kernel exports nothing
def _wait(wave, instruction):
    wave.counters.wait(instruction.modifiers.get("vmcnt"), instruction.modifiers.get("lgkmcnt"))


@opcode("s_barrier")
def _barrier(wave, instruction):
    wave.at_barrier = True


@opcode("s_endpgm")
def _end(wave, instruction):
    wave.ended = True


@opcode("s_nop", "s_setprio")
def _affect_only_timing(wave, instruction):
    pass
