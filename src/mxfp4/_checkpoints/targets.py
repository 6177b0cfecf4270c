"""Which of a config's targets apply to a layer: by its name, a "re:" pattern or its class."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from mxfp4._core import extras

# Gives targets the names that they have in a model that has renamed its layers.
Rename = Callable[[dict[str, Any]], dict[str, Any]]


@cache
def linear_named(name: str) -> torch.nn.Module:
    """To a checkpoint's producer, each expert's layers were linear. So is a Conv1D, to us."""
    linear: torch.nn.Module = type(name, (torch.nn.Linear,), {})(1, 1, device="meta")
    return linear


class Site(NamedTuple):
    """One of a model's layers. Loaders rename and fuse them, and a config may use any name."""

    name: str  # in the model
    parts: Sequence[str]  # the checkpoint's layers that it is made of
    has_experts: bool = False
    module: torch.nn.Module = linear_named("Linear")  # only its class is looked at

    @property
    def is_fused(self) -> bool:
        return self.has_experts or len(self.parts) > 1


def _closest(name: str, module: torch.nn.Module, targets: list[str]) -> str:
    # Not imported above: `mxfp4.load`, conversions and Quark's checkpoints never choose a group.
    extras.require("transformers", "running a compressed-tensors checkpoint", "compressed_tensors")
    from compressed_tensors.utils.match import match_targets

    closest: str = match_targets(name, module, targets)[0]
    return closest


class Targets:
    """A list of compressed-tensors' targets, each standing for a value."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self._hold(dict(values))

    @classmethod
    def of(cls, targets: Iterable[str]) -> "Targets":
        return cls({target: target for target in targets})

    def _hold(self, values: dict[str, str]) -> None:
        # Exact names are looked up, since a mixture can list tens of thousands.
        self._values = values
        self._patterns = {each: re.compile(each[3:]) for each in values if each.startswith("re:")}

    def rename(self, rename: Rename) -> None:
        self._hold(rename(self._values) | self._values)

    def _fitting(self, name: str) -> dict[str, list[str]]:
        found = [name] if name in self._values else []
        found += (target for target, pattern in self._patterns.items() if pattern.match(name))
        return {name: found} if found else {}

    def _by_name(self, site: Site) -> list[dict[str, list[str]]]:
        """For each part, the targets that fit each of its names."""
        found, whole = [self._fitting(part) for part in site.parts], self._fitting(site.name)
        if not site.is_fused:
            return [found[0] | whole]
        # A pattern such as ".*up_proj" fits gate_up_proj, but is not meant for the gate.
        return found if any(found) else [whole] * len(found)

    def _by_class(self, site: Site) -> list[str]:
        kinds = (kind for kind in type(site.module).__mro__ if issubclass(kind, torch.nn.Module))
        return [kind.__name__ for kind in kinds if kind.__name__ in self._values]

    def cover(self, site: Site) -> list[bool]:
        """For each part, whether any target applies."""
        by_class = self._by_class(site)
        return [bool(found or by_class) for found in self._by_name(site)]

    def closest(self, site: Site) -> list[list[str]]:
        """For each part, the value of the closest target, or one for each of the part's names."""
        by_class, result = self._by_class(site), []
        for found in self._by_name(site):
            found = found or ({"": by_class} if by_class else {})
            winners = [_closest(name, site.module, targets) for name, targets in found.items()]
            exact = [target for target in winners if target in found]
            result.append(sorted({self._values[target] for target in exact or winners}))
        return result
