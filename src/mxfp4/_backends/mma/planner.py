"""Lists the plans that can run a dense product, in the order that the cost model expects."""

import functools
from collections.abc import Hashable, Iterator
from dataclasses import replace

from mxfp4._backends.gemm import Gemm
from mxfp4._backends.mma.chips import Chip
from mxfp4._backends.mma.costs import COSTS, Costs, estimate, late_costs
from mxfp4._backends.mma.plans import ExactPlan, TiledPlan
from mxfp4._backends.mma.rows import can_be_late, least_bits
from mxfp4._backends.mma.tiling import LEAST_TILE_TOKENS, Tiling
from mxfp4._backends.nvidia import buckets
from mxfp4._backends.nvidia.exact import suits_16_bit_tiles
from mxfp4._backends.nvidia.fusion import can_fuse
from mxfp4._backends.nvidia.staging import FRAGMENT_TOKENS, can_rotate
from mxfp4._core.integers import round_up

# For each number of tokens, from narrow tiles that split K many ways to wide ones that do not.
TILINGS = (
    Tiling(4, 1, 1, 8, 2, 4),
    Tiling(4, 2, 1, 8, 3, 2),
    Tiling(4, 2, 1, 4, 3, 4),
    Tiling(8, 1, 1, 8, 2, 3),
    Tiling(8, 2, 1, 8, 2, 2),
    Tiling(8, 2, 2, 2, 3, 4),
    Tiling(16, 2, 1, 8, 3, 1),
    Tiling(16, 2, 1, 7, 2, 1),
    Tiling(16, 2, 1, 4, 2, 3),
    Tiling(16, 2, 2, 2, 3, 3),
    Tiling(16, 2, 4, 2, 3, 2),
    Tiling(24, 2, 1, 8, 2, 1),
    Tiling(24, 2, 1, 4, 2, 2),
    Tiling(24, 2, 2, 2, 2, 3),
    Tiling(24, 2, 4, 1, 3, 3),
    Tiling(32, 2, 1, 7, 2, 1),
    Tiling(32, 2, 2, 4, 3, 1),
    Tiling(32, 2, 2, 2, 2, 3),
    Tiling(32, 2, 4, 2, 2, 2),
    Tiling(32, 2, 4, 1, 3, 3),
    Tiling(48, 2, 2, 4, 2, 1),
    Tiling(48, 2, 2, 2, 2, 2),
    Tiling(48, 2, 4, 2, 2, 1),
    Tiling(48, 2, 4, 1, 2, 3),
    Tiling(64, 2, 4, 2, 2, 1),
    Tiling(64, 2, 4, 1, 2, 3),
    Tiling(64, 2, 8, 1, 2, 1),
    Tiling(80, 2, 4, 2, 2, 1),
    Tiling(80, 2, 4, 1, 2, 2),
    Tiling(80, 2, 8, 1, 2, 1),
    Tiling(96, 2, 4, 2, 2, 1),
    Tiling(96, 2, 4, 1, 2, 2),
    Tiling(96, 2, 8, 1, 2, 1),
    Tiling(112, 2, 4, 1, 2, 2),
    Tiling(112, 2, 8, 1, 2, 1),
)
_MOST_SPLITS = (1, 2, 3, 4, 8)
_SMALLEST_BUCKET, _FINE_BUCKETS_END = 2, 32
_MOST_SHORT_TILES = 4  # of tokens, for all but the tallest tilings
_LEAST_TALL_TOKENS = 64
_MOST_8_BIT_TOKENS = 80  # more can spill
# The tensor cores truncate their float32 sums. Ampere's do so twice as often as Hopper's.
_LONGEST_FLOAT32_OUTPUT_K = 1 << 14


def planning_bucket(m: int) -> int:
    if m > _FINE_BUCKETS_END:
        return buckets.planning_bucket(m)
    if m <= LEAST_TILE_TOKENS:
        return round_up(m, _SMALLEST_BUCKET)
    return round_up(m, FRAGMENT_TOKENS)


def tuning_bucket(m: int) -> int:
    return buckets.tuning_bucket(m) if m > _FINE_BUCKETS_END else planning_bucket(m)


def narrow_tilings(bits: int, chip: Chip) -> list[Tiling]:
    """One fragment of tokens waits for the weights on any cores, so it has none."""
    most = {16: 0, 8: _MOST_8_BIT_TOKENS, 4: TILINGS[-1].tokens}[bits]
    suited = (tiling for tiling in TILINGS if FRAGMENT_TOKENS < tiling.tokens <= most)
    return list(dict.fromkeys(tiling.narrowed(bits, chip) for tiling in suited))


def candidates(m: int, n: int, k: int, bits: int, chip: Chip) -> list[TiledPlan]:
    """They are the same throughout a tuning bucket."""
    m, plans = max(tuning_bucket(m), LEAST_TILE_TOKENS), dict[Hashable, TiledPlan]()
    least = m if m < _FINE_BUCKETS_END else min(m // _MOST_SHORT_TILES, _LEAST_TALL_TOKENS)
    for tiling in *narrow_tilings(bits, chip), *TILINGS:
        if max(least, min(m, 2 * FRAGMENT_TOKENS)) <= tiling.tokens <= m and tiling.fits(chip):
            for wave in dict.fromkeys((chip.sms, chip.sms * tiling.resident(chip))):
                for plan in (TiledPlan(tiling, wave, splits) for splits in _MOST_SPLITS):
                    plans.setdefault((tiling, plan.schedule(m, n, k)), plan)
    return list(plans.values())


@functools.lru_cache(maxsize=8192)
def _ranked_tiled(
    m: int, n: int, k: int, bits: int, chip: Chip, late: Costs | None
) -> list[TiledPlan]:
    """With `late` costs, each plan is also offered with no staging launch."""
    plans = candidates(m, n, k, bits, chip)
    if late:
        plans += [replace(plan, has_late_rows=True) for plan in plans]

    def cycles(plan: TiledPlan) -> float:
        costs = late if late and plan.has_late_rows else COSTS
        return estimate(plan.tiling, plan.schedule(m, n, k), n, k, chip, costs)

    return sorted(plans, key=cycles)


def suits_tiles(gemm: Gemm) -> bool:
    return suits_16_bit_tiles(gemm, _LONGEST_FLOAT32_OUTPUT_K)


def ranked(gemm: Gemm, chip: Chip) -> Iterator[TiledPlan | ExactPlan]:
    if not (can_rotate(gemm) and can_fuse(gemm)):
        return
    sizes = planning_bucket(gemm.m), gemm.n, gemm.k
    if suits_tiles(gemm):
        may_be_late = gemm.m <= FRAGMENT_TOKENS and can_be_late(gemm)
        late = late_costs(gemm, sizes[0]) if may_be_late else None
        for plan in _ranked_tiled(*sizes, least_bits(gemm, chip), chip, late):
            norm_bytes = plan.has_late_rows * plan.tiling.norm_bytes(gemm)
            if plan.tiling.shared_bytes(chip) + norm_bytes <= chip.kernels.most_shared_bytes:
                yield plan
    if ExactPlan.suits(gemm):
        yield ExactPlan.for_sizes(*sizes, chip.sms)
