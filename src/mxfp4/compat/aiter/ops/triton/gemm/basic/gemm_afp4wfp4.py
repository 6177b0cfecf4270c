"""`aiter.ops.triton.gemm.basic.gemm_afp4wfp4`: x @ w.T, on MXFP4 operands.

Each function writes `y` if it is given, whose type then overrules `dtype`. `config` is a hint for
tuning aiter's kernels. Ours have their own plans.
"""

from typing import Any

import torch
from torch import Tensor

from mxfp4._core.format import BLOCK, BLOCK_BYTES
from mxfp4._core.layouts import CODE_TILE_ROWS, SCALE_TILE_ROWS, SHUFFLED, unshuffle_scales
from mxfp4._core.tensor import MXFP4Tensor, PackedWeight
from mxfp4._ops.linear import linear
from mxfp4.compat.aiter import _arguments

__all__ = ["gemm_afp4wfp4", "gemm_afp4wfp4_preshuffle", "gemm_afp4wfp4_preshuffled_weight_scales"]


def gemm_afp4wfp4(
    x: Tensor,
    w: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype | None = torch.bfloat16,
    y: Tensor | None = None,
    config: dict[str, Any] | None = None,
    skip_reduce: bool | None = False,
) -> Tensor:
    """Returns [M, N] from codes x [M, K/2] and w [N, K/2], and their scales. None is shuffled."""
    _arguments.refuse(skip_reduce=skip_reduce)
    if getattr(w, "is_shuffled", False):
        raise ValueError("w comes from shuffle_weight, so call gemm_afp4wfp4_preshuffle")
    x_codes, w_codes = _codes("x", x), _codes("w", w)
    if x.shape[1] != w.shape[1]:
        raise ValueError(
            f"x and w must be [M, K/2] and [N, K/2], not {tuple(x.shape)} and {tuple(w.shape)}"
        )
    operands = _plain("x_scales", x_codes, x_scales), _plain("w_scales", w_codes, w_scales)
    return _multiply(*operands, dtype, y)


def gemm_afp4wfp4_preshuffle(
    x_fp4: Tensor,
    w_preshuf: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype | None = torch.bfloat16,
    y: Tensor | None = None,
    config: dict[str, Any] | None = None,
    skip_reduce: bool | None = False,
) -> Tensor:
    """The same for a shuffled weight, viewed as [N/16, 8K], and shuffled scales, as [rows/32, K].

    Below M = 32, `x_scales` is the unshuffled [M, K/32].
    """
    _arguments.refuse(skip_reduce=skip_reduce)
    x_codes, w_codes = _codes("x_fp4", x_fp4), _codes("w_preshuf", w_preshuf)
    m, n, k = len(x_codes), len(w_codes) * CODE_TILE_ROWS, 2 * x_codes.shape[1]
    if w_codes.shape[1] != k // 2 * CODE_TILE_ROWS:
        raise ValueError(
            f"for K = {k}, w_preshuf must be [N/{CODE_TILE_ROWS}, {k // 2 * CODE_TILE_ROWS}], not "
            f"{tuple(w_codes.shape)}; view what shuffle_weight returns in that shape"
        )
    if m >= SCALE_TILE_ROWS:
        x_scales = unshuffle_scales(_unfolded("x_scales", x_scales, m, k), m, k // BLOCK)
    w_scales = _unfolded("w_scales", w_scales, n, k)
    weight = PackedWeight._wrap(w_codes.reshape(n, k // 2), w_scales, (n, k), SHUFFLED)
    return _multiply(_plain("x_scales", x_codes, x_scales), weight, dtype, y)


def gemm_afp4wfp4_preshuffled_weight_scales(
    x: Tensor,
    w: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype | None = torch.bfloat16,
    y: Tensor | None = None,
    config: dict[str, Any] | None = None,
) -> Tensor:
    """The older name of `gemm_afp4wfp4_preshuffle`."""
    return gemm_afp4wfp4_preshuffle(x, w, x_scales, w_scales, dtype, y, config)


def _codes(name: str, codes: Tensor) -> Tensor:
    _arguments.check_matrix(name, codes)
    codes = _arguments.code_bytes(name, codes)
    if codes.shape[1] % BLOCK_BYTES:
        raise ValueError(
            f"{name} has shape {tuple(codes.shape)}, but K must be a multiple of {BLOCK}"
        )
    return codes


def _plain(name: str, codes: Tensor, scales: Tensor) -> MXFP4Tensor:
    scales = _arguments.scale_bytes(name, scales)
    expected = len(codes), codes.shape[1] // BLOCK_BYTES
    if scales.shape != expected:
        raise ValueError(
            f"{name} must be {list(expected)}, unshuffled and unpadded, not {tuple(scales.shape)}"
        )
    return MXFP4Tensor(codes, scales)


def _unfolded(name: str, scales: Tensor, rows: int, k: int) -> Tensor:
    """Shuffled scales in their usual shape, from a view that folds each 32 rows into one."""
    scales = _arguments.scale_bytes(name, scales)
    padded_rows, columns = SHUFFLED.shapes(rows, k)[1]
    tiles, width = padded_rows // SCALE_TILE_ROWS, columns * SCALE_TILE_ROWS
    if scales.ndim != 2 or len(scales) < tiles or scales.shape[1] != width:
        raise ValueError(
            f"for {rows} rows and K = {k}, {name} must be [{tiles} or more, {width}], not "
            f"{tuple(scales.shape)}; view what shuffle_scale returns in that shape"
        )
    return scales[:tiles].reshape(padded_rows, columns)


def _multiply(
    x: MXFP4Tensor, weight: MXFP4Tensor | PackedWeight, dtype: torch.dtype | None, y: Tensor | None
) -> Tensor:
    if y is None:
        dtype = dtype or torch.get_default_dtype()
        _arguments.check_output_dtype(dtype)
        return linear(x, weight, out_dtype=dtype)
    _arguments.check_matrix("y", y)
    if y.shape != (x.shape[0], weight.shape[0]):
        raise ValueError(f"y must be [{x.shape[0]}, {weight.shape[0]}], not {tuple(y.shape)}")
    _arguments.check_output("y", y, x.device)
    return linear(x, weight, out_dtype=y.dtype, out=y)
