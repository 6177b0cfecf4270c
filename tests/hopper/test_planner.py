"""What must hold of every plan. None of this needs a GPU."""

import math
import random

import pytest
import torch

from mxfp4._backends.gemm import FP4, Gemm
from mxfp4._backends.hopper import planner
from mxfp4._backends.hopper.costs import H100_SMS
from mxfp4._backends.hopper.plans import ExactPlan, PersistentPlan
from mxfp4._core.layouts import SHUFFLED
from tests.hopper.sample_plans import SAMPLE_PLANS
from tests.support import MODES, RANKED_SHAPES, TEST_SHAPES

EXTREME_SHAPES = [
    (1, 1, 32),
    (1, 1, 1 << 29),
    (1, 1 << 29, 32),
    (1 << 29, 1, 32),
    (270_000, 64, 8192),
    (8, 540_000, 8192),
    (66_000, 33_000, 64),
    (3, 100, 1 << 20),
]


def random_shapes(count):
    generator = random.Random(0)

    def size(most):
        return round(most ** generator.random())

    return [(size(20_000), size(200_000), 32 * size(2000)) for _ in range(count)]


def gemm_of(shape, **options):
    return Gemm.dense(*shape, torch.device("cuda"), SHUFFLED, **options)


def assert_within_the_hardware(plan, gemm):
    for launch in plan.program(gemm).launches:
        assert launch.threads % 32 == 0
        assert 0 < launch.threads <= 1024
        assert launch.shared_bytes <= 227 * 1024
        assert 1 <= launch.cluster_blocks <= 8
        assert launch.grid[0] % launch.cluster_blocks == 0
        assert 0 < launch.grid[0] < 1 << 31
        assert all(0 < size < 1 << 16 for size in launch.grid[1:])


def assert_covers_the_product(plan, gemm):
    grid = plan.program(gemm).launches[-1].grid
    token_tiles = math.ceil(gemm.m / plan.tokens)
    if isinstance(plan, ExactPlan):
        assert grid == (token_tiles * math.ceil(gemm.n / (16 * plan.warp_tiles)), 1, 1)
        return
    # The project's bound on scratch memory: a 16-bit copy of the activations, and 128 MiB.
    assert plan.program(gemm).scratch_bytes <= 2 * gemm.m * gemm.k + (128 << 20)
    if isinstance(plan, PersistentPlan):
        assert grid[0] <= plan.most_blocks
        assert plan.stages >= 3
        assert gemm.k % (256 * plan.cluster_blocks) == 0 or plan.cluster_blocks == 1
        assert plan.output_tiles(gemm.m, gemm.n) < 1 << 31
        return
    assert token_tiles <= grid[0] // plan.cluster_blocks * grid[2] < token_tiles + grid[2]
    assert 0 <= grid[1] * plan.features - gemm.n < plan.features
    assert plan.splits <= math.ceil(gemm.k / 128) <= plan.splits * plan.split_k_blocks(gemm.k)
    assert plan.registers * plan.warps * 32 <= 65536
    assert len(plan.program(gemm).launches) == (1 if plan.fused else 2)
    assert (plan.program(gemm).scratch_bytes == 0) == plan.fused


@pytest.mark.parametrize("sms", [132, 114, 16])
def test_every_shape_gets_a_plan_that_can_run(sms):
    for shape in RANKED_SHAPES + TEST_SHAPES + EXTREME_SHAPES + random_shapes(300):
        for activations in MODES:
            gemm = gemm_of(shape, activations=activations)
            plan = planner.choose(gemm, sms)
            assert_within_the_hardware(plan, gemm)
            assert_covers_the_product(plan, gemm)


def test_every_candidate_can_run():
    for m, n, k in RANKED_SHAPES + random_shapes(10):
        for plan in (
            p for size in (1, 2) for p in planner.tiled_candidates(size, m, n, k, H100_SMS)
        ):
            assert_within_the_hardware(plan, gemm_of((m, n, k)))
            assert_covers_the_product(plan, gemm_of((m, n, k)))


def test_the_sample_plans_fit_their_shapes():
    assert all(isinstance(p, ExactPlan) or p.fits(k) for p, (_, _, k) in SAMPLE_PLANS.values())


@pytest.mark.parametrize("shape", RANKED_SHAPES)
def test_each_kind_of_product_gets_cores_that_hold_it(shape):
    def value_bytes(**options):
        return getattr(planner.choose(gemm_of(shape, **options), H100_SMS), "value_bytes", None)

    assert value_bytes() == value_bytes(out_dtype=torch.float16) == 1
    assert value_bytes(x_dtype=FP4) == value_bytes(x_dtype=torch.float32) == 1
    assert (
        value_bytes(activations="unquantized")
        == value_bytes(activations="unquantized", x_dtype=torch.float16)
        == 2
    )
    assert value_bytes(out_dtype=torch.float32) is None
    assert value_bytes(activations="unquantized", x_dtype=torch.float32) is None


@pytest.mark.parametrize(("n", "k"), [(2880, 512), (4096, 4096), (28672, 8192)])
def test_batch_sizes_share_a_few_kernels(n, k):
    gemms = [gemm_of((m, n, k)) for m in range(1, 9000)]
    kernels = {planner.choose(gemm, H100_SMS).program(gemm).kernels[-1] for gemm in gemms}
    assert len(kernels) <= 36  # the docs say about 30


def test_batches_in_a_tuning_bucket_are_offered_the_same_plans():
    """Or else a record that one of them left would be stale for another."""
    offered = {}
    for m in range(1, 700):
        plans = set(planner.tiled_candidates(1, planner.planning_bucket(m), 7000, 4096, H100_SMS))
        assert offered.setdefault(planner.tuning_bucket(m), plans) == plans
        assert m <= planner.tuning_bucket(m) <= max(m + 15, m * 9 / 8)


@pytest.mark.parametrize(
    ("tiles", "cluster", "expected"),
    [
        (64, 1, (1, False)),
        (66, 2, (0, True)),
        (67, 2, (1, False)),
        (132, 2, (1, False)),
        (448, 2, (3, True)),
    ],
)
def test_a_last_round_is_split_if_each_tile_can_have_a_cluster(tiles, cluster, expected):
    assert PersistentPlan(1, 64, 128, 132, cluster).rounds(64, 128 * tiles) == expected


def test_a_long_thin_product_is_split_along_k():
    gemm = gemm_of((1, 256, 16384))
    assert planner.choose(gemm, H100_SMS).splits >= 8
