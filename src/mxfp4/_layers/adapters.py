"""Recognises PEFT's adapters in a model, and the layers that they need in float."""

import copy
import itertools
from typing import Any

import torch

from mxfp4._layers.replacement import float_weights, is_experts, layer_for, zero_weights

WRAPPED = "base_layer"
# The children through which a module of PEFT's holds the user's own model. The rest is its own.
_WRAPPED_LAYERS = (WRAPPED, "original_module")
_WRAPPED_MODELS = ("base_model", "model")


def is_pefts(module: torch.nn.Module) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def unwrapped(name: str) -> str:
    """A layer's name as it was before PEFT wrapped it."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPED_LAYERS)


def _runs_packed(wrapper: Any) -> bool:
    """Tries each adapter on a copy. LoRA only calls its layer, but DoRA also reads the weight."""
    base = wrapper.base_layer
    (weight,) = float_weights(base)
    n, k = weight.shape
    packed = layer_for(base, zero_weights(base, None), "unquantized", "even")
    vars(packed)["forward"] = lambda x, *_, **__: x.new_zeros(*x.shape[:-1], n)  # builds no kernel
    # A `forward` that was set on the instance may hold the whole model.
    stand_ins = {id(base): packed, id(vars(wrapper).get("forward")): None}
    adapters = {each for name in wrapper.adapter_layer_names for each in getattr(wrapper, name)}
    try:
        twin = copy.deepcopy(wrapper, stand_ins)
        twin.enable_adapters(True)
        with torch.random.fork_rng([weight.device] if weight.is_cuda else []):
            for adapter, is_training in itertools.product(adapters, (False, True)):
                twin.set_adapter(adapter)
                type(twin).forward(twin.train(is_training), weight.new_zeros(1, 1, k))
    except Exception:  # each kind of adapter fails in its own way
        return False
    return True


def why_left(model: torch.nn.Module, name: str) -> str | None:
    """Why an adapter needs this layer to stay in float, if one does."""
    parent = module = model
    for part in name.split("."):
        if is_pefts(module) and part not in (*_WRAPPED_LAYERS, *_WRAPPED_MODELS):
            return "it is part of an adapter"
        parent, module = module, module.get_submodule(part)
    if is_pefts(parent) and part == WRAPPED and (is_experts(module) or not _runs_packed(parent)):
        return "its adapter needs its weights as floats"
    return None
