"""Checks, along every path of a kernel, the wait states that the hardware leaves to software.

An instruction is one wait state, and `s_nop N` is N + 1. A rule says how many must lie between two
instructions that use one register in two given roles. The rules are those of AMD's CDNA4 ISA guide
("Manually Inserted Wait States", and the table of dependencies of matrix instructions), as LLVM's
GCNHazardRecognizer reads them for gfx950. Where only one of the two asks for a wait, so do we, but
for the one named in `_store_roles`. Clauses matter only where XNACK replays them, and are left out.

aiter's hand-written kernels keep all the rules but three, which are not the guide's: M0 ahead of
a buffer load to LDS, a comparison ahead of `v_cndmask`, and a wide store by SGPR offset.
"""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

from .faults import Fault, Unsupported
from .syntax import EXEC, FIRST_VGPR, M0, VCC, parse


class MissingWaitStates(Fault):
    """Two instructions lie closer together on some path than the hardware allows."""


class Step(NamedTuple):
    """What the rules need to know of an instruction."""

    text: str
    opcode: str
    roles: dict[str, frozenset]  # of its registers
    wait_states: int = 1
    passes: int = 0  # of an MFMA, at four cycles each
    latency: int = 0  # until its result can be used


class Rule(NamedTuple):
    first: str
    second: str
    wait_states: int | Callable[[Step, Step], int]


def _until_accumulated(first, second):
    """A sum is forwarded only whole, and only along a chain of one kind of MFMA."""
    is_chain = (first.opcode, first.passes) == (second.opcode, second.passes)
    is_whole = first.roles["MFMA result"] == second.roles["MFMA accumulator"]
    return 0 if is_chain and is_whole else first.latency - 2


def _until_accumulator_is_read(first, _):
    """Only XDL instructions read it late."""
    return 0 if first.opcode.endswith("_f32") else first.passes - 1


RULES = (
    Rule("VALU scalar result", "VMEM source", 5),
    Rule("VALU scalar result", "VALU source", 2),
    Rule("VALU scalar result", "lane number", 4),
    Rule("VALU scalar result", "division's VCC", 4),
    Rule("VALU scalar result", "VCCZ or EXECZ", 5),
    Rule("VALU scalar result", "DPP's EXEC", 5),
    Rule("VALU scalar result", "EXEC of a lane move or MFMA", 4),
    Rule("VALU vector result", "DPP source", 2),
    Rule("VALU vector result", "lane swap source", 2),
    Rule("VALU vector result", "lane read source", 1),
    Rule("VALU vector result", "MFMA factor", 2),
    Rule("VALU vector result", "MFMA accumulator", 2),
    Rule("transcendental result", "ordinary VALU source", 1),
    Rule("partial result", "VALU operand", 1),
    Rule("dot result", "dot factor", 3),
    Rule("dot result", "vector operand", lambda a, b: 0 if a.opcode == b.opcode else 3),
    Rule("wide store's data", "VALU vector result", 2),
    Rule("wide store's data, by SGPR offset", "VALU vector result", 1),
    Rule("SALU result", "implicit M0", 1),
    Rule("mode written", "mode used", 2),
    Rule("MFMA result", "MFMA factor", lambda first, _: first.latency),
    Rule("MFMA result", "vector operand", lambda first, _: first.latency),
    Rule("MFMA result", "MFMA accumulator", _until_accumulated),
    Rule("MFMA accumulator", "vector destination", _until_accumulator_is_read),
)

_LONGEST_FIXED_WAIT = 5
_EXEC, _VCC = frozenset({EXEC, EXEC + 1}), frozenset({VCC, VCC + 1})
_TWO_DESTINATIONS = re.compile(r"_co_|v_div_scale|v_mad_[ui]64|swap")
_READS_DESTINATION = re.compile(r"mac_|v_dot\dc|swap|v_writelane")
_TRANSCENDENTAL = re.compile(r"v_(exp|log|rcp|rsq|sqrt|sin|cos)_")
_MFMA = re.compile(r"v_mfma_(?:scale_)?[fi]32_(16|32)x\1x\d+_(b?f16|i8|[bfp8_]{7}|f8f6f4|f32)")
_FIRST_NARROW_FORMAT = 2  # in `cbsz` and `blgp`, after the two kinds of FP8
_WORD_BYTES = 4
_MOST_REPORTED = 10


