"""What `linear` and `quantize` do while torch traces them: call the operators of _operators.py."""

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from mxfp4._core.rotation import Rotation
from mxfp4._core.tensor import MXFP4Tensor, PackedWeight
from mxfp4._ops import checks


def is_traced(x: object) -> bool:
    """Whether a tracer is watching. It would not see a kernel that was launched directly."""
    if torch.compiler.is_dynamo_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        return True
    tensor = x._codes if isinstance(x, MXFP4Tensor) else x
    return type(tensor) is not Tensor and is_fake(tensor)


def quantize(x: Tensor, rule: str, rotation: Rotation | None, backend: str | None) -> MXFP4Tensor:
    checks.check_no_gradient("x", x)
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
    checks.check_no_gradient("x", x)
    checks.check_no_gradient("bias", bias)
    if isinstance(x, MXFP4Tensor):
        checks.check_same_rotation(x, weight)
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
    )
    if out is None:
        return result
    checks.check_out_matches(out, result.shape, result.dtype, result.device)
    return out.copy_(result)
