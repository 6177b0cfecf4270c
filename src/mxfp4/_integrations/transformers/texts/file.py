"""Finds the records of a file of JSON Lines or of a JSON array, without reading all of it."""

import codecs
import json
import mmap
import re
from pathlib import Path
from typing import NamedTuple

from mxfp4._checkpoints.files import user_path
from mxfp4._core.text import one_line, printable
from mxfp4._integrations.transformers.texts.records import FORMS, Document, as_document, as_turn

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_STARTS_AS_JSON = re.compile(rb'(\[\s*){0,2}\{\s*"[^"\n]*"\s*:')
_SPACE, _SEPARATOR, _LINE, _LINE_BREAK = map(re.compile, (rb"\s*", rb"[\s,]*", rb"[^\r\n]*", b"\n"))
_STRING_OR_BRACKET = re.compile(rb'"[^"\\\n]*(?:\\.[^"\\\n]*)*"|([\[{])|([\]}])')

Bytes = bytes | mmap.mmap


class TextError(ValueError):
    def __init__(self, file: Path, problem: str) -> None:
        super().__init__(f"{printable(file)}: {one_line(problem)}")


class Record(NamedTuple):
    begin: int  # in bytes from the start of the file
    end: int
    document: Document


def end_of(pattern: re.Pattern[bytes], data: Bytes, start: int) -> int:
    """For a pattern that also matches nothing."""
    match = pattern.match(data, start)
    assert match is not None
    return match.end()


class TextFile:
    """`data` is mapped into memory, so only the parts that are looked at are read."""

    def __init__(self, path: Path) -> None:
        self.path = user_path(path)
        with self.path.open("rb") as stream:
            can_map = self.path.is_file() and self.path.stat().st_size  # a pipe cannot be
            self.data: Bytes = (
                mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) if can_map else stream.read()
            )
        self.start = len(codecs.BOM_UTF8) if self.data[:3] == codecs.BOM_UTF8 else 0
        first = end_of(_SPACE, self.data, self.start)
        if first == len(self.data):
            raise TextError(self.path, "it holds no text")
        is_named_json = self.path.suffix.lower() in _JSON_SUFFIXES
        self.has_records = is_named_json or bool(_STARTS_AS_JSON.match(self.data, first))
        self._is_array = self.has_records and self._opens_array_of_records(first)
        self.start = first + 1 if self._is_array else self.start
        # Otherwise the records are indented, as jq prints them.
        self._is_lines = (
            self.has_records
            and not self._is_array
            and end_of(_LINE, self.data, first) >= self._end_of_value(first)
        )

    def decode(self, data: bytes) -> str:
        try:
            text = data.decode()
        except UnicodeError as error:
            problem = f"it is not UTF-8 text ({getattr(error, 'reason', '')}); save it as UTF-8"
            raise TextError(self.path, problem) from None
        if "\0" in text:
            raise TextError(self.path, "it holds NUL characters; save it as UTF-8 text")
        return text.replace("\r\n", "\n").replace("\r", "\n").removeprefix("\ufeff")

    def _fault(self, position: int, problem: str, lines_later: int = 0) -> TextError:
        line = 1 + lines_later + sum(1 for _ in _LINE_BREAK.finditer(self.data, 0, position))
        return TextError(self.path, f"line {line} {problem}")

    def _end_of_value(self, begin: int) -> int:
        """Where the brackets or quotes that open at `begin` close."""
        if self.data[begin : begin + 1] not in (b'"', b"[", b"{"):
            return end_of(_LINE, self.data, begin)
        depth = 0
        for token in _STRING_OR_BRACKET.finditer(self.data, begin):
            depth += bool(token[1]) - bool(token[2])
            if not depth:
                return token.end()
        return end_of(_LINE, self.data, begin)  # they never do, which parsing the line reports

    def _parse(self, begin: int, end: int) -> object:
        try:
            return json.loads(self.decode(self.data[begin:end]))
        except json.JSONDecodeError as error:
            raise self._fault(begin, f"is not JSON ({error.msg})", error.lineno - 1) from None
        except RecursionError:
            raise self._fault(begin, "is nested too deeply") from None

    def _opens_array_of_records(self, position: int) -> bool:
        """An array of turns is one chat, and so is a record itself."""
        if self.data[position : position + 1] != b"[":
            return False
        begin = end_of(_SPACE, self.data, position + 1)
        is_object = self.data[begin : begin + 1] == b"{"
        return not (is_object and as_turn(self._parse(begin, self._end_of_value(begin))))

    def _next_span(self, position: int) -> tuple[int, int] | None:
        begin = end_of(_SEPARATOR, self.data, position)
        if self._is_array and self.data[begin : begin + 1] == b"]":
            if (after := end_of(_SPACE, self.data, begin + 1)) < len(self.data):
                raise self._fault(after, "follows the end of the JSON array")
            return None
        if begin == len(self.data):
            if self._is_array:
                raise TextError(self.path, "its JSON array never ends; it may be truncated")
            return None
        end = end_of(_LINE, self.data, begin) if self._is_lines else self._end_of_value(begin)
        return begin, end

    def record(self, position: int, offset: int = 0) -> Record | None:
        """The first from `position` on that ends after `offset`. No record spans `position`."""
        if self._is_lines and offset > position:
            position = max(position, self.data.rfind(b"\n", position, offset))
        while (span := self._next_span(position)) and span[1] <= offset:
            position = span[1]
        if span is None:
            return None
        if (document := as_document(self._parse(*span))) is None:
            raise self._fault(span[0], f"must be {FORMS}")
        return Record(*span, document)
