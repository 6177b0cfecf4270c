"""Writes a model as a compressed-tensors checkpoint, holding one shard at a time."""

import codecs
import json
import os
import shutil
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from mxfp4._checkpoints import shards
from mxfp4._checkpoints.compressed_tensors import EXTENSION
from mxfp4._checkpoints.files import CONFIG, CheckpointError, Stored, user_path
from mxfp4._checkpoints.staging import staged
from mxfp4._integrations.transformers.companions import companions, files_in, is_hidden, is_index
from mxfp4._integrations.transformers.destination import check_contents, check_place, digest
from mxfp4._integrations.transformers.rewriting import Options as Options
from mxfp4._integrations.transformers.rewriting import Rewriter, choose
from mxfp4._integrations.transformers.source import Source
from mxfp4._layers.selection import Report


def _float_tensors(source: Source) -> list[Stored]:
    tensors = [entry for entry in source.entries.values() if isinstance(entry, Stored)]
    if source.quantization or len(tensors) < len(source.entries):
        method = source.quantization.get("quant_method", "MXFP4")
        raise CheckpointError(
            source.folder, f"it is quantised already ({method}); use the original"
        )
    return tensors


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
    report = choose(source, options.skip)
    rewriter = Rewriter(source, report, options)
    names, (copies, left) = _shard_names(len(by_file)), _other_files(source)
    written = {CONFIG, *names, *copies, *([shards.INDEX] if len(names) > 1 else [])}

    def converted(entry: Stored) -> dict[str, Tensor]:
        tensors = rewriter.tensors_for(entry)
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
        quantization = rewriter.config()
        quantization[EXTENSION]["copied"] = (
            copied  # so that --overwrite can tell them from a user's
        )
        # Last, so that not even the staging folder passes for a model before it is one.
        _write_json(folder / CONFIG, source.settings | {"quantization_config": quantization})
        for shard in folder.glob("*.safetensors"):  # the library makes them private
            shutil.copymode(folder / CONFIG, shard)
    sizes = {name: entry.nbytes for name, entry in source.entries.items()}
    share = sum(sizes[name] for name in rewriter.weights) / sum(sizes.values())
    return replace(report, share=share), left
