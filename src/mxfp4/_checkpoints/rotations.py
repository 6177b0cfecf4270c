"""Finds which weights are rotated: by a matrix stored beside one, or by the config."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from mxfp4._checkpoints import compressed_tensors, quark
from mxfp4._checkpoints.compressed_tensors import Transforms
from mxfp4._checkpoints.files import Entry, Stored, StoredWeight, interpreting, layer_of
from mxfp4._checkpoints.schemes import unsupported
from mxfp4._core.rotation import HADAMARD
from mxfp4._layers.state import is_hadamard

# How other producers name a change of basis, as in AutoRound's rotation_config.
_FOREIGN_KEY = re.compile(r"rotat|hadamard|spinquant|quarot|transform(?!er)", re.IGNORECASE)


def declared(file: Path, config: Mapping[str, Any]) -> Transforms:
    """The rotations that a quantization_config asks for. Refuses every other transform."""
    with interpreting(file, "quantization_config"):
        for key, value in config.items():
            if value and key != "transform_config" and _FOREIGN_KEY.search(key):
                raise unsupported(file, f"weights that were transformed under {key!r}")
        quark.check_transforms(file, config)
        return compressed_tensors.online_transforms(file, config)


def take_matrices(entries: dict[str, Entry], transforms: Transforms) -> None:
    """Removes each rotation matrix, and marks its weight."""
    for weight in [entry for entry in entries.values() if isinstance(entry, StoredWeight)]:
        prefix = weight.name.removesuffix("weight")
        if foreign := entries.get(f"{prefix}input_rotation"):
            raise unsupported(foreign.file, f"Quark's transform {foreign.name!r}")
        for transform in {HADAMARD, *transforms}:
            if matrix := entries.pop(f"{prefix}{transform}_input.weight", None):
                if not isinstance(matrix, Stored) or not is_hadamard(matrix.read()):
                    raise unsupported(matrix.file, f"{matrix.name!r}: it is not Hadamard's matrix")
                entries[weight.name] = replace(weight, rotation=HADAMARD)


def marked(file: Path, weight: StoredWeight, count: int) -> StoredWeight:
    """The weight, given how many of the config's transforms act on its input."""
    if count > 1:
        raise unsupported(file, f"{weight.name!r}, whose input has several transforms")
    return replace(weight, rotation=HADAMARD) if count else weight


def _is_among(layer: str, targets: Iterable[str]) -> bool:
    """For a linear layer with no model around it. compressed-tensors may not be installed."""
    return any(
        re.match(target[3:], layer) if target.startswith("re:") else target in (layer, "Linear")
        for target in targets
    )


def mark_by_stored_names(
    file: Path, entries: dict[str, Entry], transforms: Transforms, is_whole: bool
) -> None:
    """`is_whole` says that the entries are a whole model's, and not one shard's."""
    weights = [entry for entry in entries.values() if isinstance(entry, StoredWeight)]
    with interpreting(file, "quantization_config"):
        if is_whole and not any(weight.rotation for weight in weights):
            _refuse_model_names(file, {layer_of(name) for name in entries}, transforms)
        for weight in weights:
            is_among = partial(_is_among, layer_of(weight.name))
            count = compressed_tensors.rotations(transforms, is_among)
            entries[weight.name] = marked(file, weight, count)


def _refuse_model_names(file: Path, layers: set[str], transforms: Transforms) -> None:
    """A config may name layers as transformers does once it has renamed them."""
    for name, uses in transforms.items():
        for targets, _ in uses:
            names_a_layer = not all(target.isidentifier() for target in targets)
            if names_a_layer and not any(_is_among(layer, targets) for layer in layers):
                raise unsupported(
                    file,
                    f"the transform {name!r} without its model: no stored layer is among its "
                    f"targets, such as {targets[0]!r}; use mxfp4.from_pretrained",
                )
