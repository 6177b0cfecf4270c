"""What a config says of one layer, whoever wrote it."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mxfp4._checkpoints.files import CheckpointError
from mxfp4._core.format import Activations, Rule


class Scheme(NamedTuple):
    activations: Activations
    rule: Rule
    # Whether it was made for FP8 activations whose scales round them otherwise than ours do.
    has_other_scales: bool = False


def unsupported(file: Path, what: str) -> CheckpointError:
    return CheckpointError(file, f"mxfp4 cannot run {what}")


def require_fields(
    file: Path, what: str, spec: Mapping[str, Any], allowed: Mapping[str, tuple[object, ...]]
) -> None:
    """Refuses a spec unless each field has an allowed value. An absent field counts as None."""
    for key, values in allowed.items():
        if spec.get(key) not in values:
            raise unsupported(
                file, f"{what} with {key} = {spec.get(key)!r}; it needs {values[0]!r}"
            )


def refuse_unknown(file: Path, what: str, spec: Mapping[str, Any], known: Collection[str]) -> None:
    """Any setting could change the numbers, unless it is null, false or empty."""
    for key, value in spec.items():
        if value and key not in known:
            raise unsupported(file, f"{what} with {key!r}, a setting that it does not know")


def refuse_fields(file: Path, what: str, spec: Mapping[str, Any], keys: tuple[str, ...]) -> None:
    for key in keys:
        if spec.get(key):
            raise unsupported(file, f"{what} with {key}")
