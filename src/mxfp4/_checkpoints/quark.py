"""The `quantization_config` of AMD Quark."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from mxfp4._checkpoints.schemes import Scheme, refuse_fields, require_fields, unsupported
from mxfp4._core.format import BLOCK, Rule

METHOD = "quark"

_MXFP4: dict[str, tuple[object, ...]] = {
    "dtype": ("fp4",),
    "group_size": (BLOCK,),
    "scale_format": ("e8m0",),
    "ch_axis": (-1, 1),
    "round_method": ("half_even", None),
}
# Quark's "ceil" rounds the exponent of the largest magnitude up, as ours does.
_RULES: dict[str | None, Rule] = {None: "even", "even": "even", "floor": "floor", "ceil": "ceil"}


def check_transforms(file: Path, config: Mapping[str, Any]) -> None:
    """Refuses algorithms that leave work for run time. The others only changed the weights."""
    for algorithm in config.get("algo_config") or ():
        online = any(algorithm.get(key) for key in ("online_r1_rotation", "r3", "r4"))
        if online or algorithm.get("name") in ("quarot", "svdquant"):
            raise unsupported(file, f"Quark's transform {algorithm.get('name')!r}")


def check_model(file: Path, config: Mapping[str, Any]) -> None:
    refuse_fields(file, "a model", config, ("kv_cache_quant_config", "softmax_quant_spec"))


def _layer_config(config: Mapping[str, Any], layer: str) -> Any:
    by_name = config.get("layer_quant_config") or {}
    pattern = (
        layer if layer in by_name else next((p for p in by_name if fnmatchcase(layer, p)), None)
    )
    if pattern is not None:
        return by_name[pattern]
    by_type = config.get("layer_type_quant_config") or {}
    return by_type.get("Linear") or config["global_quant_config"]


def scheme(file: Path, config: Mapping[str, Any], layer: str) -> Scheme:
    settings = _layer_config(config, layer)
    refuse_fields(file, repr(layer), settings, ("output_tensors", "bias"))
    weight, inputs = settings["weight"], settings.get("input_tensors")
    if isinstance(weight, list) or isinstance(inputs, list):
        raise unsupported(file, f"{layer!r}, which is quantised in several stages")
    require_fields(file, f"the weight of {layer!r}", weight, _MXFP4)
    if inputs:
        allowed = _MXFP4 | {"ch_axis": (-1,), "is_dynamic": (True,)}
        require_fields(file, f"the input of {layer!r}", inputs, allowed)
    mode = (inputs or weight).get("scale_calculation_mode")
    if mode not in _RULES:
        raise unsupported(file, f"{layer!r} with scale_calculation_mode = {mode!r}")
    return Scheme("mxfp4" if inputs else "unquantized", _RULES[mode])
