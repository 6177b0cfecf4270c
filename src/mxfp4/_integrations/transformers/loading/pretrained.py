"""Builds a transformers model from an MXFP4 checkpoint."""

import os
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from mxfp4._checkpoints.files import Entry, Stored, interpreting, read_json
from mxfp4._checkpoints.shards import PICKLE_SUFFIXES, pickle_refusal
from mxfp4._core.format import Activations
from mxfp4._integrations.transformers.loading.loader import CheckpointConfig
from mxfp4._integrations.transformers.loading.manifest import check_settings
from mxfp4._integrations.transformers.loading.quantizer import refuse_sharding
from mxfp4._integrations.transformers.source import Source
from mxfp4._integrations.transformers.source.config import read_config

_GENERATION_CONFIG = "generation_config.json"


@dataclass(frozen=True)
class _Unread:
    """transformers reads a tensor as `tensor[...]`, and only if its model has a place for it."""

    entry: Entry

    def __getitem__(self, index: Any) -> Tensor:
        assert isinstance(self.entry, Stored)
        return self.entry.read()[index]


def _generation_config(source: Source) -> Any:
    file = source.folder / _GENERATION_CONFIG
    if not os.path.lexists(file):
        return None
    with interpreting(file, "the generation config"):
        return transformers.GenerationConfig.from_dict(read_json(file))


def load_model(
    source: Source,
    device: torch.device,
    dtype: torch.dtype | None,
    activations: Activations | None = None,
    **arguments: Any,
) -> Any:
    """transformers is not handed the folder, so it reads no pickle and runs no remote code."""
    for name in "tp_plan", "tp_size", "distributed_config":  # before any process group is started
        refuse_sharding(arguments.get(name))
    check_settings(source)
    if source.adapter and source.adapter.suffix in PICKLE_SUFFIXES:
        raise pickle_refusal(source.adapter)
    config = read_config(source.config_file, source.settings)
    for key in [key for key in arguments if hasattr(config, key)]:  # as it does with a folder
        setattr(config, key, arguments.pop(key))
    is_mapped = arguments.get("device_map") is not None
    ours = CheckpointConfig(str(source.folder), activations, None if is_mapped else str(device))
    defaults = {
        "generation_config": _generation_config(source),
        "use_kernels": False,  # they are code from the Hub
    }
    result = type(source.skeleton).from_pretrained(
        None,
        config=config,
        state_dict={name: _Unread(entry) for name, entry in source.entries.items()},
        quantization_config=ours,
        dtype=dtype or config.dtype or torch.bfloat16,
        **defaults | arguments,
    )
    model = result[0] if arguments.get("output_loading_info") else result
    model.name_or_path = model.config.name_or_path = str(source.folder)
    if not is_mapped:
        model.to(device)
    if source.adapter:
        model.load_adapter(str(source.folder))
    return result
