"""Learns how a block uses its layers, from its run on every batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mxfp4._calibration.batches import tensors_in
from mxfp4._calibration.stream import Recording

# Layers that always read the same tensor, and so are rounded as one matrix.
Stage = tuple[str, ...]

_TOLERANCE = 1e-3
_SOLVED_ELEMENTS = 1 << 14


@dataclass(frozen=True)
class Trace:
    """Of one batch."""

    # For each call of each layer, the place among all calls of the first that had its input.
    reads: dict[str, list[int]]
    # If the block only adds multiples of some layers' outputs to its input, those multiples.
    residual_shares: dict[str, float]


def _residual_shares(run: Recording) -> dict[str, float]:
    hidden, results = run.hidden, tensors_in(run.result)
    ys = {name: y for (name, n), y in run.outputs.items() if not n and y.numel() == hidden.numel()}
    if not (ys and results and results[0].shape == hidden.shape):
        return {}

    def tail(tensor: Tensor) -> Tensor:
        return tensor.flatten()[-_SOLVED_ELEMENTS:].cpu().double()

    added, terms = tail(results[0]) - tail(hidden), torch.stack([*map(tail, ys.values())], 1)
    if not (added.sum() + terms.sum()).isfinite():
        return {}
    shares = torch.linalg.pinv(terms.T @ terms) @ (added @ terms)
    if not (terms @ shares - added).norm() < _TOLERANCE * added.norm():
        return {}
    found = zip(ys, shares.tolist(), strict=True)
    return {name: share for name, share in found if abs(share) > 10 * _TOLERANCE}


def trace(run: Recording) -> Trace:
    places: dict[object, int] = {}
    reads: dict[str, list[int]] = {}
    for place, ((name, _), inputs) in enumerate(run.inputs.items()):
        is_dense = len(inputs) == 1  # experts also take their picks, and are rounded on their own
        key = id(inputs[0]) if is_dense else name
        reads.setdefault(name, []).append(places.setdefault(key, place))
    return Trace(reads, _residual_shares(run))


def find_stages(layers: Sequence[str], traces: Sequence[Trace]) -> list[Stage]:
    """Of those layers that some batch reaches, in the order that they run."""
    groups: dict[tuple[tuple[int, ...], ...], list[str]] = {}
    for name in layers:
        groups.setdefault(tuple(tuple(t.reads.get(name, ())) for t in traces), []).append(name)
    order = sorted(filter(any, groups), key=lambda reads: max(each[0] for each in reads if each))
    return [tuple(groups[reads]) for reads in order]
