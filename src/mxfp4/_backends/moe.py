"""The description of a call on a mixture of experts, as back ends are told it.

A *pick* is one token's choice of one expert, and pick j of token t is number t * top_k + j. Both
products have a row for each pick, which they multiply by that pick's expert:

    x [T, H] -> first -> SwiGLU -> [T * top_k, I] -> second -> weighted sum of picks -> out [T, H]

A pick whose id is outside [0, E) is skipped.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mxfp4._backends.gemm import Gemm
from mxfp4._core.tensor import PackedWeight

# (x, each product's weight and bias, ids, routing weights, out). All are contiguous and 16-byte
# aligned, and out overlaps no other.
Mix = Callable[
    [Tensor, Sequence[tuple[PackedWeight, Tensor | None]], Tensor, Tensor | None, Tensor], None
]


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

    def with_tokens(self, tokens: int) -> "Moe":
        picks = tokens * self.top_k
        second = self.second and replace(self.second, m=picks)
        return replace(self, first=replace(self.first, m=picks), second=second)
