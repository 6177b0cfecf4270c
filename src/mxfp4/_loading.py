"""The public ways to open a checkpoint. They import their libraries on first use."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mxfp4._core.format import FLOAT_DTYPES, Activations
from mxfp4._core.tensor import MXFP4Tensor
from mxfp4._ops.checks import check_activations

# With these, transformers would have to find the config or the weights itself.
_CHOOSES_FILES = ("config", "subfolder", "variant")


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
    activations: Activations | None = None,
    **transformers_arguments: Any,
) -> Any:
    """Returns a transformers model from a Quark, compressed-tensors or gpt-oss checkpoint.

    Each layer runs under the checkpoint's own activation mode, rule and rotation.

    Args:
        path_or_hub_id: a folder, or the name of a model on the Hugging Face Hub.
        device: where to put the model.
        dtype: the type of the activations and of unquantised weights. By default the config's.
        revision: a branch, tag or commit on the Hub.
        activations: a mode for every MXFP4 layer, in place of the checkpoint's.
        transformers_arguments: for transformers' `from_pretrained`, such as `device_map`.
    """
    from mxfp4._integrations.transformers.loading.pretrained import load_model
    from mxfp4._integrations.transformers.source import Source
    from mxfp4._integrations.transformers.source.hub import DOWNLOAD_OPTIONS, locate

    arguments, device = transformers_arguments, torch.device(device)
    chosen = arguments.pop("torch_dtype", None) if dtype is None else dtype
    if isinstance(chosen, str):  # as transformers takes it
        chosen = None if chosen == "auto" else getattr(torch, chosen, chosen)
    if chosen is not None and chosen not in FLOAT_DTYPES:
        raise TypeError(f"dtype must be torch.bfloat16, float16 or float32, not {chosen!r}")
    if activations is not None:
        check_activations(activations)
    if arguments.get("device_map") is not None and device.type != "cpu":
        raise ValueError("pass either device or device_map, not both")
    if name := next((name for name in _CHOOSES_FILES if arguments.pop(name, None)), None):
        raise TypeError(
            f"mxfp4.from_pretrained does not take {name}; call mxfp4.patch_transformers(), and "
            "then transformers' own from_pretrained"
        )
    downloading = {name: arguments.pop(name) for name in DOWNLOAD_OPTIONS if name in arguments}
    source = Source(locate(path_or_hub_id, revision, **downloading))
    return load_model(source, device, chosen, activations, **arguments)


def patch_transformers() -> None:
    """From now on, transformers keeps MXFP4 checkpoints packed and runs them on our kernels.

    That holds for its `from_pretrained` and `pipeline`, and so for whatever calls them.
    """
    from mxfp4._integrations.transformers.loading.opt_in import patch

    patch()
