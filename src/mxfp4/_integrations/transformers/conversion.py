"""Writes a model as a compressed-tensors checkpoint, holding one shard at a time."""

import codecs
import json
import os
import shutil
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from mxfp4._checkpoints import shards
from mxfp4._checkpoints.compressed_tensors import EXTENSION, describe
from mxfp4._checkpoints.files import CONFIG, CheckpointError, Stored, layer_of, user_path
from mxfp4._checkpoints.staging import staged
from mxfp4._core.format import NAN_SCALE, Activations, Rule
from mxfp4._core.rotation import Rotation
from mxfp4._integrations.transformers.companions import companions, files_in, is_hidden, is_index
from mxfp4._integrations.transformers.destination import check_contents, check_place, digest
from mxfp4._integrations.transformers.source import Source
from mxfp4._layers import state
from mxfp4._layers.linear import Linear
from mxfp4._layers.selection import Report, select
from mxfp4._ops.quantize import quantize

_FLOAT_TYPES = ("BF16", "F16", "F32")


@dataclass(frozen=True)
class Options:
    activations: Activations
    rule: Rule
    rotation: Rotation | None
    skip: list[str]
    overwrite: bool


def _float_tensors(source: Source) -> list[Stored]:
    tensors = [entry for entry in source.entries.values() if isinstance(entry, Stored)]
    if source.quantization or len(tensors) < len(source.entries):
        method = source.quantization.get("quant_method", "MXFP4")
        raise CheckpointError(
            source.folder, f"it is quantised already ({method}); use the original"
        )
    return tensors


def _choose(source: Source, skip: list[str]) -> tuple[Report, set[str]]:
    """The report, and the names of the stored tensors to quantise."""
    stored_as = {name: stored for stored, name in source.parameter_names.items()}
    report, chosen = select(source.skeleton, skip), set()
    for layer in list(report.quantized):
        entry = source.entries.get(stored_as.get(f"{layer}.weight", ""))
        if not isinstance(entry, Stored) or not entry.name.endswith(".weight"):
            report.quantized.remove(layer)
            report.skipped[layer] = "it is not stored as a weight of its own"
        elif entry.dtype not in _FLOAT_TYPES:
            raise CheckpointError(entry.file, f"{entry} is not {', '.join(_FLOAT_TYPES)}")
        else:
            chosen.add(entry.name)
    if not chosen:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in report.skipped.items())
        raise CheckpointError(source.folder, f"it has no layer that can be quantised. {reasons}")
    return report, chosen


def _config(
    source: Source, report: Report, options: Options, copied: dict[str, str]
) -> dict[str, Any]:
    model = source.skeleton
    for name in report.quantized:
        n, k = model.get_submodule(name).weight.shape
        layer = Linear(
            k,
            n,
            device="meta",
            activations=options.activations,
            rule=options.rule,
            rotation=options.rotation,
        )
        model.set_submodule(name, layer)
    quantization = describe(model)
    quantization[EXTENSION]["copied"] = copied  # so that --overwrite can tell them from a user's
    return source.settings | {"quantization_config": quantization}


def _quantized(entry: Stored, options: Options) -> dict[str, Tensor]:
    values = entry.read()
    weight = quantize(values, options.rule, rotation=options.rotation)
    if (weight.scales == NAN_SCALE).any():
        raise CheckpointError(entry.file, f"{entry} holds NaN or infinity")
    return state.entries(f"{layer_of(entry.name)}.", weight)


def _write_shard(
    file: Path, entries: list[Stored], convert: Callable[[Stored], dict[str, Tensor]]
) -> dict[str, int]:
    """Returns the size of each tensor written."""
    tensors = {name: tensor for entry in entries for name, tensor in convert(entry).items()}
    try:
        save_file(tensors, file, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"cannot write {file.name}: {error}") from None
    return {name: tensor.nbytes for name, tensor in tensors.items()}


def _write_json(file: Path, document: object) -> None:
    file.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")


def _copy(original: Path, copy: Path) -> str:
    """Returns the copy's digest."""
    copy.parent.mkdir(parents=True, exist_ok=True)
    if original.suffix == ".json":  # transformers cannot read one with a byte-order mark
        copy.write_bytes(original.read_bytes().removeprefix(codecs.BOM_UTF8))
    else:
        shutil.copyfile(original, copy)
    return digest(copy)


def _other_files(source: Source) -> tuple[list[str], list[str]]:
    """Those to copy, and those that are left behind."""
    rewritten = {CONFIG, *(file.name for file in shards.find(source.folder))}
    names = [name for name in files_in(source.folder) if name not in rewritten]
    files = {name: source.folder / name for name in names}
    wanted = set(companions({name: f.stat().st_size for name, f in files.items() if f.is_file()}))
    left = [name for name in names if not (name in wanted or is_hidden(name) or is_index(name))]
    return sorted(wanted), left


def _shard_names(count: int) -> list[str]:
    if count == 1:
        return [shards.SINGLE_FILE]
    return [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]


def convert(
    source: Source, destination: Path, options: Options, advance: Callable[[Stored], None]
) -> tuple[Report, list[str]]:
    """Returns the report, and the source's files that were left behind.

    Calls `advance` with each source tensor when it is done.
    """
    destination = Path(os.path.realpath(user_path(destination)))
    check_place(source.folder, destination)
    by_file = defaultdict(list)
    for entry in _float_tensors(source):
        by_file[entry.file].append(entry)
    report, chosen = _choose(source, options.skip)
    names, (copies, left) = _shard_names(len(by_file)), _other_files(source)
    written = {CONFIG, *names, *copies, *([shards.INDEX] if len(names) > 1 else [])}

    def converted(entry: Stored) -> dict[str, Tensor]:
        tensors = _quantized(entry, options) if entry.name in chosen else {entry.name: entry.read()}
        advance(entry)
        return tensors

    check = partial(check_contents, destination, written, options.overwrite)
    with staged(destination, check) as folder:
        weight_map: dict[str, str] = {}
        total_size = 0
        for name, entries in zip(names, by_file.values(), strict=True):
            sizes = _write_shard(folder / name, entries, converted)
            weight_map |= dict.fromkeys(sizes, name)
            total_size += sum(sizes.values())
        if shards.INDEX in written:
            index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
            _write_json(folder / shards.INDEX, index)
        copied = {name: _copy(source.folder / name, folder / name) for name in copies}
        # Last, so that not even the staging folder passes for a model before it is one.
        _write_json(folder / CONFIG, _config(source, report, options, copied))
        for shard in folder.glob("*.safetensors"):  # the library makes them private
            shutil.copymode(folder / CONFIG, shard)
    return report, left
