"""Experts as torch operators. operators.py says what operators are for, and what may change."""

from typing import Any

import torch
from torch import Tensor

from mxfp4._backends.moe import Layer
from mxfp4._core.experts import Stack, SwiGLU
from mxfp4._ops import gradients, grouped, moe_checks, routing
from mxfp4._ops.moe import mix
from mxfp4._ops.operators import register

_WEIGHTS = "Tensor codes, Tensor scales, SymInt[] shape, str layout, str? rotation"
_OPTIONS = "str activations, str rule, str? backend"


def _stack_schema(name: str) -> str:
    return (
        f"Tensor {name}_codes, Tensor {name}_scales, Tensor? {name}_bias, SymInt[] {name}_shape, "
        f"str {name}_layout, str? {name}_rotation"
    )


def _stack(codes: Tensor, scales: Tensor, bias: Tensor | None, shape: Any, *form: Any) -> Stack:
    return Stack(codes, scales, bias, tuple(shape), *form)


def _moe(x: Tensor, ids: Tensor, weights: Tensor, *rest: Any) -> Tensor:
    fields = len(Stack._fields)
    gate_up, down = _stack(*rest[:fields]), _stack(*rest[fields : 2 * fields])
    interleaved, alpha, limit, up_offset, activations, rule, backend = rest[2 * fields :]
    layer = Layer(gate_up, down, interleaved, SwiGLU(alpha, limit, up_offset), activations, rule)
    return mix(layer, x, ids, weights, backend=backend)


def _fake_moe(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


def _grouped_linear(
    x: Tensor, ids: Tensor, codes: Tensor, scales: Tensor, shape: list[int], *rest: Any
) -> Tensor:
    layout, rotation, *options = rest
    stack = _stack(codes, scales, None, shape, layout, rotation)
    # A graph may be run on other tensors than it was traced with.
    routing.needs_operator({"x": x, "topk_ids": ids, "the codes": codes, "the scales": scales})
    moe_checks.check_picks(x, stack, ids)
    return grouped.product(x, stack, ids, *options)


def _fake_grouped_linear(
    x: Tensor, ids: Tensor, codes: Tensor, scales: Tensor, shape: list[int], *rest: Any
) -> Tensor:
    return x.new_empty((ids.numel(), shape[1]), dtype=torch.float32)


def _save_grouped_linear(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ids, codes, scales, *form = inputs
    ctx.save_for_backward(ids, codes, scales)
    ctx.x_dtype, ctx.form = x.dtype, form[:3]


def _grouped_linear_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    ids, codes, scales = ctx.saved_tensors
    picks = torch.ops.mxfp4.picks_gradient(gradient, ids, codes, scales, *ctx.form)
    return picks.unflatten(0, ids.shape).sum(1).to(ctx.x_dtype), *(None,) * 9


def _picks_gradient(gradient: Tensor, ids: Tensor, codes: Tensor, *rest: Any) -> Tensor:
    return gradients.picks_gradient(gradient, _stack(codes, rest[0], None, *rest[1:]), ids)


def _fake_picks_gradient(
    gradient: Tensor, ids: Tensor, codes: Tensor, scales: Tensor, shape: list[int], *rest: Any
) -> Tensor:
    return gradient.new_empty((ids.numel(), shape[2]), dtype=torch.float32)


register(
    f"moe(Tensor x, Tensor topk_ids, Tensor topk_weights, {_stack_schema('gate_up')}, "
    f"{_stack_schema('down')}, bool interleaved, float alpha, float? limit, float up_offset, "
    f"{_OPTIONS}) -> Tensor",
    _moe,
    _fake_moe,
    "this graph of mxfp4.moe was traced without gradients; trace it again with them",
)
register(
    f"grouped_linear(Tensor x, Tensor ids, {_WEIGHTS}, {_OPTIONS}) -> Tensor",
    _grouped_linear,
    _fake_grouped_linear,
    (_save_grouped_linear, _grouped_linear_backward),
)
register(
    f"picks_gradient(Tensor gradient, Tensor ids, {_WEIGHTS}) -> Tensor",
    _picks_gradient,
    _fake_picks_gradient,
    "mxfp4.moe has no second derivative",
)
