"""Asks compressed-tensors which of a config's targets apply to a layer, and what they mean.

transformers renames some layers as it loads them, and a config may use either name.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mxfp4._checkpoints import compressed_tensors
from mxfp4._checkpoints.files import CheckpointError
from mxfp4._checkpoints.foreign import Foreign
from mxfp4._checkpoints.schemes import Scheme
from mxfp4._core import extras


def _matched(name: str, module: torch.nn.Module, targets: Sequence[str]) -> list[str]:
    """Closest first."""
    # Not imported above, because Quark's checkpoints and conversions do without it.
    extras.require("transformers", "running a compressed-tensors checkpoint", "compressed_tensors")
    from compressed_tensors.utils.match import match_targets

    matched: list[str] = match_targets(name, module, targets)
    return matched


def is_among(names: Sequence[str], module: torch.nn.Module, targets: Sequence[str]) -> bool:
    return any(_matched(name, module, targets) for name in names)


def as_linear(module: torch.nn.Module) -> torch.nn.Module:
    """To a checkpoint's producer, experts were linear layers. So is a Conv1D, to us."""
    return module if isinstance(module, torch.nn.Linear) else _linear_named(type(module).__name__)


@cache
def _linear_named(name: str) -> torch.nn.Module:
    linear: torch.nn.Module = type(name, (torch.nn.Linear,), {})(1, 1, device="meta")
    return linear


def groups(
    file: Path, config: Mapping[str, Any], names: Sequence[str], module: torch.nn.Module
) -> list[str]:
    """The config group of a quantised layer, or one for each of its names."""
    by_target = compressed_tensors.groups_by_target(config)
    winners = [target for name in names for target in _matched(name, module, list(by_target))[:1]]
    if not winners:
        raise CheckpointError(file, f"{names[0]!r} is quantised, but no config group targets it")
    # Between the two names, as for one, an exact name beats a pattern, which beats a class.
    exact = [target for target in winners if target in names]
    patterns = [target for target in winners if target.startswith("re:")]
    return sorted({by_target[target] for target in exact or patterns or winners})


def scheme(
    file: Path, config: Mapping[str, Any], names: Sequence[str], module: torch.nn.Module
) -> Scheme:
    chosen, layer = groups(file, config, names, module), names[0]
    first, *others = {compressed_tensors.scheme(file, config, group, layer) for group in chosen}
    if others:
        raise CheckpointError(
            file,
            f"the config groups {' and '.join(map(repr, chosen))} disagree on {layer!r}, which "
            f"the model calls {names[-1]!r}; make one of them target it by its exact name",
        )
    return first


def decompress(config: Mapping[str, Any], group: str, weight: Foreign) -> Tensor:
    """Has compressed-tensors decode a weight in one of its other formats."""
    from compressed_tensors.compressors import decompress_module
    from compressed_tensors.quantization import QuantizationScheme

    layer: Any = torch.nn.Linear(1, 1, bias=False, device="meta")
    del layer.weight
    for name, part in weight.parts.items():
        setattr(layer, name, torch.nn.Parameter(part.read(), requires_grad=False))
    try:
        layer.quantization_scheme = QuantizationScheme.model_validate(
            config["config_groups"][group]
        )
        decompress_module(layer)
        values: Tensor = layer.weight.data
    except Exception as error:  # each format fails in its own way
        raise CheckpointError(
            weight.file, f"compressed-tensors cannot decode {weight} as {group!r}: {error!r}"
        ) from error
    return values
