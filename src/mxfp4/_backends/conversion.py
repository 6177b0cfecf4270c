"""The descriptions of a GPU's conversions between floats and MXFP4."""

from typing import NamedTuple

import torch

from mxfp4._backends.call import Call
from mxfp4._core.format import Rule
from mxfp4._core.layouts import PLAIN, Layout


class Quantization(NamedTuple):
    """Its program reads `x`, and writes plain `codes` and `scales`."""

    dtype: torch.dtype
    rows: int
    k: int
    rule: Rule = "even"
    rotates: bool = False
    # If not 0, x is matrices of so many rows, and each is stored by columns.
    column_length: int = 0

    def by_columns(self, length: int) -> "Quantization":
        return self._replace(column_length=length)


class Dequantization(NamedTuple):
    """Its program reads `codes` and `scales` from `first_block` of each row on, and writes `out`.

    Any rotation is undone.
    """

    dtype: torch.dtype
    rows: int
    k: int
    columns: int  # of `out`
    is_rotated: bool = False
    layout: Layout = PLAIN

    @classmethod
    def of_weight(cls, call: Call) -> "Dequantization":
        gemm = call.first
        is_rotated = gemm.prologue.rotation is not None
        return cls(call.out_dtype, gemm.n, gemm.k, gemm.k, is_rotated, gemm.weight.layout)
