"""Recognises MXFP4 weights among safetensors tensors. Names and types decide, never a config."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from mxfp4._checkpoints.files import (
    CheckpointError,
    Stored,
    StoredWeight,
    interpreting,
    other_format,
)
from mxfp4._core.format import BLOCK, BLOCK_BYTES
from mxfp4._core.integers import ceil_div

COMPRESSED_TENSORS = "compressed-tensors"
QUARK = "Quark"
_TORCHAO = "torchao"
_GPT_OSS = "gpt-oss"

_SCALE_TYPES = ("U8", "F8_E8M0")
_NVFP4_BLOCK = 16
_TILE_ROWS, _TILE_BLOCKS = 128, 4


@dataclass(frozen=True)
class _Convention:
    """How a producer names a weight's two tensors, as endings that follow a common stem."""

    producer: str
    codes: str
    codes_type: str
    scales: str
    weight: str = ".weight"  # what we call the pair


_CONVENTIONS = (
    _Convention(COMPRESSED_TENSORS, ".weight_packed", "U8", ".weight_scale"),
    _Convention(QUARK, ".weight", "U8", ".weight_scale"),
    _Convention(_TORCHAO, "._weight_qdata", "U8", "._weight_scale"),
    _Convention("MLX", ".weight", "U32", ".scales"),
    _Convention("DeepSeek", ".weight", "I8", ".scale"),
    _Convention(_GPT_OSS, "_blocks", "U8", "_scales", weight=""),
    _Convention(_GPT_OSS, ".blocks", "U8", ".scales", weight=""),
)

# Tensors that only other formats have.
_TELLTALES = {
    ".qweight": "AWQ or GPTQ",
    ".weight_global_scale": "NVFP4",
    ".weight_scale_2": "NVFP4",
    "._weight_per_tensor_scale": "NVFP4",
    ".weight.absmax": "bitsandbytes NF4 or FP4",
    ".weight_shape": "packed integers",
    ".biases": "MLX's affine integers",
}


def _stem(name: str, ending: str) -> str | None:
    """What comes before the ending, with a dot in front, so that a lone layer's name fits too."""
    dotted = f".{name}"
    return dotted.removesuffix(ending) if dotted.endswith(ending) else None


def _find(tensors: Mapping[str, Stored], stem: str, ending: str) -> Stored | None:
    return tensors.get((stem + ending)[1:])


def _bytes(tensor: Stored, shape: tuple[int, ...]) -> Tensor:
    return tensor.read().view(torch.uint8).view(shape)


def _untiled(scales: Stored, shape: tuple[int, ...]) -> Tensor:
    """Undoes NVIDIA's tiles of 128 rows by 4 blocks. Within a tile:

    byte = 16 * (row % 32) + 4 * (row // 32) + block
    """
    rows, blocks = math.prod(shape[:-1]), shape[-1]
    down, across = ceil_div(rows, _TILE_ROWS), ceil_div(blocks, _TILE_BLOCKS)
    tiles = _bytes(scales, (down, across, 32, 4, _TILE_BLOCKS)).permute(0, 3, 2, 1, 4)
    padded = tiles.reshape(down * _TILE_ROWS, across * _TILE_BLOCKS)
    return padded[:rows, :blocks].contiguous().view(shape)


def _scales_are_tiled(codes: Stored, name: str, metadata: Mapping[str, str]) -> bool:
    """Asks torchao's metadata, since tiled scales can have the same size as plain ones."""
    if name not in metadata:
        raise CheckpointError(codes.file, f"torchao's metadata for {name!r} is missing")
    with interpreting(codes.file, f"torchao's metadata for {name!r}"):
        record = json.loads(metadata[name])
        if record["_type"] != "MXTensor":
            raise other_format(codes.file, codes, f"torchao's {record['_type']}")
        details = record["_data"]
        element, block = details["elem_dtype"]["_data"], details["block_size"]
        if (element, block) != ("float4_e2m1fn_x2", BLOCK):
            raise other_format(codes.file, codes, f"{element} in blocks of {block}")
        return bool(details["is_swizzled_scales"])


