"""Chooses the stored tensors that a conversion quantises, and says what each becomes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mxfp4._checkpoints.compressed_tensors import experts_target
from mxfp4._checkpoints.experts import OUR_DOWN, OUR_GATE_UP
from mxfp4._checkpoints.files import CheckpointError, Entry, Stored, layer_of
from mxfp4._core.experts import separate
from mxfp4._core.format import NAN_SCALE, Activations, Rule
from mxfp4._core.rotation import Rotation
from mxfp4._core.tensor import MXFP4Tensor
from mxfp4._integrations.transformers.saving import StoredForm
from mxfp4._integrations.transformers.source import Source
from mxfp4._integrations.transformers.supplies import Supply
from mxfp4._layers import state
from mxfp4._layers.float_experts import GATE_UP, TENSORS, is_interleaved
from mxfp4._layers.replacement import (
    is_conv1d,
    is_experts,
    is_transposed,
    quantize_weight,
    replace_layer,
    weight_names,
    zero_weights,
)
from mxfp4._layers.selection import Report, select

_FLOAT_TYPES = ("BF16", "F16", "F32")


@dataclass(frozen=True)
class Options:
    activations: Activations
    rule: Rule
    rotation: Rotation | None
    skip: list[str]
    overwrite: bool


def _is_stored_apart(source: Source, layer: str, kept: set[str]) -> bool:
    """`kept` names the stored tensors that some parameter needs as floats."""
    module = source.skeleton.get_submodule(layer)
    return all(
        supply is not None
        and kept.isdisjoint(entry.name for entry in supply.entries)
        and (_keeps_its_names(supply) or is_experts(module))
        for supply in (source.supplies.get(f"{layer}.{name}") for name in weight_names(module))
    )


def _keeps_its_names(supply: Supply) -> bool:
    """Whether its tensors are linear layers' weights, which can each be quantised where it is."""
    are_layers = all(len(e.shape) == 2 and e.name.endswith(".weight") for e in supply.entries)
    return are_layers and supply.keeps_rows


def choose(source: Source, skip: list[str]) -> Report:
    model, report = source.skeleton, select(source.skeleton, skip)
    ours = {
        f"{layer}.{name}"
        for layer in report.quantized
        for name in weight_names(model.get_submodule(layer))
    }
    kept = {
        e.name for name, each in source.supplies.items() if name not in ours for e in each.entries
    }
    for layer in list(report.quantized):
        if not _is_stored_apart(source, layer, kept):
            report.quantized.remove(layer)
            report.skipped[layer] = "it is not stored as a weight of its own"
    if not report.quantized:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in report.skipped.items())
        raise CheckpointError(source.folder, f"it has no layer that can be quantised. {reasons}")
    return report


def _read(entry: Entry) -> Tensor:
    assert isinstance(entry, Stored)
    return entry.read()


class Rewriter:
    """Says what is written for each of the source's tensors. It quantises the source's skeleton."""

    def __init__(self, source: Source, report: Report, options: Options) -> None:
        self.source, self.options, model = source, options, source.skeleton
        # By stored name. If several tensors are joined, the last one's job writes them all.
        self.jobs: dict[str, Callable[[], dict[str, Tensor]]] = {}
        self.weights: set[str] = set()  # the stored tensors that are quantised
        for layer in report.quantized:
            module = model.get_submodule(layer)
            for name in weight_names(module):
                self._add_weight(layer, name, module)
            if is_experts(module):
                for name in TENSORS[2:]:
                    if f"{layer}.{name}" in source.supplies:
                        self._add_stack(layer, name, module)
        for layer in report.quantized:
            weights = zero_weights(model.get_submodule(layer), options.rotation)
            replace_layer(model, layer, weights, options.activations, options.rule)
        self.layout = StoredForm(model, [step for step in source.steps if step.was_used()])

    def _add_weight(self, layer: str, name: str, module: torch.nn.Module) -> None:
        supply = self.source.supplies[f"{layer}.{name}"]
        for entry in supply.entries:
            if isinstance(entry, Stored) and entry.dtype not in _FLOAT_TYPES:
                raise CheckpointError(entry.file, f"{entry} is not {', '.join(_FLOAT_TYPES)}")
            self.weights.add(entry.name)
        if _keeps_its_names(supply) and not is_interleaved(module):
            flips = is_conv1d(module)
            self.jobs |= {e.name: partial(self._in_place, e, flips) for e in supply.entries}
        else:
            self._add_stack(layer, name, module)

    def _add_stack(self, layer: str, name: str, module: torch.nn.Module) -> None:
        *others, last = self.source.supplies[f"{layer}.{name}"].entries
        self.jobs |= {entry.name: dict for entry in others}  # which write nothing
        self.jobs[last.name] = partial(self._stack, layer, name, module)

    def _quantize(self, values: Tensor, entry: Entry) -> MXFP4Tensor:
        weight = quantize_weight(values, self.options.rule, self.options.rotation)
        if (weight.scales == NAN_SCALE).any():
            raise CheckpointError(entry.file, f"{entry} holds NaN or infinity")
        return weight

    def _in_place(self, entry: Entry, flips: bool) -> dict[str, Tensor]:
        weight = self._quantize(_read(entry).mT if flips else _read(entry), entry)
        return state.entries(f"{layer_of(entry.name)}.", weight)

    def _stack(self, layer: str, name: str, module: torch.nn.Module) -> dict[str, Tensor]:
        """For one parameter of experts, which holds them all."""
        supply = self.source.supplies[f"{layer}.{name}"]
        # A converter may ask the model for the parameter's shape.
        quantized = self.source.skeleton.get_submodule(layer)
        self.source.skeleton.set_submodule(layer, module)
        values = supply.join([_read(entry) for entry in supply.entries])
        self.source.skeleton.set_submodule(layer, quantized)
        is_bias, is_gated = name.endswith("bias"), name.startswith(GATE_UP)
        if is_transposed(module) and not (is_bias or supply.is_transposed):
            values = values.mT
        prefix = f"{OUR_GATE_UP if is_gated else OUR_DOWN}."
        if is_bias:
            tensors = {f"{prefix}bias": values}
        else:
            tensors = state.entries(prefix, self._quantize(values, supply.entries[0]))
        if is_gated and is_interleaved(module):
            tensors |= {
                k: separate(t) for k, t in tensors.items() if not k.endswith(state.ROTATION)
            }
        return self.layout.expert_tensors(layer, self.layout.stored_name(layer), tensors)

    def tensors_for(self, entry: Stored) -> dict[str, Tensor]:
        return self.jobs[entry.name]() if entry.name in self.jobs else {entry.name: entry.read()}

    def config(self) -> dict[str, Any]:
        """The `quantization_config`."""

        def names_of(module: str) -> Iterable[str]:
            return dict.fromkeys((*self.source.names_of(module), self.layout.stored_name(module)))

        # Layers that the model lacks, such as those for multi-token prediction, stay float too.
        floats = [
            layer_of(entry.name) if len(entry.shape) == 2 else experts_target(layer_of(entry.name))
            for entry in self.source.supplies.strays
            if len(entry.shape) > 1
        ]
        return self.layout.describe(names_of, floats)
