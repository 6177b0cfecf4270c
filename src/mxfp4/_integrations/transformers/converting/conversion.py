"""Writes a model as a compressed-tensors checkpoint, one shard at a time.

Whatever is not quantised is copied from the source's files, with or without calibration.
"""

import filecmp
import json
import os
import shutil
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from mxfp4._calibration.grid import Mode
from mxfp4._calibration.model import calibrate
from mxfp4._calibration.result import Outcome
from mxfp4._checkpoints import shards
from mxfp4._checkpoints.compressed_tensors import EXTENSION
from mxfp4._checkpoints.files import CONFIG, Stored, user_path
from mxfp4._checkpoints.staging import staged
from mxfp4._core.progress import showing_progress
from mxfp4._integrations.transformers import texts
from mxfp4._integrations.transformers.converting.destination import (
    check_contents,
    check_place,
    digest,
)
from mxfp4._integrations.transformers.converting.rewriting import Rewriter, choose
from mxfp4._integrations.transformers.source import Source, companions
from mxfp4._integrations.transformers.source.floats import float_tensors, load_float_model
from mxfp4._integrations.transformers.source.model import ADAPTER_CONFIG
from mxfp4._layers.replacement import float_weights
from mxfp4._layers.selection import Report

# A layer's statistics need tokens in proportion to its input features.
_TOKENS_PER_FEATURE = 12
_FEWEST_TOKENS, _MOST_TOKENS = 1 << 14, 1 << 17


@dataclass(frozen=True)
class Options:
    mode: Mode
    skip: list[str]
    overwrite: bool
    text: texts.Text | None  # to calibrate on
    tokens: int | None  # how much of it, at most


def _calibrate(source: Source, layers: list[str], text: texts.Text, options: Options) -> Outcome:
    model = source.skeleton
    widest = max(w.shape[-1] for name in layers for w in float_weights(model.get_submodule(name)))
    tokens = options.tokens or min(max(_TOKENS_PER_FEATURE * widest, _FEWEST_TOKENS), _MOST_TOKENS)
    length = min(texts.WINDOW, texts.longest_window(model), tokens)
    tokenizer = texts.open_tokenizer(source.folder)
    windows = text.windows(tokenizer, tokens // length, length, spread=True)
    texts.check_vocabulary(model, windows)
    return calibrate(load_float_model(source), layers, [windows], options.mode)


def _write_shards(folder: Path, by_shard: Mapping[str, list[Stored]], rewriter: Rewriter) -> None:
    """`by_shard` has the source's tensors, by the file that each is to go into."""
    weight_map: dict[str, str] = {}
    total, done, written = sum(e.nbytes for entries in by_shard.values() for e in entries), 0, 0
    with showing_progress("Converting") as show:
        for name, entries in by_shard.items():
            tensors: dict[str, Tensor] = {}
            for entry in entries:
                tensors |= rewriter.tensors_for(entry)
                done += entry.nbytes
                show(done / total, entry.file.name)
            try:
                save_file(tensors, folder / name, metadata={"format": "pt"})
            except SafetensorError as error:
                raise OSError(f"cannot write {name}: {error}") from None
            weight_map |= dict.fromkeys(tensors, name)
            written += sum(tensor.nbytes for tensor in tensors.values())
    if len(by_shard) > 1:
        index = {"metadata": {"total_size": written}, "weight_map": weight_map}
        _write_json(folder / shards.INDEX, index)


def _write_json(file: Path, document: object) -> None:
    file.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")


def _copy(original: Path, copy: Path) -> str:
    """Returns the copy's digest."""
    copy.parent.mkdir(parents=True, exist_ok=True)
    if (contents := companions.as_plain_utf8(original)) is None:
        shutil.copyfile(original, copy)
    else:
        copy.write_bytes(contents)
    return digest(copy)


def _other_files(source: Source, text: texts.Text | None) -> tuple[list[str], list[str]]:
    """Those to copy, and those that are left behind."""
    rewritten = {CONFIG, *(file.name for file in shards.find(source.folder))}
    names = [name for name in companions.files_in(source.folder) if name not in rewritten]
    files = {name: source.folder / name for name in names}
    sizes = {name: file.stat().st_size for name, file in files.items() if file.is_file()}
    # A merged model may still have its adapter's config, and transformers would look for the rest.
    wanted = set(companions.companions(sizes)) - {ADAPTER_CONFIG}
    if text:  # it may be private, under whatever name the source has it
        wanted -= {name for name in wanted if filecmp.cmp(files[name], text.file.path, False)}
    listed = (n for n in names if not (companions.is_hidden(n) or companions.is_index(n)))
    return sorted(wanted), [name for name in listed if name not in wanted]


def _by_shard(tensors: list[Stored]) -> dict[str, list[Stored]]:
    """The result has one shard for each of the source's."""
    by_file = defaultdict(list)
    for entry in tensors:
        by_file[entry.file].append(entry)
    if (count := len(by_file)) == 1:
        return {shards.SINGLE_FILE: tensors}
    numbered = enumerate(by_file.values(), 1)
    return {f"model-{number:05}-of-{count:05}.safetensors": each for number, each in numbered}


def _without_quantization(settings: dict[str, Any]) -> dict[str, Any]:
    """A float model that was merged from a quantised one can still have that one's entry."""
    return {
        key: _without_quantization(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key != "quantization_config"
    }


def convert(source: Source, destination: Path, options: Options) -> tuple[Report, list[str]]:
    """Returns the report, and the source's files that were left behind."""
    destination = Path(os.path.realpath(user_path(destination)))
    check_place(source.folder, destination)
    by_shard = _by_shard(float_tensors(source))
    report, (copies, left) = choose(source, options.skip), _other_files(source, options.text)
    written = {CONFIG, *by_shard, *copies, *([shards.INDEX] if len(by_shard) > 1 else [])}

    check = partial(check_contents, destination, written, options.overwrite)
    with staged(destination, check) as folder:
        outcome = Outcome(options.mode)
        if options.text:
            outcome = _calibrate(source, report.quantized, options.text, options)
            report = outcome.report(report)
        rewriter = Rewriter(source, report.quantized, outcome)
        _write_shards(folder, by_shard, rewriter)
        quantization = rewriter.config()
        # With these digests, --overwrite can tell the copies from a user's files.
        copied = {name: _copy(source.folder / name, folder / name) for name in copies}
        quantization[EXTENSION]["copied"] = copied
        # Last, so that not even the staging folder passes for a model before it is one.
        settings = _without_quantization(source.settings) | {"quantization_config": quantization}
        _write_json(folder / CONFIG, settings)
        for shard in folder.glob("*.safetensors"):  # the library makes them private
            shutil.copymode(folder / CONFIG, shard)
    sizes = {name: entry.nbytes for name, entry in source.entries.items()}
    share = sum(sizes[name] for name in rewriter.quantized) / sum(sizes.values())
    return replace(report, share=share), left
