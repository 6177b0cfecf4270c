"""Lets a state dict from release 0.1.0 load after the same call of `quantize_model`.

That release quantised routers, heads and towers, and left experts, Conv1D and Falcon's layers. For
just those layers, the state dict's tensors decide whether each is float or MXFP4.
"""

import copy
import logging
from dataclasses import dataclass
from typing import Any

import torch

from mxfp4._core.format import Activations, Rule
from mxfp4._core.rotation import Rotation
from mxfp4._integrations.quantized_models import record
from mxfp4._layers import state
from mxfp4._layers.replacement import Layer, replace_layer, zero_weights
from mxfp4._layers.selection import Report, why_excluded


def _copy_on(module: torch.nn.Module, device: torch.device | str, dtype: Any = None) -> Any:
    """The module, with parameters that are its own and uninitialised."""
    twin = copy.copy(module)
    twin._parameters = {
        name: None
        if old is None
        else torch.nn.Parameter(torch.empty_like(old, device=device, dtype=dtype), False)
        for name, old in module._parameters.items()
    }
    return twin


def _can_fill(module: torch.nn.Module, tensors: Any, prefix: str) -> bool:
    pairs = ((tensors.get(name), own) for name, own in module.named_parameters(prefix))
    return all(
        isinstance(stored, torch.Tensor)
        and stored.is_floating_point()
        and stored.shape == own.shape
        for stored, own in pairs
    )


@dataclass
class _FollowTensors:
    """A hook that runs before `load_state_dict` reaches any layer. Pickled models name it."""

    floats: dict[str, torch.nn.Module]  # on the meta device
    activations: Activations
    rule: Rule
    rotation: Rotation | None

    def __call__(self, model: torch.nn.Module, tensors: Any, prefix: str, *_: object) -> None:
        changed, modules = [], dict(model.named_modules())
        for name in self.floats.keys() & modules.keys():
            module, empty = modules[name], self.floats[name]
            if isinstance(module, Layer):
                if not _can_fill(empty, tensors, f"{prefix}{name}"):
                    continue
                device = next(module.buffers()).device
                weight = getattr(module, "down", module).weight
                model.set_submodule(name, _copy_on(empty, device, weight.dtype))
                model.get_submodule(name).train(module.training)
            elif type(module) is type(empty) and any(
                f"{prefix}{name}.{part}{state.CODES}" in tensors for part in ("", "down.")
            ):
                weights = zero_weights(module, self.rotation)
                replace_layer(model, name, weights, self.activations, self.rule)
            else:
                continue
            changed.append(name)
        if changed:
            record(model)
            logging.getLogger("mxfp4").warning(
                "The state dict has %d layers in another form than quantize_model chose, such as "
                "%s. They are now float or MXFP4, as it has them.",
                len(changed),
                min(changed),
            )


def accept_released_states(
    model: torch.nn.Module,
    report: Report,
    skip: list[str],
    activations: Activations,
    rule: Rule,
    rotation: Rotation | None,
) -> None:
    """Call it before the report's layers are replaced."""
    floats, chosen = {}, set(report.quantized)
    for name, reason in why_excluded(model, skip).items():
        module = model.get_submodule(name)
        was_chosen = not reason and type(module).forward is torch.nn.Linear.forward
        if was_chosen != (name in chosen):
            floats[name] = _copy_on(module, "meta")
    if floats:
        hook = _FollowTensors(floats, activations, rule, rotation)
        model.register_load_state_dict_pre_hook(hook)  # type: ignore[no-untyped-call]
