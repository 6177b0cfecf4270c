"""Rounds float32 values to MXFP4 and leaves them as floats, for arithmetic that goes on."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mxfp4._core.format import BLOCK, RULE_CARRIES, Activations, Rule, round_to_fp8
from mxfp4._core.rotation import NORMALIZER, Rotation, hadamard_matrix
from mxfp4._core.tensor import MXFP4Tensor
from mxfp4._ops.quantize import quantize

_LARGEST_ELEMENT = 6.0
SMALLEST_SCALE = 2.0**-126
_EXPONENT_BITS = 0x7F800000
# A sum with this many times 2^e has its last bit at 2^(e-1), which is E2M1's step there.
_SHIFT = 1.5 * 2**22
_HADAMARD = hadamard_matrix() * NORMALIZER


def binade(x: Tensor, carry: int = 0) -> Tensor:
    """The largest power of two that is at most |x|, once `carry` is added to its bits."""
    bits = x.view(torch.int32)
    return ((bits + carry if carry else bits) & _EXPONENT_BITS).view(torch.float32)


def nearest(x: Tensor) -> Tensor:
    """The nearest E2M1 values."""
    x = x.clamp(-_LARGEST_ELEMENT, _LARGEST_ELEMENT)
    unit = binade(x).clamp_(min=1)
    return x.add_(unit, alpha=_SHIFT).sub_(unit, alpha=_SHIFT)


def round_to_mxfp4(x: Tensor, rule: Rule) -> Tensor:
    """What `decode(*encode(x, rule))` gives, in a tenth of the operations."""
    blocks = torch.unflatten(x, -1, (-1, BLOCK))
    largest = blocks.abs().amax(-1, keepdim=True)
    scales = (binade(largest, RULE_CARRIES[rule]) / 4).clamp_(min=SMALLEST_SCALE)
    return nearest(blocks / scales).mul_(scales).flatten(-2)


@dataclass(frozen=True)
class Mode:
    """How the layers will run."""

    activations: Activations
    rule: Rule
    rotation: Rotation | None

    def rotated(self, x: Tensor) -> Tensor:
        if not self.rotation:
            return x
        return (x.reshape(-1, BLOCK) @ _HADAMARD.to(x.device)).view(x.shape)

    def operand(self, x: Tensor) -> Tensor:
        """The values that a layer multiplies by its weight, given this input."""
        x = self.rotated(x)
        if self.activations == "mxfp4":
            return round_to_mxfp4(x, self.rule)
        return round_to_fp8(x) if self.activations == "fp8" else x

    def encoded(self, values: Tensor) -> MXFP4Tensor:
        """A weight with these values, which are rotated and rounded already."""
        exact = quantize(values, "rceil")  # this rule neither clips a block nor coarsens it
        return MXFP4Tensor(exact.codes, exact.scales, rotation=self.rotation)
