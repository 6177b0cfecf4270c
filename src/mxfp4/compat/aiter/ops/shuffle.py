"""`aiter.ops.shuffle`."""

import math

import torch
from torch import Tensor

from mxfp4._core.format import BLOCK_BYTES
from mxfp4.compat.aiter import _arguments
from mxfp4.compat.aiter.utility.fp4_utils import _Scales, e8m0_shuffle

__all__ = ["shuffle_scale", "shuffle_weight"]


def shuffle_scale(
    src: _Scales,
    experts_cnt: int | None = None,
    is_guinterleave: bool = False,
    gate_up: bool = False,
) -> _Scales:
    """`e8m0_shuffle`. As in aiter, `experts_cnt` and `gate_up` only describe the interleaving."""
    _arguments.refuse(is_guinterleave=is_guinterleave)
    return e8m0_shuffle(src)


def shuffle_weight(
    x: Tensor,
    layout: tuple[int, int] = (16, 16),
    use_int4: bool = False,
    is_guinterleave: bool = False,
    gate_up: bool = False,
    pad_k_to: int = 0,
) -> Tensor:
    """Reorders [..., N, K] so that each `layout[0]` rows lie together, 16 bytes of each in turn.

    `gemm_a4w4` reads the default layout.
    """
    _arguments.refuse(
        use_int4=use_int4, is_guinterleave=is_guinterleave, gate_up=gate_up, pad_k_to=pad_k_to
    )
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a torch.Tensor, not {type(x).__name__}")
    tile_rows, columns = layout[0], 2 * layout[1]
    if min(layout) < 1 or columns * x.itemsize % BLOCK_BYTES:
        raise ValueError(f"layout {layout} does not cut {x.dtype} into runs of {BLOCK_BYTES} bytes")
    if x.ndim < 2 or x.shape[-2] % tile_rows or x.shape[-1] % columns:
        raise ValueError(
            f"layout {layout} needs rows in multiples of {tile_rows} and columns in multiples of "
            f"{columns}, but x has shape {tuple(x.shape)}; mxfp4.pack takes other sizes"
        )
    data = x.detach()
    data = (data if x.itemsize == 1 else data.contiguous()).view(torch.uint8)
    tiles = math.prod(x.shape[:-1]) // tile_rows
    runs = data.reshape(tiles, tile_rows, data.shape[-1] // BLOCK_BYTES, BLOCK_BYTES).transpose(
        1, 2
    )
    shuffled = runs.clone(memory_format=torch.contiguous_format).view(data.shape).view(x.dtype)
    shuffled.__dict__["is_shuffled"] = True  # programs written for aiter look for this
    return shuffled
