"""Writes a model as a compressed-tensors checkpoint, holding one shard at a time."""

import json
import os
import shutil
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from mxfp4._checkpoints import shards
from mxfp4._checkpoints.compressed_tensors import describe
from mxfp4._checkpoints.files import CONFIG, CheckpointError, Stored, layer_of
from mxfp4._checkpoints.staging import staged
from mxfp4._core.format import NAN_SCALE, Activations, Rule
from mxfp4._core.rotation import Rotation
from mxfp4._integrations.transformers.hub import is_companion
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


def _first_stranger(folder: Path) -> Path | None:
    """Something in the folder that no conversion would have put there."""
    is_model = (folder / CONFIG).is_file() and any(folder.glob("*.safetensors"))
    for path in sorted(folder.iterdir()):
        fits = path.suffix == ".safetensors" or is_companion(path.name)
        if not (is_model and fits and path.is_file()):
            return path
    return None


def _check_destination(source: Source, destination: Path, overwrite: bool) -> None:
    folder = source.folder.resolve()
    # A source's files may be links, as they are in the Hugging Face cache.
    originals = [folder, *(file.resolve() for file in folder.iterdir())]
    if destination.is_relative_to(folder) or any(p.is_relative_to(destination) for p in originals):
        raise OSError(f"{destination} overlaps the source, {folder}; name a folder apart from it")
    if not destination.exists():
        return
    if not destination.is_dir():
        raise NotADirectoryError(f"{destination} is a file; name a folder")
    if os.path.ismount(destination) or Path.cwd().is_relative_to(destination):
        raise OSError(f"{destination} is in use and cannot be replaced; name a new folder in it")
    if overwrite and (stranger := _first_stranger(destination)):
        raise FileExistsError(
            f"{destination} holds something other than a model's files, {stranger.name}, so "
            "--overwrite will not delete it; remove it yourself, or name another folder"
        )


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
        raise CheckpointError(source.folder, f"it has no layer that can be quantised. {report}")
    return report, chosen


def _config(source: Source, report: Report, options: Options) -> dict[str, Any]:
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
    return source.settings | {"quantization_config": describe(model)}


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


def _copy_companions(source: Path, folder: Path) -> None:
    for file in source.iterdir():
        rewritten = file.name == CONFIG or ".index." in file.name
        if rewritten or not is_companion(file.name) or not file.is_file():
            continue
        contents = file.read_bytes()
        if file.suffix == ".json":  # transformers reads only UTF-8 without a byte-order mark
            encoding = json.detect_encoding(contents)
            if encoding != "utf-8":
                contents = contents.decode(encoding, "replace").encode()
        (folder / file.name).write_bytes(contents)


def convert(
    source: Source, destination: Path, options: Options, advance: Callable[[Stored], None]
) -> Report:
    """Calls `advance` with each source tensor when it is done."""
    destination = destination.expanduser().resolve()
    _check_destination(source, destination, options.overwrite)
    by_file = defaultdict(list)
    for entry in _float_tensors(source):
        by_file[entry.file].append(entry)
    report, chosen = _choose(source, options.skip)

    def converted(entry: Stored) -> dict[str, Tensor]:
        tensors = _quantized(entry, options) if entry.name in chosen else {entry.name: entry.read()}
        advance(entry)
        return tensors

    with staged(destination, options.overwrite) as folder:
        weight_map: dict[str, str] = {}
        count, total_size = len(by_file), 0
        for number, entries in enumerate(by_file.values(), 1):
            name = f"model-{number:05}-of-{count:05}.safetensors"
            name = name if count > 1 else shards.SINGLE_FILE
            sizes = _write_shard(folder / name, entries, converted)
            weight_map |= dict.fromkeys(sizes, name)
            total_size += sum(sizes.values())
        if count > 1:
            index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
            _write_json(folder / shards.INDEX, index)
        _copy_companions(source.folder, folder)
        # Last, so that not even the staging folder passes for a model before it is one.
        _write_json(folder / CONFIG, _config(source, report, options))
        for shard in folder.glob("*.safetensors"):  # the library makes them private
            shutil.copymode(folder / CONFIG, shard)
    return report
