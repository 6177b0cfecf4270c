"""What a back end is given, and what it must provide."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mxfp4._core.format import Rule
from mxfp4._core.layouts import Layout
from mxfp4._core.rotation import rotate
from mxfp4._core.tensor import MXFP4Tensor, PackedWeight

_LARGEST_BUCKET = 8192


def batch_bucket(m: int) -> int:
    """The next of 8, 16, 32, 48, 64, 96, 128, 192, ... Batches in a bucket share their kernels."""
    power = max(8, 1 << (m - 1).bit_length())
    return min(power * 3 // 4 if 32 < m <= power * 3 // 4 else power, _LARGEST_BUCKET)


@dataclass(frozen=True)
class Problem:
    """A checked call of `linear`, without its data. No dimension is zero."""

    m: int
    n: int
    k: int
    device: torch.device
    layout: Layout
    x_dtype: torch.dtype | None = torch.bfloat16  # None: x is an MXFP4Tensor
    rule: Rule | None = "even"  # None: x is used as it is
    bias_dtype: torch.dtype | None = None
    out_dtype: torch.dtype = torch.bfloat16
    rotate_x: bool = False  # as _rotation.py says. `prepare` sees it only if `rotates` agreed

    @property
    def w4a4(self) -> bool:
        return self.rule is not None or self.x_dtype is None


# (x, weight, bias, out). x is a Tensor or an MXFP4Tensor, as the problem says, and operands may
# have any strides. out is contiguous, 16-byte aligned, and overlaps none of them.
Multiply = Callable[[Any, MXFP4Tensor | PackedWeight, Tensor | None, Tensor], None]


@dataclass(frozen=True)
class OnlyPlan:
    """The plan of a back end that offers no choice."""


class Backend(ABC):
    name: str
    # What `pack` makes for this back end. It must take weights in the other layouts too.
    layout: Layout
    # How far the back end has been verified, for `mxfp4 info`.
    status: str
    # The names that `mxfp4 compile` knows it by, if it has kernels.
    targets: tuple[str, ...] = ()

    @abstractmethod
    def refusal(self, device: torch.device) -> str | None:
        """Why this back end is not for `device`, or None if it is."""

    @abstractmethod
    def prepare(self, problem: Problem) -> Multiply:
        """Plans and builds a product. Raises BuildError if it cannot."""

    @abstractmethod
    def quantize(self, x: Tensor, rule: Rule) -> MXFP4Tensor:
        """Quantises a non-empty tensor. Raises BuildError if it cannot."""

    def quantize_rotated(self, x: Tensor, rule: Rule) -> MXFP4Tensor:
        """`quantize` of the rotated x. A back end whose quantiser can rotate overrides this."""
        return self.quantize(rotate(x), rule)

    def plans(self, problem: Problem) -> Iterable[Any]:
        """The ways to run a product, with the one that `prepare` takes first.

        Each is a frozen dataclass of numbers, whose fields tuning files record.
        """
        return (OnlyPlan(),)

    def warn_unusable(self, fallback: "Backend", error: Exception, stacklevel: int) -> None:
        """`stacklevel` counts from the caller, as it would for `warnings.warn`."""
        warnings.warn(
            f"mxfp4's {self.name!r} back end cannot be used, so the slower "
            f"{fallback.name!r} is: {error}",
            RuntimeWarning,
            stacklevel=stacklevel + 1,
        )

    def tuning_bucket(self, m: int) -> int:
        """A plan that was tuned for one M serves every other in its bucket."""
        return batch_bucket(m)

    def prepare_plan(self, problem: Problem, plan: Any) -> Multiply:
        """`prepare`, with one of `plans`."""
        return self.prepare(problem)

    def rotates(self, problem: Problem) -> bool:
        """Whether this back end's kernels rotate x for `problem`. If not, x arrives rotated."""
        return False

    def compile(
        self, target: str, shapes: list[tuple[int, int, int]]
    ) -> Iterator[tuple[str, bytes]]:
        """File names and contents of the kernels for these (M, N, K), with no device present."""
        return iter(())