def _registers(operands):
    return frozenset(register for operand in operands for register in operand.registers)


def _vector(registers):
    return frozenset(register for register in registers if register >= FIRST_VGPR)


def _writes_part(instruction):
    """Whether the result is moved to a byte or half of its register, too late to be forwarded."""
    name, modifiers = instruction.opcode, instruction.modifiers
    if modifiers.get("dst_sel", "DWORD") != "DWORD" or "_sr_pk_fp4_" in name or "_mixhi_" in name:
        return True
    if name.startswith("v_pk_") or "_mix" in name:  # their `op_sel` is for sources alone
        return False
    selection = modifiers.get("op_sel", [0])
    return any(selection[2:] if re.search(r"_sr_(fp8|bf8)_|_pk_fp4_", name) else selection[-1:])


def _valu_roles(instruction):
    name, operands = instruction.opcode, instruction.operands
    count = 2 if _TWO_DESTINATIONS.search(name) else 1
    written, read = _registers(operands[:count]), _registers(operands[count:])
    if name.startswith("v_cmpx"):
        written |= _EXEC
    if _READS_DESTINATION.search(name):
        read |= written
    vectors = _vector(written)
    roles = {
        "VALU scalar result": written - vectors,
        "VALU vector result": vectors,
        "vector destination": vectors,
        "VALU source": read,
        "VALU operand": read | written,
        "vector operand": read | written,
    }
    if _TRANSCENDENTAL.match(name):
        roles["transcendental result"] = vectors
    else:
        roles["ordinary VALU source"] = read
    if _writes_part(instruction):
        roles["partial result"] = vectors
    if name.startswith("v_dot"):
        roles |= {"dot result": vectors, "dot factor": _registers(operands[1:3])}
    if name.startswith("v_div_fmas"):
        roles["division's VCC"] = _VCC
    if "row_mask" in instruction.modifiers:
        roles |= {"DPP source": read, "DPP's EXEC": _EXEC}
    if "lane" in name:
        roles["EXEC of a lane move or MFMA"] = _EXEC
        roles["lane number"] = _registers(operands[2:])
        if "write" not in name:
            roles["lane swap source" if "swap" in name else "lane read source"] = read
    for flag, registers in ("src_vccz", _VCC), ("src_execz", _EXEC):
        if flag in instruction.modifiers:
            roles["VCCZ or EXECZ"] = roles.get("VCCZ or EXECZ", frozenset()) | registers
    return roles


def _mfma_step(instruction):
    if not (match := _MFMA.fullmatch(instruction.opcode)):
        raise Unsupported(f"the wait states of {instruction.opcode} are not modelled")
    passes = int(match[1]) // 4
    formats = (instruction.modifiers.get(name, 0) for name in ("cbsz", "blgp"))
    if match[2] == "f32" or (match[2] == "f8f6f4" and min(formats) < _FIRST_NARROW_FORMAT):
        passes *= 2
    latency = passes + (2 if match[2] == "f32" else 4)  # the guide's SGEMM and XDL instructions
    result, a, b, accumulator, *scales = instruction.operands
    roles = {
        "MFMA result": _registers([result]),
        "MFMA factor": _registers([a, b, *scales]),
        "MFMA accumulator": _registers([accumulator]),
        "VALU source": _registers(scales),
        "EXEC of a lane move or MFMA": _EXEC,
    }
    return Step(instruction.text, instruction.opcode, roles, passes=passes, latency=latency)


def _store_roles(instruction):
    """A store of more than 64 bits reads its data late.

    The guide would also part it from a load into those registers. LLVM does not, and no load
    returns so soon.
    """
    is_buffer = instruction.opcode.startswith("buffer_")
    wide = _registers(
        operand
        for operand in instruction.operands
        if operand.is_vector and len(operand.registers) > 2
    )
    if is_buffer and instruction.operands[-1].registers:
        return {"wide store's data, by SGPR offset": wide}
    return {"wide store's data": wide}


