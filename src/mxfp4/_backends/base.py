"""What a back end must provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from mxfp4._backends.call import Call, Run
from mxfp4._backends.fields import Fields, unimplemented
from mxfp4._core.errors import RejectedBuildError
from mxfp4._core.format import Rule
from mxfp4._core.integers import next_power_of_two
from mxfp4._core.layouts import Layout
from mxfp4._core.rotation import rotate
from mxfp4._core.tensor import MXFP4Tensor
from mxfp4._runtime.program import Kernel

T = TypeVar("T")

_LARGEST_BUCKET = 8192
FEW_PICKS = 32
# For each value of a pick. H's are for the rotated and quantised input and the float32 output, and
# I's for the gate's inputs and what is made of its output.
_SCRATCH_PER_HIDDEN, _SCRATCH_PER_INTERMEDIATE = 12, 20


def batch_bucket(m: int) -> int:
    """The next of 8, 16, 32, 48, 64, 96, 128, 192, ... Batches in a bucket share their kernels."""
    power = max(8, next_power_of_two(m))
    return min(power * 3 // 4 if 32 < m <= power * 3 // 4 else power, _LARGEST_BUCKET)


def picks_bucket(tokens: int, top_k: int) -> tuple[int, int]:
    """The (tokens, top_k) of a call on experts that every back end plans as it does this one.

    Calls whose pick counts round up to the same power of two share a plan. With few picks, their
    top_k must do so too.
    """
    picks = next_power_of_two(tokens * top_k)
    top_k = next_power_of_two(top_k) if picks <= FEW_PICKS else 1
    return picks // top_k, top_k


def unfused_pick_bytes(hidden: int, intermediate: int) -> int:
    """The most scratch memory that a pick takes, even where every step keeps its result."""
    return hidden * _SCRATCH_PER_HIDDEN + intermediate * _SCRATCH_PER_INTERMEDIATE


@dataclass(frozen=True)
class OnlyPlan:
    """The plan of a back end that offers no choice."""


def first_accepted(plans: Iterable[Any], build: Callable[[Any], T]) -> T | None:
    """Builds plans until one's code is not rejected. None if there is no plan."""
    rejection = None
    for plan in plans:
        try:
            return build(plan)
        except RejectedBuildError as error:
            rejection = error
    if rejection:
        raise rejection
    return None


class Backend(ABC):
    name: str
    # What `pack` makes for this back end. It must take plain weights too.
    layout: Layout
    # How far the back end has been verified, for `mxfp4 info`.
    status: str
    # See fields.py.
    implements: Mapping[str, Fields]

    @abstractmethod
    def refusal(self, device: torch.device) -> str | None:
        """Why this back end is not for `device`, or None if it is."""

    def plans(self, call: Call) -> Iterator[Any]:
        """The ways to run a call that is not empty, the default first. There may be none."""
        if not unimplemented(call, self.implements):
            yield from self.ranked(call)

    def ranked(self, call: Call) -> Iterable[Any]:
        """`plans`, for a call whose fields are all implemented.

        Each is a frozen dataclass of numbers, whose fields tuning files record.
        """
        return (OnlyPlan(),)

    @abstractmethod
    def prepare(self, call: Call, plan: Any) -> Run:
        """Builds and loads one of `plans`. Raises BuildError if it cannot."""

    @abstractmethod
    def quantize(self, x: Tensor, rule: Rule) -> MXFP4Tensor | None:
        """Of a non-empty tensor, or None if it is too large. Raises BuildError if it cannot."""

    def quantize_rotated(self, x: Tensor, rule: Rule) -> MXFP4Tensor | None:
        """`quantize` of the rotated x. A back end whose quantiser can rotate overrides this."""
        return self.quantize(rotate(x), rule)

    def dequantize(self, x: MXFP4Tensor, dtype: torch.dtype) -> Tensor | None:
        """Of a non-empty tensor, or None to leave it to the next. A kernel gives the same bits."""
        return x._decoded(dtype)

    def kernels(self, call: Call, plan: Any) -> tuple[Kernel, ...]:
        """What `prepare` would build, for building many at once."""
        return ()

    def first_use_kernels(self, call: Call) -> tuple[Kernel, ...]:
        """What the first `prepare` of such a call would build besides."""
        return ()

    def pick_scratch_bytes(self, call: Call) -> int:
        """The most that each pick adds to the scratch memory of a call with two products."""
        return unfused_pick_bytes(hidden=call.first.k, intermediate=call.first.n // 2)

    def planning_bucket(self, m: int) -> int:
        """Dense batches that round up to the same size share a plan, and so its kernels."""
        return batch_bucket(m)

    def tuning_bucket(self, m: int) -> int:
        """A dense plan that was tuned for one M serves every other in its bucket."""
        return batch_bucket(m)

    def batch_sizes(self, most: int) -> list[int]:
        """The largest batch of each planning bucket, up to `most` tokens."""
        sizes = [0]
        while sizes[-1] < most:
            bucket = self.planning_bucket(sizes[-1] + 1)
            sizes.append(bucket if sizes[-1] < bucket < most else most)  # the last has no end
        return sizes[1:]
