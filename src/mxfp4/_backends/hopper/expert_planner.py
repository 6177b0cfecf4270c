"""Chooses a plan for experts. The ids stay on the device, so it expects an even spread."""

import functools
import itertools
from collections.abc import Iterator
from math import inf

from mxfp4._backends.base import FEW_PICKS, picks_bucket
from mxfp4._backends.call import Call
from mxfp4._backends.gemm import Gemm
from mxfp4._backends.hopper import planner
from mxfp4._backends.hopper.build import CTA_SHARED_BYTES
from mxfp4._backends.hopper.costs import COSTS, estimate
from mxfp4._backends.hopper.expert_plans import (
    MOST_FEW_PICKS,
    MOST_SMALLEST_ROWS,
    SMALLEST_TILING,
    ExpertPlan,
    FewPicksPlan,
    SharedSlotsPlan,
    SortedPlan,
    Tiling,
    UnsortedPlan,
    few_shared_bytes,
)
from mxfp4._backends.hopper.plans import MOST_WARPGROUPS, WARPGROUP_FEATURES, SplitKPlan
from mxfp4._backends.nvidia.expert_operands import pick_slots
from mxfp4._backends.nvidia.sorted_experts import suits_sorting
from mxfp4._backends.nvidia.staging import FRAGMENT_TOKENS, K_BLOCK
from mxfp4._core.integers import ceil_div, next_power_of_two, round_up

# So few picks seldom share an expert, so sorting them would save little.
_MOST_UNSORTED_PICKS = 8
_EXPERTS_PER_UNSORTED_PICK = 8
# Beyond so many weights in all picks, sorting costs less than reading one shared expert twice.
_MOST_UNSORTED_WEIGHTS = 360_000_000
_UNSORTED_VALUE_BYTES = 2  # for one token, making an E4M3 tile costs more than it saves
_OTHER_UNSORTED_PLANS = 5  # for each product
# With more tokens, one that keeps two picks would hold the others up for too long.
_MOST_SHARING_TOKENS, _MOST_SHARED_SLOTS = 2, 2
# experts_few has four warpgroups. A split's activations wait in registers on their way to a tile.
_FEW_SPLITS, _FEW_REGISTERS = (4, 2, 1), 128
_LEAST_FEW_SPLIT_K_BLOCKS, _MOST_FEW_SPLIT_K_BLOCKS = 3, 14

# Each is for up to so many rows of an expert.
_E4M3_TILINGS = {
    MOST_SMALLEST_ROWS: SMALLEST_TILING,
    64: Tiling(value_bytes=1, tokens=128, width_step=32, ctas_per_sm=1),
    128: Tiling(value_bytes=1, tokens=144, width_step=48, ctas_per_sm=1),
    inf: Tiling(value_bytes=1, tokens=192, width_step=32, ctas_per_sm=1),
}
_16_BIT_TILINGS = {
    MOST_SMALLEST_ROWS: SMALLEST_TILING,
    64: Tiling(value_bytes=2, tokens=64, width_step=16, ctas_per_sm=2),
    inf: Tiling(value_bytes=2, tokens=256, width_step=32, ctas_per_sm=1),
}
# For when ptxas finds too few registers for the others.
_SPARE_TILING = Tiling(value_bytes=2, tokens=64, width_step=64, ctas_per_sm=1)


@functools.lru_cache(maxsize=1024)
def one_token_plans(n: int, k: int, slots: int, sms: int) -> list[SplitKPlan]:
    """The best first, as if for one weight: that of `slots` picks side by side along K."""
    k = slots * round_up(k, K_BLOCK)
    plans = planner.split_k_candidates(_UNSORTED_VALUE_BYTES, 1, k)
    suited = (plan for plan in plans if plan.fused and plan.splits % slots == 0)
    costs = COSTS[_UNSORTED_VALUE_BYTES]
    return sorted(suited, key=lambda plan: estimate(plan, 1, n, k, sms, costs))


