"""The description of a call on a mixture of experts, as back ends are told it.

A *pick* is one token's choice of one expert, and pick j of token t is number t * top_k + j. Both
products have a row for each pick, which they multiply by that pick's expert:

    x [T, H] -> first -> SwiGLU -> [T * top_k, I] -> second -> weighted sum of picks -> out [T, H]

A pick whose id is outside [0, E) is skipped.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from mxfp4._backends.gemm import Gemm
from mxfp4._core.experts import Glu, PackedExperts, Stack, SwiGLU
from mxfp4._core.format import Activations, Rule
from mxfp4._core.layouts import LAYOUTS

# (x, each product's weights and bias, ids, routing weights, out). Every tensor is contiguous and
# 16-byte aligned, and out overlaps no other.
Mix = Callable[[Tensor, Sequence[Stack], Tensor, Tensor | None, Tensor], None]
# The same as a GPU program's parameters. Absent tensors have the address 0.
MOE_VALUES = (
    *("x", "ids", "routing_weights", "out"),
    *(f"{part}_{product}" for product in (0, 1) for part in ("codes", "scales", "bias")),
)
FEW_PICKS = 32  # see `Backend.moe_kernels`

# For each value of a pick. H's are for the rotated and quantised input and the float32 output, and
# I's for the gate's inputs and what is made of its output.
_SCRATCH_PER_HIDDEN, _SCRATCH_PER_INTERMEDIATE = 12, 20


def unfused_pick_bytes(hidden: int, intermediate: int) -> int:
    """The most scratch memory that a pick takes, even where every step keeps its result."""
    return hidden * _SCRATCH_PER_HIDDEN + intermediate * _SCRATCH_PER_INTERMEDIATE


@dataclass(frozen=True)
class Moe:
    """A whole layer, or else one grouped product alone.

    Alone, `first` has no bias and no gate, and `out` is its float32 [T * top_k, N]. The rows of
    skipped picks are left as they are.
    """

    top_k: int
    ids_dtype: torch.dtype
    first: Gemm
    second: Gemm | None = None
    routing_dtype: torch.dtype | None = None  # with `second`

    @property
    def tokens(self) -> int:
        return self.first.m // self.top_k

    @property
    def products(self) -> tuple[Gemm, ...]:
        return (self.first, self.second) if self.second else (self.first,)


class Layer(NamedTuple):
    """Experts, and the mode that they run in."""

    gate_up: Stack
    down: Stack
    interleaved: bool  # of gate_up's bias. Its rows always are.
    glu: Glu
    activations: Activations
    rule: Rule

    @classmethod
    def of(cls, experts: PackedExperts, activations: Activations, rule: Rule) -> "Layer":
        parts = experts._gate_up, experts._down, experts._interleaved, experts._glu
        return cls(*parts, activations, rule)


def _gemm(stack: Stack, picks: int, x: Tensor, activations: Activations, rule: Rule) -> Gemm:
    groups, n, k = stack.shape
    gemm = Gemm.dense(
        picks,
        n,
        k,
        x.device,
        LAYOUTS[stack.layout],
        x.dtype,
        activations,
        rule=rule,
        rotation=stack.rotation,
        bias_dtype=None if stack.bias is None else stack.bias.dtype,
        out_dtype=torch.float32,
    )
    return replace(gemm, groups=groups)


def describe_product(
    x: Tensor, stack: Stack, ids: Tensor, activations: Activations, rule: Rule
) -> Moe:
    return Moe(ids.shape[1], ids.dtype, _gemm(stack, ids.numel(), x, activations, rule))


def describe_layer(layer: Layer, x: Tensor, ids: Tensor, weights: Tensor) -> Moe:
    gate_up, down, interleaved, glu, activations, rule = layer
    assert isinstance(glu, SwiGLU)
    first, second = (_gemm(stack, ids.numel(), x, activations, rule) for stack in (gate_up, down))
    gated = replace(first.epilogue, out_dtype=x.dtype, glu=glu, bias_is_halves=not interleaved)
    return Moe(ids.shape[1], ids.dtype, replace(first, epilogue=gated), second, weights.dtype)
