"""Puts MXFP4 layers in the place of float modules, of each kind that can be replaced."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mxfp4._core.format import BLOCK, FLOAT_DTYPES, Activations, Rule
from mxfp4._core.rotation import Rotation
from mxfp4._core.tensor import MXFP4Tensor
from mxfp4._layers import float_experts, float_head
from mxfp4._layers.experts import Experts, quantize_stack
from mxfp4._layers.holder import zero_weight
from mxfp4._layers.linear import Linear
from mxfp4._ops.quantize import quantize

QuantizedLayer = Linear | Experts

_WEIGHT_READERS = (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer)
# transformers' own spellings of torch.nn.Linear.forward.
_CONV1D = "transformers.pytorch_utils.Conv1D.forward"
_FALCON = "transformers.models.falcon.modeling_falcon.FalconLinear.forward"
_PLAIN_FORWARDS = ("torch.nn.modules.linear.Linear.forward", _CONV1D, _FALCON)


def _forward_of(module: torch.nn.Module) -> str:
    forward = getattr(type(module), "forward", None)
    return f"{getattr(forward, '__module__', '')}.{getattr(forward, '__qualname__', '')}"


def is_conv1d(module: torch.nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is [K, N]."""
    return _forward_of(module) == _CONV1D


def is_dense(module: torch.nn.Module) -> bool:
    is_linear = isinstance(module, torch.nn.Linear) and not isinstance(module, Linear)
    return is_linear or is_conv1d(module)


def is_experts(module: torch.nn.Module) -> bool:
    """Whether it holds all its experts in a few tensors, however it does so."""
    stacks = (parameter for parameter in module._parameters.values() if parameter is not None)
    is_named_so = "Expert" in type(module).__name__ and not is_dense(module)
    return float_experts.follows_conventions(module) or (
        is_named_so and any(stack.ndim > 1 for stack in stacks)
    )


def is_transposed(module: torch.nn.Module) -> bool:
    """Whether its float weights are [..., K, N]."""
    return is_conv1d(module) or getattr(module, "is_transposed", False) is True


def weight_names(module: torch.nn.Module) -> tuple[str, ...]:
    return (float_experts.GATE_UP, float_experts.DOWN) if is_experts(module) else ("weight",)


def float_weights(module: Any) -> tuple[Tensor, ...]:
    """Views of its weights: one [N, K], or for experts [E, 2I, H] and [E, H, I].

    Gate and up rows are in the module's own order.
    """
    weights = (getattr(module, name).detach() for name in weight_names(module))
    return tuple(weight.mT if is_transposed(module) else weight for weight in weights)


def why_irreplaceable(model: torch.nn.Module, name: str) -> str | None:
    """Why an MXFP4 layer could not do what this module does, or None if it could."""
    module, parent = model.get_submodule(name), model.get_submodule(name.rpartition(".")[0])
    kind = type(module).__name__
    if is_experts(module):
        if not float_experts.follows_conventions(module):
            return f"{kind} has its own way to hold or call its experts"
        try:
            float_experts.float_weights(module)
        except (TypeError, ValueError) as error:
            return str(error)
    elif not is_dense(module):
        return f"it is a {kind}, not a torch.nn.Linear"
    elif _forward_of(module) not in _PLAIN_FORWARDS:
        return f"{kind} has a forward of its own"
    hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
    if any(hook is not float_head.flatten_input for hook in hooks) or "forward" in vars(module):
        return "it has hooks, which would be lost"
    if isinstance(parent, _WEIGHT_READERS):
        return f"{type(parent).__name__} reads its weight directly"
    for weight in (getattr(module, each) for each in weight_names(module)):
        if torch.nn.parameter.is_lazy(weight):
            return "it is a lazy layer that has not run yet"
        if type(weight) not in (torch.nn.Parameter, torch.Tensor):
            return f"its weight is a {type(weight).__name__}"
        if weight.dtype not in FLOAT_DTYPES:
            return f"its weight is {weight.dtype}"
    if (features := float_weights(module)[0].shape[-1]) % BLOCK:
        return f"its {features} input features are not a multiple of {BLOCK}"
    return None


def quantize_weight(weight: Tensor, rule: Rule, rotation: Rotation | None) -> MXFP4Tensor:
    """Quantises one of `float_weights`."""
    if weight.ndim == 3:
        return quantize_stack(weight, rule, rotation)
    return quantize(weight, rule, rotation=rotation)


def zero_weights(module: torch.nn.Module, rotation: Rotation | None) -> list[MXFP4Tensor]:
    return [zero_weight(each.shape, each.device, rotation) for each in float_weights(module)]


def layer_for(
    module: torch.nn.Module, weights: Sequence[MXFP4Tensor], activations: Activations, rule: Rule
) -> QuantizedLayer:
    """A layer with the module's biases and gate. `weights` stand for its `float_weights`."""
    if not is_experts(module):
        layer = Linear._replacing(module, weights[0], activations, rule)
        layer._was_conv1d = is_conv1d(module)
        bias = module._parameters.get("bias")
        if bias is not None and bias.device == weights[0].device:
            layer.bias = bias  # an adapter may train it, and an optimiser hold it
        return layer
    interleaved, glu = float_experts.is_interleaved(module), float_experts.gate_of(module)
    return Experts._replacing(module, weights[0], weights[1], interleaved, glu, activations, rule)


def install(model: torch.nn.Module, name: str, layer: QuantizedLayer) -> None:
    if hook := getattr(model.get_submodule(name), "_hf_hook", None):  # it brings inputs to the GPU
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(layer, hook)
    model.set_submodule(name, layer)


def replace_layer(
    model: torch.nn.Module,
    name: str,
    weights: Sequence[MXFP4Tensor],
    activations: Activations,
    rule: Rule,
) -> None:
    """Replaces a selected module. `weights` stand for its `float_weights`."""
    install(model, name, layer_for(model.get_submodule(name), weights, activations, rule))
