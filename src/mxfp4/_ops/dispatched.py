"""The calls by way of their operators, for those that direct.py sends there."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mxfp4._backends.gemm import PARTIAL_SUM
from mxfp4._core.experts import ExpertWeights
from mxfp4._core.gates import KINDS, Gate, Glu, SwiGLU, is_described
from mxfp4._core.norm import RMSNorm
from mxfp4._core.rotation import Rotation
from mxfp4._core.tensor import MXFP4Tensor, PackedWeight
from mxfp4._ops import checks


def gate_arguments(glu: Gate | None) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """An operator's (alpha, limit, up_offset), and the (gate, gate_constants) that end it."""
    if glu is None:
        return (None, None, 0.0), (None, None)
    if isinstance(glu, SwiGLU):
        return (glu.alpha, glu.limit, glu.up_offset), (None, None)
    return (1.0, None, 0.0), (glu._kind, list(glu._constants) or None)


def gate_from(
    alpha: float | None,
    limit: float | None,
    up_offset: float,
    gate: str | None = None,
    gate_constants: Sequence[float] | None = None,
) -> Gate | None:
    """The inverse of `gate_arguments`."""
    if alpha is None:
        return None
    return _gate(gate, *gate_constants or ()) if gate else _gate("swiglu", alpha, limit, up_offset)


@functools.lru_cache(maxsize=64)  # a gate's checks cost more than a launch
def _gate(kind: str, *constants: float | None) -> Gate:
    if kind not in KINDS:
        raise ValueError(f"this release lacks the graph's gate {kind!r}; upgrade mxfp4")
    return KINDS[kind](*constants)


def quantize(x: Tensor, rule: str, rotation: Rotation | None, backend: str | None) -> MXFP4Tensor:
    checks.check_floats("x", x)
    checks.check_no_gradient("x", x, "quantize")
    codes, scales = torch.ops.mxfp4.quantize(x, rule, rotation, backend)
    return MXFP4Tensor(codes, scales, rotation=rotation)


def _product(
    x: Tensor | MXFP4Tensor,
    weight: PackedWeight | MXFP4Tensor,
    bias: Tensor | None,
    activations: str,
    rule: str,
    out_dtype: torch.dtype | None,
    backend: str | None,
    storage: tuple[Tensor, Tensor] | None = None,
) -> tuple[object, ...]:
    """The arguments of the operator `linear`, with which those of `fused_linear` begin.

    `storage` stands in for the weight's codes and scales.
    """
    return (
        *((x, None) if isinstance(x, Tensor) else (x._codes, x._scales)),
        *(storage or (weight._codes, weight._scales)),
        bias,
        *weight._shape,
        _result_dtype(x, out_dtype),
        weight._layout.name,
        weight._rotation,
        activations,
        rule,
        backend,
        out_dtype is PARTIAL_SUM,
    )


def _result_dtype(x: Tensor | MXFP4Tensor, out_dtype: torch.dtype | None) -> torch.dtype:
    if out_dtype is PARTIAL_SUM:
        return torch.float32
    return out_dtype or (x.dtype if isinstance(x, Tensor) else torch.bfloat16)


def _written(result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    checks.check_out(out, result.shape, result.dtype, result.device)
    return out.copy_(result)


def linear(
    x: Tensor | MXFP4Tensor,
    weight: PackedWeight | MXFP4Tensor,
    bias: Tensor | None,
    activations: str,
    rule: str,
    out_dtype: torch.dtype | None,
    out: Tensor | None,
    backend: str | None,
) -> Tensor:
    """As `mxfp4.linear`."""
    checks.check_weight(weight)
    return _written(bare_linear(x, weight, bias, activations, rule, out_dtype, backend), out)


def bare_linear(
    x: Tensor | MXFP4Tensor, weight: PackedWeight | MXFP4Tensor, *others: Any
) -> Tensor:
    """For a weight that is known to be good. `others` are those of `_product`.

    Each name that torch.compile follows here is a guard that it tests before every call. So a
    tensor's checks are left to the operator.
    """
    if not isinstance(x, Tensor):
        if isinstance(x, MXFP4Tensor):
            checks.check_same_rotation(x, weight)
        else:
            checks.check_floats("x", x)
    result: Tensor = torch.ops.mxfp4.linear(*_product(x, weight, *others))
    return result


def fused_linear(
    any_linear: Callable[..., Tensor],
    x: Tensor | MXFP4Tensor,
    weight: PackedWeight | MXFP4Tensor,
    bias: Tensor | None,
    activations: str,
    rule: str,
    out_dtype: torch.dtype | None,
    out: Tensor | None,
    backend: str | None,
    norm: RMSNorm | None,
    glu: Glu | None,
    residual: Tensor | None,
) -> Tensor:
    """As `mxfp4.linear`. Torch does the steps that want gradients, and a gate of the caller's.

    What is left goes back to `any_linear`, which is `mxfp4.linear`, since it may need no operator.
    """
    checks.check_fusion(x, weight, norm, glu, residual)
    checks.check_float_dtype("out_dtype", dtype := _result_dtype(x, out_dtype))
    gain, eps = (None, 0.0) if norm is None else (norm.gain, norm.eps)
    wants_gradient = any(map(checks.wants_gradient, (x, bias, gain, residual)))
    if not wants_gradient and (glu is None or is_described(glu)):
        product = _product(x, weight, bias, activations, rule, out_dtype, backend)
        swiglu, other = gate_arguments(glu)
        y = torch.ops.mxfp4.fused_linear(*product, gain, eps, *swiglu, residual, *other)
        return _written(y, out)

    if (glu is not None or residual is not None) and dtype != torch.float32:
        out_dtype = PARTIAL_SUM
    if norm is not None and wants_gradient:
        assert isinstance(x, Tensor)
        x, norm = norm(x), None
    options = {"activations": activations, "rule": rule, "out_dtype": out_dtype, "backend": backend}
    y = any_linear(x, weight, bias, norm=norm, **options)
    if glu is not None:
        *leading, n = y.shape
        checks.check_gated(y := glu(y[..., : n // 2], y[..., n // 2 :]), (*leading, n // 2))
    return _written((y if residual is None else y + residual).to(dtype).contiguous(), out)


def moe(
    x: Tensor, experts: ExpertWeights, ids: Tensor, weights: Tensor, *options: str | None
) -> Tensor:
    """`options` are the activations, the rule and the back end."""
    gate_up, down, interleaved, glu, ranks = experts
    assert isinstance(glu, Gate)
    swiglu, other = gate_arguments(glu)
    result: Tensor = torch.ops.mxfp4.moe(
        x, ids, weights, *gate_up, *down, interleaved, *swiglu, *options, *other, ranks
    )
    return result
