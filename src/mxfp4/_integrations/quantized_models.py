"""What a model needs once it has been given MXFP4 layers."""

import sys
import warnings
from typing import Any

import torch

from mxfp4._checkpoints.compressed_tensors import describe
from mxfp4._layers.linear import Linear


def _record(module: torch.nn.Module, transformers: Any) -> bool:
    """Updates each outermost transformers model. Returns whether it met part of one instead."""
    if not any(isinstance(layer, Linear) for layer in module.modules()):
        return False
    if isinstance(module, transformers.PreTrainedModel):
        # A base model shares its config with any model that adds a head, and either may be saved.
        is_base = module.base_model is module and not hasattr(module, "lm_head")
        prefix = module.base_model_prefix if is_base else ""
        # With this, save_pretrained writes a checkpoint that says what it holds.
        module.config.quantization_config = describe(module, prefix)
        return False
    met_parts = [_record(child, transformers) for child in module.children()]
    return any(met_parts) or type(module).__module__.startswith("transformers.models.")


def finish(model: torch.nn.Module) -> None:
    """Readies a model that has been given MXFP4 layers, or a wrapper around such models."""
    model.requires_grad_(False)
    if (transformers := sys.modules.get("transformers")) and _record(model, transformers):
        warnings.warn(
            "only part of a transformers model was given, so its config cannot record the change; "
            "before save_pretrained, call quantize_model(whole_model, skip='*')",
            stacklevel=3,
        )
