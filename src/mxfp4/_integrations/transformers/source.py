"""A Hugging Face model on disk: its config, its tensors, and the empty model that they fit.

transformers is never handed the folder, so it reads no pickle and runs no remote code.
"""

import os
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from mxfp4._checkpoints import checkpoint, shards
from mxfp4._checkpoints.files import CONFIG, CheckpointError, layer_of, read_json
from mxfp4._integrations.transformers.config import empty_model


class Source:
    def __init__(self, folder: Path) -> None:
        self.folder, self.config_file = folder, folder / CONFIG
        if not os.path.lexists(self.config_file):
            raise CheckpointError(self.config_file, "it is missing, so the model is unknown")
        self.settings = read_json(self.config_file)
        self.quantization = checkpoint.quantization_config(self.config_file, self.settings)
        self.entries = checkpoint.list_tensors(shards.find(folder))

    @cached_property
    def skeleton(self) -> Any:
        """The model on the meta device."""
        return empty_model(self.config_file, self.settings, len(self.entries))

    @cached_property
    def parameter_names(self) -> dict[str, str]:
        """The model's name for each tensor that it takes as stored. Checks that they all fit."""
        model, names, supplied = self.skeleton, {}, set()
        state = model.state_dict()
        steps = get_model_conversion_mapping(model)
        renamings = [step for step in steps if isinstance(step, WeightRenaming)]
        converters = [step for step in steps if isinstance(step, WeightConverter)]
        targets = {source: c.target_patterns for c in converters for source in c.source_patterns}
        for stored, entry in self.entries.items():
            name, pattern = rename_source_key(
                stored, renamings, converters, model.base_model_prefix, state
            )
            if name not in state and stored in state:
                name, pattern = stored, None
            if pattern is not None:  # it is merged with others, or split, as it loads
                supplied |= {name.replace(targets[pattern][0], each) for each in targets[pattern]}
            elif name in state:
                if entry.shape != (shape := tuple(state[name].shape)):
                    raise CheckpointError(
                        entry.file,
                        f"{stored!r} has shape {list(entry.shape)}, but {CONFIG} makes it "
                        f"{list(shape)}",
                    )
                names[stored] = name
        self._check_complete(state, supplied | set(names.values()))
        return names

    @cached_property
    def _stored_layers(self) -> dict[str, str]:
        return {layer_of(name): layer_of(stored) for stored, name in self.parameter_names.items()}

    def names_of(self, module: str) -> tuple[str, ...]:
        """The name that the model's module has in the files, and then its own if that differs."""
        stored = self._stored_layers.get(module, module)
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
