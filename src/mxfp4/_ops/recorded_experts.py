"""What unfused.py does, as one node of autograd's graph, for a plain eager call in training.

Up to about a thousand tokens, such a call waits for the host, which pays for each node.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mxfp4._core.experts import ExpertWeights, Stack
from mxfp4._core.format import Activations, Rule
from mxfp4._core.gates import is_described
from mxfp4._ops import direct, steps
from mxfp4._ops.gradients import gradient_of_tokens
from mxfp4._ops.grouped import grouped_linear


class _Layer(NamedTuple):
    """All but the tensors, which a prepared call must not keep alive."""

    forms: tuple[tuple[Any, ...], ...]  # each stack's shape, layout and rotation
    has_bias: tuple[bool, ...]
    gate: steps.Step
    total: steps.Step
    options: tuple[Activations, Rule, str | None]

    def stacks(self, tensors: Sequence[Tensor]) -> list[Stack]:
        given = iter(tensors)
        return [
            Stack(next(given), next(given), next(given) if has_bias else None, *form)
            for form, has_bias in zip(self.forms, self.has_bias, strict=True)
        ]


class _EagerExperts(torch.autograd.Function):
    """Both products' sums are outputs too, so that second derivatives can pass through them."""

    @staticmethod
    def forward(
        ctx: Any, layer: _Layer, x: Tensor, ids: Tensor, weights: Tensor, *tensors: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        gate_up, down = layer.stacks(tensors)
        pairs = grouped_linear(x, gate_up, ids, *layer.options)
        gated = layer.gate.forward((pairs, ids, gate_up.bias, None))
        outputs = grouped_linear(gated, down, ids.reshape(-1, 1), *layer.options)
        ctx.layer = layer
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(pairs, outputs, ids, weights, *tensors)
        return layer.total.forward((outputs, ids, down.bias, weights)), pairs, outputs

    @staticmethod
    def backward(
        ctx: Any, gradient: Tensor | None, for_pairs: Tensor | None, for_outputs: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        layer, (pairs, outputs, ids, weights, *tensors) = ctx.layer, ctx.saved_tensors
        (gate_up, down), wants_x = layer.stacks(tensors), ctx.needs_input_grad[1]
        form = layer.gate.call.out_dtype, layer.options[-1]
        for_x = for_weights = None
        if gradient is not None:
            more, for_weights = layer.total.gradients((outputs, ids, down.bias, weights), gradient)
            for_outputs = _added(more, for_outputs)
        if wants_x and for_outputs is not None:
            for_gated = gradient_of_tokens(for_outputs, down, ids.reshape(-1, 1), *form)
            more, _ = layer.gate.gradients((pairs, ids, gate_up.bias, None), for_gated)
            for_pairs = _added(more, for_pairs)
        if wants_x and for_pairs is not None:
            for_x = gradient_of_tokens(for_pairs, gate_up, ids, *form)
        return None, for_x, None, for_weights, *[None] * len(tensors)


def _added(*gradients: Tensor | None) -> Tensor:
    return reduce(torch.add, [each for each in gradients if each is not None])


def _record(layer: _Layer, x: Tensor, ids: Tensor, weights: Tensor, *tensors: Tensor) -> Tensor:
    if x.dim() != 2:
        rows = (tensor.reshape(-1, tensor.shape[-1]) for tensor in (x, ids, weights))
        return _record(layer, *rows, *tensors).view(x.shape)
    return _EagerExperts.apply(layer, x, ids, weights, *tensors)[0]  # type: ignore[no-untyped-call, no-any-return]


def recorder(
    x: Tensor,
    experts: ExpertWeights,
    ids: Tensor,
    weights: Tensor,
    activations: Activations,
    rule: Rule,
    backend: str | None,
) -> Callable[..., Tensor] | None:
    """Given checked matrices, a function of `moe`'s operands, if both steps have kernels."""
    gate_up, down, interleaved, glu, _ = experts
    if is_dynamo_compiling() or not is_described(glu):  # torch 2.10 cannot trace `tensors`
        return None
    if not direct.are_plain(x, *gate_up.tensors, *down.tensors):
        return None
    (count, n, _), form = gate_up.shape, (x.dtype, backend)
    gate = steps.step_for(n, (ids, gate_up.bias, None), count, *form, glu, not interleaved)
    total = gate and steps.step_for(down.shape[1], (ids, down.bias, weights), count, *form)
    if not (gate and total):
        return None
    forms = tuple((stack.shape, stack.layout, stack.rotation) for stack in (gate_up, down))
    has_bias = gate_up.bias is not None, down.bias is not None
    return partial(_record, _Layer(forms, has_bias, gate, total, (activations, rule, backend)))
