"""Plans that between them take every branch of the kernels, each with a ragged shape."""

import torch

from mxfp4._backends.gemm import Gemm
from mxfp4._backends.hopper.plans import ExactPlan, PersistentPlan, SplitKPlan, StreamKPlan
from mxfp4._core.layouts import SHUFFLED

SAMPLE_PLANS = {
    "exact": (ExactPlan(8, 1, 4), (5, 37, 416)),
    "exact-tiled": (ExactPlan(32, 2, 4), (45, 70, 1184)),
    "fused": (SplitKPlan(1, 8, 64, True, 4, 1, 1, 1, 64), (5, 70, 480)),
    "fused-long": (SplitKPlan(1, 16, 128, True, 1, 1, 5, 2, 128), (21, 131, 608)),
    "fused-cluster": (SplitKPlan(1, 16, 64, True, 2, 3, 3, 3, 128), (13, 100, 1824)),
    "fused-one-token": (SplitKPlan(1, 1, 64, True, 2, 2, 4, 4, 128), (3, 70, 4832)),
    "fused-one-token-short": (SplitKPlan(1, 1, 64, True, 2, 1, 3, 2, 128), (1, 70, 576)),
    "fused-four-tokens": (SplitKPlan(1, 4, 64, True, 1, 1, 4, 2, 128), (6, 70, 1376)),
    "staged": (SplitKPlan(1, 32, 64, False, 1, 1, 2, 2, 128), (300, 77, 1696)),
    "staged-splits": (SplitKPlan(1, 48, 64, False, 4, 1, 3, 3, 112, True), (70, 90, 3104)),
    "staged-cluster": (SplitKPlan(1, 32, 128, False, 2, 2, 4, 2, 112), (70, 200, 4128)),
    "staged-large": (SplitKPlan(1, 128, 128, False, 1, 1, 4, 4, 224, True), (130, 150, 2592)),
    # So few CTAs that each takes several tiles.
    "persistent": (PersistentPlan(1, 128, 128, 2), (130, 165, 1312)),
    "persistent-short": (PersistentPlan(1, 64, 128, 3), (600, 136, 96)),
    "persistent-parts": (PersistentPlan(1, 256, 128, 2), (300, 296, 1120)),
    "persistent-parts-short": (PersistentPlan(1, 256, 128, 2), (300, 296, 64)),
    # A whole round and a split one; a split into uneven runs; too many tiles left to split.
    "persistent-split": (PersistentPlan(1, 256, 128, 4, 2), (300, 296, 1536)),
    "persistent-split-four": (PersistentPlan(1, 80, 128, 8, 4), (79, 165, 3072)),
    # K ends within a scale tile and within a k-block, and the last split has an odd length.
    "persistent-split-three": (PersistentPlan(1, 112, 128, 6, 3), (150, 100, 2880)),
    "persistent-unsplit": (PersistentPlan(1, 144, 128, 4, 2), (130, 296, 1024)),
    "persistent-stream": (StreamKPlan(1, 192, 128, 2), (400, 296, 2208)),
    # Five CTAs share each tile, and three have nothing to do.
    "persistent-stream-thin": (StreamKPlan(1, 96, 128, 13), (79, 165, 2208)),
    "fused-two-tokens-16": (SplitKPlan(2, 2, 64, True, 2, 1, 4, 4, 128), (3, 70, 2400)),
    "fused-16": (SplitKPlan(2, 8, 64, True, 2, 2, 2, 2, 128), (5, 70, 864)),
    "staged-16": (SplitKPlan(2, 32, 64, False, 2, 1, 4, 2, 128), (70, 77, 1696)),
    "persistent-16": (PersistentPlan(2, 256, 128, 2), (270, 165, 608)),
    "persistent-split-16": (PersistentPlan(2, 224, 128, 4, 2), (230, 296, 512)),
    "persistent-small-16": (PersistentPlan(2, 96, 128, 2), (150, 296, 1120)),
    "persistent-stream-16": (StreamKPlan(2, 144, 128, 5), (150, 296, 2208)),
}

# A SortedPlan's first fields.
EXPERT_TILINGS = [
    (2, (32, 16, 2)),
    (2, (64, 16, 2)),
    (2, (64, 64, 1)),
    (2, (256, 32, 1)),
    (1, (128, 32, 1)),
    (1, (144, 48, 1)),
    (1, (192, 32, 1)),
]


def sample(name, **options):
    """A plan, and a product for it."""
    plan, shape = SAMPLE_PLANS[name]
    if getattr(plan, "value_bytes", 1) == 2:
        options.setdefault("activations", "unquantized")
    return plan, Gemm.dense(*shape, torch.device("cuda", 0), SHUFFLED, **options)
