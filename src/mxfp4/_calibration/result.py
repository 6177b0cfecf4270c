"""What calibration has chosen, how it is put into a model, and how it is reported."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.nn import Module

from mxfp4._calibration.grid import Mode
from mxfp4._calibration.layers import matrix, quantized_product
from mxfp4._core.tensor import MXFP4Tensor
from mxfp4._layers.replacement import float_weights, quantize_weight, replace_layer
from mxfp4._layers.selection import Report

_NAMES_SHOWN = 3


@dataclass(frozen=True)
class CalibratedReport(Report):
    """Adds each layer's relative error, and the layers that each shortcut was taken for."""

    __module__ = "mxfp4._moved"  # pickles name a path that will stay

    errors: dict[str, float] = field(default_factory=dict)
    notes: dict[str, list[str]] = field(default_factory=dict)
    tokens: int = 0

    def __str__(self) -> str:
        lines = [f"Calibrated on {self.tokens:,} tokens. Rounding error in each layer's output:"]
        rows: dict[str, list[str]] = {}
        for name, error in self.errors.items():
            parent, _, own = name.rpartition(".")
            rows.setdefault(parent, []).append(f"{own} {error:.1%}")
        lines += (f"  {parent or 'model'}: {', '.join(row)}" for parent, row in rows.items())
        for note, names in self.notes.items():
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            lines.append(f"{note[0].upper()}{note[1:]}: {', '.join(names[:_NAMES_SHOWN])}{more}.")
        return "\n".join([*lines, super().__str__()])


@dataclass
class Outcome:
    """By name in the model, which has not been changed yet."""

    mode: Mode
    weights: dict[str, tuple[MXFP4Tensor, ...]] = field(default_factory=dict)  # experts have two
    pre_quant_scales: dict[str, Tensor] = field(default_factory=dict)  # of the smoothed layers
    errors: dict[str, float] = field(default_factory=dict)
    notes: dict[str, list[str]] = field(default_factory=dict)
    tokens: int = 0

    def note(self, text: str | None, subject: str) -> None:
        if text and subject not in self.notes.setdefault(text, []):
            self.notes[text].append(subject)

    def round_to_nearest(self, model: Module, layer: str) -> None:
        mode = self.mode
        floats = float_weights(model.get_submodule(layer))
        self.weights[layer] = tuple(quantize_weight(w, mode.rule, mode.rotation) for w in floats)

    def product(self, name: str, layer: Module) -> Callable[..., Tensor]:
        """What the quantised layer will compute. `layer` is a working copy of the float one."""
        scale = self.pre_quant_scales.get(name)
        return quantized_product(layer, self.weights[name], scale, self.mode)

    def send_home(self, model: Module, name: str) -> None:
        """Moves what a layer has so far off the device, to where its float weight is."""
        home = matrix(model.get_submodule(name)).device
        if name in self.weights:
            self.weights[name] = tuple(weight.to(home) for weight in self.weights[name])
        if name in self.pre_quant_scales:
            self.pre_quant_scales[name] = self.pre_quant_scales[name].to(home)

    def report(self, selection: Report) -> CalibratedReport:
        ours: dict[str, Any] = {"errors": self.errors, "notes": self.notes, "tokens": self.tokens}
        return CalibratedReport(**vars(selection) | ours)

    def install(self, model: Module) -> None:
        mode = self.mode
        for name in list(self.weights):
            replace_layer(model, name, self.weights.pop(name), mode.activations, mode.rule)
            if name in self.pre_quant_scales:
                model.get_submodule(name).pre_quant_scale = self.pre_quant_scales[name]
