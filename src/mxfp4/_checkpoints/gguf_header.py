"""Finds the tensors of a GGUF file, and checks that every size in its header is possible.

The gguf library's reader makes an array of each token in the vocabulary, which takes many seconds.
Given an array that claims 2^60 values, it loops until memory runs out.

    | "GGUF" | version: u32 | tensors: u64 | fields: u64 | fields | tensor records | pad | data |

    string          length: u64, bytes
    field           key: string, type: u32, value. An array is type: u32, length: u64, values
    tensor record   name: string, rank: u32, sizes: u64 each, type: u32, offset in the data: u64
"""

import math
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy
from gguf import (
    GGML_QUANT_SIZES,
    GGUF_DEFAULT_ALIGNMENT,
    GGMLQuantizationType,
    GGUFReader,
    GGUFValueType,
    Keys,
)

from mxfp4._checkpoints.files import LARGEST_HEADER_BYTES, CheckpointError
from mxfp4._core.integers import round_up

# Fields, array elements and tensors together. A vocabulary of 256,000 tokens needs about a million.
MOST_HEADER_VALUES = 4_000_000
_VERSIONS = (2, 3)
_LARGEST_RANK = 4
_LARGEST_SIZE = 2**48  # of a tensor without elements, which the file's length does not limit
_SCALAR_BYTES = {
    int(kind): numpy.dtype(dtype).itemsize for kind, dtype in GGUFReader.gguf_scalar_to_np.items()
}


class Record(NamedTuple):
    name: str
    kind: GGMLQuantizationType
    sizes: tuple[int, ...]  # innermost first
    offset: int
    nbytes: int


class _Cursor:
    def __init__(self, file: Path, stream: BinaryIO) -> None:
        self.file, self.stream, self.size = file, stream, file.stat().st_size
        self.position = self.values = 0
        self.place = "its header"  # for messages

    def fault(self, problem: str) -> CheckpointError:
        return CheckpointError(self.file, f"{self.place} {problem}")

    def take(self, count: int) -> bytes:
        self.position += count
        if self.position > LARGEST_HEADER_BYTES:
            raise self.fault(f"claims {count} bytes; a header's limit is {LARGEST_HEADER_BYTES}")
        if self.position > self.size:
            raise self.fault("runs beyond the end of the file, which is truncated")
        return self.stream.read(count)

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self) -> int:
        count = self.integer(8)
        self.values += count
        if self.values > MOST_HEADER_VALUES:
            raise self.fault(f"claims {count} values; a header's limit is {MOST_HEADER_VALUES}")
        return count

    def string(self) -> bytes:
        return self.take(self.integer(8))

    def name(self) -> str:
        name = self.string()
        try:
            self.place = repr(name.decode()[:200])
        except UnicodeDecodeError:
            raise self.fault("is followed by a name that is not UTF-8") from None
        return name.decode()

    def value(self) -> bytes:
        """Passes a field's type and value, and returns the bytes of one that is numeric."""
        kind, count = self.integer(4), 1
        if kind == GGUFValueType.ARRAY:
            kind, count = self.integer(4), self.count()
        if kind == GGUFValueType.STRING:
            for _ in range(count):
                self.string()
            return b""
        if kind not in _SCALAR_BYTES:
            raise self.fault(f"has values of type {kind}, which is unknown or nested")
        return self.take(count * _SCALAR_BYTES[kind])

    def record(self) -> Record:
        name = self.name()
        if not 1 <= (rank := self.integer(4)) <= _LARGEST_RANK:
            raise self.fault(f"claims {rank} dimensions; the limit is {_LARGEST_RANK}")
        sizes = tuple(self.integer(8) for _ in range(rank))
        if 0 in sizes and math.prod(filter(None, sizes)) > _LARGEST_SIZE:
            raise self.fault(f"claims the sizes {list(sizes)}")
        number, offset = self.integer(4), self.integer(8)
        if number not in GGML_QUANT_SIZES:
            raise self.fault(f"has the unknown type {number}; upgrade gguf")
        kind = GGMLQuantizationType(number)
        block, block_bytes = GGML_QUANT_SIZES[kind]
        if sizes[0] % block:
            raise self.fault(f"has rows of {sizes[0]} elements, but blocks of {block}")
        return Record(name, kind, sizes, offset, math.prod(sizes) // block * block_bytes)


def records(file: Path, stream: BinaryIO) -> list[Record]:
    """The file's tensors, with offsets that count from its start."""
    cursor = _Cursor(file, stream)
    if cursor.take(4) != b"GGUF":
        raise CheckpointError(file, "it does not start as a GGUF file does")
    if (version := cursor.integer(4)) not in _VERSIONS:
        raise cursor.fault(f"has version {version}; only little-endian 2 and 3 can be read")
    tensors, fields, alignment = cursor.count(), cursor.count(), GGUF_DEFAULT_ALIGNMENT
    for _ in range(fields):
        key, value = cursor.name(), cursor.value()
        if key == Keys.General.ALIGNMENT:
            alignment = int.from_bytes(value, "little")
            if len(value) != 4 or alignment.bit_count() != 1:
                raise cursor.fault("must be a power of two, in 32 bits")
    found = [cursor.record() for _ in range(tensors)]
    start = round_up(cursor.position, alignment)
    for end, name in sorted((start + each.offset + each.nbytes, each.name) for each in found):
        if end > cursor.size:
            raise CheckpointError(
                file, f"it is truncated: {name!r} ends {end - cursor.size} bytes beyond the file"
            )
    return [each._replace(offset=start + each.offset) for each in found]
