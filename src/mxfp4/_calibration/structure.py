"""Learns how a block uses its layers, by watching one short call."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from mxfp4._calibration.batches import Call, first_tensor
from mxfp4._calibration.layers import watching
from mxfp4._layers.replacement import is_experts

_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Stage:
    """Layers that read the same tensor, and so are rounded as one matrix."""

    layers: tuple[str, ...]
    # The modules that ran since the stage before began, latest first. One may have made the input.
    sources: tuple[str, ...] = ()
    # Whether the input has a row for each token, as it does not behind a router.
    sees_all_tokens: bool = False


def _residual_shares(
    hidden: Tensor, output: Tensor | None, ys: dict[str, Tensor]
) -> dict[str, float]:
    """If the block only adds multiples of some layers' outputs to its input, those multiples."""
    if output is None or output.shape != hidden.shape:
        return {}
    ys = {name: y for name, y in ys.items() if y.numel() == hidden.numel()}
    added = (output - hidden).flatten().cpu().double()
    if not ys or not all(tensor.isfinite().all() for tensor in (added, *ys.values())):
        return {}
    terms = torch.stack([y.flatten() for y in ys.values()], 1).cpu().double()
    shares = torch.linalg.pinv(terms.T @ terms) @ (added @ terms)
    if not (terms @ shares - added).norm() < _TOLERANCE * added.norm():
        return {}
    found = zip(ys, shares.tolist(), strict=True)
    return {name: share for name, share in found if abs(share) > 10 * _TOLERANCE}


def trace(block: Module, layers: list[str], call: Call) -> tuple[list[Stage], dict[str, float]]:
    """The stages in the order that they run, and each layer's share in the residual stream."""
    inputs: dict[str, Tensor] = {}
    outputs: dict[str, Tensor] = {}
    order: list[str] = []

    def see(name: str, arguments: tuple[Any, ...], output: Any) -> None:
        if name not in order:
            order.append(name)
            if name in layers:
                inputs[name], outputs[name] = arguments[0], output.clone()

    with watching(block, [name for name, _ in block.named_modules()], see):
        output = first_tensor(call.run(block))

    groups: dict[object, list[str]] = {}
    for name, x in inputs.items():
        groups.setdefault(name if is_experts(block.get_submodule(name)) else id(x), []).append(name)
    stages, since = [], 0
    for names in groups.values():
        start, rows = order.index(names[0]), inputs[names[0]].shape[:-1].numel()
        sources = tuple(reversed(order[since:start]))
        stages.append(Stage(tuple(names), sources, rows == call.hidden.shape[:-1].numel()))
        since = start
    # Other batches may reach the rest.
    stages += [Stage((name,)) for name in layers if name not in inputs]
    return stages, _residual_shares(call.hidden, output, outputs)
