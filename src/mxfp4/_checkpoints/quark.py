"""The `quantization_config` of AMD Quark."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from mxfp4._checkpoints.schemes import (
    Scheme,
    refuse_fields,
    refuse_unknown,
    require_fields,
    unsupported,
)
from mxfp4._core.format import BLOCK, Rule

METHOD = "quark"

_MXFP4: dict[str, tuple[object, ...]] = {
    "dtype": ("fp4",),
    "group_size": (BLOCK,),
    "scale_format": ("e8m0",),
    "ch_axis": (-1, 1),
    "qscheme": ("per_group", None),
    "round_method": ("half_even", None),
}
_ANY_FP8: dict[str, tuple[object, ...]] = {
    "symmetric": (True, None),
    "qscheme": ("per_tensor", "per_channel", "per_group"),
    "round_method": ("half_even", None),
}
# Quark's "ceil" rounds the exponent of the largest magnitude up, as ours does.
_RULES: dict[str | None, Rule] = {None: "even", "even": "even", "floor": "floor", "ceil": "ceil"}
# These only change the weights that are stored. A rotation does unless it asks for more.
_OFFLINE_ALGORITHMS = (
    "autoround", "autosmoothquant", "awq", "gptaq", "gptq", "qronos", "rotation", "smooth",
)  # fmt: skip

# The settings that we follow, and those that mean nothing once the weights are stored.
_MODEL_KEYS = (
    "quant_method", "global_quant_config", "layer_quant_config", "layer_type_quant_config",
    "algo_config", "exclude", "export", "kv_cache_post_rope", "pack_method", "quant_mode",
    "version",
    "kv_cache_quant_config",  # the cache is left unquantised
)  # fmt: skip
_EXPORT_KEYS = (
    "kv_cache_group", "min_kv_scale", "pack_method", "weight_format", "weight_merge_groups",
)  # fmt: skip
_LAYER_KEYS = ("weight", "input_tensors", "target_device")
_TENSOR_KEYS = (
    *_MXFP4, "is_dynamic", "scale_calculation_mode", "enable_buffer_reuse", "max_input_numel",
    "mx_element_dtype", "observer_cls", "scale_type", "symmetric", "zero_point_type",
)  # fmt: skip


def check_transforms(file: Path, config: Mapping[str, Any]) -> None:
    """Refuses algorithms that leave work for run time. The others only changed the weights."""
    for algorithm in config.get("algo_config") or ():
        online = any(algorithm.get(key) for key in ("online_r1_rotation", "r3", "r4"))
        if online or algorithm.get("name") not in _OFFLINE_ALGORITHMS:
            raise unsupported(file, f"Quark's transform {algorithm.get('name')!r}")


def has_mxfp4(config: Mapping[str, Any]) -> bool:
    sections = (config.get(key) or {} for key in ("layer_quant_config", "layer_type_quant_config"))
    layers = [one for each in sections for one in each.values()]
    layers.append(config.get("global_quant_config") or {})
    weights = (layer["weight"] for layer in layers if isinstance(layer.get("weight"), dict))
    return any(all(each.get(key) in _MXFP4[key] for key in _MXFP4) for each in weights)


def _feeds_the_cache(config: Mapping[str, Any], names: Sequence[str]) -> bool:
    """Quark records a quantised cache as the quantised outputs of the key and value layers."""
    patterns = [*(config.get("kv_cache_quant_config") or ())]
    patterns += (config.get("export") or {}).get("kv_cache_group") or ()
    return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)


def check_model(file: Path, config: Mapping[str, Any]) -> None:
    refuse_fields(file, "a model", config, ("softmax_quant_spec",))
    refuse_unknown(file, "a model", config, _MODEL_KEYS)
    refuse_unknown(file, "an export", config.get("export") or {}, _EXPORT_KEYS)


def layer_config(config: Mapping[str, Any], names: Sequence[str]) -> Any:
    by_name = config.get("layer_quant_config") or {}
    patterns = (p for p in by_name if any(fnmatchcase(name, p) for name in names))
    pattern = next((name for name in names if name in by_name), None) or next(patterns, None)
    if pattern is not None:
        return by_name[pattern]
    by_type = config.get("layer_type_quant_config") or {}
    return by_type.get("Linear") or config["global_quant_config"]


def fp8_block(file: Path, config: Mapping[str, Any], names: Sequence[str]) -> list[int] | None:
    """The rows and columns that share a scale, if the layer's own settings give them."""
    weight = layer_config(config, names).get("weight") or {}
    if weight.get("qscheme") == "per_block":
        return list(weight["block_size"])
    if weight.get("qscheme") == "per_channel":  # a square weight's scales would fit either axis
        require_fields(file, f"the weight of {names[0]!r}", weight, {"ch_axis": (0, -2)})
    return [1, weight["group_size"]] if weight.get("qscheme") == "per_group" else None


def scheme(file: Path, config: Mapping[str, Any], names: Sequence[str]) -> Scheme:
    """`names` are the layer's, in the file and in the model."""
    layer, settings = names[0], layer_config(config, names)
    if _feeds_the_cache(config, names):
        settings = {**settings, "output_tensors": None}
    refuse_fields(file, repr(layer), settings, ("output_tensors", "bias"))
    refuse_unknown(file, repr(layer), settings, _LAYER_KEYS)
    weight, inputs = settings["weight"], settings.get("input_tensors")
    if isinstance(weight, list) or isinstance(inputs, list):
        raise unsupported(file, f"{layer!r}, which is quantised in several stages")
    require_fields(file, f"the weight of {layer!r}", weight, _MXFP4)
    refuse_unknown(file, f"the weight of {layer!r}", weight, _TENSOR_KEYS)
    is_fp8 = bool(inputs) and inputs.get("dtype") == "fp8_e4m3"
    if inputs:
        allowed = _ANY_FP8 if is_fp8 else _MXFP4 | {"ch_axis": (-1,), "is_dynamic": (True,)}
        require_fields(file, f"the input of {layer!r}", inputs, allowed)
        refuse_unknown(file, f"the input of {layer!r}", inputs, _TENSOR_KEYS)
    mode = (weight if is_fp8 else inputs or weight).get("scale_calculation_mode")
    if mode not in _RULES:
        raise unsupported(file, f"{layer!r} with scale_calculation_mode = {mode!r}")
    if is_fp8:  # even Quark's MXFP8 differs, since its rules clip a block's largest values
        return Scheme("fp8", _RULES[mode], has_other_scales=True)
    return Scheme("mxfp4" if inputs else "unquantized", _RULES[mode])
