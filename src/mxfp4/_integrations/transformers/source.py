"""A Hugging Face model on disk: its config, its tensors, and the empty model that they fit.

transformers is handed objects and never paths, so it reads no pickle and runs no remote code.
"""

import copy
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from mxfp4._checkpoints import checkpoint
from mxfp4._checkpoints.files import CONFIG, CheckpointError, read_json


class Source:
    def __init__(self, folder: Path) -> None:
        self.folder, self.config_file = folder, folder / CONFIG
        if not self.config_file.is_file():
            raise CheckpointError(self.config_file, "it is missing, so the model is unknown")
        self.settings = read_json(self.config_file)
        self.quantization = checkpoint.quantization_config(self.config_file, self.settings)
        self.entries = checkpoint.scan(folder)

    def new_config(self) -> Any:
        """The config of the model as it was before any quantisation."""
        kind = self.settings.get("model_type")
        if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
            raise CheckpointError(
                self.config_file,
                f"transformers {transformers.__version__} does not know the model_type {kind!r}, "
                "and a checkpoint's own code is never run",
            )
        try:
            return transformers.CONFIG_MAPPING[kind].from_dict(_plain(self.settings))
        except Exception as error:  # each model validates in its own way
            raise CheckpointError(self.config_file, f"transformers rejects it: {error}") from error

    @cached_property
    def skeleton(self) -> Any:
        """The model on the meta device."""
        config = self.new_config()
        try:
            named = (getattr(transformers, name, None) for name in config.architectures or ())
            fitting = (
                kind
                for kind in named
                if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
            )
            kind: Any = next(fitting, None)
            kind = kind or transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
            with torch.device("meta"):
                return kind(config)
        except Exception as error:
            raise CheckpointError(
                self.config_file, f"transformers cannot build its model: {error!r}"
            ) from error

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


def _plain(settings: dict[str, Any]) -> dict[str, Any]:
    """Without quantisation, and without the settings that make transformers fetch code."""
    dropped = ("quantization_config", "auto_map", "transformers_weights")
    return {
        key: _plain(value) if isinstance(value, dict) else copy.deepcopy(value)
        for key, value in settings.items()
        if key not in dropped and "_implementation" not in key
    }
