"""Checks that several of the drop-in's functions share."""

import torch
from torch import Tensor

from mxfp4._core.format import FLOAT_DTYPES
from mxfp4._core.tensor import as_bytes


def code_bytes(name: str, tensor: object) -> Tensor:
    return as_bytes(name, tensor, torch.float4_e2m1fn_x2)


def scale_bytes(name: str, tensor: object) -> Tensor:
    return as_bytes(name, tensor, torch.float8_e8m0fnu)


def check_matrix(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    if tensor.ndim != 2:
        raise ValueError(f"{name} must have two dimensions, not the shape {tuple(tensor.shape)}")


def check_output_dtype(dtype: object) -> None:
    if dtype not in FLOAT_DTYPES:
        raise NotImplementedError(f"`dtype` must be bf16, fp16 or fp32, not {dtype}")


def check_output(name: str, out: Tensor, device: torch.device) -> None:
    if out.dtype not in FLOAT_DTYPES or out.device != device:
        raise TypeError(f"{name} must hold floats on {device}, not {out.dtype} on {out.device}")


def refuse(**asked_for: object) -> None:
    """Raises for the first of aiter's features that is asked for, all of which we lack."""
    for name, asked in asked_for.items():
        if asked:
            raise NotImplementedError(
                f"mxfp4's drop-in for aiter supports only the default value of `{name}`"
            )
