"""What calibration minimises: the KL divergence of logits, or else the first output's error."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mxfp4._calibration.batches import Batch, tensors_in

_NEGLIGIBLE = 1e-12  # smaller probabilities lead to subnormal numbers, which slow a CPU
_SLAB_TOKENS = 64  # logits are wide, so this bounds the temporaries


def _scored(output: Any) -> tuple[Tensor, bool]:
    """The part of the model's output that counts, and whether it is logits."""
    if isinstance(output, Mapping) and isinstance(logits := output.get("logits"), Tensor):
        return logits, logits.shape[-1] > 1
    floats = (each for each in tensors_in(output) if each.is_floating_point() and each.ndim)
    return next(floats, torch.zeros(1)), False


def loss(batch: Batch, output: Any, float_output: Any) -> float:
    (ours, is_logits), (theirs, _) = _scored(output), _scored(float_output)
    if ours.shape != theirs.shape:  # as when a model chooses the length of its output
        return 0
    total = 0.0
    slabs = (torch.split(batch.rows(each), _SLAB_TOKENS) for each in (ours, theirs))
    for y, wanted in zip(*slabs, strict=True):
        if is_logits:
            terms = wanted.softmax(-1) * (wanted.log_softmax(-1) - y.log_softmax(-1))
        else:
            terms = (wanted - y).square()
        total += float(terms.where(wanted.isfinite(), 0).sum())
    return total


def backward(batch: Batch, output: Any, generator: torch.Generator) -> None:
    """Sends back a random gradient whose second moments are the loss's Hessian."""
    y, is_logits = _scored(output)
    rows = y.detach().reshape(-1, y.shape[-1])
    if is_logits:
        gradient = rows.softmax(-1)
        gradient.masked_fill_(gradient < _NEGLIGIBLE, 0)
        draws = torch.rand(len(rows), 1, generator=generator, device="cpu").to(y)
        labels = torch.searchsorted(gradient.cumsum(-1), draws).clamp(max=y.shape[-1] - 1)
        gradient.scatter_(1, labels, gradient.gather(1, labels) - 1)
    else:
        gradient = torch.randn(rows.shape, generator=generator, device="cpu").to(y)
    if (kept := batch.unpadded(len(rows))) is not None:
        gradient *= kept[:, None]
    torch.autograd.backward(y, gradient.view(y.shape), retain_graph=True)
