"""`mxfp4.warm_up`, which finds the products that a model or some weights will be asked for."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mxfp4._core.format import Activations, Rule
from mxfp4._core.tensor import MXFP4Tensor, PackedWeight
from mxfp4._layers.linear import Linear
from mxfp4._ops import checks
from mxfp4._ops.linear import linear
from mxfp4._ops.warm_up import prepare_up_to

Weight = MXFP4Tensor | PackedWeight


class _Call(NamedTuple):
    weight: Weight
    bias: Tensor | None
    activations: Activations
    rule: Rule
    out_dtype: torch.dtype | None


def _members(model: object) -> Iterator[Linear | Weight]:
    if isinstance(model, Weight):
        yield model
    elif isinstance(model, torch.nn.Module):
        yield from (module for module in model.modules() if isinstance(module, Linear))
    elif isinstance(model, Iterable) and not isinstance(model, str | Tensor):
        for member in model.values() if isinstance(model, dict) else model:
            yield from _members(member)
    else:
        raise TypeError(
            f"warm_up takes a module, a packed weight or several, not a {type(model).__name__}"
        )


def warm_up(
    model: torch.nn.Module | Weight | Iterable[torch.nn.Module | Weight],
    max_tokens: int = 8192,
    dtype: torch.dtype = torch.bfloat16,
    *,
    activations: Activations = "mxfp4",
    rule: Rule = "even",
    out_dtype: torch.dtype | None = None,
    bias_dtype: torch.dtype | None = None,
) -> None:
    """Builds and loads every kernel that calls of up to `max_tokens` tokens can need.

    After it returns, no such call compiles, loads a kernel or synchronises.

    Args:
        model: a module with `mxfp4.nn.Linear` layers, a weight, or several of either.
        max_tokens: the largest batch, counted in rows of the activations.
        dtype: the type of the activations.
        activations: as in `linear`. This and the rest are for weights: layers know their own.
        rule: as in `linear`.
        out_dtype: as in `linear`.
        bias_dtype: the type of the bias, if the calls will have one.
    """
    if isinstance(max_tokens, bool) or not isinstance(max_tokens, int) or max_tokens < 1:
        raise ValueError(f"max_tokens must be a positive integer, not {max_tokens!r}")
    checks.check_float_dtype("dtype", dtype)
    if bias_dtype is not None:
        checks.check_float_dtype("bias_dtype", bias_dtype)

    calls = {}
    for member in _members(model):
        if isinstance(member, Linear):
            bias, layer_out_dtype = member._epilogue(dtype)
            call = _Call(member.weight, bias, member.activations, member.rule, layer_out_dtype)
        else:
            zeros = torch.zeros(member.shape[:1], dtype=bias_dtype, device=member.device)
            bias = zeros if bias_dtype else None
            call = _Call(member, bias, activations, rule, out_dtype)
        k, device = call.weight.shape[-1], call.weight.device
        token = torch.zeros((1, k), dtype=dtype, device=device)
        if device.type != "meta":
            calls[checks.check_linear(token.expand(max_tokens, k), *call)] = token, call
    if not calls:
        raise ValueError("warm_up found no MXFP4 weight on a device; quantise and load the model")

    prepare_up_to(calls)
    # A back end may call on torch's own kernels too, which load when they first run.
    with torch.no_grad():
        for token, (weight, bias, activations, rule, out_dtype) in calls.values():
            linear(token, weight, bias, activations=activations, rule=rule, out_dtype=out_dtype)
