"""Chooses the few kernels that serve a weight at every batch size."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)


def within_budget(times: Sequence[Mapping[Key, float]], budget: int) -> frozenset[Key]:
    """Takes each batch size's best kernel, and then drops those that are missed least.

    `times` has, for each of some batch sizes, the expected time of each kernel that can serve it.
    """
    kept = dict.fromkeys(min(of_batch, key=of_batch.__getitem__) for of_batch in times)
    rankings = [
        sorted(((of_batch[key], key) for key in kept if key in of_batch), key=lambda e: e[0])
        for of_batch in times
    ]
    while len(kept) > budget:
        regrets = dict.fromkeys(kept, 0.0)
        for ranking in rankings:
            (best, key), *others = (entry for entry in ranking if entry[1] in kept)
            regrets[key] += math.log(others[0][0] / best) if others else math.inf
        del kept[min(regrets, key=regrets.__getitem__)]
    return frozenset(kept)
