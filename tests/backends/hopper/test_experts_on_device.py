"""Each way that the Hopper back end runs experts, forced on layers that suit none of them."""

import contextlib
from functools import partial

import pytest
import torch

import mxfp4
from mxfp4._backends import BACKENDS
from mxfp4._backends.base import first_accepted
from mxfp4._backends.hopper import expert_planner, expert_plans
from mxfp4._backends.hopper.expert_plans import SortedPlan, UnsortedPlan
from mxfp4._backends.nvidia import sorted_experts
from mxfp4._backends.nvidia.expert_operands import pick_slots
from mxfp4._core.errors import RejectedBuildError
from mxfp4._runtime.launcher import allocations
from tests.backends.hopper.sample_plans import EXPERT_TILINGS
from tests.experts import GPT_OSS, Mixture, assert_close
from tests.support import ALL_MODES

HOPPER, CUDA = BACKENDS["hopper"], torch.device("cuda", 0)
pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or HOPPER.refusal(CUDA) is not None, reason="needs an H100"
)


def run(plan, layer, x, ids, weights, activations="unquantized"):
    """`plan` is a function of the call."""
    call, operands = layer.described(x, ids, weights, activations)
    mix = HOPPER.prepare_unchecked(call, chosen := plan(call))
    # Scratch memory is never cleared, so it may hold anything.
    for size, _ in allocations(chosen.program(call)):
        torch.full((size,), 255, dtype=torch.uint8, device=CUDA)
    mix(operands, out := torch.full_like(x, torch.nan))
    return out


def sorted_plan(value_bytes, tiling):
    """With so few SMs, each CTA takes many tiles."""
    return lambda call: SortedPlan(value_bytes, *tiling, sms=3)


def usual_plan(call):
    plans = expert_planner.ranked(call, HOPPER.chip(CUDA))
    return first_accepted(plans, lambda plan: plan.program(call).built() and plan)


