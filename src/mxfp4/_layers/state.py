"""A weight's entries in a state dict. They are the tensors that compressed-tensors stores:

    weight_packed              uint8 [N, K/2]      plain codes
    weight_scale               uint8 [N, K/32]     plain scales
    hadamard32_input.weight    float32 [32, 32]    H; present only if the weight is rotated
    pre_quant_scale            float [K]           the input's factors; only if the layer has them

Experts have one such weight for each product, with E as a further first dimension, and no factors.

safetensors drops a state dict's version, so a later format must also use other names.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mxfp4._core.rotation import HADAMARD, Rotation, hadamard_matrix
from mxfp4._core.tensor import MXFP4Tensor

VERSION = 1
CODES = "weight_packed"
SCALES = "weight_scale"
ROTATION = f"{HADAMARD}_input.weight"
PRE_QUANT_SCALE = "pre_quant_scale"
KEYS = (CODES, SCALES, ROTATION)


def saved_as_floats(key: str) -> str:
    return (
        f"it needs {CODES!r}, but the state dict has {key!r}. If that is from a quantised model, "
        'name its float layers to quantize_model, as in skip=["lm_head", "experts"]. If not, load '
        "it into the original model and then quantise, or use mxfp4.from_pretrained"
    )


def entries(prefix: str, weight: MXFP4Tensor) -> dict[str, Tensor]:
    tensors = {prefix + CODES: weight.codes, prefix + SCALES: weight.scales}
    if weight.rotation:
        tensors[prefix + ROTATION] = hadamard_matrix().to(weight.device)
    return tensors


def is_hadamard(matrix: object) -> bool:
    return isinstance(matrix, Tensor) and (
        matrix.is_meta or torch.equal(matrix.cpu().float(), hadamard_matrix())
    )


def read(
    state: Mapping[str, Any],
    prefix: str,
    metadata: Mapping[str, Any],
    shape: torch.Size,
    rotation: Rotation | None,
) -> MXFP4Tensor | None:
    """The weight under `prefix`, or None if there is none. Raises unless it has this form."""
    if (version := metadata.get("version", VERSION)) > VERSION:
        raise ValueError(f"it was saved in format {version}; upgrade mxfp4")
    if prefix + "weight" in state:
        raise ValueError(saved_as_floats("weight"))
    codes, scales, matrix = (state.get(prefix + key) for key in KEYS)
    if codes is None and scales is None:
        return None
    if codes is None or scales is None:
        raise ValueError(f"{CODES!r} and {SCALES!r} must be loaded together, but one is missing")
    if matrix is not None and not is_hadamard(matrix):
        raise ValueError(f"{ROTATION!r} is not the 32-wide Hadamard matrix")
    weight = MXFP4Tensor(codes, scales, rotation=None if matrix is None else HADAMARD)
    if weight.shape != shape:
        raise ValueError(
            f"size mismatch: the saved weight is {tuple(weight.shape)}, but the layer's is "
            f"{tuple(shape)}"
        )
    if weight.rotation != rotation:
        raise ValueError(
            f"the saved weight has rotation {weight.rotation!r}, but the layer has "
            f"{rotation!r}; make the layer with rotation={weight.rotation!r}"
        )
    return weight


def read_pre_quant_scale(state: Mapping[str, Any], prefix: str, features: int) -> Tensor | None:
    if (scale := state.get(prefix + PRE_QUANT_SCALE)) is None:
        return None
    if prefix + CODES not in state:
        raise ValueError(f"{PRE_QUANT_SCALE!r} must be loaded together with {CODES!r}")
    if not (isinstance(scale, Tensor) and scale.is_floating_point() and scale.shape == (features,)):
        raise ValueError(f"{PRE_QUANT_SCALE!r} must be a float tensor of shape [{features}]")
    return scale.detach()


def refuse_packed(_: torch.nn.Module, state: Mapping[str, Any], prefix: str, *others: Any) -> None:
    """A `load_state_dict` pre-hook for a layer that `quantize_model` leaves in float by default."""
    if prefix + CODES in state:
        error_msgs = others[-1]
        error_msgs.append(
            f"{prefix.rstrip('.')}: it is in float, but the state dict has it in MXFP4. "
            "quantize_model leaves routers, heads and towers unless it is told which layers to "
            'leave, as in skip=["lm_head", "experts"]'
        )


refuse_packed.__module__ = "mxfp4._moved"


def explain_if_saved_packed(module: torch.nn.Module) -> None:
    hooks = module._load_state_dict_pre_hooks.values()
    if not any(getattr(each, "hook", None) is refuse_packed for each in hooks):
        module.register_load_state_dict_pre_hook(refuse_packed)  # type: ignore[no-untyped-call]
