"""Calibrates a model on a text, and writes it as a compressed-tensors checkpoint."""

import os
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from mxfp4._calibration.grid import Mode
from mxfp4._calibration.model import calibrate
from mxfp4._checkpoints import shards
from mxfp4._checkpoints.compressed_tensors import EXTENSION
from mxfp4._checkpoints.files import CONFIG, read_json, user_path
from mxfp4._checkpoints.staging import staged
from mxfp4._integrations.quantized_models import finish
from mxfp4._integrations.transformers import conversion, texts
from mxfp4._integrations.transformers.destination import check_contents, check_place
from mxfp4._integrations.transformers.floats import load_float_model
from mxfp4._integrations.transformers.rewriting import Options, choose
from mxfp4._integrations.transformers.source import Source
from mxfp4._layers.replacement import float_weights
from mxfp4._layers.selection import Report

# A layer's statistics need tokens in proportion to its input features.
_TOKENS_PER_FEATURE = 12
_FEWEST_TOKENS, _MOST_TOKENS = 1 << 14, 1 << 17
_SHARD_BYTES = 5_000_000_000


def _usual_tokens(model: Any, layers: list[str]) -> int:
    widest = max(w.shape[-1] for name in layers for w in float_weights(model.get_submodule(name)))
    return min(max(_TOKENS_PER_FEATURE * widest, _FEWEST_TOKENS), _MOST_TOKENS)


def _save(model: Any, folder: Path) -> dict[str, Any]:
    """Writes only the weights, and returns their `quantization_config`."""
    try:
        model.save_pretrained(folder, max_shard_size=_SHARD_BYTES)
    except SafetensorError as error:
        raise OSError(f"cannot write the weights: {error}") from None
    quantization: dict[str, Any] = read_json(folder / CONFIG)["quantization_config"]
    for file in list(folder.iterdir()):
        if file.suffix != ".safetensors" and file.name != shards.INDEX:
            file.unlink()
    return quantization


def convert_calibrated(
    source: Source, destination: Path, options: Options, text: texts.Text, tokens: int | None
) -> tuple[Report, list[str]]:
    """Returns the report, and the source's files and tensors that were left behind."""
    destination = Path(os.path.realpath(user_path(destination)))
    check_place(source.folder, destination)
    conversion._float_tensors(source)
    report, (copies, left) = choose(source, options.skip), conversion._other_files(source)
    tokens = tokens or _usual_tokens(source.skeleton, report.quantized)
    length = min(texts.WINDOW, texts.longest_window(source.skeleton), tokens)
    windows = text.windows(
        texts.open_tokenizer(source.folder), tokens // length, length, spread=True
    )
    texts.check_vocabulary(source.skeleton, windows)
    mode = Mode(options.activations, options.rule, options.rotation)

    written = {CONFIG, shards.SINGLE_FILE, *copies}
    check = partial(check_contents, destination, written, options.overwrite)
    with staged(destination, check) as folder:
        model = load_float_model(source)
        outcome = calibrate(model, report.quantized, [windows], mode)
        outcome.install(model)
        finish(model)
        quantization = _save(model, folder)
        quantization[EXTENSION]["copied"] = {
            name: conversion._copy(source.folder / name, folder / name) for name in copies
        }
        settings = source.settings | {"quantization_config": quantization}
        conversion._write_json(folder / CONFIG, settings)
        for shard in folder.glob("*.safetensors"):
            shutil.copymode(folder / CONFIG, shard)
    return outcome.report(report), left + [entry.name for entry in source.supplies.strays]
