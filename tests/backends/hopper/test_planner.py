"""What must hold of every plan. None of this needs a GPU."""

import copy
import math
import random
from dataclasses import asdict

import pytest
import torch

from mxfp4._backends import for_target
from mxfp4._backends.call import Call
from mxfp4._backends.gemm import FP4, Gemm
from mxfp4._backends.hopper import planner
from mxfp4._backends.hopper.budget import within_budget
from mxfp4._backends.hopper.costs import H100_SMS
from mxfp4._backends.hopper.plans import ExactPlan, PersistentPlan, StreamKPlan
from mxfp4._backends.trials import with_every_step
from mxfp4._core.gates import SwiGLU
from mxfp4._core.layouts import SHUFFLED
from tests.backends.hopper.sample_plans import SAMPLE_PLANS
from tests.support import ALL_MODES, RANKED_SHAPES, TEST_SHAPES, thorough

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
        grain = plan.split_grain(gemm.k)
        assert plan.cluster_blocks == 1 or grain % 2 == 0
        assert (plan.cluster_blocks - 1) * grain * 128 < gemm.k
        assert plan.output_tiles(gemm.m, gemm.n) < 1 << 31
        return
    assert token_tiles <= grid[0] // plan.cluster_blocks * grid[2] < token_tiles + grid[2]
    assert 0 <= grid[1] * plan.features - gemm.n < plan.features
    assert plan.splits <= math.ceil(gemm.k / 128) <= plan.splits * plan.split_k_blocks(gemm.k)
    assert plan.registers * plan.warps * 32 <= 65536
    assert len(plan.program(gemm).launches) == (1 if plan.fused else 2)
    assert (plan.program(gemm).scratch_bytes == 0) == plan.fused


@pytest.mark.parametrize("sms", [132, thorough(114), thorough(16)])
def test_every_shape_gets_a_plan_that_can_run(sms):
    for shape in RANKED_SHAPES + TEST_SHAPES + EXTREME_SHAPES + random_shapes(300):
        for activations in ALL_MODES:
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
    assert (
        value_bytes(x_dtype=FP4)
        == value_bytes(x_dtype=torch.float32, out_dtype=torch.bfloat16)
        == 1
    )
    assert (
        value_bytes(activations="unquantized")
        == value_bytes(activations="unquantized", x_dtype=torch.float16)
        == 2
    )
    assert value_bytes(out_dtype=torch.float32) == 2
    assert (
        value_bytes(activations="fp8")
        == value_bytes(activations="fp8", out_dtype=torch.float32)
        == 1
    )
    assert value_bytes(activations="unquantized", x_dtype=torch.float32) is None


def test_float32_sums_stay_off_cores_whose_truncation_would_show():
    short, long = (gemm_of((64, 64, k), out_dtype=torch.float32) for k in (32768, 32800))
    assert planner.choose(short, H100_SMS).value_bytes == 2
    assert isinstance(planner.choose(long, H100_SMS), ExactPlan)


@pytest.mark.parametrize("activations", ALL_MODES)
@pytest.mark.parametrize(
    ("n", "k"),
    [
        (2880, 512),
        (4096, 4096),
        (28672, 8192),
        (1280, 8192),
        (64, 2880),
        (512, 131072),
        (5120, 25600),
    ],
)
def test_all_batch_sizes_share_a_few_kernels(n, k, activations):
    batches = *range(1, 18), *range(18, 9000, 13), *range(9000, 100_000, 997)
    gemms = [gemm_of((m, n, k), activations=activations) for m in batches]
    programs = [planner.choose(gemm, H100_SMS).program(gemm) for gemm in gemms]
    assert len({kernel for program in programs for kernel in program.kernels}) <= 24


def test_the_budget_drops_the_kernels_that_are_missed_least():
    times = [
        {"a": 1.0, "b": 1.01},
        {"a": 2.0, "b": 1.0},
        {"b": 2.0, "c": 1.0, "never best": 1.1},
        {"d": 1.0},
    ]
    assert within_budget(times, 4) == {"a", "b", "c", "d"}
    assert within_budget(times, 3) == {"b", "c", "d"}
    assert within_budget(times, 2) == {"b", "d"}


def test_a_layout_that_the_kernels_do_not_know_is_declined():
    other = copy.copy(SHUFFLED)
    other.name = "other"
    gemm = Gemm.dense(8, 64, 64, torch.device("cuda"), other)
    assert not list(for_target("sm_90").plans(Call(gemm)))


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


@pytest.mark.parametrize(("m", "streams"), [(128, True), (8192, False)])
def test_stream_k_is_for_long_tiles_that_neither_fill_the_sms_nor_fit_clusters(m, streams):
    plan = planner.choose(gemm_of((m, 5120, 25600), activations="unquantized"), H100_SMS)
    assert isinstance(plan, StreamKPlan) == streams


def test_a_tuning_file_can_tell_all_the_plans_apart():
    plans = list(planner.tiled_candidates(1, 128, 5120, 25600, H100_SMS))
    assert len({str(asdict(plan)) for plan in plans}) == len(set(plans))


def test_a_long_thin_product_is_split_along_k():
    gemm = gemm_of((1, 256, 16384))
    assert planner.choose(gemm, H100_SMS).splits >= 8


@pytest.mark.parametrize("activations", ALL_MODES)
@pytest.mark.parametrize(("m", "launches"), [(1, 1), (4, 1), (2048, 2)])
def test_a_norm_a_gate_and_a_residual_add_no_launch(m, launches, activations):
    gemm = with_every_step(Gemm.dense(m, 6144, 4096, torch.device("cuda"), activations=activations))
    assert len(planner.choose(gemm, H100_SMS).program(gemm).launches) == launches


@pytest.mark.parametrize("m", [32, 2048])
def test_a_gate_stages_the_next_products_input(m):
    options = torch.device("cuda"), SHUFFLED, torch.bfloat16, "unquantized"
    gate_up = Gemm.dense(m, 28672, 4096, *options, glu=SwiGLU())
    call = Call(gate_up, Gemm.dense(m, 4096, 14336, *options))
    (plan,) = planner.chains(call, H100_SMS)
    names = [kernel.name[:4] for kernel in plan.program(call).kernels]
    assert names == ["stag", "gemm", "gemm"]
