"""What every exported file does with the leaderboard's input."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from mxfp4._core.format import BLOCK
from mxfp4._core.integers import round_up
from mxfp4._core.layouts import SCALE_TILE_BLOCKS, SCALE_TILE_ROWS
from mxfp4._core.memory import dense
from mxfp4._core.torch_internals import allocator
from mxfp4._runtime.launcher import Loader, apply_binder
from mxfp4._runtime.program import Kernel, Launch

# A program's launches, and the function that binds them. Each launch is its kernel's name and
# options, and the fields that follow its arguments.
ExportedProgram = tuple[list[tuple[Any, ...]], Callable[..., Callable[..., None]]]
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


def product(
    plans: Mapping[tuple[int, int, int], ExportedProgram],
    kernel_type: type[Kernel],
    load: Loader,
    current_queue: Callable[[int], int],
    a: Tensor,
    codes: Tensor,
    scales: Tensor,
) -> Product:
    rows, binder = checked_plan(plans, a, codes, scales)
    launches = [Launch(kernel_type(name, options), None, *rest) for name, options, *rest in rows]
    run = apply_binder(binder, launches, load, a.device, gpu_of(a), current_queue)
    new_out = allocator((len(a), len(codes)), torch.bfloat16, a.device)

    def multiply(a: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        out = new_out()
        run(a.data_ptr(), codes.data_ptr(), scales.data_ptr(), out.data_ptr())
        return out

    return multiply


def checked_plan(
    plans: Mapping[tuple[int, int, int], ExportedProgram], a: Tensor, codes: Tensor, scales: Tensor
) -> ExportedProgram:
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
