"""Asks compressed-tensors which of a config's targets apply to a layer.

transformers renames some layers as it loads them, and a config may use either name.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from mxfp4._checkpoints import compressed_tensors
from mxfp4._checkpoints.files import CheckpointError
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


def scheme(
    file: Path, config: Mapping[str, Any], names: Sequence[str], module: torch.nn.Module
) -> Scheme:
    groups, layer = compressed_tensors.groups_by_target(config), names[0]
    winners = [target for name in names for target in _matched(name, module, list(groups))[:1]]
    if not winners:
        raise CheckpointError(file, f"{layer!r} is stored in MXFP4, but no config group targets it")
    # Between the two names, as for one, an exact name beats a pattern, which beats a class.
    exact = [target for target in winners if target in names]
    patterns = [target for target in winners if target.startswith("re:")]
    chosen = sorted({groups[target] for target in exact or patterns or winners})
    first, *others = {compressed_tensors.scheme(file, config, group, layer) for group in chosen}
    if others:
        raise CheckpointError(
            file,
            f"the config groups {' and '.join(map(repr, chosen))} disagree on {layer!r}, which "
            f"the model calls {names[-1]!r}; make one of them target it by its exact name",
        )
    return first
