"""The calls by way of their operators, for those that direct.py sends there."""

import torch
from torch import Tensor

from mxfp4._backends.gemm import PARTIAL_SUM
from mxfp4._core.experts import ExpertWeights, SwiGLU
from mxfp4._core.rotation import Rotation
from mxfp4._core.tensor import MXFP4Tensor, PackedWeight
from mxfp4._ops import checks


def quantize(x: Tensor, rule: str, rotation: Rotation | None, backend: str | None) -> MXFP4Tensor:
    checks.check_floats("x", x)
    checks.check_no_gradient("x", x, "quantize")
    codes, scales = torch.ops.mxfp4.quantize(x, rule, rotation, backend)
    return MXFP4Tensor(codes, scales, rotation=rotation)


def linear(
    x: Tensor | MXFP4Tensor,
    weight: PackedWeight | MXFP4Tensor,
    bias: Tensor | None,
    activations: str,
    rule: str,
    out_dtype: torch.dtype | None,
    out: Tensor | None,
    backend: str | None,
    storage: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """As `mxfp4.linear`. `storage` stands in for the weight's codes and scales."""
    checks.check_weight(weight)
    if isinstance(x, MXFP4Tensor):
        checks.check_same_rotation(x, weight)
    else:
        checks.check_floats("x", x)
    if is_partial := out_dtype is PARTIAL_SUM:
        out_dtype = torch.float32
    result: Tensor = torch.ops.mxfp4.linear(
        *((x._codes, x._scales) if isinstance(x, MXFP4Tensor) else (x, None)),
        *(storage or (weight._codes, weight._scales)),
        bias,
        *weight._shape,
        out_dtype or (torch.bfloat16 if isinstance(x, MXFP4Tensor) else x.dtype),
        weight._layout.name,
        weight._rotation,
        activations,
        rule,
        backend,
        is_partial,
    )
    if out is None:
        return result
    checks.check_out(out, result.shape, result.dtype, result.device)
    return out.copy_(result)


def moe(
    x: Tensor, experts: ExpertWeights, ids: Tensor, weights: Tensor, *options: str | None
) -> Tensor:
    """`options` are the activations, the rule and the back end."""
    gate_up, down, interleaved, glu = experts
    assert isinstance(glu, SwiGLU)
    gate = glu.alpha, glu.limit, glu.up_offset
    result: Tensor = torch.ops.mxfp4.moe(
        x, ids, weights, *gate_up, *down, interleaved, *gate, *options
    )
    return result
