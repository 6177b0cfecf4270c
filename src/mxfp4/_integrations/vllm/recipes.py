"""What a checkpoint's config says of one of vLLM's layers.

vLLM renames layers and fuses them. Its own matchers settle ties otherwise than the producers do,
and can give a fused layer the settings of its first part, so each part is looked up here.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from enum import Enum
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from compressed_tensors.utils.match import match_targets

from mxfp4._checkpoints import compressed_tensors, published, quark, rotations
from mxfp4._checkpoints.files import CONFIG, CheckpointError, interpreting
from mxfp4._checkpoints.schemes import Scheme, unsupported
from mxfp4._core.rotation import HADAMARD, Rotation
from mxfp4._layers import state

FILE = Path(CONFIG)
_T = TypeVar("_T")
# Gives targets the names that they have in vLLM's model.
Rename = Callable[[dict[str, Any]], dict[str, Any]]

# To a config, every layer that we can run is of this class, and so is each part of an expert.
_LINEAR = torch.nn.Linear(1, 1, bias=False, device="meta")


class Site(NamedTuple):
    """One of vLLM's layers."""

    name: str
    parts: Sequence[str]  # the checkpoint's layers that it is made of
    has_experts: bool = False


class Recipe(NamedTuple):
    """How a layer is stored and run."""

    scheme: Scheme
    codes: str  # the name of that tensor
    rotation: Rotation | None = None
    transforms: tuple[str, ...] = (HADAMARD,)  # the names under which a matrix may be stored
    is_stacked: bool = False  # whether one stored tensor is known to hold all the experts


class NotOurs(Enum):
    FLOATS = "floats"
    OTHER_FORMAT = "another format"


def _agreed(site: Site, what: str, values: Iterable[_T]) -> _T:
    (first, value), *others = zip(site.parts, values, strict=True)
    for part, other in others:
        if other != value:
            raise unsupported(
                FILE,
                f"{site.name!r} in vLLM, which makes one layer of {first!r} and {part!r}: they "
                f"differ in {what}; convert the model with the same settings for both",
            )
    return value


class Reader(ABC):
    """Checks a whole `quantization_config`, and then answers for each layer."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = dict(config)
        self._transforms = rotations.declared(FILE, config)
        with interpreting(FILE, "quantization_config"):
            self._read()

    def recipe(self, site: Site) -> Recipe | NotOurs:
        with interpreting(FILE, "quantization_config"):
            return self._recipe(site)

    @abstractmethod
    def _read(self) -> None: ...

    @abstractmethod
    def _recipe(self, site: Site) -> Recipe | NotOurs: ...

    def rename(self, rename: Rename) -> None:  # noqa: B027 (a config may name no layers)
        """Adds vLLM's names. The old ones stay, since the parts of a fused layer keep theirs."""

    def check_all_found(self) -> None:  # noqa: B027
        """Called once the whole model has been built."""


class _Targets:
    """A list of compressed-tensors' targets, each standing for a value."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self._hold(dict(values))

    @classmethod
    def of(cls, targets: Iterable[str]) -> "_Targets":
        return cls({target: target for target in targets})

    def _hold(self, values: dict[str, str]) -> None:
        self._values = values
        # Exact names are looked up, since a mixture can list tens of thousands.
        self._patterns = [target for target in values if target.startswith("re:")]
        classes = match_targets("", _LINEAR, [target for target in values if target.isidentifier()])
        self._by_class = values[classes[0]] if classes else None

    def rename(self, rename: Rename) -> None:
        self._hold(rename(self._values) | self._values)

    def _by_name(self, name: str) -> str | None:
        found = [name] if name in self._values else match_targets(name, _LINEAR, self._patterns)
        return self._values[found[0]] if found else None

    def closest(self, site: Site) -> list[str | None]:
        """For each part. The whole layer's name counts only if no part is named."""
        found = [self._by_name(part) for part in site.parts]
        default = self._by_class if any(found) else self._by_name(site.name) or self._by_class
        return [value or default for value in found]


