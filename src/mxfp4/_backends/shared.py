"""What several GPU back ends need."""

import torch
from torch import Tensor

from mxfp4._backends.base import Problem
from mxfp4._core.tensor import ALIGNMENT, dense

_LARGEST_ROW_BYTES = 2**32 - 1
# The enumerators of `Type`, in both operands.cuh and operands.hpp.
_TYPE_NAMES = {torch.bfloat16: "kBf16", torch.float16: "kFp16", torch.float32: "kFp32"}


def input_type(dtype: torch.dtype | None) -> str:
    """None stands for MXFP4."""
    return _TYPE_NAMES[dtype] if dtype else "kMxfp4"


def output_macros(problem: Problem) -> dict[str, int | str]:
    bias = _TYPE_NAMES[problem.bias_dtype] if problem.bias_dtype else "kNone"
    return {"output": _TYPE_NAMES[problem.out_dtype], "bias": bias}


def aligned_rows(tensor: Tensor, most_row_bytes: int = _LARGEST_ROW_BYTES) -> tuple[Tensor, int]:
    """The tensor as evenly spaced, aligned rows, and the bytes from one to the next."""
    if not tensor.is_contiguous():
        tensor = tensor.reshape(-1, tensor.shape[-1])
        row_bytes = tensor.stride(0) * tensor.itemsize
        aligned = not (tensor.data_ptr() | row_bytes) % ALIGNMENT
        if tensor.stride(1) == 1 and aligned and row_bytes <= most_row_bytes:
            return tensor, row_bytes
    return dense(tensor), tensor.shape[-1] * tensor.itemsize