def _unsorted(call: Call, sms: int) -> Iterator[UnsortedPlan]:
    """The best, and then those that differ from it in one product."""
    gemm, picks, slots = call.first, next_power_of_two(call.first.m), pick_slots(call)
    sizes = [(picks * gemm.n, gemm.k, 1)]
    if call.second:
        sizes.append((picks // slots * call.second.n, call.second.k, slots))
    if picks > FEW_PICKS or not all(ranked := [one_token_plans(*size, sms) for size in sizes]):
        return
    best = [plans[0] for plans in ranked]
    yield UnsortedPlan(sms, *best)
    for product, plans in enumerate(ranked):
        for plan in plans[1 : 1 + _OTHER_UNSORTED_PLANS]:
            yield UnsortedPlan(
                sms, *(plan if each == product else usual for each, usual in enumerate(best))
            )


def shared_slots_plan(call: Call, sms: int) -> SharedSlotsPlan | None:
    """The first product can have no clusters, so it takes a second slot if that fills more SMs."""
    tokens, _ = picks_bucket(call.tokens, call.top_k)
    if not call.second or tokens > _MOST_SHARING_TOKENS:
        return None
    gate_up, down = call.products
    ctas = tokens * ceil_div(gate_up.n, WARPGROUP_FEATURES)
    slots = _MOST_SHARED_SLOTS if _MOST_SHARED_SLOTS * ctas <= sms else 1
    firsts = one_token_plans(tokens * slots * gate_up.n, gate_up.k, 1, sms)
    first = next((plan for plan in firsts if plan.cluster_blocks == 1), None)
    seconds = one_token_plans(tokens * down.n, down.k, 1, sms)
    return SharedSlotsPlan(sms, first, seconds[0], slots) if first and seconds else None


def few_picks_plan(call: Call, sms: int) -> FewPicksPlan | None:
    """Its kernel has no repair for rescaled weights, which fp16 in W4A16 would need."""

    def plan_for(gemm: Gemm) -> SplitKPlan | None:
        k_blocks = ceil_div(gemm.k, K_BLOCK)
        splits = next(n for n in _FEW_SPLITS if n == 1 or k_blocks >= n * _LEAST_FEW_SPLIT_K_BLOCKS)
        features = MOST_WARPGROUPS // splits * WARPGROUP_FEATURES
        plan = SplitKPlan(2, FRAGMENT_TOKENS, features, True, splits, 1, 4, 2, _FEW_REGISTERS)
        fits = ceil_div(k_blocks, splits) <= _MOST_FEW_SPLIT_K_BLOCKS
        fits &= few_shared_bytes(plan, gemm) <= CTA_SHARED_BYTES
        return plan if fits and plan.tiles.cores(gemm) == "kBf16" else None

    if call.second and next_power_of_two(call.first.m) <= MOST_FEW_PICKS:
        first, second = map(plan_for, call.products)
        return FewPicksPlan(sms, first, second) if first and second else None
    return None


def _is_worth_sorting(call: Call, picks: int) -> bool:
    if picks > max(_MOST_UNSORTED_PICKS, call.first.groups // _EXPERTS_PER_UNSORTED_PICK):
        return True
    weights = picks * sum(gemm.n * gemm.k for gemm in call.products)
    return picks > pick_slots(call) and weights > _MOST_UNSORTED_WEIGHTS


def ranked(call: Call, sms: int) -> Iterator[ExpertPlan]:
    """The default first. There are none if these kernels cannot run the call."""
    if not suits_sorting(call):
        return
    picks, unsorted = next_power_of_two(call.first.m), _unsorted(call, sms)
    kept = ceil_div(picks, call.ranks)
    # The other plans would then leave most SMs idle.
    keeps_few = call.ranks > 1 and kept <= _MOST_UNSORTED_PICKS <= picks
    if 1 < pick_slots(call) <= call.ranks and (shared := shared_slots_plan(call, sms)):
        yield shared
    elif keeps_few and (few := few_picks_plan(call, sms)):
        yield few
    elif not _is_worth_sorting(call, picks):
        yield from itertools.islice(unsorted, 1)
    tilings = _E4M3_TILINGS if planner.tile_value_bytes(call.first) == 1 else _16_BIT_TILINGS
    rows = ceil_div(kept, call.first.groups)
    usual = next(tiling for most, tiling in tilings.items() if rows <= most)
    for tiling in dict.fromkeys((usual, _SPARE_TILING, *tilings.values())):
        yield SortedPlan(*tiling, sms)
    yield from unsorted