class CompressedTensorsReader(Reader):
    def _read(self) -> None:
        config = self._config
        compressed_tensors.check_model(FILE, config)
        if not compressed_tensors.has_mxfp4(config):
            raise _no_mxfp4()
        self._groups = _Targets(compressed_tensors.groups_by_target(config))
        self._ignored = _Targets.of(config.get("ignore") or ())
        self._uses = [
            (name, _Targets.of(use.targets), _Targets.of(use.ignore))
            for name, uses in self._transforms.items()
            for use in uses
        ]
        self._unused = set(self._transforms)

    def rename(self, rename: Rename) -> None:
        lists = [self._groups, self._ignored, *(each for use in self._uses for each in use[1:])]
        for targets in lists:
            targets.rename(rename)

    def _scheme(self, group: str | None, layer: str) -> Scheme | NotOurs:
        settings = self._config["config_groups"].get(group, {})
        if group is None or not settings.get("weights"):
            return NotOurs.FLOATS
        if not compressed_tensors.has_mxfp4({"config_groups": {group: settings}}):
            return NotOurs.OTHER_FORMAT
        return compressed_tensors.scheme(FILE, self._config, group, layer)

    def _rotation(self, site: Site) -> Rotation | None:
        counts = [0] * len(site.parts)
        for name, targets, ignored in self._uses:
            pairs = zip(targets.closest(site), ignored.closest(site), strict=True)
            for part, (target, exception) in enumerate(pairs):
                if target and not exception:
                    counts[part] += 1
                    self._unused.discard(name)
        if (count := _agreed(site, "rotation", counts)) > 1:
            raise unsupported(FILE, f"{site.name!r}, whose input has several transforms")
        return HADAMARD if count else None

    def _recipe(self, site: Site) -> Recipe | NotOurs:
        pairs = zip(self._groups.closest(site), self._ignored.closest(site), strict=True)
        groups = [None if exception else group for group, exception in pairs]
        schemes = {group: self._scheme(group, site.name) for group in dict.fromkeys(groups)}
        scheme = _agreed(site, "format, mode or rule", (schemes[group] for group in groups))
        rotation = self._rotation(site)
        if isinstance(scheme, Scheme):
            return Recipe(scheme, state.CODES, rotation, tuple({HADAMARD, *self._transforms}))
        if rotation:
            raise unsupported(FILE, f"a transform on {site.name!r}, which is not MXFP4")
        return scheme

    def check_all_found(self) -> None:
        # Its targets may be patterns for names that vLLM has changed.
        for name in sorted(self._unused):
            raise unsupported(FILE, f"the transform {name!r}: it names none of vLLM's layers")


def _is_among(name: str, patterns: Collection[str]) -> bool:
    return any(
        re.match(pattern[3:], name) if pattern.startswith("re:") else fnmatchcase(name, pattern)
        for pattern in patterns
    )


class QuarkReader(Reader):
    def _read(self) -> None:
        quark.check_model(FILE, self._config)
        if not quark.has_mxfp4(self._config):
            raise _no_mxfp4()
        self._exclude(self._config.get("exclude") or ())
        self._config["layer_quant_config"] = self._config.get("layer_quant_config") or {}

    def _exclude(self, names: Iterable[str]) -> None:
        self._excluded = dict.fromkeys(names)
        self._patterns = [name for name in self._excluded if re.search(r"^re:|[*?[]", name)]

    def rename(self, rename: Rename) -> None:
        self._exclude(rename(self._excluded) | self._excluded)
        # The first pattern that fits wins, so each stays in its place.
        self._config["layer_quant_config"] = {
            name: settings
            for old, settings in self._config["layer_quant_config"].items()
            for name in (old, *rename({old: settings}))
        }

    def _scheme(self, names: Sequence[str]) -> Scheme | NotOurs:
        if any(name in self._excluded or _is_among(name, self._patterns) for name in names):
            return NotOurs.FLOATS
        settings = quark._layer_config(self._config, names)
        if not quark.has_mxfp4({"global_quant_config": settings}):
            return NotOurs.OTHER_FORMAT
        return quark.scheme(FILE, self._config, names)

    def _recipe(self, site: Site) -> Recipe | NotOurs:
        # A pattern such as "*up_proj" is not meant for the layer that vLLM fuses of gate and up.
        is_named = site.name in self._excluded or site.name in self._config["layer_quant_config"]
        whole = (site.name,) if site.has_experts or is_named else ()
        schemes = (self._scheme((part, *whole)) for part in site.parts)
        scheme = _agreed(site, "format, mode or rule", schemes)
        return Recipe(scheme, "weight") if isinstance(scheme, Scheme) else scheme


class GptOssReader(Reader):
    """For the format in which gpt-oss is published."""

    def _read(self) -> None:
        published.check_model(FILE, self._config)

    def _recipe(self, site: Site) -> Recipe | NotOurs:
        if not site.has_experts:
            return NotOurs.FLOATS
        return Recipe(published.SCHEME, "weight", is_stacked=True)


def _no_mxfp4() -> CheckpointError:
    return CheckpointError(FILE, "it has no MXFP4 weights; leave out --quantization")
