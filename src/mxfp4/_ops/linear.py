"""The dense product. A call goes one way: check, plan, launch."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mxfp4._backends import candidates
from mxfp4._backends.base import Multiply
from mxfp4._backends.gemm import Gemm
from mxfp4._core.format import Activations, Rule
from mxfp4._core.memory import can_write_directly
from mxfp4._core.tensor import MXFP4Tensor, PackedWeight
from mxfp4._ops import checks, dispatched, planning, routing
from mxfp4._runtime.torch_internals import allocator

_MOST_PREPARED_CALLS = 8192
_MOST_VARIANTS = 8


# What recognises a call's tensors, what allocates its result, and what multiplies. Plain tuples
# unpack faster than named ones.
_PreparedCall = tuple[routing.Recognizer, Callable[[], Tensor], Multiply, Gemm]


# Checks and plans never depend on a tensor's contents, so each kind of call pays for them once.
# Variants of a kind differ in their types, strides or dispatch keys. No tensor is kept here.
_prepared: dict[object, tuple[_PreparedCall, ...]] = {}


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
        activations: quantise x to "mxfp4" (W4A4) or to "fp8" (W4A8), or leave it "unquantized".
        rule: the scale rule for quantising x.
        out_dtype: the result's type. By default x's, or bfloat16 for an MXFP4Tensor.
        out: where to write the result. It must have the result's shape and type.
        backend: a back end's name, or None for the fastest.
    """
    if is_dynamo_compiling():
        return dispatched.linear(x, weight, bias, activations, rule, out_dtype, out, backend)
    # Every eager call pays for each line from here on.
    try:
        tensors: tuple[Tensor, ...]
        if isinstance(x, MXFP4Tensor):
            shape: object = x._signature
            tensors = x._codes, x._scales, weight._codes, weight._scales
        else:
            shape, tensors = x.shape, (x, weight._codes, weight._scales)
        if bias is not None:
            tensors += (bias,)
        if out is not None:
            tensors += (out,)
        # A nested tensor must not reach the recogniser, where torch would abort the process. It
        # has no `shape`, and no prepared call has `is_nested` in its key.
        key = (
            shape,
            weight._signature,
            None if bias is None else bias.is_nested,
            None if out is None else out.is_nested,
            activations,
            rule,
            out_dtype,
            backend,
        )
        variants = _prepared[key]
    except (KeyError, AttributeError, TypeError, RuntimeError):  # the checks find any fault
        variants = ()

    for recognizes, new_out, multiply, _ in variants:  # noqa: B007 (they are used below)
        if recognizes(tensors):
            break
    else:
        if routing.needs_operator(_named_tensors(x, weight, bias, out)):
            return dispatched.linear(x, weight, bias, activations, rule, out_dtype, out, backend)
        gemm = checks.check_linear(x, weight, bias, activations, rule, out_dtype)
        out_shape = (*x.shape[:-1], gemm.n)
        if out is not None:
            checks.check_out(out, out_shape, gemm)
        candidates(backend, gemm.device)  # which checks the name
        _, new_out, multiply, _ = _prepare(key, tensors, gemm, out_shape, backend)

    if out is None:
        result = new_out()
        multiply(x, weight, bias, result)
        return result
    if can_write_directly(out, tensors[:-1]):
        multiply(x, weight, bias, out)
        torch.autograd.graph.increment_version(out)
        return out
    result = new_out()
    multiply(x, weight, bias, result)
    return out.copy_(result)


def _prepare(
    key: object,
    tensors: tuple[Tensor, ...],
    gemm: Gemm,
    out_shape: tuple[int, ...],
    backend: str | None,
) -> _PreparedCall:
    # The recogniser compares strides.
    gemm = replace(gemm, x=replace(gemm.x, is_contiguous=tensors[0].is_contiguous()))
    variants = _prepared.get(key, ())
    known = (multiply for _, _, multiply, product in variants if product == gemm)
    multiply = next(known, None) or planning.prepare(gemm, backend)
    new_out = allocator(out_shape, gemm.epilogue.out_dtype, gemm.device)
    call = routing.recognizer(tensors), new_out, multiply, gemm
    if len(_prepared) >= _MOST_PREPARED_CALLS:
        _prepared.clear()
    _prepared[key] = (call, *variants)[:_MOST_VARIANTS]
    return call


def _named_tensors(x: object, weight: object, bias: object, out: object) -> dict[str, object]:
    tensors = {"x": x, "bias": bias, "out": out}
    for name, operand in ("x", x), ("the weight", weight):
        if isinstance(operand, MXFP4Tensor | PackedWeight):
            tensors[f"the codes of {name}"] = operand._codes
            tensors[f"the scales of {name}"] = operand._scales
    return tensors
