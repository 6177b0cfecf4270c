"""Lists the plans that can run experts, by the dense planner's costs at an even routing."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

from mxfp4._backends.base import FEW_PICKS, picks_bucket
from mxfp4._backends.call import Call
from mxfp4._backends.gfx950 import planner
from mxfp4._backends.gfx950.chip import K_TILE, PAIR_ROWS, SIMDS
from mxfp4._backends.gfx950.expert_plans import ExpertsPlan, FewPicksPlan, SortedPlan
from mxfp4._backends.gfx950.planner import Product
from mxfp4._backends.gfx950.plans import FusedPlan, TiledPlan
from mxfp4._core.integers import round_up

# The gate's epilogue needs 4 waves of 64 features.
TILINGS = tuple(TiledPlan(1, SIMDS, pairs, 2) for pairs in (1, 2, 4, 8))
_FUSED_TOKENS = 8, 16, 32
_CHOICES = 3  # of fused plans for each size of tile, for tuning
# A tiled plan has at most this many slots for each pick, since a tile is no larger than an expert's
# share of the bucket, which is less than twice the picks.
MOST_SLOTS_PER_PICK = 3


def _best_fused(product: Product, tokens: int, tiles: int) -> list[tuple[float, FusedPlan]]:
    plans = planner.fused_plans(product, tokens, tiles, may_split=False)
    costs = {plan: planner.fused_cost(plan, product, tiles, tiles) for plan in plans}
    return [(costs[plan], plan) for plan in sorted(costs, key=costs.__getitem__)[:_CHOICES]]


def _few(products: tuple[Product, ...], tokens: int, top_k: int) -> Iterator[FewPicksPlan]:
    choices = [_best_fused(products[0], 1, tokens * top_k)]
    for down in products[1:]:  # whose K goes on through a token's picks
        longer = down._replace(k=top_k * round_up(down.k, K_TILE))
        choices.append(_best_fused(longer, 1, tokens))
    for rank in range(max(map(len, choices))):
        yield FewPicksPlan(*(each[min(rank, len(each) - 1)][1] for each in choices))


def _sorted(
    products: tuple[Product, ...], picks: int, experts: int
) -> Iterator[tuple[float, SortedPlan]]:
    used = experts * (1 - (1 - 1 / experts) ** picks)
    share = picks / used

    def tiles(tokens: int) -> int:
        """Experts' shares deviate by about their square root."""
        return math.ceil(used * max(1, (share + min(tokens / 2, share**0.5)) / tokens))

    for tokens in _FUSED_TOKENS:
        choices = [_best_fused(product, tokens, tiles(tokens)) for product in products]
        for ranked in zip(*choices, strict=False):
            yield sum(cost for cost, _ in ranked), SortedPlan(*(plan for _, plan in ranked))
    for tiling in TILINGS:
        fits = all(planner.tiling_fits(tiling, product) for product in products)
        if fits and tiling.tokens <= picks // experts:
            count = tiles(tiling.tokens)
            cost = sum(planner.tiled_cost(tiling, product, count) for product in products)
            # An expert's tiles share its weights in the L2.
            plan = replace(tiling, raster_group=planner.raster_group(picks // experts, tiling))
            staging = planner.staging_cost(products[0], round_up(picks, PAIR_ROWS))
            yield staging + cost, SortedPlan(*[plan] * len(products))


@functools.lru_cache(maxsize=1024)
def _ranked(
    products: tuple[Product, ...], tokens: int, top_k: int, experts: int
) -> tuple[ExpertsPlan, ...]:
    picks = tokens * top_k
    by_cost = sorted(_sorted(products, picks, experts), key=lambda each: each[0])
    few = _few(products, tokens, top_k) if picks <= FEW_PICKS else ()
    return *few, *(plan for _, plan in by_cost)


def ranked(call: Call, compute_units: int) -> tuple[ExpertsPlan, ...]:
    """Calls in one bucket share their plans, and so their kernels."""
    products = tuple(Product.of(gemm, compute_units) for gemm in call.products)
    return _ranked(products, *picks_bucket(call.tokens, call.top_k), call.first.groups)
