"""The public ways to open a checkpoint. They import their libraries on first use."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mxfp4._core.format import FLOAT_DTYPES
from mxfp4._core.tensor import MXFP4Tensor


def load(path: str | os.PathLike[str]) -> Mapping[str, Tensor | MXFP4Tensor]:
    """Opens a safetensors file, a folder of them or a GGUF file, as tensors by name.

    Each MXFP4 weight is one MXFP4Tensor. Headers are checked now, and a tensor is read from disk
    each time that it is looked up.
    """
    from mxfp4._checkpoints.checkpoint import Checkpoint, scan
    from mxfp4._checkpoints.files import user_path

    path = user_path(path)
    return Checkpoint(path, scan(path))


def from_pretrained(
    path_or_hub_id: str | os.PathLike[str],
    *,
    device: torch.device | str | int = "cpu",
    dtype: torch.dtype | None = None,
    revision: str | None = None,
) -> Any:
    """Returns a transformers model from a dense Quark or compressed-tensors checkpoint.

    Each layer runs under the checkpoint's own activation mode, rule and rotation.

    Args:
        path_or_hub_id: a folder, or the name of a model on the Hugging Face Hub.
        device: where to put the model.
        dtype: the type of the activations and of unquantised weights. By default the config's.
        revision: a branch, tag or commit on the Hub.
    """
    from mxfp4._integrations.transformers.hub import locate
    from mxfp4._integrations.transformers.pretrained import load_model
    from mxfp4._integrations.transformers.source import Source

    if dtype is not None and dtype not in FLOAT_DTYPES:
        raise TypeError(f"dtype must be torch.bfloat16, float16 or float32, not {dtype!r}")
    device = torch.device(device)
    return load_model(Source(locate(path_or_hub_id, revision)), device, dtype)
