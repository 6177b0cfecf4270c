"""The mapping that `mxfp4.load` returns."""

import errno
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from mxfp4._checkpoints import compressed_tensors, pairing, quark, safetensors_file, shards
from mxfp4._checkpoints.files import (
    CONFIG,
    CheckpointError,
    Stored,
    StoredWeight,
    interpreting,
    layer_of,
    read_json,
)
from mxfp4._checkpoints.schemes import unsupported
from mxfp4._core import extras
from mxfp4._core.rotation import HADAMARD
from mxfp4._core.tensor import MXFP4Tensor
from mxfp4._layers.state import is_hadamard

Entry = Stored | StoredWeight
_E = TypeVar("_E", bound=Entry)


class Checkpoint(Mapping[str, Tensor | MXFP4Tensor]):
    """Tensors by name. Each look-up reads one from disk, and nothing is kept."""

    def __init__(self, path: Path, entries: dict[str, Entry]) -> None:
        self._path, self._entries = path, entries

    def __getitem__(self, name: str) -> Tensor | MXFP4Tensor:
        entry = self._entries[name]
        return entry.read() if isinstance(entry, Stored) else read_weight(entry)

    def __contains__(self, name: object) -> bool:
        return name in self._entries  # Mapping's own would read the tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"<{len(self)} tensors in {self._path}>"


def read_weight(entry: StoredWeight) -> MXFP4Tensor:
    return MXFP4Tensor(entry.read_codes(), entry.read_scales(), rotation=entry.rotation)


def quantization_config(file: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    """That part of config.json, or nothing."""
    with interpreting(file, "quantization_config"):
        nested = config.get("text_config") or {}
        return {**(config.get("quantization_config") or nested.get("quantization_config") or {})}


def _by_name(entries: Iterable[_E]) -> dict[str, _E]:
    named: dict[str, _E] = {}
    for entry in entries:
        if entry.name in named:
            other = named[entry.name].file.name
            raise CheckpointError(entry.file, f"{entry.name!r} is stored twice, once in {other}")
        named[entry.name] = entry
    return named


def _mark_rotations(entries: dict[str, Entry], config_file: Path) -> None:
    """Marks each weight that the config, or a matrix stored beside it, says is rotated."""
    weights = [entry for entry in entries.values() if isinstance(entry, StoredWeight)]
    config = {}
    if weights and config_file.is_file():
        config = quantization_config(config_file, read_json(config_file))
    with interpreting(config_file, "quantization_config"):
        quark.check_transforms(config_file, config)
        transforms = compressed_tensors.online_transforms(config_file, config)
        counts = [compressed_tensors.rotations(transforms, layer_of(w.name)) for w in weights]

    for weight, count in zip(weights, counts, strict=True):
        if count > 1:
            raise unsupported(config_file, f"{weight.name!r}, whose input has several transforms")
        prefix, rotated = weight.name.removesuffix("weight"), bool(count)
        if foreign := entries.get(f"{prefix}input_rotation"):
            raise unsupported(foreign.file, f"Quark's transform {foreign.name!r}")
        for transform in {HADAMARD, *transforms}:
            if matrix := entries.pop(f"{prefix}{transform}_input.weight", None):
                if not isinstance(matrix, Stored) or not is_hadamard(matrix.read()):
                    raise unsupported(matrix.file, f"{matrix.name!r}: it is not Hadamard's matrix")
                rotated = True
        if rotated:
            entries[weight.name] = replace(weight, rotation=HADAMARD)


def _scan_safetensors(files: Mapping[Path, list[str]], folder: Path) -> dict[str, Entry]:
    tensors: list[Stored] = []
    metadata: dict[str, str] = {}
    for file, promised in files.items():
        found, notes = safetensors_file.scan(file)
        if missing := sorted(set(promised) - {tensor.name for tensor in found}):
            raise CheckpointError(file, f"the index puts {missing[0]!r} here, but it is missing")
        tensors += found
        metadata |= notes
    entries: dict[str, Entry] = _by_name(pairing.pair(_by_name(tensors), metadata))
    _mark_rotations(entries, folder / CONFIG)
    return entries


def scan(path: Path) -> dict[str, Entry]:
    """Checks a checkpoint from its headers, and lists what it holds."""
    if path.is_dir():
        return _scan_safetensors(shards.find(path), path)
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    if not path.is_file():
        raise CheckpointError(path, "it is neither a file nor a folder")
    with path.open("rb") as stream:
        magic = stream.read(4)
    if magic == b"GGUF":
        extras.require("gguf", f"reading {path}")
        from mxfp4._checkpoints import gguf_file

        return _by_name(gguf_file.scan(path))
    if path.suffix == ".gguf":
        raise CheckpointError(path, "it does not start as a GGUF file does")
    if path.suffix in shards.PICKLE_SUFFIXES:
        raise shards.pickle_refusal(path)
    if path.suffix == ".json":
        raise CheckpointError(path, "it holds no tensors; name its folder")
    return _scan_safetensors({path: []}, path.parent)
