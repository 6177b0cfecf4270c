"""Scores a language model's next-token predictions, alone or against another model's."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Logits are widened this many tokens at a time, to bound the temporaries.
_SLAB_TOKENS = 64


@dataclass(frozen=True)
class Scores:
    """Means over the tokens that were predicted. The last three need a reference."""

    tokens: int
    perplexity: float
    kl: float | None = None  # KL(reference || model), in nats
    top1: float | None = None  # how often both have the same likeliest token
    reference_perplexity: float | None = None


@torch.no_grad()
def next_token_logits(model: Any, window: Tensor) -> Tensor:
    """For each token of a window but the first."""
    logits: Tensor = model(window[None].to(model.device), use_cache=False).logits[0, :-1]
    return logits


def _sums(logits: Tensor, reference: Tensor | None, targets: Tensor) -> Tensor:
    """Of the loss, and then of the divergence, the agreement and the reference's loss."""
    ours = logits.float().log_softmax(-1)
    targets = targets.to(ours.device)[:, None]
    terms = [-ours.gather(1, targets)]
    if reference is not None:
        theirs = reference.to(ours.device).float().log_softmax(-1)
        divergence = (theirs.exp() * (theirs - ours)).where(theirs != -math.inf, 0).sum(-1)
        terms += [divergence, ours.argmax(-1) == theirs.argmax(-1), -theirs.gather(1, targets)]
    return torch.stack([term.cpu().double().sum() for term in terms])


def score(
    model: Any,
    windows: Tensor,
    reference: Iterable[Tensor] | None = None,
    advance: Callable[[], None] = lambda: None,
) -> Scores:
    """`reference` has another model's `next_token_logits` for each window."""
    sums, references = [], [None] * len(windows) if reference is None else reference
    for window, theirs in zip(windows, references, strict=True):
        ours = next_token_logits(model, window)
        if theirs is not None and theirs.shape != ours.shape:
            raise ValueError(
                f"the models cannot be compared: one predicts {ours.shape[-1]} different tokens, "
                f"and the other {theirs.shape[-1]}"
            )
        for start in range(0, len(ours), _SLAB_TOKENS):
            slab = slice(start, start + _SLAB_TOKENS)
            sums.append(
                _sums(ours[slab], None if theirs is None else theirs[slab], window[1:][slab])
            )
        advance()
    tokens = windows[:, 1:].numel()
    means = torch.stack(sums).sum(0) / tokens
    if not (means.isfinite().all() and means.exp()[0].isfinite()):
        raise ValueError("a model's logits hold NaN or infinity, so it cannot be scored")
    if reference is None:
        return Scores(tokens, float(means[0].exp()))
    loss, kl, top1, reference_loss = means
    return Scores(tokens, float(loss.exp()), float(kl), float(top1), float(reference_loss.exp()))