def uneven_inputs(layer, tile_tokens, dtype=torch.bfloat16):
    """The experts' rows run from none to several tiles, through every width."""
    counts = torch.linspace(0, 1.1 * tile_tokens, layer.count).long()
    counts[[1, -1]] = torch.tensor([1, 2 * tile_tokens + 5])
    picks = torch.cat([torch.repeat_interleave(counts), torch.full((9,), -1)])
    picks = picks[torch.randperm(len(picks))][: len(picks) // 3 * 3]
    x, _, weights = layer.inputs(len(picks) // 3, top_k=3, dtype=dtype)
    return x, picks.view(-1, 3).to(CUDA), weights


@pytest.mark.parametrize("sizes", [(1184, 224), (160, 864)], ids=["long-first", "long-second"])
@pytest.mark.parametrize(("value_bytes", "tiling"), EXPERT_TILINGS, ids=str)
def test_sorted_experts_on_ragged_groups(value_bytes, tiling, sizes):
    layer = Mixture(14, *sizes, bias=torch.bfloat16, glu=GPT_OSS, device=CUDA)
    inputs, mode = uneven_inputs(layer, tiling[0]), "fp8" if value_bytes == 1 else "unquantized"
    result = run(sorted_plan(value_bytes, tiling), layer, *inputs, mode)
    assert_close(result, layer.answer(*inputs, mode), mode)


@pytest.mark.parametrize(
    ("activations", "dtype"),
    [*((mode, torch.bfloat16) for mode in ALL_MODES), ("unquantized", torch.float16)],
)
@pytest.mark.parametrize("tokens", [2, 200])
def test_experts_with_wide_and_ragged_rows(tokens, activations, dtype):
    layer = Mixture(3, 416, 160, bias=torch.bfloat16, device=CUDA)
    for weights in layer.weights:
        weights.scales[:, 5::37, 1] -= 40
        weights.scales[:, 7, 2] = 129  # above what the bf16 dequantiser takes in one step
    x, ids, weights = layer.inputs(tokens, dtype=dtype)
    x[1::9, 32:64] *= 2.0**-18
    result = run(usual_plan, layer, x, ids, weights, activations)
    assert_close(result, layer.answer(x, ids, weights, activations), activations)


@pytest.mark.parametrize("activations", ["unquantized", "fp8"])
@pytest.mark.parametrize(("tokens", "top_k"), [(1, 1), (3, 2), (1, 6), (2, 4)])
def test_unsorted_experts_on_ragged_splits(tokens, top_k, activations):
    layer = Mixture(7, 1184, 1376, bias=torch.float32, glu=GPT_OSS, device=CUDA)
    x, ids, weights = layer.inputs(tokens, top_k)
    ids[-1, 1::4] = -1

    def with_the_most_splits(call):
        slots = pick_slots(call)
        return UnsortedPlan(
            132,
            *(
                max(
                    expert_planner.one_token_plans(gemm.n, gemm.k, summed, 132),
                    key=lambda plan: plan.splits,
                )
                for gemm, summed in zip(call.products, (1, slots), strict=True)
            ),
        )

    for plan in usual_plan, with_the_most_splits:
        result = run(plan, layer, x, ids, weights, activations)
        assert_close(result, layer.answer(x, ids, weights, activations), activations)


@pytest.mark.parametrize(
    ("sizes", "activations", "dtype"),
    [
        ((1632, 96), "unquantized", torch.bfloat16),
        ((160, 864), "unquantized", torch.bfloat16),
        ((160, 864), "fp8", torch.float16),
        ((160, 864), "mxfp4", torch.bfloat16),
    ],
)
def test_few_picks_in_ragged_groups(sizes, activations, dtype):
    """With so few SMs, each CTA takes tiles of several groups."""
    layer = Mixture(7, *sizes, bias=torch.float32, glu=GPT_OSS, device=CUDA)
    for tokens, top_k, kept in (1, 1, 1), (3, 5, 0), (6, 16, 0.1), (33, 3, 0.9), (128, 1, 1):
        x, ids, weights = layer.inputs(tokens, top_k, dtype)
        ids[::3] = 4  # which then has several groups, and some tokens more than once
        ids[torch.rand(ids.shape) >= kept] = layer.count
        plan = partial(expert_planner.few_picks_plan, sms=3)
        result = run(plan, layer, x, ids, weights, activations)
        assert_close(result, layer.answer(x, ids, weights, activations), activations)


@pytest.mark.parametrize("sms", [3, 132], ids=["one slot", "two slots"])
@pytest.mark.parametrize(
    ("activations", "dtype"),
    [*((mode, torch.bfloat16) for mode in ALL_MODES), ("unquantized", torch.float16)],
)
def test_picks_take_turns_in_ragged_slots(activations, dtype, sms):
    layer = Mixture(7, 1184, 864, bias=torch.float32, glu=GPT_OSS, device=CUDA)
    for weights in layer.weights:
        weights.scales[:, 5::37, 1] -= 40
    for tokens, top_k, kept in (1, 6, 1), (1, 6, 0), (3, 5, 0.5), (2, 16, 0.2), (1, 32, 1):
        x, ids, weights = layer.inputs(tokens, top_k, dtype)
        ids[torch.rand(ids.shape) >= kept] = layer.count
        plan = partial(expert_planner.shared_slots_plan, sms=sms)
        result = run(plan, layer, x, ids, weights, activations)
        assert_close(result, layer.answer(x, ids, weights, activations), activations)


@pytest.mark.parametrize("rotation", [None, "hadamard32"])
def test_a_rank_that_keeps_few_picks_takes_small_tiles_for_its_ragged_groups(rotation, monkeypatch):
    """The smallest tiles take up to 16 rows for each expert, and the plan's own take any more."""
    monkeypatch.setattr(sorted_experts, "COLUMNS_BYTES", 2 * 400 * 264)
    layer = Mixture(5, 608, 96, bias=torch.bfloat16, rotation=rotation, device=CUDA)
    x, ids, weights = layer.inputs(200)
    ids[:40, 0] = 3
    for kept in 400, 81, 80, 1, 0:
        ids.view(-1)[kept:] = -1
        result = run(sorted_plan(2, (256, 32, 1)), layer, x, ids, weights)
        assert_close(result, layer.answer(x, ids, weights))


@pytest.mark.parametrize("tiling", [(32, 16, 2), (64, 64, 1)], ids=["float32", "scaled"])
def test_experts_sum_a_few_ragged_columns_at_a_time(monkeypatch, tiling):
    layer = Mixture(5, 608, 64, bias=torch.bfloat16, device=CUDA)
    inputs, plan = layer.inputs(50), sorted_plan(2, tiling)
    whole = run(plan, layer, *inputs)
    monkeypatch.setattr(sorted_experts, "COLUMNS_BYTES", 2 * 100 * 128 * 4)
    assert torch.equal(run(plan, layer, *inputs), whole)
    assert_close(whole, layer.answer(*inputs))


@pytest.mark.parametrize(("count", "tokens", "top_k"), [(1100, 700, 3), (40, 130, 37)])
def test_many_picks_are_sorted_in_ragged_chunks(count, tokens, top_k):
    layer = Mixture(count, 64, 32, device=CUDA)
    x, ids, weights = layer.inputs(tokens, top_k)
    ids[::7, 1] = count
    assert_close(run(usual_plan, layer, x, ids.int(), weights), layer.answer(x, ids, weights))


def test_a_gate_that_overflows_spoils_its_tokens_in_w4a8():
    layer = Mixture(6, 160, 224, bias=torch.bfloat16, device=CUDA)
    layer.biases[0][2] = 2.0**100
    inputs = layer.inputs(50)
    result = run(sorted_plan(2, (32, 16, 2)), layer, *inputs, "fp8")
    is_spoilt = (inputs[1] == 2).any(-1)
    assert is_spoilt.any()
    assert result[is_spoilt].isnan().all()
    assert_close(result[~is_spoilt], layer.answer(*inputs, "fp8")[~is_spoilt], "fp8")


@pytest.mark.parametrize("exponent", [-100, 0, 100])
def test_ragged_outputs_keep_their_bits_beside_huge_and_non_finite_ones(exponent):
    """The down bias is the whole of each pick's output. Experts differ widely, as features do."""
    layer = Mixture(5, 160, 64, bias=torch.float32, device=CUDA)
    layer.weights[1].codes.zero_()
    outputs = layer.biases[1]
    exponents = torch.randint(-12, 13, (5, 160)) + torch.arange(-14, 15, 7)[:, None] + exponent
    outputs.copy_(((torch.rand(5, 160) + 1) * 2.0**exponents).bfloat16())
    outputs[:, ::3] *= -1
    outputs[1, 3], outputs[2, 20], outputs[3, 159] = torch.inf, torch.nan, -torch.inf
    outputs[4, 48:64] = 0
    x, ids, weights = layer.inputs(70, top_k=1)
    result = run(sorted_plan(2, (64, 64, 1)), layer, x, ids, torch.ones_like(weights))
    torch.testing.assert_close(result.float(), outputs[ids[:, 0]], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("tokens", [6, 40, 200])
def test_the_second_product_reads_no_row_before_it_is_stored(monkeypatch, tokens):
    """Calls follow each other closely, so a row that is read too soon holds the last call's."""
    layer = Mixture(48, 4096, 256, device=CUDA)
    calls = [[tensor.contiguous() for tensor in layer.inputs(tokens, top_k=6)] for _ in range(3)]
    experts = layer.pack()
    with monkeypatch.context() as with_no_overlap:
        with_no_overlap.setattr(expert_plans, "_MOST_COUNTED_TOKENS", 0)
        expected = [run(usual_plan, layer, *call) for call in calls]
    mxfp4.moe(calls[0][0], experts, *calls[0][1:])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [mxfp4.moe(x, experts, ids, weights) for x, ids, weights in calls * 10]
    for _ in range(10):
        graph.replay()
        assert all(map(torch.equal, results, expected * 10))


@pytest.mark.parametrize("activations", ALL_MODES)
@pytest.mark.parametrize("tokens", [3, 90])
def test_every_plan_that_is_offered_for_tuning_is_right(tokens, activations):
    layer = Mixture(9, 544, 288, bias=torch.bfloat16, glu=GPT_OSS, device=CUDA)
    inputs = layer.inputs(tokens, top_k=3)
    expected = layer.answer(*inputs, activations)
    for plan in HOPPER.plans(layer.described(*inputs, activations)[0]):
        with contextlib.suppress(RejectedBuildError):
            result = run(lambda call, plan=plan: plan, layer, *inputs, activations)
            assert_close(result, expected, activations)


@pytest.mark.large
def test_a_long_batch_keeps_to_the_bound_on_scratch_memory():
    layer = Mixture(4, 4096, 1024, device=CUDA)
    experts, inputs = layer.pack(), layer.inputs(40_000, top_k=4)
    out = torch.empty_like(inputs[0])
    mxfp4.moe(inputs[0][:1], experts, *(t[:1] for t in inputs[1:]), activations="fp8")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    mxfp4.moe(inputs[0], experts, *inputs[1:], activations="fp8", out=out)
    assert torch.cuda.max_memory_allocated() - before <= 1 << 30
    assert_close(out[::997], layer.answer(*(t[::997] for t in inputs), "fp8"), "fp8")
