"""Chooses a plan for experts. The routing stays on the device, so it expects an even one."""

import functools
from collections.abc import Iterator
from math import inf

import torch

from mxfp4._backends.gemm import Gemm
from mxfp4._backends.hopper import planner
from mxfp4._backends.hopper.costs import COSTS, estimate
from mxfp4._backends.hopper.expert_plans import (
    LONGEST_K,
    MOST_EXPERTS,
    ExpertPlan,
    SortedPlan,
    UnsortedPlan,
    pick_slots,
)
from mxfp4._backends.hopper.plans import SplitKPlan
from mxfp4._backends.hopper.staging import K_BLOCK
from mxfp4._backends.moe import FEW_PICKS, Moe
from mxfp4._core.integers import ceil_div, next_power_of_two, round_up

# So few picks seldom share an expert, so sorting them would save little.
_MOST_UNSORTED_PICKS = 8
_EXPERTS_PER_UNSORTED_PICK = 8
_UNSORTED_VALUE_BYTES = 2  # for one token, making an E4M3 tile costs more than it saves
# A tiling is a SortedPlan's first fields. The smallest waits on the weights, and so takes the
# 16-bit loop in any mode, since that needs fewer registers.
_SMALLEST_TILING = 2, 32, 16, 2
# By the bytes of a value, and then by the most rows that an expert can expect.
_TILINGS = {
    1: {16: _SMALLEST_TILING, 64: (1, 128, 32, 1), 128: (1, 144, 48, 1), inf: (1, 192, 32, 1)},
    2: {16: _SMALLEST_TILING, 64: (2, 64, 16, 2), inf: (2, 256, 32, 1)},
}
# For when ptxas finds too few registers for the others.
_SPARE_TILING = 2, 64, 64, 1
# Every CTA of the sort reads all the ids. Counting this much for each keeps their number down.
_LEAST_PICK_BYTES = 4096


def _is_ours(moe: Moe) -> bool:
    def suits(gemm: Gemm) -> bool:
        # Rotated, fp16 becomes float32, which no tile holds unquantised.
        is_widened = gemm.x.format == "unquantized" and gemm.x.rotation is not None
        types = (torch.bfloat16,) if is_widened else (torch.bfloat16, torch.float16)
        return gemm.x.dtype in types and gemm.weight.is_shuffled and gemm.k <= LONGEST_K

    return moe.first.groups <= MOST_EXPERTS and all(map(suits, moe.products))


@functools.lru_cache(maxsize=1024)
def one_token_plans(n: int, k: int, slots: int, sms: int) -> list[SplitKPlan]:
    """The best first, as if for one weight: that of `slots` picks side by side along K."""
    k = slots * round_up(k, K_BLOCK)
    plans = planner.split_k_candidates(_UNSORTED_VALUE_BYTES, 1, k)
    suited = (plan for plan in plans if plan.fused and plan.splits % slots == 0)
    costs = COSTS[_UNSORTED_VALUE_BYTES]
    return sorted(suited, key=lambda plan: estimate(plan, 1, n, k, sms, costs))


def _unsorted(moe: Moe, sms: int) -> UnsortedPlan | None:
    gemm, picks, slots = moe.first, next_power_of_two(moe.first.m), pick_slots(moe)
    most = min(FEW_PICKS, max(_MOST_UNSORTED_PICKS, gemm.groups // _EXPERTS_PER_UNSORTED_PICK))
    if picks > most:
        return None
    sizes = [(picks * gemm.n, gemm.k, 1)]
    if moe.second:
        sizes.append((picks // slots * moe.second.n, moe.second.k, slots))
    ranked = [one_token_plans(*size, sms) for size in sizes]
    return UnsortedPlan(sms, *(plans[0] for plans in ranked)) if all(ranked) else None


def _sorted(moe: Moe, sms: int) -> SortedPlan:
    share = ceil_div(next_power_of_two(moe.first.m), moe.first.groups)
    value_bytes = planner.tile_value_bytes(moe.first)
    assert value_bytes
    tilings = (tiling for most, tiling in _TILINGS[value_bytes].items() if share <= most)
    return SortedPlan(*next(tilings), sms)


def ranked(moe: Moe, sms: int) -> Iterator[ExpertPlan]:
    """The default first. There are none if these kernels cannot run the call."""
    if _is_ours(moe):
        if unsorted := _unsorted(moe, sms):
            yield unsorted
        yield _sorted(moe, sms)
        yield SortedPlan(*_SPARE_TILING, sms)


def pick_scratch_bytes(moe: Moe) -> int | None:
    """For a whole layer, beside its columns. None if these kernels cannot run it."""
    if not _is_ours(moe):
        return None
    x_row, gated_row = (round_up(gemm.k, K_BLOCK) * gemm.x.dtype.itemsize for gemm in moe.products)
    rows = gated_row + max(gated_row, ceil_div(x_row, moe.top_k))
    return max(_LEAST_PICK_BYTES, rows + rows // 16)  # the extra covers indices and parked sums
