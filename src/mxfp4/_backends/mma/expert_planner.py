"""Chooses a plan for experts. The ids stay on the device, so it expects an even spread."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mxfp4._backends.base import FEW_PICKS
from mxfp4._backends.call import Call
from mxfp4._backends.gemm import Gemm
from mxfp4._backends.mma.chips import Chip
from mxfp4._backends.mma.costs import COSTS, estimate, reading_cycles
from mxfp4._backends.mma.plans import SortedPlan, UnsortedPlan
from mxfp4._backends.mma.rows import are_plain, can_be_late, least_bits
from mxfp4._backends.mma.tiling import Schedule, Tiling
from mxfp4._backends.nvidia.expert_operands import pick_slots
from mxfp4._backends.nvidia.sorted_experts import suits_sorting
from mxfp4._core.integers import ceil_div, next_power_of_two

_SORTING_LAUNCHES = 3  # sorting costs about as much as so many launches
UNSORTED_TILINGS = Tiling(1, 2, 1, 8, 2, 3), Tiling(1, 2, 1, 16, 2, 1)


class Height(NamedTuple):
    most_rows: float  # that an expert is expected to have
    width_step: int
    tilings: tuple[Tiling, ...]

    def narrowed(self, bits: int, chip: Chip) -> "Height":
        tilings = dict.fromkeys(tiling.narrowed(bits, chip) for tiling in self.tilings)
        return self._replace(tilings=tuple(tilings))


HEIGHTS = (
    Height(8, 8, (Tiling(16, 2, 4, 1, 3, 4), Tiling(16, 2, 4, 1, 2, 5), Tiling(16, 2, 2, 2, 3, 3))),
    Height(16, 16, (Tiling(32, 2, 4, 1, 3, 3), Tiling(32, 2, 4, 1, 2, 4))),
    Height(32, 16, (Tiling(64, 2, 4, 1, 2, 3), Tiling(64, 2, 8, 1, 2, 1))),
    Height(math.inf, 16, (Tiling(80, 2, 4, 1, 2, 2), Tiling(80, 2, 8, 1, 2, 1))),
    Height(math.inf, 32, (Tiling(96, 2, 4, 1, 2, 2), Tiling(96, 2, 8, 1, 2, 1))),
)


def _by_cost(
    tilings: Iterable[Tiling], gemm: Gemm, groups: int, k: int, chip: Chip
) -> list[Tiling]:
    """For so many groups of rows, each with K values."""

    def cycles(tiling: Tiling) -> float:
        whole = Schedule(groups, groups * ceil_div(gemm.n, tiling.features), 0, 1, 1)
        return estimate(tiling, whole, min(groups, gemm.groups) * gemm.n, k, chip)

    return sorted((tiling for tiling in tilings if tiling.fits(chip)), key=cycles)


def _unsorted(call: Call, picks: int, chip: Chip) -> Iterator[UnsortedPlan]:
    if picks > FEW_PICKS or not all(are_plain(g) or can_be_late(g) for g in call.products):
        return
    choices = [_by_cost(UNSORTED_TILINGS, call.first, picks, call.first.k, chip)]
    if down := call.second:
        slots = pick_slots(call)
        suited = (tiling for tiling in UNSORTED_TILINGS if tiling.teams % slots == 0)
        choices.append(_by_cost(suited, down, max(1, picks // slots), slots * down.k, chip))
    yield from itertools.starmap(UnsortedPlan, itertools.product(*choices))


def _sorted(call: Call, picks: int, height: Height, chip: Chip) -> Iterator[SortedPlan]:
    experts = call.first.groups
    picked = round(experts * (1 - (1 - 1 / experts) ** picks))
    groups = max(picked, ceil_div(picks, height.tilings[0].tokens))
    choices = (_by_cost(height.tilings, gemm, groups, gemm.k, chip) for gemm in call.products)
    for tilings in itertools.product(*choices):
        yield SortedPlan(tilings[0], tilings[-1], height.width_step)


def _is_worth_sorting(call: Call, picks: int, chip: Chip) -> bool:
    """Unsorted, an expert is read again for each token that picks it."""
    repeats = picks * (picks - pick_slots(call)) / (2 * call.first.groups)
    weights = sum(gemm.n * gemm.k for gemm in call.products)
    return reading_cycles(repeats * weights, chip) > _SORTING_LAUNCHES * COSTS.launch


def _usual(heights: tuple[Height, ...], rows: float, chip: Chip) -> Height:
    """For many rows, it is the one that keeps the most tokens in an SM."""
    lowest = next(height for height in heights if rows <= height.most_rows)
    if lowest.most_rows < math.inf:
        return lowest
    return max(
        heights, key=lambda height: height.tilings[0].tokens * height.tilings[0].resident(chip)
    )


def ranked(call: Call, chip: Chip) -> Iterator[UnsortedPlan | SortedPlan]:
    """The default first. There are none if these kernels cannot run the call."""
    if not suits_sorting(call):
        return
    picks, experts = next_power_of_two(call.first.m), call.first.groups
    unsorted = _unsorted(call, picks, chip)
    if not _is_worth_sorting(call, picks, chip):
        yield from itertools.islice(unsorted, 1)
    heights: tuple[Height, ...] = HEIGHTS
    if (bits := least_bits(call.first, chip)) < 16:
        # The lowest waits for the weights on any cores, and in bf16 its gate can stage its output.
        heights = (HEIGHTS[0], *(height.narrowed(bits, chip) for height in HEIGHTS[1:]))
    usual = _usual(heights, picks / call.ranks / experts, chip)
    for height in dict.fromkeys((usual, *heights, *HEIGHTS)):
        yield from _sorted(call, picks, height, chip)
    yield from unsorted
