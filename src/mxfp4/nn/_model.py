"""Quantises a whole model in place."""

from collections.abc import Iterable

import torch

from mxfp4._core.format import Activations, Rule
from mxfp4._core.rotation import Rotation
from mxfp4._integrations.quantized_models import finish
from mxfp4._layers.linear import Linear, check_options
from mxfp4._layers.selection import DEFAULT_SKIP, Report, select


def quantize_model(
    model: torch.nn.Module,
    *,
    activations: Activations = "mxfp4",
    rule: Rule = "even",
    rotation: Rotation | None = None,
    skip: str | Iterable[str] = DEFAULT_SKIP,
) -> Report:
    """Replaces the model's `torch.nn.Linear` layers, and reports those that it leaves alone.

    The model's parameters stop requiring gradients, because there is no backward pass.

    Args:
        model: any module, on any device, "meta" included.
        activations: "mxfp4" quantises each layer's input (W4A4), and "unquantized" does not.
        rule: the scale rule for weights and activations.
        rotation: "hadamard32" rotates weights and activations before they are quantised.
        skip: shell patterns for the modules to leave, such as "down_proj" or "layers.[01]".
    """
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.nn.Linear):
        raise TypeError(
            f"quantize_model takes a module that holds layers, not a {type(model).__name__}; "
            "for one layer, use mxfp4.nn.Linear.from_float"
        )
    check_options(activations, rule, rotation)
    report = select(model, skip)
    for name in report.quantized:
        original = model.get_submodule(name)
        assert isinstance(original, torch.nn.Linear)
        layer = Linear.from_float(original, activations=activations, rule=rule, rotation=rotation)
        model.set_submodule(name, layer)
    if report.quantized:
        finish(model)
    return report
