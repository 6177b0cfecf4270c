"""The dense product. A call goes one way: check, plan, launch."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mxfp4._backends import candidates, first_that_builds
from mxfp4._backends.base import Backend, Multiply, Problem
from mxfp4._backends.tuning import dispatch
from mxfp4._core.format import Activations, Rule
from mxfp4._core.rotation import rotate, rotated_dtype
from mxfp4._core.tensor import ALIGNMENT, MXFP4Tensor, PackedWeight
from mxfp4._ops import checks, tracing
from mxfp4._runtime.torch_internals import allocator

_MOST_PREPARED_CALLS = 8192


class _PreparedCall(NamedTuple):
    problem: Problem
    out_shape: tuple[int, ...]
    new_out: Callable[[], Tensor]
    multiply: Multiply


# Checks and plans depend on shapes, types and devices alone, so each kind of call pays for them
# once. No tensor, and nothing derived from one's contents, is kept here.
_prepared: dict[object, _PreparedCall] = {}


def linear(
    x: Tensor | MXFP4Tensor,
    weight: PackedWeight | MXFP4Tensor,
    bias: Tensor | None = None,
    *,
    activations: Activations = "mxfp4",
    rule: Rule = "even",
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Returns `x @ weight.T + bias` as [..., N].

    Args:
        x: bfloat16, float16 or float32 [..., K], or an MXFP4Tensor, which is used as it is.
        weight: [N, K]. A PackedWeight is faster than an MXFP4Tensor. If it is rotated, x is too.
        bias: [N], added before the result is rounded.
        activations: "mxfp4" quantises x (W4A4), and "unquantized" does not (W4A16).
        rule: the scale rule for quantising x.
        out_dtype: the result's type. By default x's, or bfloat16 for an MXFP4Tensor.
        out: where to write the result. It must have the result's shape and type.
        backend: a back end's name, or None for the fastest.
    """
    if is_dynamo_compiling():
        return tracing.linear(x, weight, bias, activations, rule, out_dtype, out, backend)
    try:
        key: object = (
            x._signature
            if isinstance(x, MXFP4Tensor)
            else (type(x), x.shape, x.dtype, x.device, x.layout),
            weight._signature,
            None
            if bias is None
            else (type(bias), bias.shape, bias.dtype, bias.device, bias.layout),
            activations,
            rule,
            out_dtype,
            backend,
        )
        call = _prepared.get(key)
    except (AttributeError, TypeError, RuntimeError):  # the checks will say what is wrong
        key = call = None
    if call is None:
        # Other tracers bring their own kinds of tensor or size, which no prepared call matches.
        if tracing.is_traced(x):
            return tracing.linear(x, weight, bias, activations, rule, out_dtype, out, backend)
        problem = checks.check_linear(x, weight, bias, activations, rule, out_dtype)
        out_shape = (*x.shape[:-1], problem.n)
        new_out = allocator(out_shape, problem.out_dtype, problem.device)
        call = _PreparedCall(problem, out_shape, new_out, _prepare(problem, backend))
        if len(_prepared) >= _MOST_PREPARED_CALLS:
            _prepared.clear()
        _prepared[key] = call
    problem, out_shape, new_out, multiply = call

    if getattr(x, "requires_grad", False) and torch.is_grad_enabled():
        checks.refuse_gradient("x")
    if bias is not None and bias.requires_grad and torch.is_grad_enabled():
        checks.refuse_gradient("bias")
    if out is not None:
        checks.check_out(out, out_shape, problem)
        if _can_write_directly(out, x, weight, bias):
            multiply(x, weight, bias, out)
            torch.autograd.graph.increment_version(out)
            return out
    result = new_out()
    multiply(x, weight, bias, result)
    return result if out is None else out.copy_(result)


def _prepare(problem: Problem, backend: str | None) -> Multiply:
    backends = candidates(backend, problem.device)
    if 0 in (problem.m, problem.n, problem.k):
        return _empty_product
    backends = dispatch.ordered(backends, problem)
    return first_that_builds(backends, lambda chosen: _prepare_on(chosen, problem))


def _prepare_on(backend: Backend, problem: Problem) -> Multiply:
    if not problem.rotate_x or backend.rotates(problem):
        return dispatch.prepare(backend, problem)
    assert problem.x_dtype is not None
    multiply = dispatch.prepare(
        backend, replace(problem, rotate_x=False, x_dtype=rotated_dtype(problem.x_dtype))
    )
    return lambda x, weight, bias, out: multiply(rotate(x), weight, bias, out)


def _empty_product(x: object, weight: object, bias: Tensor | None, out: Tensor) -> None:
    if bias is None:
        out.zero_()
    else:
        out.copy_(bias)


def _can_write_directly(out: Tensor, *operands: Tensor | MXFP4Tensor | PackedWeight | None) -> bool:
    start = out.data_ptr()
    if start % ALIGNMENT or not out.is_contiguous():
        return False
    end = start + out.nbytes
    for operand in operands:
        if operand is None:
            continue
        for tensor in (
            (operand,) if isinstance(operand, Tensor) else (operand._codes, operand._scales)
        ):
            first = tensor.data_ptr()
            # A strided tensor may reach anywhere from its first element on.
            if first < end and (start < first + tensor.nbytes or not tensor.is_contiguous()):
                return False
    return True
