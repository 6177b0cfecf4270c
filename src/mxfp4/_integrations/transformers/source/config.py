"""Has transformers read a config.json, and build the empty model that it describes."""

import json
import re
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.modules.module import register_module_parameter_registration_hook

from mxfp4._checkpoints.files import CONFIG, CheckpointError

# Some configs make a list with an entry for each layer, before any model is built.
_MOST_LAYERS = 10_000
_LAYER_COUNT = re.compile(r"(n|num)_(\w+_)?layers?|(en|de)coder_layers")
# A model has more parameters than its checkpoint has tensors if some are tied, or split on loading.
_PARAMETERS_PER_TENSOR, _SPARE_PARAMETERS = 10, 1000


def _plain(file: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """Without quantisation, and without the settings that make transformers fetch code."""
    dropped = ("quantization_config", "auto_map", "transformers_weights")
    for key, value in settings.items():
        if isinstance(value, int) and value > _MOST_LAYERS and _LAYER_COUNT.fullmatch(key):
            raise CheckpointError(file, f"{key} is {value}; the limit is {_MOST_LAYERS}")
    return {
        key: _plain(file, value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key not in dropped and "_implementation" not in key
    }


def read_config(file: Path, settings: dict[str, Any]) -> Any:
    """The config of the model as it was before any quantisation."""
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise CheckpointError(
            file,
            f"transformers {transformers.__version__} does not know the model_type {kind!r}, "
            "and a checkpoint's own code is never run",
        )
    if "configuration_files" in settings:
        raise CheckpointError(file, "'configuration_files' names other configs, which are not read")
    # Only from a file does transformers decode infinities and pick a class for older configs.
    with tempfile.TemporaryDirectory() as folder:
        try:
            Path(folder, CONFIG).write_text(json.dumps(_plain(file, settings)), encoding="utf-8")
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except CheckpointError:
            raise
        except Exception as error:  # each model validates in its own way
            raise CheckpointError(file, f"transformers rejects it: {error}") from error
    config.name_or_path = str(file.parent)
    return config


def _model_class(config: Any, stated_type: str) -> Any:
    # If transformers picked another class of config, as for Ministral, the model's must follow.
    stated, picked = (
        kind.__name__.removesuffix("Config")
        for kind in (transformers.CONFIG_MAPPING[stated_type], type(config))
    )
    for name in config.architectures or ():
        kind = getattr(transformers, name.replace(stated, picked), None)
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            return kind
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


@contextmanager
def _no_larger_than_its_checkpoint(file: Path, tensors: int) -> Iterator[None]:
    """Stops the building of a model whose config counts far too many layers, experts or heads."""
    thread, left = threading.get_ident(), _PARAMETERS_PER_TENSOR * tensors + _SPARE_PARAMETERS

    def count(*_: object) -> None:
        nonlocal left
        if threading.get_ident() == thread and (left := left - 1) < 0:
            raise CheckpointError(
                file, f"its model needs far more than the checkpoint's {tensors} tensors"
            )

    with register_module_parameter_registration_hook(count):
        yield


def empty_model(file: Path, settings: dict[str, Any], tensors: int) -> Any:
    """The model on the meta device, for a checkpoint that has this many tensors."""
    config = read_config(file, settings)
    try:
        kind = _model_class(config, settings["model_type"])
        with torch.device("meta"), _no_larger_than_its_checkpoint(file, tensors):
            return kind(config)
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(file, f"transformers cannot build its model: {error!r}") from error
