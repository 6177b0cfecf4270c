"""The experts' plans, and that their kernels compile. None of this needs a GPU."""

from dataclasses import replace

import pytest
import torch

import mxfp4
from mxfp4._backends import for_target
from mxfp4._backends.base import first_accepted, picks_bucket
from mxfp4._backends.call import Call
from mxfp4._backends.hopper import expert_planner
from mxfp4._backends.hopper.costs import H100_SMS
from mxfp4._backends.hopper.expert_plans import FewPicksPlan, SharedSlotsPlan, UnsortedPlan
from mxfp4._backends.nvidia.launches import is_launchable
from mxfp4._backends.nvidia.sorted_experts import COLUMNS_BYTES
from mxfp4._core.errors import RejectedBuildError
from mxfp4._ops import planning
from mxfp4._tools.bench.suites import MOE_LAYERS
from tests.backends.hopper.test_build import MOST_SPILLED_BYTES, spilled_bytes
from tests.experts import GPT_OSS
from tests.support import ALL_MODES

HOPPER = for_target("sm_90")


def described(sizes, tokens=None, activations="unquantized", dtype=torch.bfloat16, rotation=None):
    """With no number of tokens, the call is the longest piece."""
    count, top_k, hidden, intermediate, is_gpt_oss = sizes
    options = {"glu": GPT_OSS} if is_gpt_oss else {}
    options |= {"activations": activations, "rotation": rotation}
    layer = mxfp4.nn.Experts(count, hidden, intermediate, is_gpt_oss, "meta", dtype, **options)
    held = layer._held
    gate_up, down = (s._replace(layout=HOPPER.layout.name) for s in (held.gate_up, held.down))
    held = held._replace(gate_up=gate_up, down=down)
    call = Call.experts(held, torch.device("cuda"), 1, top_k, dtype, activations)
    return call.with_tokens(tokens or planning.piece_tokens(HOPPER, call))


def default_plan(call):
    return next(expert_planner.ranked(call, H100_SMS), None)


@pytest.mark.parametrize("activations", ALL_MODES)
@pytest.mark.parametrize("name", MOE_LAYERS)
def test_one_token_takes_two_launches(name, activations):
    call = described(MOE_LAYERS[name], 1, activations)
    assert isinstance(default_plan(call), UnsortedPlan)
    assert len(default_plan(call).program(call).launches) == 2


@pytest.mark.parametrize(("tokens", "is_sorted"), [(1, False), (3, True)])
def test_a_few_tokens_read_a_large_shared_expert_once(tokens, is_sorted):
    plan = default_plan(described((8, 2, 4096, 14336, False), tokens))
    assert isinstance(plan, UnsortedPlan) != is_sorted


def test_a_rank_is_planned_for_the_picks_that_it_expects_to_keep():
    sizes = 28, 16, 3584, 3072, False
    assert isinstance(default_plan(replace(described(sizes, 6), ranks=32)), FewPicksPlan)
    assert not isinstance(default_plan(described(sizes, 6)), FewPicksPlan)
    assert isinstance(
        default_plan(replace(described((32, 6, *sizes[2:]), 1), ranks=8)), SharedSlotsPlan
    )
    share, alike = replace(described(sizes, 2048), ranks=32), described(sizes, 64)
    assert default_plan(share) == default_plan(alike) != default_plan(described(sizes, 2048))


@pytest.mark.parametrize(("tokens", "launches"), [(1, 2), (6, 3)])
def test_a_ranks_kernels_for_few_picks_compile_and_spill_nothing(tokens, launches):
    call = replace(described((32, 6, 4096, 2048, False), tokens), ranks=8)
    assert list(map(spilled_bytes, default_plan(call).program(call).kernels)) == [0] * launches


@pytest.mark.parametrize("activations", ALL_MODES)
@pytest.mark.parametrize(
    "sizes", [*MOE_LAYERS.values(), (1, 1, 32, 32, False), (4096, 64, 32768, 32, False)], ids=str
)
def test_the_longest_piece_keeps_to_the_bound_on_scratch_memory(sizes, activations):
    call = described(sizes, activations=activations)
    for plan in expert_planner.ranked(call, H100_SMS):
        program = plan.program(call)
        assert program.scratch_bytes <= planning.SCRATCH_BYTES + COLUMNS_BYTES == 1 << 30
        assert all(map(is_launchable, program.launches))


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((4, 2, 64, 64, False), {"dtype": torch.float32}),
        ((4, 2, 64, 64, False), {"dtype": torch.float16, "rotation": "hadamard32"}),
        ((4097, 2, 64, 64, False), {}),
        ((4, 2, 64, 32800, False), {}),
    ],
)
def test_what_no_tile_holds_is_left_to_the_next_back_end(sizes, options):
    assert default_plan(described(sizes, 5, **options)) is None


def test_a_rejected_build_gives_way_to_the_next_plan(monkeypatch):
    call = described(MOE_LAYERS["gpt-oss-20b"], 32)
    first, spare, *_ = (plan.program(call) for plan in HOPPER.plans(call))

    def build(kernel):
        if kernel == first.kernels[1]:
            raise RejectedBuildError("serialised")

    monkeypatch.setattr(type(first.kernels[1]), "build", build)
    assert first_accepted(HOPPER.plans(call), lambda plan: plan.program(call).built()) == spare


@pytest.mark.parametrize(
    ("name", "tokens", "activations"),
    [
        ("gpt-oss-20b", 1, "unquantized"),
        ("DeepSeek-R1/8", 32, "unquantized"),
        pytest.param("gpt-oss-20b", 128, "unquantized", marks=pytest.mark.thorough),
        pytest.param("Qwen3-30B-A3B", 8192, "unquantized", marks=pytest.mark.thorough),
        pytest.param("gpt-oss-20b", 8192, "fp8", marks=pytest.mark.thorough),
    ],
)
def test_the_chosen_plans_compile_and_keep_to_their_registers(name, tokens, activations):
    call = described(MOE_LAYERS[name], tokens, activations)
    kernels = set(default_plan(call).program(call).kernels)
    assert max(map(spilled_bytes, kernels)) <= 2 * MOST_SPILLED_BYTES


@pytest.mark.parametrize("ranks", [1, 8, 32])
@pytest.mark.parametrize(("tokens", "top_k"), [(1, 6), (3, 5), (2, 9), (3, 3), (5, 6), (100, 3)])
def test_a_bucket_shares_its_kernels(tokens, top_k, ranks):
    """Or `warm_up` would miss some."""
    call = replace(described((32, 1, 4096, 2048, False), 1), ranks=ranks)
    calls = call.with_tokens(tokens, top_k), call.with_tokens(*picks_bucket(tokens, top_k))
    assert len({default_plan(each).program(each).kernels for each in calls}) == 1
