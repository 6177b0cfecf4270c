"""What a model needs once it has been given MXFP4 layers."""

import sys
import warnings

import torch

from mxfp4._layers import float_head, roles, state
from mxfp4._layers.replacement import Layer, is_dense
from mxfp4._layers.roles import is_adapter


def _has_layers(module: torch.nn.Module) -> bool:
    return any(isinstance(layer, Layer) for layer in module.modules())


def record(module: torch.nn.Module) -> bool:
    """Updates each outermost transformers model. Returns whether it met part of one instead."""
    transformers = sys.modules.get("transformers")
    if not transformers:
        return False
    if isinstance(module, transformers.PreTrainedModel):
        from mxfp4._integrations.transformers.saving import forget, prepare_to_save

        (prepare_to_save if _has_layers(module) else forget)(module)
        return False
    met_parts = [record(child) for child in module.children()]
    is_part = type(module).__module__.startswith("transformers.models.")
    return any(met_parts) or (is_part and _has_layers(module))


def finish(model: torch.nn.Module) -> None:
    """Readies a model that may have been given MXFP4 layers, or a wrapper around such models."""
    if not _has_layers(model):
        return
    for name, parameter in model.named_parameters():
        if not is_adapter(model, name):
            parameter.requires_grad_(False)
    float_head.keep_fast(model)
    for name, module in model.named_modules():
        if is_dense(module) and (roles.why_sensitive(model, name) or roles.is_in_tower(name)):
            hooks = module._load_state_dict_pre_hooks.values()
            if not any(getattr(each, "hook", None) is state.refuse_packed for each in hooks):
                module.register_load_state_dict_pre_hook(state.refuse_packed)
    if record(model):
        warnings.warn(
            "only part of a transformers model was given, so its config cannot record the change; "
            "before save_pretrained, call quantize_model(whole_model, skip='*')",
            stacklevel=3,
        )
