"""Builds a transformers model from a checkpoint that is not quantised."""

from typing import Any

import torch

from mxfp4._integrations.transformers.config import read_config
from mxfp4._integrations.transformers.source import Source


def load_float_model(source: Source, dtype: torch.dtype | None = None) -> Any:
    """On the CPU. transformers is not handed the folder, so it reads no pickle and runs no code."""
    needed: list[Any] = [entry for supply in source.supplies.values() for entry in supply.entries]
    model = type(source.skeleton).from_pretrained(
        None,
        config=read_config(source.config_file, source.settings),
        state_dict={entry.name: entry.read() for entry in needed},
        dtype=dtype or "auto",
        use_kernels=False,
    )
    model.name_or_path = model.config.name_or_path = str(source.folder)
    return model
