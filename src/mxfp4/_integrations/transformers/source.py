"""A Hugging Face model on disk: its config, its tensors, and the empty model that they fit."""

import os
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping

from mxfp4._checkpoints import checkpoint, shards
from mxfp4._checkpoints.files import CONFIG, CheckpointError, layer_of, read_json
from mxfp4._integrations.transformers.config import empty_model
from mxfp4._integrations.transformers.supplies import Supplies


class Source:
    """`model` and `files` are for when transformers has built the one and chosen the others."""

    def __init__(self, folder: Path, model: Any = None, files: Sequence[Path] = ()) -> None:
        self.folder, self.config_file = folder, folder / CONFIG
        if not os.path.lexists(self.config_file):
            raise CheckpointError(self.config_file, "it is missing, so the model is unknown")
        self.settings = read_json(self.config_file)
        self.quantization = checkpoint.quantization_config(self.config_file, self.settings)
        found: dict[Path, list[str]] = {file: [] for file in files} or shards.find(folder)
        self.entries = checkpoint.list_tensors(found, is_mixed=bool(self.quantization))
        if model is not None:
            self.skeleton = model
        # Another class, such as a classifier on a language model, may need more or fewer tensors.
        stated = self.settings.get("architectures")
        self.fits_exactly = not (files and stated and type(model).__name__ not in stated)

    @cached_property
    def skeleton(self) -> Any:
        """The model on the meta device."""
        return empty_model(self.config_file, self.settings, len(self.entries))

    @cached_property
    def steps(self) -> list[Any]:
        """How transformers renames, merges and splits this model's tensors."""
        return get_model_conversion_mapping(self.skeleton)

    @cached_property
    def supplies(self) -> Supplies:
        """Checks that the tensors fit the model."""
        supplies = Supplies(self.skeleton, self.steps, self.entries)
        if self.fits_exactly:
            self._check_complete(self.skeleton.state_dict(), set(supplies))
        return supplies

    def names_of(self, module: str) -> tuple[str, ...]:
        """The name that the model's module has in the files, and then its own if that differs."""
        supply = self.supplies.get(f"{module}.weight")
        stored = layer_of(supply.entries[0].name) if supply else module
        return (module,) if stored == module else (stored, module)

    def _check_complete(self, needed: Iterable[str], supplied: set[str]) -> None:
        """transformers would fill a missing tensor with random numbers."""
        model = self.skeleton
        for pair in model.all_tied_weights_keys.items():
            if supplied.intersection(pair):
                supplied.update(pair)
        optional = model._keys_to_ignore_on_load_missing or ()
        for name in needed:
            if name not in supplied and not any(re.search(pattern, name) for pattern in optional):
                raise CheckpointError(self.folder, f"the model needs {name!r}, which is missing")
