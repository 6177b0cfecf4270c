"""Lists the tensors of a GGUF file. An MXFP4 block there has 17 bytes:

| scale | element 16 : element 0 | element 17 : element 1 | ... | element 31 : element 15 |
          high nibble  low nibble
"""

import os
import weakref
from functools import partial
from pathlib import Path

import gguf
import numpy
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from mxfp4._checkpoints import gguf_header, shards
from mxfp4._checkpoints.files import CheckpointError, Stored, StoredWeight, file_size, other_format
from mxfp4._core.format import BLOCK, BLOCK_BYTES

# Any other type is read as bytes.
_ELEMENT_TYPES = {
    Type.F16: "<f2",
    Type.F32: "<f4",
    Type.F64: "<f8",
    Type.I8: "i1",
    Type.I16: "<i2",
    Type.I32: "<i4",
    Type.I64: "<i8",
}


class _File:
    """Stays open while any of its tensors is in use, even if it is deleted."""

    def __init__(self, path: Path) -> None:
        file_size(path)
        self.path, self._stream = path, path.open("rb")
        weakref.finalize(self, self._stream.close)
        self.records = gguf_header.records(path, self._stream)

    def read(self, record: gguf_header.Record) -> numpy.ndarray:
        # A memory map would kill the process if the file were truncated.
        data, done = numpy.empty(record.nbytes, numpy.uint8), 0
        while done < record.nbytes:
            count = os.preadv(self._stream.fileno(), [data[done:].data], record.offset + done)
            if not count:
                raise CheckpointError(
                    self.path, f"{record.name!r} cannot be read: the file has been truncated"
                )
            done += count
        return data


class _Tensor:
    """The fields of the library's ReaderTensor, with data that is read when it is asked for."""

    def __init__(self, file: _File, record: gguf_header.Record) -> None:
        self._file, self._record = file, record
        self.name, self.tensor_type = record.name, record.kind
        self.shape, self.n_bytes = numpy.array(record.sizes), record.nbytes

    @property
    def data(self) -> numpy.ndarray:
        data, shape = self._file.read(self._record), _shape(self)
        if element := _ELEMENT_TYPES.get(self.tensor_type):
            return data.view(element).reshape(shape)
        return data.reshape(gguf.quant_shape_to_byte_shape(shape, self.tensor_type))


def _shape(tensor: _Tensor) -> tuple[int, ...]:
    return tuple(reversed(tensor.shape.tolist()))  # GGUF lists the innermost size first


def _blocks(tensor: _Tensor) -> numpy.ndarray:
    *leading, k = _shape(tensor)
    return tensor.data.reshape(*leading, k // BLOCK, 1 + BLOCK_BYTES)


def _read_scales(tensor: _Tensor) -> Tensor:
    return torch.from_numpy(_blocks(tensor)[..., 0].copy())


def _read_codes(tensor: _Tensor) -> Tensor:
    pairs = torch.from_numpy(_blocks(tensor)[..., 1:])
    even, odd = pairs[..., 0::2], pairs[..., 1::2]
    first_half, second_half = even & 0x0F | odd << 4, even >> 4 | odd & 0xF0
    return torch.cat((first_half, second_half), -1).flatten(-2)


def _is_quantized(tensor: _Tensor) -> bool:
    return gguf.GGML_QUANT_SIZES[tensor.tensor_type][0] > 1


def _read_other(file: Path, tensor: _Tensor) -> Tensor:
    if not _is_quantized(tensor):
        values = torch.from_numpy(tensor.data.copy())
        return values.view(torch.bfloat16) if tensor.tensor_type == Type.BF16 else values
    try:
        return torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type))
    except NotImplementedError:
        raise other_format(file, repr(tensor.name), tensor.tensor_type.name) from None


def _entry(file: Path, tensor: _Tensor) -> Stored | StoredWeight:
    name, shape, nbytes = tensor.name, _shape(tensor), tensor.n_bytes
    if tensor.tensor_type == Type.MXFP4:
        readers = partial(_read_codes, tensor), partial(_read_scales, tensor)
        return StoredWeight(file, name, "GGUF", shape, nbytes, *readers)
    read = partial(_read_other, file, tensor)
    return Stored(file, name, tensor.tensor_type.name, shape, nbytes, read)


def scan(file: Path) -> list[Stored | StoredWeight]:
    """The tensors of the file, and of the others in its series if it was split."""
    parts = map(_File, shards.series(file))
    tensors = [(part.path, _Tensor(part, record)) for part in parts for record in part.records]
    # llama.cpp mixes its own types with MXFP4, and there they are decoded. Alone, they mean that
    # this is not the file that the user thinks it is.
    has_mxfp4 = any(tensor.tensor_type == Type.MXFP4 for _, tensor in tensors)
    for part, tensor in tensors:
        kind = tensor.tensor_type.name
        if kind == "NVFP4" or (_is_quantized(tensor) and not has_mxfp4):
            raise other_format(part, repr(tensor.name), kind)
    return [_entry(part, tensor) for part, tensor in tensors]
