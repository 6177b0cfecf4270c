"""Reads and writes the `quantization_config` of compressed-tensors.

The format has no field for a scale rule, so we add one, which its own readers pass over:

    "mxfp4": {"version": 1, "rules": {"group_0": "rceil"}}
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from mxfp4._checkpoints.files import CheckpointError
from mxfp4._checkpoints.schemes import Scheme, refuse_fields, require_fields, unsupported
from mxfp4._core.format import BLOCK, RULE_CARRIES
from mxfp4._core.rotation import HADAMARD
from mxfp4._layers.linear import Linear

METHOD = "compressed-tensors"

_FORMAT = "mxfp4-pack-quantized"
_EXTENSION = "mxfp4"
_EXTENSION_VERSION = 1
_LAYER_CLASS = "Linear"
_REGEX = "re:"
_MXFP4 = {
    "num_bits": 4,
    "type": "float",
    "strategy": "group",
    "group_size": BLOCK,
    "symmetric": True,
    "scale_dtype": "torch.uint8",
}
_ALLOWED: dict[str, tuple[object, ...]] = {key: (value,) for key, value in _MXFP4.items()} | {
    "symmetric": (True, None),
    "scale_dtype": ("torch.uint8", None),
}
_FUSED_LOCATIONS = ("weight_input", "weight_output")
_HADAMARD: dict[str, tuple[object, ...]] = {
    "type": ("hadamard",),
    "head_dim": (BLOCK,),
    "randomize": (False, None),
    "requires_grad": (False, None),
}
# transformers' own loader drops transform_config, and would run rotated weights on unrotated
# inputs. It alone unwraps a nested quantization_config, so an invalid one stops it with this text.
_TRANSFORMERS_STOP = {
    "config_groups": {"These weights are rotated: open them with mxfp4 from_pretrained": None}
}


def _closeness(layer: str, targets: str | Iterable[str] | None, is_linear: bool = True) -> int:
    """3 if a target is the layer's name, 2 if it is a pattern for it, 1 if its class, else 0."""
    best = 0
    for target in [targets] if isinstance(targets, str) else targets or ():
        if target == layer:
            return 3
        if target.startswith(_REGEX):
            try:
                best = 2 if re.match(target.removeprefix(_REGEX), layer) else best
            except re.error as error:
                raise ValueError(f"{target!r} is no regular expression: {error}") from None
        elif target == _LAYER_CLASS and is_linear:
            best = max(best, 1)
    return best


def online_transforms(file: Path, config: Mapping[str, Any]) -> dict[str, list[Any]]:
    """By name, where each transform acts at run time. Refuses all but our rotation of inputs."""
    found = {}
    transforms = (config.get("transform_config") or {}).get("config_groups") or {}
    for name, transform in transforms.items():
        what = f"the transform {name!r} ({transform.get('type')})"
        online = [use for use in transform["apply"] if use["location"] not in _FUSED_LOCATIONS]
        known = transform.get("type") in ("hadamard", "random-hadamard", "random-matrix")
        if online or not known:
            require_fields(file, what, transform, _HADAMARD)
        for use in online:
            require_fields(file, what, use, {"location": ("input",)})
        if online:
            found[name] = online
    return found


def rotations(transforms: Mapping[str, list[Any]], layer: str, is_linear: bool = True) -> int:
    """How many times the module's input is rotated."""
    return sum(
        not _closeness(layer, use.get("ignore"), is_linear)
        for uses in transforms.values()
        for use in uses
        if _closeness(layer, use["targets"], is_linear)
    )


def check_model(file: Path, config: Mapping[str, Any]) -> None:
    refuse_fields(file, "a model", config, ("kv_cache_scheme", "moe_sparsity_config"))
    sparsity = config.get("sparsity_config") or {}
    require_fields(file, "sparsity_config", sparsity, {"format": ("dense", None)})
    if (version := config.get(_EXTENSION, {}).get("version", 1)) != _EXTENSION_VERSION:
        raise CheckpointError(file, f"it was saved in format {version}; upgrade mxfp4")


def scheme(file: Path, config: Mapping[str, Any], layer: str) -> Scheme:
    groups = config["config_groups"]
    closeness = {name: _closeness(layer, group["targets"]) for name, group in groups.items()}
    if not any(closeness.values()):
        raise CheckpointError(file, f"{layer!r} is stored in MXFP4, but no config group targets it")
    name = max(closeness, key=closeness.__getitem__)
    group, inputs = groups[name], groups[name].get("input_activations")
    refuse_fields(file, repr(layer), group, ("output_activations",))
    require_fields(file, f"the weight of {layer!r}", group["weights"], _ALLOWED)
    if inputs:
        require_fields(file, f"the input of {layer!r}", inputs, _ALLOWED | {"dynamic": (True,)})
    rule = config.get(_EXTENSION, {}).get("rules", {}).get(name, "even")
    if rule not in RULE_CARRIES:
        raise unsupported(file, f"{layer!r} under the rule {rule!r}")
    return Scheme("mxfp4" if inputs else "unquantized", rule)


def _transform_config(targets: list[str], ignore: list[str]) -> dict[str, Any]:
    uses = [
        {"targets": targets, "ignore": ignore, "location": location, "inverse": inverse}
        for location, inverse in (("input", False), ("weight_input", True))
    ]
    transform = {key: values[0] for key, values in _HADAMARD.items()}
    return {"config_groups": {HADAMARD: transform | {"apply": uses, "precision": "torch.float32"}}}


def describe(model: torch.nn.Module) -> dict[str, Any]:
    """The config for a model's state dict."""
    by_scheme, rotated, ignore = defaultdict(list), [], []
    for name, module in model.named_modules():
        if isinstance(module, Linear):
            by_scheme[Scheme(module.activations, module.rule)].append(name)
            rotated += [name] if module.weight.rotation else []
        elif isinstance(module, torch.nn.Linear):
            ignore.append(name)

    def targets(names: list[str]) -> list[str]:
        return [_LAYER_CLASS] if len(names) == sum(map(len, by_scheme.values())) else names

    groups, rules = {}, {}
    for number, ((activations, rule), names) in enumerate(by_scheme.items()):
        rules[f"group_{number}"] = rule
        groups[f"group_{number}"] = {
            "format": _FORMAT,
            "targets": targets(names),
            "weights": _MXFP4 | {"dynamic": False},
            "input_activations": _MXFP4 | {"dynamic": True} if activations == "mxfp4" else None,
            "output_activations": None,
        }
    config = {
        "quant_method": METHOD,
        "format": _FORMAT,
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": ignore,
        "kv_cache_scheme": None,
        "sparsity_config": {},
        "transform_config": _transform_config(targets(rotated), ignore) if rotated else {},
        _EXTENSION: {"version": _EXTENSION_VERSION, "rules": rules},
    }
    return config | {"quantization_config": _TRANSFORMERS_STOP} if rotated else config
