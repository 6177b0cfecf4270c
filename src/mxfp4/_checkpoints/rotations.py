"""Finds which weights are rotated: by a matrix stored beside one, or by the config."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mxfp4._checkpoints import compressed_tensors, quark
from mxfp4._checkpoints.files import Entry, Stored, StoredWeight, interpreting, layer_of
from mxfp4._checkpoints.schemes import unsupported
from mxfp4._checkpoints.targets import Rename, Site, Targets
from mxfp4._core.rotation import HADAMARD, Rotation
from mxfp4._layers.state import is_hadamard

# How other producers name a change of basis, as in AutoRound's rotation_config.
_FOREIGN_KEY = re.compile(r"rotat|hadamard|spinquant|quarot|transform(?!er)", re.IGNORECASE)
_BELOW_EXPERTS = re.compile(r"(?<=\.experts)\..*")


def _stored_sites(entries: Mapping[str, Entry]) -> list[tuple[Site, list[Entry]]]:
    """The layers, as far as they can be told with no model around them."""
    layers = defaultdict(list)
    for entry in entries.values():
        layers[_BELOW_EXPERTS.sub("", layer_of(entry.name))].append(entry)
    return [
        (Site(name, [layer_of(entry.name) for entry in each], name.endswith(".experts")), each)
        for name, each in layers.items()
    ]


class Rotations:
    """Those that a `quantization_config` of any method asks for. Refuses every other transform."""

    def __init__(self, file: Path, config: Mapping[str, Any]) -> None:
        self._file = file
        with interpreting(file, "quantization_config"):
            for key, value in config.items():
                if value and key != "transform_config" and _FOREIGN_KEY.search(key):
                    raise unsupported(file, f"weights that were transformed under {key!r}")
            quark.check_transforms(file, config)
            self._declared = compressed_tensors.online_transforms(file, config)
            self._uses = [
                (name, Targets.of(use.targets), Targets.of(use.ignore))
                for name, uses in self._declared.items()
                for use in uses
            ]
        self.names = tuple(dict.fromkeys((HADAMARD, *self._declared)))  # of stored matrices
        self._unused = set(self._declared)

    def __bool__(self) -> bool:
        return bool(self._uses)

    def rename(self, rename: Rename) -> None:
        for _, targets, ignored in self._uses:
            targets.rename(rename)
            ignored.rename(rename)

    def of(self, site: Site) -> list[Rotation | None]:
        """For each part."""
        found: list[Rotation | None] = [None] * len(site.parts)
        for name, targets, ignored in self._uses:
            pairs = zip(targets.cover(site), ignored.cover(site), strict=True)
            for part, (is_target, is_ignored) in enumerate(pairs):
                if is_target and not is_ignored:
                    if found[part]:
                        problem = f"{site.parts[part]!r}, whose input has several transforms"
                        raise unsupported(self._file, problem)
                    found[part] = HADAMARD
                    self._unused.discard(name)
        return found

    def refuse(self, site: Site) -> None:
        """For a layer that is not MXFP4."""
        if any(self.of(site)):
            raise unsupported(self._file, f"a transform on {site.name!r}, which is not MXFP4")

    def check_all_found(self) -> None:
        # Its targets may be patterns for names that vLLM has changed.
        for name in sorted(self._unused):
            raise unsupported(self._file, f"the transform {name!r}: it names none of vLLM's layers")

    def take_matrices(self, entries: dict[str, Entry]) -> None:
        """Removes each rotation matrix, and marks its weight."""
        for weight in [entry for entry in entries.values() if isinstance(entry, StoredWeight)]:
            prefix = weight.name.removesuffix("weight")
            if foreign := entries.get(f"{prefix}input_rotation"):
                raise unsupported(foreign.file, f"Quark's transform {foreign.name!r}")
            for transform in self.names:
                if matrix := entries.pop(f"{prefix}{transform}_input.weight", None):
                    if not isinstance(matrix, Stored) or not is_hadamard(matrix.read()):
                        problem = f"{matrix.name!r}: it is not Hadamard's matrix"
                        raise unsupported(matrix.file, problem)
                    entries[weight.name] = replace(weight, rotation=HADAMARD)

    def mark_by_stored_names(self, entries: dict[str, Entry], is_whole: bool) -> None:
        """`is_whole` says that the entries are a whole model's, and not one shard's."""
        weights = {name: e for name, e in entries.items() if isinstance(e, StoredWeight)}
        if is_whole and not any(weight.rotation for weight in weights.values()):
            self._refuse_model_names([site for site, _ in _stored_sites(entries)])
        for site, parts in _stored_sites(weights):
            for part, rotation in zip(parts, self.of(site), strict=True):
                if rotation:
                    entries[part.name] = replace(weights[part.name], rotation=rotation)

    def _refuse_model_names(self, sites: list[Site]) -> None:
        """A config may name layers as transformers does once it has renamed them."""
        for name, uses in self._declared.items():
            for names, _ in uses:
                targets, names_a_layer = Targets.of(names), not all(map(str.isidentifier, names))
                if names_a_layer and not any(any(targets.cover(site)) for site in sites):
                    raise unsupported(
                        self._file,
                        f"the transform {name!r} without its model: no stored layer is among its "
                        f"targets, such as {names[0]!r}; use mxfp4.from_pretrained",
                    )
