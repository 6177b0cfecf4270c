"""Runs grouped products on plain tensors whose shapes and types have been checked."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from mxfp4._backends import first_that_builds, moe_candidates
from mxfp4._backends.base import Backend
from mxfp4._backends.moe import (
    Layer,
    Mix,
    Moe,
    describe_layer,
    describe_product,
    unfused_pick_bytes,
)
from mxfp4._core.errors import BuildError, PostponedError
from mxfp4._core.experts import Stack, SwiGLU, stack_of
from mxfp4._core.format import Activations, Rule
from mxfp4._core.memory import dense
from mxfp4._ops import checks

# Longer batches are worked through in pieces.
SCRATCH_BYTES = 1 << 29


def piece_tokens(layer: Layer, x: Tensor, ids: Tensor, backend: Backend | str | None) -> int:
    """The most tokens in a piece. Only the tensors' types and top_k matter."""
    if not isinstance(backend, Backend):
        backend = moe_candidates(backend, x.device)[0]
    if type(layer.glu) is SwiGLU:
        pick_bytes = backend.pick_scratch_bytes(describe_layer(layer, x, ids, x))
    else:
        pick_bytes = unfused_pick_bytes(*layer.down.shape[1:])
    return max(1, SCRATCH_BYTES // (ids.shape[1] * pick_bytes))


@functools.lru_cache(maxsize=4096)
def _mix_or_fault(backend: Backend, moe: Moe) -> Mix | str:
    """A fault is remembered too, or every call would run the compiler again."""
    try:
        return backend.prepare_moe(moe)
    except PostponedError:
        raise
    except BuildError as error:
        return str(error)


def _prepared(backend: Backend, moe: Moe) -> Mix:
    if isinstance(mix := _mix_or_fault(backend, moe), str):
        raise BuildError(mix)
    return mix


def prepare(moe: Moe, backend: str | None) -> Mix:
    backends = moe_candidates(backend, moe.first.device)
    return first_that_builds(backends, lambda chosen: _prepared(chosen, moe))


def first_choice(moe: Moe, backend: str | None) -> Mix | None:
    """None if that back end is passed over, as it may be only until a graph has been captured."""
    try:
        return _prepared(moe_candidates(backend, moe.first.device)[0], moe)
    except BuildError:
        return None


def _checked(stack: Stack) -> Stack:
    weight = stack.packed()
    checks.check_held_tensors("the experts", weight)
    return stack_of(weight, None if stack.bias is None else dense(stack.bias), stack.shape[0])


def run(
    moe: Moe,
    x: Tensor,
    stacks: Sequence[Stack],
    ids: Tensor,
    weights: Tensor | None,
    out: Tensor,
    backend: str | None,
) -> None:
    routing_weights = None if weights is None else dense(weights)
    prepare(moe, backend)(dense(x), list(map(_checked, stacks)), dense(ids), routing_weights, out)


def product(
    x: Tensor, stack: Stack, ids: Tensor, activations: Activations, rule: Rule, backend: str | None
) -> Tensor:
    """Each pick's token times its expert, as float32 [T * top_k, N]. Skipped picks get zeros."""
    out = x.new_zeros((ids.numel(), stack.shape[1]), dtype=torch.float32)
    if ids.numel():
        moe = describe_product(x, stack, ids, activations, rule)
        run(moe, x, (stack,), ids, None, out, backend)
    return out
