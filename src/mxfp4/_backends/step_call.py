"""The description of a step that follows a grouped product, when the experts' two run apart.

    gate   sums [picks, 2I] -> bias -> gate -> out [picks, I]
    sum    sums [picks, H] -> bias -> routing weights -> sum over top_k -> out [T, H]

Sums and their gradients are float32. A skipped pick's sums and routing weight are never read, and
its gradients are zeros.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mxfp4._core.gates import Gate
from mxfp4._runtime.launcher import Entry


class StepOperands(NamedTuple):
    sums: Tensor
    ids: Tensor  # [T, top_k]
    bias: Tensor | None
    routing_weights: Tensor | None


# A program is given the addresses of these, which are dense and aligned, or 0 for one that is not
# there.
FORWARD_ENTRY = Entry((*StepOperands._fields, "out"))
BACKWARD_ENTRY = Entry((*StepOperands._fields, "gradient", "for_sums", "for_weights"))


class StepCall(NamedTuple):
    tokens: int
    top_k: int
    experts: int
    n: int  # sums in a row
    out_dtype: torch.dtype
    device: torch.device
    ids_dtype: torch.dtype
    bias_dtype: torch.dtype | None
    routing_dtype: torch.dtype | None  # for the sum
    glu: Gate | None = None  # for the gate
    bias_is_halves: bool = False

    @property
    def picks(self) -> int:
        return self.tokens * self.top_k

    @property
    def out_shape(self) -> tuple[int, int]:
        return (self.picks, self.n // 2) if self.glu else (self.tokens, self.n)
