"""Builds a transformers model from an MXFP4 checkpoint."""

import logging
import os
from functools import partial
from typing import Any

import torch
import transformers

from mxfp4._checkpoints import compressed_tensors, quark, rotations
from mxfp4._checkpoints.checkpoint import read_weight
from mxfp4._checkpoints.compressed_tensors import Transforms
from mxfp4._checkpoints.files import (
    CheckpointError,
    Stored,
    StoredWeight,
    interpreting,
    layer_of,
    read_json,
)
from mxfp4._checkpoints.schemes import Scheme, unsupported
from mxfp4._core.text import printable
from mxfp4._integrations.quantized_models import finish
from mxfp4._integrations.transformers import targets
from mxfp4._integrations.transformers.config import read_config
from mxfp4._integrations.transformers.source import Source
from mxfp4._layers.linear import Linear
from mxfp4._layers.selection import why_irreplaceable

_READERS = {reader.METHOD: reader for reader in (quark, compressed_tensors)}
_GENERATION_CONFIG = "generation_config.json"


def _packed_experts(weight: StoredWeight) -> CheckpointError:
    return unsupported(
        weight.file, f"packed experts yet, such as {weight.name!r}; mxfp4.load reads them"
    )


def _weights(source: Source) -> list[StoredWeight]:
    weights = [entry for entry in source.entries.values() if isinstance(entry, StoredWeight)]
    if not weights:
        raise CheckpointError(
            source.folder,
            "it has no MXFP4 weights; quantise it with `mxfp4 convert`, or as it loads with "
            "mxfp4.nn.TransformersConfig",
        )
    for weight in weights:
        if len(weight.shape) != 2:
            raise _packed_experts(weight)
    return weights


def _check_settings(source: Source) -> None:
    file, config = source.config_file, source.quantization
    with interpreting(file, "quantization_config"):
        if not (reader := _READERS.get(config.get("quant_method", ""))):
            raise unsupported(
                file,
                f"a model with quant_method = {config.get('quant_method')!r}; it runs "
                f"{' and '.join(map(repr, _READERS))}, and mxfp4.load reads the tensors of others",
            )
        reader.check_model(file, config)


def _scheme(source: Source, layer: str) -> Scheme:
    file, config, names = source.config_file, source.quantization, source.names_of(layer)
    with interpreting(file, "quantization_config"):
        if config["quant_method"] == quark.METHOD:
            return quark.scheme(file, config, names)
        return targets.scheme(file, config, names, source.skeleton.get_submodule(layer))


def _layer(source: Source, weight: StoredWeight) -> str:
    """The name of the module that the weight is for."""
    name = source.parameter_names.get(weight.name)
    if name is None and "experts" in weight.name.split("."):  # transformers fuses them
        raise _packed_experts(weight)
    if name is None:
        raise unsupported(weight.file, f"{weight.name!r}: the model has no layer for it as it is")
    if reason := why_irreplaceable(source.skeleton, layer_of(name)):
        raise unsupported(weight.file, f"{weight.name!r} in MXFP4: {reason}")
    return layer_of(name)


def _mark_rotations(
    source: Source, transforms: Transforms, weights: dict[str, StoredWeight]
) -> None:
    # This goes by the model's modules, since one that is tied has no tensor of its own.
    for name, module in source.skeleton.named_modules():
        with interpreting(source.config_file, "quantization_config"):
            is_among = partial(targets.is_among, source.names_of(name), module)
            count = compressed_tensors.rotations(transforms, is_among)
        if name in weights:
            weights[name] = rotations.marked(source.config_file, weights[name], count)
        elif count:
            raise unsupported(source.config_file, f"a transform on {name!r}, which is not MXFP4")


def _check_other_tensors(source: Source) -> None:
    """Refuses what transformers would load without a word, but with the wrong meaning."""
    modules = dict(source.skeleton.named_modules())
    floats = {name for name, t in source.skeleton.state_dict().items() if t.is_floating_point()}
    for stored, entry in source.entries.items():
        if not isinstance(entry, Stored):
            continue
        is_scale = stored.endswith((".weight_scale", ".weight_scale_inv"))
        is_integer = entry.dtype.startswith(("I", "U"))
        would_be_cast = is_integer and source.parameter_names.get(stored) in floats
        if is_scale or would_be_cast or entry.dtype.startswith("F8"):
            raise unsupported(entry.file, f"{entry}, which belongs to a layer in another format")
        if stored not in source.parameter_names:
            parts = stored.split(".")
            owners = (".".join(parts[:end]) for end in range(1, len(parts)))
            if any(isinstance(modules.get(owner), torch.nn.Linear) for owner in owners):
                raise unsupported(entry.file, f"a layer with the unknown tensor {entry}")


def _generation_config(source: Source) -> Any:
    file = source.folder / _GENERATION_CONFIG
    if not os.path.lexists(file):
        return None
    with interpreting(file, "the generation config"):
        return transformers.GenerationConfig.from_dict(read_json(file))


def quantized_layers(source: Source) -> dict[str, tuple[StoredWeight, Scheme]]:
    """By the model's name for each. Refuses a checkpoint that cannot be run."""
    transforms = rotations.declared(source.config_file, source.quantization)
    rotations.take_matrices(source.entries, transforms)
    stored = _weights(source)
    _check_settings(source)
    weights = {_layer(source, weight): weight for weight in stored}
    schemes = {layer: _scheme(source, layer) for layer in weights}
    for layer, scheme in schemes.items():
        if scheme.has_other_scales:  # our kernels find each token's scale themselves
            source.entries.pop(f"{layer_of(weights[layer].name)}.input_scale", None)
    _mark_rotations(source, transforms, weights)
    _check_other_tensors(source)
    return {layer: (weight, schemes[layer]) for layer, weight in weights.items()}


def load_model(source: Source, device: torch.device, dtype: torch.dtype | None) -> Any:
    layers = quantized_layers(source)
    config = read_config(source.config_file, source.settings)
    dtype = dtype or config.dtype or torch.bfloat16
    # transformers loads the other tensors. For each MXFP4 weight it gets a stand-in of the right
    # shape that occupies one element, and NaN would show if that were ever used.
    stand_in = torch.full((), torch.nan, dtype=dtype, device="cpu")
    state = {
        name: entry.read() if isinstance(entry, Stored) else stand_in.expand(entry.shape)
        for name, entry in source.entries.items()
    }
    model = type(source.skeleton).from_pretrained(
        None,
        config=config,
        state_dict=state,
        dtype=dtype,
        generation_config=_generation_config(source),
        use_kernels=False,  # they are code from the Hub
    )
    del state
    for name, (weight, scheme) in layers.items():
        packed = read_weight(weight).to(device)
        layer = Linear._replacing(
            model.get_submodule(name), packed, scheme.activations, scheme.rule
        )
        model.set_submodule(name, layer)
    if count := sum(scheme.has_other_scales for _, scheme in layers.values()):
        logging.getLogger("mxfp4").warning(
            "%s was made for other FP8 activation scales in %d of its layers. mxfp4 scales each "
            "token by a power of two instead, so its roundings differ.",
            printable(source.folder),
            count,
        )
    model.name_or_path = model.config.name_or_path = str(source.folder)
    finish(model)
    return model.to(device)
