"""The products' derivatives, and the backward call that they make.

They are those of the product with the dequantised weights, whatever the activations became.
Autograd reaches them from an operator, or for a plain eager call from `_EagerProduct`, which takes
a tenth of the host's time.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mxfp4._backends.call import Call, Run
from mxfp4._core.experts import Stack
from mxfp4._ops import checks, direct, prepared


class _Form(NamedTuple):
    """What the backward pass needs of a product, besides its tensors."""

    shape: tuple[int, int, int]  # of a stack. A dense weight is a stack of one
    layout: str
    rotation: Any
    x_dtype: torch.dtype
    bias_dtype: torch.dtype | None
    backend: str | None


def input_gradient(
    gradient: Tensor, stack: Stack, ids: Tensor | None, dtype: torch.dtype, backend: str | None
) -> Tensor:
    """`gradient` [..., N] times the weight's values, as [..., K].

    With `ids`, each row takes its own expert, and a skipped one gets zeros.
    """
    codes, scales, _, shape, layout, rotation = stack
    options = layout, rotation, dtype, backend
    operands = (gradient, codes, scales) if ids is None else (gradient, ids, codes, scales)
    if not is_dynamo_compiling():
        key = "backward", gradient.shape, shape, options, ids is None
        if (result := prepared.repeated(key, operands, None)) is not None:
            return result

    tensors = {"the gradient": gradient, "topk_ids": ids, "the codes": codes, "the scales": scales}
    if direct.needs_operator(tensors):
        if ids is None:
            return torch.ops.mxfp4.input_gradient(*operands, *shape[1:], *options)  # type: ignore[no-any-return]
        return torch.ops.mxfp4.picks_gradient(*operands, shape, *options)  # type: ignore[no-any-return]
    checks.check_gradient(gradient, stack, ids)
    leading, ids_dtype = gradient.shape[:-1], None if ids is None else ids.dtype
    rows = math.prod(leading)
    call = Call.backward(stack, gradient.device, rows, gradient.dtype, dtype, ids_dtype)
    return prepared.run_first(key, call, operands, (*leading, shape[2]), None, backend)


def gradient_of_tokens(
    gradient: Tensor, stack: Stack, ids: Tensor, dtype: torch.dtype, backend: str | None
) -> Tensor:
    """`input_gradient`, summed over each token's picks."""
    picks = input_gradient(gradient, stack, ids, dtype, backend).view(*ids.shape, stack.shape[2])
    return picks.squeeze(-2) if picks.shape[-2] == 1 else picks.sum(-2)


def _for_x(ctx: Any, gradient: Tensor) -> Tensor:
    *ids, codes, scales = ctx.saved_tensors
    shape, layout, rotation, dtype, _, backend = ctx.form
    stack = Stack(codes, scales, None, shape, layout, rotation)
    if not ids:
        return input_gradient(gradient, stack, None, dtype, backend)
    return gradient_of_tokens(gradient, stack, ids[0], dtype, backend)


def _for_bias(ctx: Any, gradient: Tensor) -> Tensor:
    rows = gradient.reshape(math.prod(gradient.shape[:-1]), gradient.shape[-1])
    return rows.sum(0, dtype=torch.float32).to(ctx.form.bias_dtype)


class _EagerProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, form: _Form, run: Run, new_out: Callable[[], Tensor], *operands: Tensor
    ) -> Tensor:
        ctx.form = form
        ctx.save_for_backward(*operands[1 : -1 if form.bias_dtype else None])
        run(operands, out := new_out())
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _, _, _, wants_x, *others, wants_bias = ctx.needs_input_grad
        for_x = _for_x(ctx, gradient) if wants_x else None
        for_bias = _for_bias(ctx, gradient) if wants_bias else None
        return None, None, None, for_x, *[None] * len(others), for_bias


def recorder(call: Call, backend: str | None) -> prepared.Record:
    """For one product of floats, dense or grouped, with no step around it but a dense bias."""
    gemm = call.first
    weight = (gemm.groups, gemm.n, gemm.k), gemm.weight.layout.name, gemm.prologue.rotation
    form = _Form(*weight, gemm.x.dtype, gemm.epilogue.bias_dtype, backend)
    return partial(_EagerProduct.apply, form)


def _save_linear(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, _, codes, scales, bias, n, k, _, layout, rotation, _, _, backend, _ = inputs
    bias_dtype = None if bias is None else bias.dtype
    ctx.form = _Form((1, n, k), layout, rotation, x.dtype, bias_dtype, backend)
    ctx.save_for_backward(codes, scales)


def _linear_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    wants_x, _, _, _, wants_bias, *others = ctx.needs_input_grad
    for_x = _for_x(ctx, gradient) if wants_x else None
    for_bias = _for_bias(ctx, gradient) if wants_bias else None
    return for_x, None, None, None, for_bias, *[None] * len(others)


def _save_grouped_linear(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ids, codes, scales, shape, layout, rotation, _, _, backend = inputs
    ctx.form = _Form(tuple(shape), layout, rotation, x.dtype, None, backend)
    ctx.save_for_backward(ids, codes, scales)


def _grouped_linear_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return _for_x(ctx, gradient), *[None] * 9


# torch's `setup_context` and `backward`, for the operators of these names.
OF_LINEAR = _save_linear, _linear_backward
OF_GROUPED_LINEAR = _save_grouped_linear, _grouped_linear_backward
