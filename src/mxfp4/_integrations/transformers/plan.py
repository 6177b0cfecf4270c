"""Decides from a checkpoint's headers what becomes of each tensor, and refuses what cannot run."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mxfp4._checkpoints import compressed_tensors, foreign, published, quark, rotations
from mxfp4._checkpoints.checkpoint import read_weight
from mxfp4._checkpoints.compressed_tensors import Transforms
from mxfp4._checkpoints.files import (
    CheckpointError,
    Entry,
    Stored,
    StoredWeight,
    interpreting,
    layer_of,
    other_format,
)
from mxfp4._checkpoints.foreign import Foreign
from mxfp4._checkpoints.schemes import Scheme, unsupported
from mxfp4._core.format import Activations
from mxfp4._core.rotation import Rotation
from mxfp4._core.text import one_line
from mxfp4._integrations.transformers import targets
from mxfp4._integrations.transformers.source import Source, is_cache_scale
from mxfp4._layers.replacement import is_experts, weight_names, why_irreplaceable
from mxfp4._layers.weight_readers import is_called, reader_of

_CHECKS = {
    quark.METHOD: quark.check_model,
    compressed_tensors.METHOD: compressed_tensors.check_model,
    published.GPT_OSS: published.check_model,
    published.FP8: published.check_model,
}


class PackedLayer(NamedTuple):
    parameters: list[str]  # the float module's weights
    scheme: Scheme
    rotation: Rotation | None


@dataclass
class Plan:
    """What we load ourselves. transformers loads the rest."""

    layers: dict[str, PackedLayer] = field(default_factory=dict)
    # By parameter, a function for each of its supply's entries that reads it as floats.
    floats: dict[str, list[Callable[[], Tensor]]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def _some(names: Sequence[str]) -> str:
    """The names, with all the layers' and experts' numbers as one."""
    return one_line(", ".join(dict.fromkeys(re.sub(r"\b\d+\b", "*", name) for name in names)))


def check_settings(source: Source) -> None:
    file, config = source.config_file, source.quantization
    rotations.declared(file, config)
    if not any(isinstance(entry, StoredWeight) for entry in source.entries.values()):
        raise CheckpointError(
            source.folder,
            "it has no MXFP4 weights; quantise it with `mxfp4 convert`, or as it loads with "
            "mxfp4.nn.TransformersConfig",
        )
    with interpreting(file, "quantization_config"):
        if not (check := _CHECKS.get(config.get("quant_method", ""))):
            raise unsupported(
                file,
                f"a model with quant_method = {config.get('quant_method')!r}; it runs "
                f"{', '.join(map(repr, _CHECKS))}, and mxfp4.load reads the tensors of others",
            )
        check(file, config)


class _Planner:
    def __init__(self, source: Source, activations: Activations | None) -> None:
        self.source, self.activations, self.plan = source, activations, Plan()
        self.file, self.config = source.config_file, source.quantization
        check_settings(source)
        self.transforms: Transforms = rotations.declared(self.file, self.config)
        rotations.take_matrices(source.entries, self.transforms)
        self.model, self.supplies = source.skeleton, source.supplies
        self.unused_scales: set[str] = set()
        self.dequantized: dict[str, list[str]] = defaultdict(list)

    def _names(self, entry: Entry, module: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys((entry.name.removesuffix(".weight"), module)))

    def _scheme(self, entry: Entry, module: str) -> Scheme:
        names, method = self._names(entry, module), self.config["quant_method"]
        with interpreting(self.file, "quantization_config"):
            if method == quark.METHOD:
                scheme = quark.scheme(self.file, self.config, names)
            elif method == compressed_tensors.METHOD:
                layer = targets.as_linear(self.model.get_submodule(module))
                scheme = targets.scheme(self.file, self.config, names, layer)
            else:
                scheme = published.SCHEME
        if scheme.has_other_scales:  # our kernels find each token's scale themselves
            self.unused_scales |= {f"{names[0]}.input_scale", f"{names[0]}_input_scale"}
        if self.activations in (None, scheme.activations):
            return scheme
        return Scheme(self.activations or scheme.activations, scheme.rule)

    def _rotations(self, names: Sequence[str], module: torch.nn.Module) -> int:
        with interpreting(self.file, "quantization_config"):
            is_among = partial(targets.is_among, names, module)
            return compressed_tensors.rotations(self.transforms, is_among)

    def _marked(self, weight: StoredWeight, module: str) -> StoredWeight:
        layer = targets.as_linear(self.model.get_submodule(module))
        count = self._rotations(self._names(weight, module), layer)
        return rotations.marked(self.file, weight, count)

    def add_packed(self, name: str, parameters: list[str]) -> None:
        """For a module, and those of its parameters that have MXFP4 entries."""
        module = self.model.get_submodule(name)
        entries = [entry for each in parameters for entry in self.supplies[each].entries]
        first, reason = entries[0], why_irreplaceable(self.model, name)
        expected = [f"{name}.{each}" for each in weight_names(module)]
        weights = [self._marked(each, name) for each in entries if isinstance(each, StoredWeight)]
        if len(weights) < len(entries) or (not reason and set(parameters) != set(expected)):
            raise unsupported(first.file, f"{name!r}, since only some of its weights are MXFP4")
        if not all(self.supplies[each].keeps_rows for each in parameters):
            raise unsupported(first.file, f"{first.name!r} in MXFP4: it is transposed as it loads")
        (scheme, rotation), *others = {(self._scheme(w, name), w.rotation) for w in weights}
        if others:
            raise unsupported(
                self.file,
                f"{name!r}, whose weights differ in activation mode, rule or rotation; for a mode, "
                "pass activations=",
            )
        # Where no input is quantised, the float module computes the same.
        is_exact = scheme.activations == "unquantized"
        reader = None if reason else reader_of(self.model, name)
        if reason and (is_experts(module) or not is_exact):
            advice = "" if is_experts(module) else '; with activations="unquantized" it can'
            raise unsupported(first.file, f"{first.name!r} in MXFP4: {reason}{advice}")
        if not reason and (reader is None or (is_called(self.model, name) and not is_exact)):
            self.plan.layers[name] = PackedLayer(expected, scheme, rotation)
            return
        self.dequantized["MXFP4, since the model needs them as tensors"].append(name)
        for parameter in parameters:
            self.plan.floats[parameter] = [
                partial(_dequantize, replace(entry, rotation=rotation))
                for entry in self.supplies[parameter].entries
                if isinstance(entry, StoredWeight)
            ]

    def _reader(self, entry: Entry, module: str) -> Callable[[], Tensor]:
        assert isinstance(entry, Stored)
        if not isinstance(entry, Foreign):
            return entry.read
        is_fp8 = entry.dtype.startswith("F8")
        if self.config["quant_method"] == compressed_tensors.METHOD:
            names, layer = self._names(entry, module), self.model.get_submodule(module)
            with interpreting(self.file, "quantization_config"):
                group = targets.groups(self.file, self.config, names, targets.as_linear(layer))[0]
                spec = self.config["config_groups"][group]["weights"]
                label = f"{'FP' if spec['type'] == 'float' else 'INT'}{spec['num_bits']}"
            if is_fp8 != (label == "FP8"):
                raise other_format(entry.file, entry, f"and not in its group's {label} either")
            self.dequantized[label].append(module)
            return partial(targets.decompress, self.config, group, entry)
        if not is_fp8 or "weight_zero_point" in entry.parts:
            raise other_format(entry.file, entry, "and not symmetric FP8 either")
        self.dequantized["FP8"].append(module)
        return partial(foreign.scaled_fp8, entry, self.config.get("weight_block_size"))

    def add_floats(self, name: str) -> None:
        supply = self.supplies[name]
        is_float = self.supplies.state[name].is_floating_point()
        for entry in supply.entries:
            # transformers would cast these without a word.
            if type(entry) is Stored and is_float and entry.dtype.startswith(("I", "U", "F8")):
                raise unsupported(
                    entry.file, f"{entry}, which belongs to a layer in another format"
                )
        if not supply.is_native:
            self.plan.floats[name] = [self._reader(each, layer_of(name)) for each in supply.entries]

    def check_other_modules(self) -> None:
        # This goes by the model's modules, since one that is tied has no tensor of its own.
        for name, module in self.model.named_modules() if self.transforms else ():
            supply = self.supplies.get(f"{name}.weight")
            is_packed = supply is not None and isinstance(supply.entries[0], StoredWeight)
            is_new = supply is None and not self.source.fits_exactly  # such as another head
            if not (is_packed or is_new or name in self.plan.layers):
                layer = targets.as_linear(module) if is_experts(module) else module
                if self._rotations(self.source.names_of(name), layer):
                    raise unsupported(self.file, f"a transform on {name!r}, which is not MXFP4")

    def check_strays(self) -> None:
        cache, unused = [], []
        for entry in self.supplies.strays:
            if entry.name in self.unused_scales:
                continue
            self.source.check_stray(entry)
            if is_cache_scale(entry.name):
                cache.append(entry.name)
            elif self.source.is_extra_layer(entry.name):
                unused.append(layer_of(entry.name))
            elif not entry.name.endswith((".inv_freq", ".position_ids")):  # older models' buffers
                unused.append(entry.name)
        if cache:
            self.plan.notes.append(
                f"has cache scales, but the cache is not quantised: {_some(cache)}"
            )
        if unused:
            self.plan.notes.append(f"has tensors that the model does not use: {_some(unused)}")

    def add_notes(self) -> None:
        for label, modules in self.dequantized.items():
            self.plan.notes.append(
                f"has layers that run as floats, dequantised from {label}: {_some(modules)}"
            )
        if count := sum(layer.scheme.has_other_scales for layer in self.plan.layers.values()):
            self.plan.notes.append(
                f"was made for other FP8 activation scales in {count} of its layers. mxfp4 scales "
                "each token by a power of two instead, so its roundings differ."
            )


def _dequantize(weight: StoredWeight) -> Tensor:
    return read_weight(weight).dequantize(torch.float32)


def make_plan(source: Source, activations: Activations | None = None) -> Plan:
    """`activations` overrides the checkpoint's own modes."""
    planner, packed = _Planner(source, activations), defaultdict(list)
    for name, supply in planner.supplies.items():
        if any(isinstance(entry, StoredWeight) for entry in supply.entries):
            packed[layer_of(name)].append(name)
        else:
            planner.add_floats(name)
    for module, parameters in packed.items():
        planner.add_packed(module, parameters)
    planner.check_other_modules()
    planner.check_strays()
    planner.add_notes()
    return planner.plan
