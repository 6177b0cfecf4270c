"""`aiter.ops.quant`."""

import enum
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mxfp4._ops.quantize import quantize
from mxfp4.compat.aiter import _arguments
from mxfp4.compat.aiter._quantizer import typed
from mxfp4.compat.aiter.utility import dtypes
from mxfp4.compat.aiter.utility.fp4_utils import dynamic_mxfp4_quant

__all__ = ["QuantType", "get_triton_quant", "per_1x32_f4_quant_hip"]


class QuantType(enum.IntEnum):
    """All are named, so that programs that mention them import. Only per_1x32 is MXFP4."""

    No = 0
    per_Tensor = 1
    per_Token = 2
    per_1x32 = 3
    per_1x128 = 4
    per_128x128 = 5
    per_256x128 = 6
    per_1024x128 = 7


def _quantize(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = dtypes.fp4x2,
    shuffle: bool = False,
) -> tuple[Tensor, Tensor]:
    _arguments.refuse(scale=scale is not None, quant_dtype=quant_dtype != dtypes.fp4x2)
    return dynamic_mxfp4_quant(x, shuffle=shuffle)


def per_1x32_f4_quant_hip(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = dtypes.fp4x2,
    shuffle: bool = False,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
) -> tuple[Tensor, Tensor]:
    """Quantises [M, K] to fp4x2 codes and E8M0 scales. Its rule is "rceil", unlike the others'."""
    _arguments.refuse(
        scale=scale is not None,
        quant_dtype=quant_dtype != dtypes.fp4x2,
        num_rows=num_rows is not None,
        num_rows_factor=num_rows_factor != 1,
    )
    _arguments.check_matrix("x", x)
    quantized = quantize(x.detach(), "rceil")
    return typed(quantized.codes, quantized.scales, shuffle)


def _leave_unquantized(x: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, None]:
    return x, None


def get_triton_quant(qType: QuantType) -> Callable[..., tuple[Tensor, Any]]:
    """For per_1x32, a function `(x, shuffle=False)` that returns fp4x2 codes and E8M0 scales."""
    if qType == QuantType.per_1x32:
        return _quantize
    if qType == QuantType.No:
        return _leave_unquantized
    raise NotImplementedError(
        f"mxfp4's drop-in for aiter supports QuantType.per_1x32 and QuantType.No, not {qType!r}"
    )