def _join(
    producer: str, name: str, codes: Stored, scales: Stored, metadata: Mapping[str, str]
) -> StoredWeight:
    tiled = producer == _TORCHAO and _scales_are_tiled(codes, name, metadata)
    if scales.dtype not in _SCALE_TYPES:
        kind = "NVFP4" if scales.dtype == "F8_E4M3" else "its scales are not E8M0"
        raise other_format(scales.file, f"{codes} with {scales}", kind)

    inner = 2 if producer == _GPT_OSS else 1  # gpt-oss gives each block a dimension of its own
    leading, row = codes.shape[:-inner], codes.shape[-inner:]
    width = math.prod(row) * (4 if codes.dtype == "U32" else 1)
    if len(row) < inner or width % BLOCK_BYTES or (inner == 2 and row[1] != BLOCK_BYTES):
        raise CheckpointError(codes.file, f"{codes} does not hold whole blocks of {BLOCK} elements")

    plain = (*leading, width // BLOCK_BYTES)
    if tiled:
        tiles = ceil_div(math.prod(leading), _TILE_ROWS) * ceil_div(plain[-1], _TILE_BLOCKS)
        if scales.nbytes != (size := tiles * _TILE_ROWS * _TILE_BLOCKS):
            raise CheckpointError(scales.file, f"{codes} needs {size} tiled scales, not {scales}")
    elif scales.shape != plain:
        if scales.shape == (*leading, 2 * width // _NVFP4_BLOCK):
            raise other_format(scales.file, f"{codes} with {scales}", "NVFP4, in blocks of 16")
        raise CheckpointError(
            scales.file, f"{codes} needs scales of shape {list(plain)}, not {scales}"
        )
    return StoredWeight(
        codes.file,
        name,
        producer,
        shape=(*leading, 2 * width),
        nbytes=codes.nbytes + scales.nbytes,
        read_codes=partial(_bytes, codes, (*leading, width)),
        read_scales=partial(_untiled if tiled else _bytes, scales, plain),
    )


def _refuse_other_formats(tensors: Mapping[str, Stored]) -> None:
    for tensor in tensors.values():
        for ending, kind in _TELLTALES.items():
            stem = _stem(tensor.name, ending)
            # Any model may call a parameter "biases". MLX's come with scales.
            if stem is not None and (ending != ".biases" or _find(tensors, stem, ".scales")):
                raise other_format(tensor.file, tensor, kind)


def _refuse_halves(tensor: Stored, tensors: Mapping[str, Stored]) -> None:
    """Refuses an unpaired tensor that looks like one half of an MXFP4 weight."""
    for convention in _CONVENTIONS:
        if (stem := _stem(tensor.name, convention.codes)) is not None:
            if tensor.dtype == convention.codes_type and len(tensor.shape) > 1:
                if tensor.dtype == "I8" and _find(tensors, stem, ".weight_scale"):
                    continue  # an ordinary 8-bit layer
                missing = (stem + convention.scales)[1:]
                raise CheckpointError(
                    tensor.file, f"{tensor} has no scales: {missing!r} is missing"
                )
            if convention.producer == COMPRESSED_TENSORS:
                raise other_format(tensor.file, tensor, "its codes are not U8 [N, K/2]")
        stem = _stem(tensor.name, convention.scales)
        if stem is not None and tensor.dtype in _SCALE_TYPES:
            endings = [other.codes for other in _CONVENTIONS if other.scales == convention.scales]
            if not any(_find(tensors, stem, ending) for ending in endings):
                missing = " or ".join(repr((stem + ending)[1:]) for ending in endings)
                raise CheckpointError(tensor.file, f"{tensor} has no codes: {missing} is missing")


def pair(tensors: Mapping[str, Stored], metadata: Mapping[str, str]) -> list[Stored | StoredWeight]:
    """The same tensors, with each weight's codes and scales joined."""
    _refuse_other_formats(tensors)
    entries: dict[str, Stored | StoredWeight] = dict(tensors)
    for codes in tensors.values():
        for convention in _CONVENTIONS:
            stem = _stem(codes.name, convention.codes)
            if stem is None or codes.dtype != convention.codes_type:
                continue
            if scales := _find(tensors, stem, convention.scales):
                name = (stem + convention.weight)[1:]
                entries[codes.name] = _join(convention.producer, name, codes, scales, metadata)
                entries.pop(scales.name, None)
    for entry in entries.values():
        if isinstance(entry, Stored):
            _refuse_halves(entry, tensors)
    return list(entries.values())
