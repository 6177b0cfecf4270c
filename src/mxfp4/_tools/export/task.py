"""What every exported file does with the leaderboard's input."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from mxfp4._core.format import BLOCK
from mxfp4._core.integers import round_up
from mxfp4._core.layouts import SCALE_TILE_BLOCKS, SCALE_TILE_ROWS
from mxfp4._core.tensor import dense

PlanT = TypeVar("PlanT")
# (A, B, B_q, B_shuffle, B_scale_sh)
Inputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]
# Of A, B_shuffle and B_scale_sh.
Product = Callable[[Tensor, Tensor, Tensor], Tensor]

# By shapes, types and devices. Nothing derived from a tensor's contents is kept.
_prepared: dict[object, Product] = {}


def _signature(a: Tensor, codes: Tensor, scales: Tensor) -> object:
    """All that `checked_plan` looks at, so that a file need only call it once for each."""
    return (
        (a.shape, a.dtype, a.device),
        (codes.shape, codes.dtype, codes.device),
        (scales.shape, scales.dtype, scales.device),
    )


def run_prepared(prepare: Callable[[Tensor, Tensor, Tensor], Product], data: Inputs) -> Tensor:
    a, _, _, codes, scales = data
    key = _signature(a, codes, scales)
    multiply = _prepared.get(key)
    if multiply is None:
        multiply = _prepared[key] = prepare(a, codes, scales)
    return multiply(dense(a), dense(codes), dense(scales))


def checked_plan(
    plans: Mapping[tuple[int, int, int], PlanT], a: Tensor, codes: Tensor, scales: Tensor
) -> PlanT:
    """The plan for A, B_shuffle and B_scale_sh. Kernels trust their sizes."""
    if a.dtype != torch.bfloat16 or (codes.itemsize, scales.itemsize) != (1, 1):
        raise TypeError("A must be bfloat16, and B_shuffle and B_scale_sh must hold bytes")
    if not a.device == codes.device == scales.device:
        raise ValueError("A, B_shuffle and B_scale_sh must be on one GPU")
    shapes = [tuple(tensor.shape) for tensor in (a, codes, scales)]
    if any(len(shape) != 2 for shape in shapes):
        raise ValueError(f"A, B_shuffle and B_scale_sh must be matrices, not {shapes}")
    (m, k), (n, code_bytes), (scale_rows, scale_columns) = shapes
    if (
        2 * code_bytes != k
        or scale_rows < round_up(n, SCALE_TILE_ROWS)
        or scale_columns != round_up(k // BLOCK, SCALE_TILE_BLOCKS)
    ):
        raise ValueError(f"the shapes of A, B_shuffle and B_scale_sh do not agree: {shapes}")
    if (m, n, k) not in plans:
        raise ValueError(f"this file lacks {m}x{n}x{k}; export it again with that in --shapes")
    return plans[m, n, k]


def gpu_of(tensor: Tensor) -> int:
    if not tensor.is_cuda:
        raise ValueError(f"the tensors must be on a GPU, not on {tensor.device}")
    return tensor.device.index
