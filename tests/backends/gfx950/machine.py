"""An emulated MI355X behind the public API: the real back end, on CPU tensors."""

import contextlib
import functools
from unittest import mock

import torch

from mxfp4._backends.gfx950 import Gfx950, Gpu, chip
from mxfp4._backends.gfx950.expert_plans import FewPicksPlan, SortedPlan
from mxfp4._backends.gfx950.plans import TiledPlan
from tests.backends.gfx950.hip_double import HipDouble
from tests.backends.gfx950.tensors import addressed_tensors, poisoned_allocations


def _is_tiled(plan):
    return isinstance(getattr(plan, "first", plan), TiledPlan)


def _tiled(plans):
    """The smallest tile, whatever the batch is."""
    plan = next(plans)
    if not hasattr(plan, "first"):
        return TiledPlan(1, 4, 1, 1)
    tiling = TiledPlan(1, 4, 1, 2)
    return SortedPlan(tiling, plan.second and tiling)


# For `choose`: each family of plans for experts. The last takes dense products too.
CHOOSERS = {
    "few": lambda plans: next(plan for plan in plans if isinstance(plan, FewPicksPlan)),
    "fused": lambda plans: next(p for p in plans if isinstance(p, SortedPlan) and not _is_tiled(p)),
    "tiled": _tiled,
}


class EmulatedGfx950(Gfx950):
    """`choose`, a function of a product's ranked plans, overrules the planner."""

    def __init__(self, choose=None, checks_itself=False):
        super().__init__()
        self.choose, self.checks_itself = choose, checks_itself

    def gpu(self, device):
        return Gpu(0, "an emulated MI355X", "gfx950", chip.COMPUTE_UNITS)

    def is_proven(self, device):
        return not self.checks_itself

    def ranked(self, call):
        plans = super().ranked(call)
        return [self.choose(plans)] if self.choose else plans


_hip = functools.cache(HipDouble)


@contextlib.contextmanager
def emulated_hip():
    """Yields the HIP runtime's double, and raises in the end whatever a kernel met in it."""
    hip = _hip()
    # The launcher looks for HIP's functions where torch's extension module finds them.
    linked = mock.patch.object(torch._C, "__file__", hip.path)
    with linked, addressed_tensors() as new_memory, poisoned_allocations():
        hip.reset(new_memory)
        try:
            yield hip
        finally:
            if hip.crashes:
                raise hip.crashes[0]
