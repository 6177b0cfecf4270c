"""Experts on each family of plans. test_whole_suites.py has the rest of their conformance suite."""

import pytest
import torch

import mxfp4
from mxfp4._backends import for_target
from mxfp4._backends.base import picks_bucket
from mxfp4._core.layouts import PLAIN
from mxfp4._ops import composition, planning
from tests.backends.conformance import test_gates as gates
from tests.backends.conformance import test_moe as moe
from tests.backends.gfx950 import counts, machine
from tests.backends.gfx950.test_conformance import TARGET, cases
from tests.experts import GPT_OSS, Mixture, gelu_gate
from tests.support import ALL_MODES, thorough

KERNELS = {
    "few": {"gemm_fused"},
    "fused": {"sort_picks", "gemm_fused"},
    "tiled": {"sort_picks", "quantize", "gemm_tiled"},
}


@pytest.fixture(params=KERNELS)
def family(request, install, hip):
    install(choose=machine.CHOOSERS[request.param])
    yield
    assert {launch.kernel.name for launch in hip.launches} >= KERNELS[request.param]


@cases(
    *((moe.test_moe_nan_reaches_exactly_the_tokens_that_it_feeds, mode) for mode in ALL_MODES),
    (moe.test_moe_skipped_picks_add_nothing, 1, GPT_OSS),
)
def test_conformance(family, call):
    call[0](TARGET, *call[1:])


def test_ragged_sizes_with_the_rotation(family):
    layer = Mixture(3, 288, 160, bias=torch.bfloat16, glu=GPT_OSS, rotation="hadamard32")
    x, ids, weights = layer.inputs(2, top_k=3)
    moe.check(TARGET, layer, x, ids.int(), weights.bfloat16(), "mxfp4")


@pytest.mark.thorough
def test_the_grouped_product_alone(family):
    moe.test_moe_skipped_picks_add_nothing(TARGET, 1, gelu_gate)


@gates.every_gate
@pytest.mark.parametrize("family", ["few", thorough("tiled")], indirect=True)
def test_each_gate_is_fused_and_accurate(family, monkeypatch, glu):
    monkeypatch.delattr(composition, "mixed")  # which would let torch apply the gate
    gates.test_each_gate_value_by_value(TARGET, glu, gates.gated_by_experts)
    gates.test_each_gate_of_infinities_and_nan(TARGET, glu, gates.gated_by_experts)


@pytest.mark.parametrize("family", ["fused", "tiled"], indirect=True)
def test_an_expert_with_several_tiles(family):
    layer = Mixture(3, 64, 32)
    x, ids, weights = layer.inputs(35)
    ids[:, 0] = 2
    moe.check(TARGET, layer, x, ids, weights)


def test_experts_that_were_packed_for_another_back_end(install):
    layer = Mixture()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mxfp4.PackedWeight, "_fastest_layout", lambda _: PLAIN)
        packed = layer.pack()
    layer.pack = lambda: packed
    install()
    moe.check(TARGET, layer, *layer.inputs(1))


@pytest.mark.parametrize("mode", ALL_MODES)
def test_a_bucket_shares_its_kernels(mode):
    for tokens, top_k in (1, 3), (3, 5), (11, 3), (700, 6), (3000, 9):
        calls = [
            counts.experts(t, mode, (32, 2880, 2880, k))
            for t, k in ((tokens, top_k), picks_bucket(tokens, top_k))
        ]
        assert counts.program(calls[0]).kernels == counts.program(calls[1]).kernels


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("sizes", [(128, 2880, 2880, 4), (257, 7168, 256, 9), (512, 32, 32, 1)])
def test_the_longest_piece_keeps_to_the_bound_on_scratch_memory(sizes, dtype):
    backend = for_target("gfx950")
    for mode in ALL_MODES:
        call = counts.experts(1, mode, sizes, dtype=dtype)
        call = call.with_tokens(planning.piece_tokens(backend, call))
        programs = [backend.program(call, plan) for plan in backend.plans(call)]
        assert 0 < max(program.scratch_bytes for program in programs) <= planning.SCRATCH_BYTES
