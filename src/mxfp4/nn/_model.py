"""Quantises a whole model in place."""

from collections.abc import Iterable
from typing import Any

import torch

from mxfp4._calibration.grid import Mode
from mxfp4._core.format import Activations, Rule
from mxfp4._core.rotation import Rotation
from mxfp4._integrations.quantized_models import finish
from mxfp4._layers.linear import check_options
from mxfp4._layers.replacement import float_weights, quantize_weight, replace_layer
from mxfp4._layers.selection import DEFAULT_SKIP, Report, as_patterns, select, warn_if_small


def quantize_model(
    model: torch.nn.Module,
    *,
    activations: Activations = "unquantized",
    rule: Rule = "even",
    rotation: Rotation | None = None,
    skip: str | Iterable[str] = DEFAULT_SKIP,
    calibration: Iterable[Any] | None = None,
) -> Report:
    """Replaces the model's linear layers and experts, and reports those that it leaves alone.

    The model's parameters stop requiring gradients, except for those of PEFT adapters.

    Args:
        model: any module, on any device, "meta" included.
        activations: each layer's input: "unquantized" (W4A16), "fp8" (W4A8) or "mxfp4" (W4A4).
        rule: the scale rule for weights and activations.
        rotation: "hadamard32" rotates weights and activations before they are quantised.
        skip: shell patterns for the modules to leave, such as "down_proj" or "layers.[01]".
            By default, heads, routers and vision and audio towers are left.
        calibration: batches of the model's inputs, each a tensor, a tuple or a mapping. Weights
            are then fitted to them instead of rounded to nearest, and norms may be rescaled. If
            that fails, the model is left as it was.
    """
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.nn.Linear):
        raise TypeError(
            f"quantize_model takes a module that holds layers, not a {type(model).__name__}; "
            "for one layer, use mxfp4.nn.Linear.from_float"
        )
    check_options(activations, rule, rotation)
    patterns = as_patterns(skip)
    report = select(model, patterns)
    if calibration is not None and report.quantized:
        from mxfp4._calibration.model import calibrate  # it brings in rich

        outcome = calibrate(model, report.quantized, calibration, Mode(activations, rule, rotation))
        outcome.install(model)
        report = outcome.report(report)
    else:
        for name in report.quantized:
            floats = float_weights(model.get_submodule(name))
            weights = [quantize_weight(each, rule, rotation) for each in floats]
            replace_layer(model, name, weights, activations, rule)
    finish(model)
    if "*" not in patterns:  # which only brings a config up to date
        warn_if_small(report)
    return report


quantize_model.__module__ = "mxfp4.nn"  # pickles name the public path
