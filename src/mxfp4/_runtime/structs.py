"""Packs a kernel's arguments as its source declares them, so that they are declared only there.

A kernel takes one struct whose name ends in `Operands`. Its members may be numbers, pointers, enums
and other such structs. Python gives them by name:

    struct Output { u8* values; Type type; };       {"out": {"values": "out", "type": "kBf16"},
    struct Operands { Output out; u32 rows; };       "rows": 16}

A string is an enumerator, or else names a value of the call or a scratch buffer. None is all zeros.
The reading here is naive, so each build has the compiler confirm every offset and enumerator.
"""

import functools
import re
import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from mxfp4._core.integers import round_up
from mxfp4._runtime.program import Packing

_NUMBERS = {"int": "i", "u32": "I", "Pair": "I", "i64": "q", "u64": "Q", "double": "d", "*": "Q"}
_KERNEL = re.compile(r"(\w+)\(const (?:__grid_constant__ )?(\w*Operands)\*? \w+\)")
_STRUCT = re.compile(r"^struct (\w+) \{$(.*?)^\};", re.MULTILINE | re.DOTALL)
_ENUM = re.compile(r"^enum class (\w+)(?: : (\w+))? \{([^}]*)\};", re.MULTILINE)
# Variables, or a pointer to a function.
_MEMBERS = re.compile(r"^  (?:const )?(\w+\*?) (?:(\w+(?:, \w+)*);|\(\*(\w+)\))", re.MULTILINE)
# NVRTC has no <cstddef>, and older releases lack the built-in.
_OFFSET_OF = """
#ifdef __CUDACC_RTC__
#define OFFSET_OF(type, member) __INTADDR__(&((type*)0)->member)
#else
#define OFFSET_OF __builtin_offsetof
#endif
"""


class _Member(NamedTuple):
    name: str
    type: str
    offset: int


class _Shape(NamedTuple):
    size: int
    alignment: int
    members: tuple[_Member, ...] = ()


@functools.lru_cache(maxsize=8)
class _Structs:
    """Those of one back end's sources."""

    def __init__(self, *texts: str) -> None:
        text = "\n".join(texts)
        self._parameters: dict[str, str] = dict(_KERNEL.findall(text))
        self._bodies: dict[str, str] = dict(_STRUCT.findall(text))
        self._codes, self._enumerators = dict(_NUMBERS), dict[str, list[str]]()
        for name, base, body in _ENUM.findall(text):
            self._codes[name] = _NUMBERS.get(base, "i")
            self._enumerators[name] = re.findall(r"\w+", body)
        self._shape = functools.cache(self._lay_out)

    def _lay_out(self, type: str) -> _Shape:
        if code := self._codes.get(type):
            return _Shape(struct.calcsize(code), struct.calcsize(code))
        members, end, alignment = [], 0, 1
        for declared, names, function in _MEMBERS.findall(self._bodies[type]):
            member_type = "*" if function or declared.endswith("*") else declared
            shape = self._shape(member_type)
            for name in (function or names).split(", "):
                members.append(_Member(name, member_type, round_up(end, shape.alignment)))
                end, alignment = members[-1].offset + shape.size, max(alignment, shape.alignment)
        return _Shape(round_up(end, alignment), alignment, tuple(members))

    def _fields(self, type: str, offset: int, given: Any) -> Iterator[tuple[int, str, Any]]:
        if type in self._enumerators:
            yield offset, self._codes[type], self._enumerators[type].index(given) if given else 0
        elif type in self._codes:
            yield offset, self._codes[type], given or 0
        elif given is not None:
            members = self._shape(type).members
            if given.keys() != (names := {member.name for member in members}):
                raise TypeError(f"{type} has the members {sorted(names)}, not {sorted(given)}")
            for name, member_type, place in members:
                yield from self._fields(member_type, offset + place, given[name])

    def packing(self, kernel: str, members: Mapping[str, Any]) -> Packing:
        type = self._parameters[kernel]
        return Packing(self._shape(type).size, tuple(self._fields(type, 0, members)))

    def _conditions(self, type: str) -> Iterator[str]:
        size, _, members = self._shape(type)
        yield f"sizeof({type}) == {size}"
        for number, name in enumerate(self._enumerators.get(type, ())):
            yield f"int({type}::{name}) == {number}"
        for name, member_type, offset in members:
            yield f"OFFSET_OF({type}, {name}) == {offset}"
            yield f"sizeof({type}::{name}) == {self._shape(member_type).size}"
            if member_type not in _NUMBERS:
                yield from self._conditions(member_type)

    def assertions(self, text: str) -> str:
        conditions = (each for _, type in _KERNEL.findall(text) for each in self._conditions(type))
        return _OFFSET_OF + "".join(
            f"static_assert({each});\n" for each in dict.fromkeys(conditions)
        )


def packing(sources: Mapping[str, str], kernel: str, members: Mapping[str, Any]) -> Packing:
    return _Structs(*sources.values()).packing(kernel, members)


def with_assertions(sources: Mapping[str, str], main: str) -> dict[str, str]:
    """The sources, with a check of how its kernels' structs were read at the end of `main`."""
    return {**sources, main: sources[main] + _Structs(*sources.values()).assertions(sources[main])}
