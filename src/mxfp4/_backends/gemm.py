"""The description of a product, which is all that a back end is told when it plans one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

import torch

from mxfp4._core.experts import SwiGLU
from mxfp4._core.format import Activations, Rule
from mxfp4._core.layouts import PLAIN, SHUFFLED, Layout
from mxfp4._core.rotation import Rotation

# The `dtype` of an operand that is held as MXFP4 codes and scales.
FP4 = torch.float4_e2m1fn_x2


class _PartialSum:
    """An `out_dtype` for our own layers: float32, with `Epilogue.is_partial`."""


PARTIAL_SUM = cast(torch.dtype, _PartialSum)


@dataclass(frozen=True)
class Operand:
    """How one side of a product lies in memory, and what it becomes on its way in."""

    dtype: torch.dtype  # in memory
    format: Activations  # the elements and scales that are multiplied
    rule: Rule | None = None  # for choosing scales, if floats become MXFP4
    layout: Layout = PLAIN
    # To apply before quantising, as rotation.py says. A back end sees one only if it `rotates`.
    rotation: Rotation | None = None
    # Whether every call's tensor is sure to be, so that no call need ask.
    is_contiguous: bool = False

    @property
    def is_float(self) -> bool:
        return self.dtype != FP4

    @property
    def is_shuffled(self) -> bool:
        """For kernels that read the shuffled layout and the plain one, and no other."""
        if self.layout is not PLAIN and self.layout is not SHUFFLED:
            raise ValueError(
                f"this back end cannot read the {self.layout.name!r} layout; "
                "repack the weight with mxfp4.pack"
            )
        return self.layout is SHUFFLED


@dataclass(frozen=True)
class Epilogue:
    """What happens to the sums on their way out."""

    out_dtype: torch.dtype
    bias_dtype: torch.dtype | None = None
    # Whether float32 output is a partial sum on its way to 16 bits, and need be no more accurate.
    is_partial: bool = False
    # A gate, which makes one output of each two neighbouring sums. Only a `Moe` has one.
    glu: SwiGLU | None = None
    # Whether the bias holds all the gates' values and then the ups', though their sums alternate.
    bias_is_halves: bool = False


@dataclass(frozen=True)
class Gemm:
    """epilogue(x @ weight.T), for M tokens in all, each against one of `groups` [N, K] weights."""

    m: int
    n: int
    k: int
    device: torch.device
    x: Operand
    weight: Operand
    epilogue: Epilogue
    groups: int = 1

    @classmethod
    def dense(
        cls,
        m: int,
        n: int,
        k: int,
        device: torch.device,
        layout: Layout = SHUFFLED,
        x_dtype: torch.dtype = torch.bfloat16,
        activations: Activations = "mxfp4",
        *,
        rule: Rule = "even",
        rotation: Rotation | None = None,
        bias_dtype: torch.dtype | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Gemm:
        """A call of `mxfp4.linear`, with its defaults."""
        if x_dtype == FP4:
            x, usual_out_dtype = Operand(FP4, "mxfp4"), torch.bfloat16
        else:
            x_rule = rule if activations == "mxfp4" else None
            x, usual_out_dtype = Operand(x_dtype, activations, x_rule, rotation=rotation), x_dtype
        if out_dtype is PARTIAL_SUM:
            epilogue = Epilogue(torch.float32, bias_dtype, is_partial=True)
        else:
            epilogue = Epilogue(out_dtype or usual_out_dtype, bias_dtype)
        return cls(m, n, k, device, x, Operand(FP4, "mxfp4", layout=layout), epilogue)

    @property
    def is_empty(self) -> bool:
        return 0 in (self.m, self.n, self.k)
