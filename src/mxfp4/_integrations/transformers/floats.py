"""Builds a transformers model from a checkpoint that is not quantised."""

from typing import Any

import torch

from mxfp4._checkpoints.files import CheckpointError, Stored
from mxfp4._integrations.transformers.config import read_config
from mxfp4._integrations.transformers.source import Source

_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")


def load_float_model(source: Source, dtype: torch.dtype | None = None) -> Any:
    """On the CPU. transformers is not handed the folder, so it reads no pickle and runs no code."""
    needed: list[Stored] = []
    for name, supply in source.supplies.items():
        is_float = source.supplies.state[name].is_floating_point()
        for entry in supply.entries:
            # transformers would cast codes to floats without a word.
            if not isinstance(entry, Stored) or (is_float and entry.dtype not in _FLOAT_TYPES):
                raise CheckpointError(entry.file, f"{entry.name!r} is not stored as plain floats")
            needed.append(entry)
    model = type(source.skeleton).from_pretrained(
        None,
        config=read_config(source.config_file, source.settings),
        state_dict={entry.name: entry.read() for entry in needed},
        dtype=dtype or "auto",
        use_kernels=False,
    )
    model.name_or_path = model.config.name_or_path = str(source.folder)
    return model