def _memory_roles(instruction):
    name, operands = instruction.opcode, instruction.operands
    roles = {"vector operand": _registers(operands)}
    is_copy = "_lds_" in name or "lds" in instruction.modifiers
    if is_copy or "addtid" in name:
        roles["implicit M0"] = frozenset({M0})
    if not name.startswith("ds_"):
        roles["VMEM source"] = _registers(operands) | _EXEC | roles.get("implicit M0", frozenset())
    returns_old = "atomic" in name and "sc0" in instruction.modifiers
    if returns_old or (re.search("load|read|rtn|permute|swizzle", name) and not is_copy):
        roles["vector destination"] = _registers(operands[:1])
    if re.search("store|cmpswap", name) and not name.startswith("ds_"):
        roles |= _store_roles(instruction)
    return roles


@functools.lru_cache(maxsize=1 << 16)
def _step(text):
    name = text.split()[0]
    if name.startswith(("s_setreg", "s_getreg")):
        mode = frozenset(re.findall(r"hwreg\((\w+)", text))
        return Step(text, name, {"mode used": mode, "mode written": mode if "set" in name else ()})
    if name.startswith(("s_sendmsg", "s_movrel")):
        return Step(text, name, {"implicit M0": frozenset({M0})})
    if name.startswith(("s_setpc", "s_swappc", "s_call", "s_setvskip")):
        raise Unsupported(f"the paths that follow {name} are not known")
    if name == "s_nop":
        return Step(text, name, {}, int(text.split()[1], 0) % 16 + 1)
    if name.startswith("s_"):
        writes_m0 = text.split()[1:2] == ["m0,"] and not name.startswith(("s_cmp", "s_bitcmp"))
        return Step(text, name, {"SALU result": frozenset({M0})} if writes_m0 else {})
    instruction = parse(text.partition(" offset:swizzle")[0])
    if re.match("v_s?mfma", name):
        return _mfma_step(instruction)
    roles = _valu_roles(instruction) if name.startswith("v_") else _memory_roles(instruction)
    return Step(text, instruction.opcode, roles)


def _flow(kernel):
    """By address, each instruction that can be reached and those that can follow it."""
    flow, pending = {}, [kernel.entry]
    while pending:
        if (address := pending.pop()) in flow:
            continue
        text, size = kernel.disassemble(address)
        following = [] if text.startswith(("s_endpgm", "s_branch")) else [address + size]
        if text.startswith(("s_branch", "s_cbranch")):
            words = (int(text.split()[1], 0) ^ 0x8000) - 0x8000
            following.append(address + size + _WORD_BYTES * words)
        flow[address] = _step(text), following
        pending += following
    return flow


def _within(flow, start, reach):
    """The least wait states from `start` to each instruction, where they are fewer than `reach`.

    Each comes with the registers of its MFMA result that later MFMAs on the way have replaced. They
    finish in order, so the later one's rules are those that count.
    """
    first, following = flow[start]
    distances, pending = {}, [(address, frozenset(), 0) for address in following]
    while pending:
        address, replaced, distance = pending.pop()
        if distance < distances.get((address, replaced), reach):
            distances[address, replaced] = distance
            step, following = flow[address]
            if step.passes >= first.passes > 0:
                replaced |= step.roles["MFMA result"] & first.roles["MFMA result"]
            pending += ((each, replaced, distance + step.wait_states) for each in following)
    return distances


def violations(kernel):
    """Yields each broken rule, with a sentence that says where."""
    flow = _flow(kernel)
    for start, (first, _) in flow.items():
        if not (rules := [rule for rule in RULES if first.roles.get(rule.first)]):
            continue
        reach = max(_LONGEST_FIXED_WAIT, first.passes + 4)
        for (address, replaced), distance in _within(flow, start, reach).items():
            second = flow[address][0]
            for rule in rules:
                shared = first.roles[rule.first].intersection(second.roles.get(rule.second, ()))
                if shared <= replaced:
                    continue
                needed = rule.wait_states
                needed = needed(first, second) if callable(needed) else needed
                if distance < needed:
                    message = (
                        f"{rule.first} as {rule.second} needs {needed} wait states, not "
                        f"{distance}: `{first.text}` at {kernel.name}+{start - kernel.entry:#x}, "
                        f"then `{second.text}` at +{address - kernel.entry:#x}"
                    )
                    yield rule, message


def check(kernel):
    if found := [message for _, message in violations(kernel)]:
        raise MissingWaitStates("\n".join(found[:_MOST_REPORTED]))
