"""What a back end is given, and what it must provide."""

import contextlib
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from mxfp4._backends.gemm import Gemm
from mxfp4._backends.moe import Mix, Moe, unfused_pick_bytes
from mxfp4._core.errors import RejectedBuildError
from mxfp4._core.format import Rule
from mxfp4._core.integers import next_power_of_two
from mxfp4._core.layouts import Layout
from mxfp4._core.rotation import rotate
from mxfp4._core.tensor import MXFP4Tensor, PackedWeight
from mxfp4._runtime.program import Kernel

T = TypeVar("T")

_LARGEST_BUCKET = 8192


def batch_bucket(m: int) -> int:
    """The next of 8, 16, 32, 48, 64, 96, 128, 192, ... Batches in a bucket share their kernels."""
    power = max(8, next_power_of_two(m))
    return min(power * 3 // 4 if 32 < m <= power * 3 // 4 else power, _LARGEST_BUCKET)


# (x, weight, bias, out). x is a Tensor or an MXFP4Tensor, as the Gemm says, and operands may
# have any strides. out is contiguous, 16-byte aligned, and overlaps none of them.
Multiply = Callable[[Any, MXFP4Tensor | PackedWeight, Tensor | None, Tensor], None]


@dataclass(frozen=True)
class OnlyPlan:
    """The plan of a back end that offers no choice."""


def first_accepted(plans: Iterable[Any], build: Callable[[Any], T]) -> T | None:
    """Builds plans until one's code is not rejected."""
    for plan in plans:
        with contextlib.suppress(RejectedBuildError):
            return build(plan)
    return None


class Backend(ABC):
    name: str
    # What `pack` makes for this back end. It must take plain weights too, and refuse a layout
    # that it does not know.
    layout: Layout
    # How far the back end has been verified, for `mxfp4 info`.
    status: str
    # Whether it has `prepare_moe`.
    runs_experts = False

    @abstractmethod
    def refusal(self, device: torch.device) -> str | None:
        """Why this back end is not for `device`, or None if it is."""

    @abstractmethod
    def prepare(self, gemm: Gemm) -> Multiply:
        """Plans and builds a product with no empty dimension. Raises BuildError if it cannot."""

    @abstractmethod
    def quantize(self, x: Tensor, rule: Rule) -> MXFP4Tensor:
        """Quantises a non-empty tensor. Raises BuildError if it cannot."""

    def prepare_moe(self, moe: Moe) -> Mix:
        """Plans and builds a call with one pick or more, rotations included. As `prepare`."""
        raise NotImplementedError

    def moe_kernels(self, moe: Moe) -> tuple[Kernel, ...]:
        """What `prepare_moe` would build.

        They may follow the next power of two of the picks' number. Up to `FEW_PICKS`, they may
        follow that of top_k too. They never follow the ids' type.
        """
        return ()

    def pick_scratch_bytes(self, moe: Moe) -> int:
        """The most that each pick adds to a whole layer's scratch memory."""
        return unfused_pick_bytes(hidden=moe.first.k, intermediate=moe.first.n // 2)

    def quantize_rotated(self, x: Tensor, rule: Rule) -> MXFP4Tensor:
        """`quantize` of the rotated x. A back end whose quantiser can rotate overrides this."""
        return self.quantize(rotate(x), rule)

    def plans(self, gemm: Gemm) -> Iterable[Any]:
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

    def planning_bucket(self, m: int) -> int:
        """Batches that round up to the same size share a plan, and so its kernels."""
        return batch_bucket(m)

    def batch_sizes(self, most: int) -> list[int]:
        """The largest batch of each planning bucket, up to `most` tokens."""
        sizes = [0]
        while sizes[-1] < most:
            bucket = self.planning_bucket(sizes[-1] + 1)
            sizes.append(bucket if sizes[-1] < bucket < most else most)  # the last has no end
        return sizes[1:]

    def tuning_bucket(self, m: int) -> int:
        """A plan that was tuned for one M serves every other in its bucket."""
        return batch_bucket(m)

    def prepare_plan(self, gemm: Gemm, plan: Any) -> Multiply:
        """`prepare`, with one of `plans`."""
        return self.prepare(gemm)

    def rotates(self, gemm: Gemm) -> bool:
        """Whether this back end's kernels rotate x for `gemm`. If not, x arrives rotated."""
        return False

    def kernels(self, gemm: Gemm, plan: Any) -> tuple[Kernel, ...]:
        """What `prepare_plan` would build, for building many at once."""
        return ()

    def first_use_kernels(self, device: torch.device) -> tuple[Kernel, ...]:
        """What the first `prepare` on a device would build besides."""
        return ()
