"""`mxfp4.warm_up`, which finds the products that a model or some weights will be asked for."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mxfp4._backends.moe import Layer
from mxfp4._core.experts import PackedExperts
from mxfp4._core.format import Activations, Rule
from mxfp4._core.tensor import MXFP4Tensor, PackedWeight
from mxfp4._layers.experts import Experts
from mxfp4._layers.linear import Linear
from mxfp4._ops import checks
from mxfp4._ops.linear import linear
from mxfp4._ops.moe import mix
from mxfp4._ops.warm_up import moe_calls, prepare_up_to

Weight = MXFP4Tensor | PackedWeight
Member = torch.nn.Module | Weight | PackedExperts


class _Call(NamedTuple):
    weight: Weight
    bias: Tensor | None
    activations: Activations
    rule: Rule
    out_dtype: torch.dtype | None


def _members(model: object) -> Iterator[Linear | Experts | Weight | PackedExperts]:
    if isinstance(model, Weight | PackedExperts):
        yield model
    elif isinstance(model, torch.nn.Module):
        yield from (module for module in model.modules() if isinstance(module, Linear | Experts))
    elif isinstance(model, Iterable) and not isinstance(model, str | Tensor):
        for member in model.values() if isinstance(model, dict) else model:
            yield from _members(member)
    else:
        raise TypeError(
            f"warm_up takes a module, packed weights or several, not a {type(model).__name__}"
        )


def warm_up(
    model: Member | Iterable[Member],
    max_tokens: int = 8192,
    dtype: torch.dtype = torch.bfloat16,
    *,
    activations: Activations | None = None,
    rule: Rule = "even",
    out_dtype: torch.dtype | None = None,
    bias_dtype: torch.dtype | None = None,
) -> None:
    """Builds and loads every kernel that calls of up to `max_tokens` tokens can need.

    After it returns, no such call compiles, loads a kernel or synchronises.

    Args:
        model: a module with `mxfp4.nn` layers, a weight, packed experts, or several of these.
        max_tokens: the largest batch, counted in rows of the activations.
        dtype: the type of the activations.
        activations: as in `linear` or `moe`, and by default theirs. Layers know their own.
        rule: the same.
        out_dtype: as in `linear`, for bare weights.
        bias_dtype: the type of the bias, if the calls on bare weights will have one.
    """
    if isinstance(max_tokens, bool) or not isinstance(max_tokens, int) or max_tokens < 1:
        raise ValueError(f"max_tokens must be a positive integer, not {max_tokens!r}")
    checks.check_float_dtype("dtype", dtype)
    if bias_dtype is not None:
        checks.check_float_dtype("bias_dtype", bias_dtype)

    if activations is not None:
        checks.check_activations(activations)
    checks.check_rule(rule)

    calls, mixtures = {}, {}
    for member in _members(model):
        if isinstance(member, Experts | PackedExperts):
            if isinstance(member, Experts):
                layer = member._layer()
            else:
                layer = Layer.of(member, activations or "unquantized", rule)
            if not layer.down.codes.is_meta:
                mixtures[tuple(moe_calls(layer, dtype, max_tokens))] = layer
            continue
        if isinstance(member, Linear):
            bias, layer_out_dtype = member._epilogue(dtype)
            call = _Call(member.weight, bias, member.activations, member.rule, layer_out_dtype)
        else:
            zeros = torch.zeros(member.shape[:1], dtype=bias_dtype, device=member.device)
            bias = zeros if bias_dtype else None
            call = _Call(member, bias, activations or "mxfp4", rule, out_dtype)
        k, device = call.weight.shape[-1], call.weight.device
        token = torch.zeros((1, k), dtype=dtype, device=device)
        if device.type != "meta":
            calls[checks.check_linear(token.expand(max_tokens, k), *call)] = token, call
    if not calls and not mixtures:
        raise ValueError("warm_up found no MXFP4 weight on a device; quantise and load the model")

    prepare_up_to(calls, itertools.chain(*mixtures))
    # A back end may call on torch's own kernels too, which load when they first run.
    with torch.no_grad():
        for token, (weight, bias, activations, rule, out_dtype) in calls.values():
            linear(token, weight, bias, activations=activations, rule=rule, out_dtype=out_dtype)
        for layer in mixtures.values():
            token = layer.down.codes.new_zeros((1, layer.down.shape[1]), dtype=dtype)
            mix(layer, token, token[:, :1].long(), token[:, :1])
