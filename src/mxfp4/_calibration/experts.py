"""Calibrates a layer of experts, each on the tokens that are routed to it."""

import copy

import torch
from torch import Tensor

from mxfp4._calibration.fitting import fit, relative_error
from mxfp4._calibration.layers import Mixture, routed
from mxfp4._calibration.moments import Moments
from mxfp4._calibration.result import Outcome

# Experts are rounded together, as many as have about this many elements in weights and moments.
_CPU_ELEMENTS, _GPU_ELEMENTS = 1 << 24, 1 << 27
_SLAB_TOKENS = 4096


def _slabs(tokens: Tensor, shares: Tensor) -> list[tuple[int, Tensor, Tensor]]:
    """Each with the half of the tokens that it is in."""
    middle = len(tokens) // 2
    return [
        (half, tokens[start:end][:_SLAB_TOKENS], shares[start:end][:_SLAB_TOKENS])
        for half, (first, end) in enumerate(((0, middle), (middle, len(tokens))))
        for start in range(first, end, _SLAB_TOKENS)
    ]


def calibrate_experts(name: str, original: Mixture, inputs: list[Tensor], outcome: Outcome) -> None:
    """`inputs` are x, the picks, their weights, and the float model's x, for all the tokens."""
    x, ids, weights, float_x = inputs
    result = copy.copy(original)
    mode = result.mode = outcome.mode
    result.gate_up = original.gate_up.new_empty(original.gate_up.shape)
    result.down = original.down.new_empty(original.down.shape)
    count, n, k = original.gate_up.shape
    step = max(1, (_CPU_ELEMENTS if x.is_cpu else _GPU_ELEMENTS) // (k * (n + k)))
    energies = []

    def first(expert: int) -> Moments:
        moments = Moments(mode.rotated(original.gate_up[expert]), fits_outputs=False)
        for half, tokens, shares in _slabs(*routed(expert, ids, weights)):
            moments.add(half, mode.operand(x[tokens]), shares=shares)
        return moments

    def second(expert: int) -> Moments:
        moments = Moments(mode.rotated(original.down[expert]), fits_outputs=False)
        for half, tokens, shares in _slabs(*routed(expert, ids, weights)):
            wanted = mode.rotated(original.gated(expert, float_x[tokens]))
            moments.add(half, mode.operand(result.gated(expert, x[tokens])), wanted, shares)
        return moments

    for start in range(0, count, step):
        some = range(start, min(start + step, count))
        for gather, values in (first, result.gate_up), (second, result.down):
            for expert, each in zip(some, fit(name, [*map(gather, some)], mode.rule), strict=True):
                values[expert] = each.values
                energies.append(each.energies())
                outcome.note(each.note, f"{name}[{expert}]")
    outcome.weights[name] = mode.encoded(result.gate_up), mode.encoded(result.down)
    outcome.errors[name] = relative_error(torch.stack(energies).sum(0))
