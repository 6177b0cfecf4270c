"""Lists the tensors of a GGUF file. An MXFP4 block there has 17 bytes:

| scale | element 16 : element 0 | element 17 : element 1 | ... | element 31 : element 15 |
          high nibble  low nibble
"""

from functools import partial
from pathlib import Path

import gguf
import numpy
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from mxfp4._checkpoints import gguf_header, shards
from mxfp4._checkpoints.files import CheckpointError, Stored, StoredWeight, other_format
from mxfp4._core.format import BLOCK, BLOCK_BYTES


def _shape(tensor: gguf.ReaderTensor) -> tuple[int, ...]:
    return tuple(reversed(tensor.shape.tolist()))  # GGUF lists the innermost size first


def _blocks(tensor: gguf.ReaderTensor) -> numpy.ndarray:
    *leading, k = _shape(tensor)
    return numpy.asarray(tensor.data).reshape(*leading, k // BLOCK, 1 + BLOCK_BYTES)


def _read_scales(tensor: gguf.ReaderTensor) -> Tensor:
    return torch.from_numpy(_blocks(tensor)[..., 0].copy())


def _read_codes(tensor: gguf.ReaderTensor) -> Tensor:
    pairs = torch.from_numpy(_blocks(tensor)[..., 1:].copy())
    even, odd = pairs[..., 0::2], pairs[..., 1::2]
    first_half, second_half = even & 0x0F | odd << 4, even >> 4 | odd & 0xF0
    return torch.cat((first_half, second_half), -1).flatten(-2)


def _is_quantized(tensor: gguf.ReaderTensor) -> bool:
    return gguf.GGML_QUANT_SIZES[tensor.tensor_type][0] > 1


def _read_other(file: Path, tensor: gguf.ReaderTensor) -> Tensor:
    if not _is_quantized(tensor):
        values = torch.from_numpy(numpy.array(tensor.data))
        return values.view(torch.bfloat16) if tensor.tensor_type == Type.BF16 else values
    try:
        return torch.from_numpy(gguf.dequantize(numpy.asarray(tensor.data), tensor.tensor_type))
    except NotImplementedError:
        raise other_format(file, repr(tensor.name), tensor.tensor_type.name) from None


def _entry(file: Path, tensor: gguf.ReaderTensor) -> Stored | StoredWeight:
    name, shape, nbytes = tensor.name, _shape(tensor), tensor.n_bytes
    if tensor.tensor_type == Type.MXFP4:
        readers = partial(_read_codes, tensor), partial(_read_scales, tensor)
        return StoredWeight(file, name, "GGUF", shape, nbytes, *readers)
    read = partial(_read_other, file, tensor)
    return Stored(file, name, tensor.tensor_type.name, shape, nbytes, read)


def _open(file: Path) -> gguf.GGUFReader:
    gguf_header.check(file)
    try:
        return gguf.GGUFReader(file)
    except (ValueError, KeyError, IndexError, OverflowError) as error:
        raise CheckpointError(file, f"it is not a valid GGUF file: {error}") from None


def scan(file: Path) -> list[Stored | StoredWeight]:
    """The tensors of the file, and of the others in its series if it was split."""
    tensors = [(part, tensor) for part in shards.series(file) for tensor in _open(part).tensors]
    # llama.cpp mixes its own types with MXFP4, and there they are decoded. Alone, they mean that
    # this is not the file that the user thinks it is.
    has_mxfp4 = any(tensor.tensor_type == Type.MXFP4 for _, tensor in tensors)
    for part, tensor in tensors:
        kind = tensor.tensor_type.name
        if kind == "NVFP4" or (_is_quantized(tensor) and not has_mxfp4):
            raise other_format(part, repr(tensor.name), kind)
    return [_entry(part, tensor) for part, tensor in tensors]
