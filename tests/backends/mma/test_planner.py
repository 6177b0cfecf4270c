"""The `mma` planner and its schedules, with no GPU."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mxfp4._backends.base import picks_bucket
from mxfp4._backends.call import Call
from mxfp4._backends.gemm import Gemm
from mxfp4._backends.mma import Mma, chips, planner
from mxfp4._backends.mma.plans import ExactPlan, SortedPlan, TiledPlan, UnsortedPlan
from mxfp4._core.experts import ExpertWeights, Stack
from mxfp4._core.integers import ceil_div
from mxfp4._tools.bench.suites import MOE_LAYERS
from tests.backends.mma.test_on_device import BF16, GPU, dense, experts


def runs_of(cta, schedule, k_blocks):
    """The (tile, first, end) that gemm_tiles.cu gives a sharing CTA, in its order."""
    _, _, tiles, span, share = schedule
    stop = min((cta + 1) * share, tiles * span)
    tile = (stop - 1) // span
    first = cta * share - tile * span
    yield tile, max(first, 0), min(stop - tile * span, k_blocks)
    if first < 0:
        yield tile - 1, first + span, k_blocks


@settings(max_examples=300)
@given(
    tiling=st.sampled_from(planner.TILINGS),
    wave=st.integers(1, 600),
    splits=st.integers(1, 8),
    m=st.integers(1, 500),
    n=st.integers(1, 5000),
    k_blocks=st.integers(1, 120),
)
def test_sharing_ctas_cover_each_tile_once_and_give_before_they_wait(
    tiling, wave, splits, m, n, k_blocks
):
    schedule = TiledPlan(tiling, wave, splits).schedule(m, n, 128 * k_blocks)
    tiles = ceil_div(m, tiling.tokens) * ceil_div(n, tiling.features)
    assert schedule.whole_tiles + schedule.shared_tiles == tiles
    assert schedule.sharing_ctas <= wave
    reached, givers = [0] * schedule.shared_tiles, [[] for _ in range(schedule.shared_tiles)]
    for cta in range(schedule.sharing_ctas):
        for order, (tile, first, end) in enumerate(runs_of(cta, schedule, k_blocks)):
            assert reached[tile] == first < end
            reached[tile] = end
            if end < k_blocks:
                assert order == 0
                givers[tile].append(cta)
            else:
                assert givers[tile] == list(range(cta - ceil_div(first, schedule.share), cta))
    assert reached == [k_blocks] * schedule.shared_tiles


@pytest.mark.parametrize("target", chips.TYPICAL)
def test_every_batch_gets_tiles_that_fit_the_chip(target):
    backend, kernels = Mma(target), set()
    most_bytes = chips.TYPICAL[target].kernels.most_shared_bytes
    for m in [*backend.batch_sizes(600), 5000]:
        call = dense(m, 6144, 4096, out_dtype=BF16)
        plan = next(backend.plans(call))
        assert isinstance(plan, TiledPlan)
        (launch,) = (program := backend.program(call, plan)).launches
        assert launch.shared_bytes <= most_bytes
        assert program.scratch_bytes <= 64 << 20
        kernels.add(launch.kernel)
    assert len(kernels) <= 20
    for tokens in 1, 8, 64, 512, 4096:
        for plan in backend.plans(call := experts(tokens, 4, BF16, "unquantized")):
            launches = backend.program(call, plan).launches
            assert max(launch.shared_bytes for launch in launches) <= most_bytes


@pytest.mark.parametrize(
    ("target", "mode", "out_dtype", "bits"),
    [
        ("sm_86", "fp8", BF16, 16),
        ("sm_90", "mxfp4", BF16, 16),
        ("sm_89", "unquantized", BF16, 16),
        ("sm_89", "fp8", torch.float32, 8),
        ("sm_89", "mxfp4", BF16, 8),
        ("sm_89", "mxfp4", torch.float32, 16),
        ("sm_120", "unquantized", BF16, 16),
        ("sm_120", "fp8", BF16, 8),
        ("sm_120", "mxfp4", torch.float32, 4),
        ("sm_121", "mxfp4", BF16, 4),
    ],
)
def test_batches_take_the_narrowest_cores_that_keep_the_contract(target, mode, out_dtype, bits):
    backend = Mma(target)

    def choice(m, k=4096):
        return next(backend.plans(dense(m, 6144, k, mode=mode, out_dtype=out_dtype)))

    assert {choice(m).tiling.bits for m in (32, 100, 5000)} == {bits}
    assert choice(8).tiling.bits == 16
    if out_dtype == BF16:
        assert choice(100, k=32800).tiling.bits == 16
        assert next(backend.plans(experts(500, 2, BF16, mode))).first.bits == bits


@pytest.mark.parametrize("mode", ["fp8", "mxfp4"])
@pytest.mark.parametrize(
    ("target", "m", "dtype", "launches"),
    [
        ("sm_80", 1, BF16, 1),
        ("sm_89", 4, torch.float16, 1),
        ("sm_80", 8, BF16, 2),
        ("sm_89", 9, BF16, 2),
        ("sm_89", 1, torch.float32, 2),
    ],
)
def test_few_tokens_are_staged_only_if_every_cta_would_round_too_much(
    target, m, dtype, launches, mode
):
    backend, call = Mma(target), dense(m, 6144, 4096, dtype, mode)
    assert len(backend.kernels(call, next(backend.plans(call)))) == launches


@pytest.mark.parametrize("m", [1, 3, 17, 25, 33, 130, 1030])
def test_batches_in_a_bucket_are_offered_the_same_plans(m):
    backend = Mma("sm_80")

    def tiled(tokens):
        return list(backend.plans(dense(tokens, 4096, 4096)))[:-1]

    assert tiled(m) == tiled(backend.planning_bucket(m))
    assert set(tiled(m)) == set(tiled(backend.tuning_bucket(m)))


@pytest.mark.parametrize(("tokens", "top_k"), [(1, 3), (3, 3), (5, 5), (3, 5), (100, 3)])
def test_experts_in_a_bucket_share_their_kernels(tokens, top_k):
    backend = Mma("sm_80")
    calls = [
        experts(*sizes, BF16, "unquantized")
        for sizes in [(tokens, top_k), picks_bucket(tokens, top_k)]
    ]
    assert len({backend.kernels(call, next(backend.plans(call))) for call in calls}) == 1


@pytest.mark.parametrize(
    ("layer", "tokens", "kind"),
    [
        ("gpt-oss-20b", 1, UnsortedPlan),
        ("gpt-oss-120b", 8, SortedPlan),
        ("Qwen3-30B-A3B", 4, UnsortedPlan),
    ],
)
def test_few_picks_are_sorted_only_where_large_experts_would_be_read_twice(layer, tokens, kind):
    layer, empty = MOE_LAYERS[layer], torch.empty(0, device="meta")
    stacks = (Stack(empty, empty, None, shape, "shuffled", None) for shape in layer.shapes)
    weights = ExpertWeights(*stacks, False, layer.glu)
    call = Call.experts(weights, GPU, tokens, layer.top_k, BF16, "unquantized")
    assert type(next(Mma("sm_80").plans(call))) is kind


@pytest.mark.parametrize(("target", "tokens"), [("sm_80", 64), ("sm_86", 80)])
def test_busy_experts_take_the_tiles_that_fill_an_sm(target, tokens):
    assert next(Mma(target).plans(experts(4096, 2, BF16, "unquantized"))).first.tokens == tokens


def test_a_chip_with_more_sms_gets_more_ctas_for_a_narrow_weight():
    def ctas(sms):
        call, chip = dense(96, 1280, 8192), replace(chips.TYPICAL["sm_89"], sms=sms)
        return next(planner.ranked(call.first, chip)).program(call, chip).launches[0].grid[0]

    assert ctas(24) < 100 < ctas(142)


@pytest.mark.parametrize(
    ("dtype", "k", "out_dtype"),
    [(torch.float32, 64, BF16), (BF16, 16416, torch.float32), (BF16, 65568, BF16)],
)
def test_float32_input_and_the_longest_sums_take_the_exact_kernel(dtype, k, out_dtype):
    gemm = Gemm.dense(5, 64, k, GPU, x_dtype=dtype, activations="unquantized", out_dtype=out_dtype)
    assert [type(plan) for plan in Mma("sm_80").plans(Call(gemm))] == [ExactPlan]
