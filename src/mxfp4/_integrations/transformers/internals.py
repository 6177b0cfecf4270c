"""The parts of transformers that it does not promise to keep. Importing this checks them."""

from typing import Any

import transformers
from torch import Tensor

from mxfp4._core import interfaces

_LOADING = "transformers.core_model_loading"
_QUANTIZER = "transformers.quantizers.base:HfQuantizer"
_REGISTRY = "transformers.quantizers.auto"

interfaces.require(
    transformers,
    "5.16 to 5.27",
    {
        "transformers.conversion_mapping:get_model_conversion_mapping": "model",
        "transformers:PreTrainedModel._keys_to_ignore_on_load_unexpected": "",
        f"{_LOADING}:ConversionOps.convert": "self input_dict",
        f"{_LOADING}:PrefixChange": "",
        f"{_LOADING}:WeightConverter.rename_source_key": "self source_key",
        f"{_LOADING}:WeightConverter.reverse_transform": "self",
        f"{_LOADING}:rename_source_key": "source_key weight_renamings weight_converters",
        f"{_REGISTRY}:AUTO_QUANTIZATION_CONFIG_MAPPING": "",
        f"{_REGISTRY}:register_quantization_config": "method",
        f"{_REGISTRY}:register_quantizer": "name",
        # We override these. If one were renamed, ours would never be called.
        f"{_QUANTIZER}._process_model_after_weight_loading": "self model",
        f"{_QUANTIZER}._process_model_before_weight_loading": "self model",
        f"{_QUANTIZER}.get_quantize_ops": "self",
        f"{_QUANTIZER}.get_state_dict_and_metadata": "self model",
        f"{_QUANTIZER}.param_needs_quantization": "self model param_name",
        f"{_QUANTIZER}.postprocess_model": "self model",
        f"{_QUANTIZER}.preprocess_model": "self model dtype",
        f"{_QUANTIZER}.validate_environment": "self",
    },
)

# ruff: noqa: E402 (the check comes first, so that a missing name gets its message)
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import ConversionOps, PrefixChange, rename_source_key
from transformers.quantizers.auto import (
    AUTO_QUANTIZATION_CONFIG_MAPPING,
    register_quantization_config,
    register_quantizer,
)
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

__all__ = [
    "AUTO_QUANTIZATION_CONFIG_MAPPING",
    "ConversionOps",
    "HfQuantizer",
    "QuantizationConfigMixin",
    "get_model_conversion_mapping",
    "register_quantization_config",
    "register_quantizer",
    "rename_source_key",
]


def steps_to_undo(model: Any) -> list[Any]:
    """The conversions that `save_pretrained` reverses: those that loading took, or the usual."""
    if (steps := getattr(model, "_weight_conversions", None)) is not None:
        return list(steps)
    usual = get_model_conversion_mapping(model, add_legacy=False)
    return [step for step in usual if not isinstance(step, PrefixChange)]


def set_steps_to_undo(model: Any, steps: list[Any]) -> None:
    model._weight_conversions = steps


def mark_initialized(tensor: Tensor) -> None:
    """The model's initialiser then leaves it alone."""
    vars(tensor)["_is_hf_initialized"] = True


def swap_ignored_keys(model: Any, patterns: Any) -> Any:
    """Sets the patterns of unexpected tensors that loading does not report. Returns the last."""
    last = model._keys_to_ignore_on_load_unexpected
    model._keys_to_ignore_on_load_unexpected = patterns
    return last
