"""LoRA on experts, against PEFT.

vLLM's own manager loads the adapters, and Triton's interpreter runs its kernels for them. Only the
CUDA kernel that sorts picks has a stand-in.
"""

# ruff: noqa: F401, F811 (fixtures)
import functools
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import AutoConfig
from triton import language as tl
from triton.runtime.interpreter import InterpreterBuilder
from vllm import _custom_ops
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.lora.layers import FusedMoEWithLoRA, LoRAMapping
from vllm.lora.ops.triton_ops import fused_moe_lora_op
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.expert_map_manager import ExpertMapManager
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config
from vllm.platforms import current_platform

from benchmarks import serving, serving_worker
from mxfp4._integrations.vllm import lora_layer, lora_mixture, lora_steps
from mxfp4._integrations.vllm.routed_experts import ROUTED_EXPERTS
from mxfp4._ops import planning
from mxfp4._ops.grouped import grouped_linear
from tests.integrations.vllm import test_fusion
from tests.integrations.vllm.adapters import Reference
from tests.integrations.vllm.ranks import DEVICE, MAX_TOKENS, as_rank, configs_and_models
from tests.integrations.vllm.test_fusion import as_for_a_gpu, quick
from tests.integrations.vllm.test_router import routed
from tests.support import relative_error, thorough

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="test_lora_engine.py runs whole engines")
PROMPT = [3, 141, 59]
NUMBERS = [1, 1, 0, 2, 2, 0, 1, 2, 0]  # of each token's adapter
OPTIONS = {
    "enable_lora": True, "max_loras": 2, "max_lora_rank": 8, "lora_target_modules": ["experts"],
    "dtype": "float32", "compilation_config": {"custom_ops": ["none"]},
    "additional_config": {"mxfp4": {"activations": "unquantized"}},
}  # fmt: skip
STEPS = {name: getattr(lora_steps, name).__wrapped__ for name in ("gate", "total")}
MIXED = {"enable_mixed_moe_lora_format": True}


def sort_picks(ids, slots, experts, block, most, rows, blocks, *rest):
    """vLLM's moe_lora_align_block_size."""
    picks, owners, lengths, is_enabled, active, expert_map = rest
    assert expert_map is None or len(expert_map) == experts
    assert ids.max() < experts
    picks.fill_(ids.numel())
    for slot in {slot for slot in active.tolist() if slot >= 0 and is_enabled[slot]}:
        end = 0
        for expert in range(experts):
            if (local := expert if expert_map is None else expert_map[expert]) >= 0:
                own = ((ids == expert) & (slots[:, None] == slot)).flatten().nonzero()[:, 0]
                picks.view(most, rows)[slot, end : end + len(own)] = own
                start, end = end, end + -(-len(own) // block) * block
                owners.view(most, blocks)[slot, start // block : end // block] = local
        lengths[slot] = end


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    punica = "vllm.lora.punica_wrapper.punica_gpu.PunicaWrapperGPU"
    monkeypatch.setattr(type(current_platform), "get_punica_wrapper", lambda _: punica)
    monkeypatch.setattr(type(current_platform), "num_compute_units", lambda *_: 1)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(_custom_ops, "moe_lora_align_block_size", sort_picks)
    for module in "lora.lora_model", "lora.model_manager", "utils.torch_utils":
        monkeypatch.setattr(f"vllm.{module}.PIN_MEMORY", False)
    # float32 lets the bounds be tight.
    dtypes = [torch.bfloat16, torch.float16, torch.float32]
    monkeypatch.setattr(GptOssMxfp4Config, "get_supported_act_dtypes", lambda _: dtypes)
    for name, step in STEPS.items():  # inductor would take many seconds
        monkeypatch.setattr(lora_steps, name, step)


@pytest.fixture(params=["unsorted", "sorted"])
def either_way(request, monkeypatch):
    """Batches as small as these would never reach vLLM's kernels."""
    if request.param == "sorted":
        monkeypatch.setattr(lora_mixture, "_MOST_UNSORTED_RANKS", 0)


both_ways = pytest.mark.usefixtures("either_way")


def compile_steps(monkeypatch, compiler="eager"):
    counter = CompileCounterWithBackend(compiler)
    torch.compiler.reset()
    for name, step in STEPS.items():
        compiled = torch.compile(step, backend=counter, fullgraph=True)
        monkeypatch.setattr(lora_steps, name, compiled)
    return counter


@pytest.fixture
def fusing_backend(monkeypatch):
    yield from test_fusion.backend.__wrapped__(monkeypatch)


@pytest.fixture(scope="module")
def reference(checkpoint, tmp_path_factory):
    @functools.cache
    def make(kind, is_stacked=True, dense=()):
        return Reference(checkpoint(kind), tmp_path_factory.mktemp("lora"), is_stacked, dense)

    return make


class Rank:
    def __init__(self, config, model, requests):
        self.config, self._requests = config, set(requests.values())
        self.manager = LRUCacheWorkerLoRAManager(
            config, torch.device("cpu"), model.embedding_modules
        )
        with set_current_vllm_config(config):
            self.model = self.manager.create_lora_manager(model, config)
        wrappers = [each for each in model.modules() if isinstance(each, FusedMoEWithLoRA)]
        self.runner = wrappers[0].base_layer if wrappers else None

    def select(self, numbers):
        mapping = LoRAMapping(tuple(numbers), tuple(numbers[-1:]), is_prefill=True)
        self.manager.set_active_adapters(self._requests, mapping)

    @torch.inference_mode()
    def experts(self, numbers, x, ids, weights):
        self.select(numbers)
        return self.runner.routed_experts.forward_modular(x, weights, ids)


def ranks_of(right, tp=1, adjust=lambda config: None, pcp=1, dp=1, **options):
    ranks, loaded = [], configs_and_models(right.folder, tp, adjust, pcp, dp, **OPTIONS | options)
    for place, (config, model) in enumerate(loaded):
        with as_rank(place, tp, pcp, dp):
            ranks.append(Rank(config, model, right.requests()))
    return ranks


def batch(numbers=NUMBERS, dtype=torch.float32):
    torch.manual_seed(0)
    ids = torch.rand(len(numbers), 4).argsort()[:, :2].int()
    ids[4:5] = -1  # as vLLM marks padding
    return numbers, torch.randn(len(ids), 128, dtype=dtype), ids, torch.rand(ids.shape) + 0.25


def assert_rows(actual, expected, most=1e-4):
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-9)
    assert errors.max() < most, errors


def attend(layer, query, key, value, *args, output, **kwargs):
    """For prompts of one length. vLLM's own attention is compiled."""
    length, impl = len(PROMPT), layer.impl
    query, key, value = (
        t.float().unflatten(0, (-1, length)).transpose(1, 2) for t in (query, key, value)
    )
    key, value = (t.repeat_interleave(query.shape[1] // key.shape[1], 1) for t in (key, value))
    scores = query @ key.mT * impl.scale + torch.full((length, length), -torch.inf).triu(1)
    total = scores.logsumexp(-1, keepdim=True)
    if impl.sinks is not None:
        total = total.logaddexp(impl.sinks[:, None, None])
    return output.copy_(((scores - total).exp() @ value).transpose(1, 2).flatten(0, 1))


def assert_logits(right, most=1e-4, **options):
    """Of one prompt under each adapter and under none, all in one batch."""
    numbers = 2, 0, 1
    expected = [right.logits(number, PROMPT) for number in numbers]
    assert min(relative_error(expected[i], expected[i - 1].double()) for i in range(3)) > 0.1
    (rank,) = ranks_of(right, **options)
    rank.select([number for number in numbers for _ in PROMPT])
    for layer in rank.model.modules():
        if isinstance(layer, Attention):
            layer.use_direct_call, layer.impl.forward = False, attend
            layer.attn_backend = mock.Mock(forward_includes_kv_cache_update=True)
    config, positions = rank.config, torch.arange(len(PROMPT)).repeat(3)
    with torch.inference_mode(), set_current_vllm_config(config), set_forward_context(None, config):
        states = rank.model(torch.tensor(PROMPT * 3), positions)
    assert_rows(states.float() @ right.models[0].lm_head.weight.T, torch.cat(expected), most)


@both_ways
@pytest.mark.parametrize(("kind", "is_stacked"), [("gpt-oss", True), ("qwen", False)])
def test_two_adapters_and_the_base_in_one_batch(reference, kind, is_stacked):
    assert_logits(reference(kind, is_stacked))


@pytest.mark.usefixtures("quick", "fusing_backend")
@pytest.mark.parametrize(
    ("kind", "is_stacked", "dense"),
    [
        ("gpt-oss", True, ()),
        thorough("gpt-oss-rotated", True, ("q_proj", "o_proj", "router.weight")),
        thorough("qwen", False, ("q_proj", "o_proj", "gate.weight")),
    ],
    ids=str,
)
def test_the_graph_pass_bypasses_no_adapter(
    reference, routed, monkeypatch, kind, is_stacked, dense
):
    # vLLM's dense kernels take only 16 bits.
    targets = {"lora_target_modules": None, "dtype": "float16", "most": 0.02} if dense else {}
    with torch.inference_mode(False):
        right = reference(kind, is_stacked, dense)
    counter = compile_steps(monkeypatch)
    assert_logits(right, adjust=as_for_a_gpu, enforce_eager=False, **targets)
    assert counter.frame_count == len(STEPS)  # although they are inside an operator
    assert len(routed) == (0 if dense else 1)


def test_an_adapter_on_a_router_that_the_runner_holds(reference, routed):
    with torch.inference_mode(False):
        right = reference("qwen", False, ("gate.weight",))
    (rank,) = ranks_of(right, lora_target_modules=["experts", "gate"], dtype="float16")
    numbers, x, *_ = batch([1, 0, 2], torch.float16)
    rank.select(numbers)
    with set_forward_context(None, rank.config):
        layer = None, rank.runner._encode_layer_name(), False
        (actual,) = ROUTED_EXPERTS(x, None, None, 0.0, None, None, *layer)
    blocks = (right.models[number].model.layers[0].mlp for number in numbers)
    expected = [block(row[None, None].float()) for block, row in zip(blocks, x, strict=True)]
    assert_rows(actual, torch.cat(expected)[:, 0], 0.01)
    assert not routed


def test_our_router_in_expert_parallelism(reference, routed):
    with torch.inference_mode(False):
        right = reference("gpt-oss")
    numbers, x, *_ = batch()
    router, actual = right.models[0].model.layers[0].mlp.router, 0
    for rank in ranks_of(right, 2, enable_expert_parallel=True):
        rank.select(numbers)
        with set_forward_context(None, rank.config):
            layer = None, rank.runner._encode_layer_name(), False
            actual += ROUTED_EXPERTS(x, None, None, 0.0, router.weight, router.bias, *layer)[0]
    _, weights, ids = router(x)
    assert_rows(actual, right.experts(numbers, x, ids, weights))
    assert len(routed) == 2


@both_ways
@pytest.mark.parametrize(
    ("kind", "is_stacked", "options"),
    [
        ("gpt-oss-rotated", True, {"tp": 2}),  # its three blocks are shared unevenly
        thorough("gpt-oss", True, {"tp": 4}),  # and here the last rank has none
        ("gpt-oss", True, {"tp": 2, "enable_expert_parallel": True}),
        ("gpt-oss", True, {"tp": 2, **MIXED}),
        ("qwen-rotated", False, {"tp": 2}),
        thorough("qwen", False, {"tp": 2, "enable_expert_parallel": True}),
        thorough("qwen", True, MIXED),
        thorough("qwen", False, {"lora_dtype": "float16"}),
    ],
    ids=str,
)
def test_the_ranks_shares_add_up(reference, kind, is_stacked, options):
    right = reference(kind, is_stacked)
    actual = sum(rank.experts(*batch()) for rank in ranks_of(right, **options))
    assert_rows(actual, right.experts(*batch()), 4e-3 if "lora_dtype" in options else 1e-4)


@both_ways
def test_stacked_adapters_whose_gate_rows_come_first(reference):
    """As Qwen3-VL's and Qwen3.5's do."""
    model = "vllm.model_executor.models.qwen3_moe.Qwen3MoeForCausalLM"
    with mock.patch(f"{model}.is_3d_moe_weight", True):
        ranks = ranks_of(right := reference("qwen"), tp=2)
    assert_rows(sum(rank.experts(*batch()) for rank in ranks), right.experts(*batch()))


def test_fully_sharded_adapters(reference, monkeypatch):
    ranks, sent = ranks_of(right := reference("gpt-oss"), 2, fully_sharded_loras=True), {}

    def exchange(join, tensor):
        """Gives a rank what its peer last sent, so that running both again and again settles."""
        (shares := sent.setdefault(join, [tensor] * 2))[place] = tensor
        return join(shares)

    for name, join in ("all_reduce", sum), ("all_gather", functools.partial(torch.cat, dim=-1)):
        collective = functools.partial(exchange, join)
        monkeypatch.setattr(fused_moe_lora_op, f"tensor_model_parallel_{name}", collective)
    # vLLM 0.26 multiplies these in bfloat16, which the interpreter would take for integers.
    dot = InterpreterBuilder.create_dot
    monkeypatch.setattr(
        InterpreterBuilder,
        "create_dot",
        lambda self, a, b, *rest: dot(
            self, *(self.cast_impl(t, tl.float32) for t in (a, b)), *rest
        ),
    )
    results = {}
    for place in 0, 1, 0, 1:
        results[place] = ranks[place].experts(*batch([1, 0, 2]))
    assert_rows(results[0] + results[1], right.experts(*batch([1, 0, 2])), 0.02)


@both_ways
def test_every_size_of_batch_in_16_bits(reference, monkeypatch):
    """vLLM sorts no picks for one token, and a long batch goes in pieces."""
    (rank,) = ranks_of(right := reference("gpt-oss"), dtype="float16", max_loras=4)
    monkeypatch.setattr(planning, "unfused_piece_tokens", lambda *_: 4)
    for numbers in [2], [0, 0, 0, 0, 1, 2, 1, 0, 2]:
        given = batch(numbers, torch.float16)
        assert_rows(rank.experts(*given), right.experts(*given), 4e-3)


@pytest.mark.parametrize(("activations", "most"), [("fp8", 0.1), thorough("mxfp4", 0.4)])
def test_quantised_activations(reference, activations, most):
    right, section = reference("qwen-rotated", False), {"mxfp4": {"activations": activations}}
    (rank,) = ranks_of(right, additional_config=section)
    actual = rank.experts(*batch())
    assert_rows(actual, right.experts(*batch()), most)
    is_base = torch.tensor(NUMBERS) == 0
    assert_rows(actual[is_base], rank.experts(*batch([0] * len(NUMBERS)))[is_base])


def test_a_batch_with_no_adapter_is_fused(reference):
    (rank,) = ranks_of(right := reference("gpt-oss"))
    rank.experts(*batch([1, 2]))
    with mock.patch.object(lora_mixture, "grouped_linear", side_effect=AssertionError):
        assert_rows(rank.experts(*batch([0, 0])), right.experts(*batch([0, 0])))


@both_ways
def test_the_rows_of_skipped_picks_may_hold_anything(reference, monkeypatch):
    def leaving_nan(x, stack, ids, *options):
        sums = grouped_linear(x, stack, ids, *options)
        return sums.where(ids.reshape(-1, 1) >= 0, torch.nan)

    monkeypatch.setattr(lora_mixture, "grouped_linear", leaving_nan)
    ranks = ranks_of(right := reference("gpt-oss"), 2, enable_expert_parallel=True)
    assert_rows(sum(rank.experts(*batch()) for rank in ranks), right.experts(*batch()))


def test_a_factor_that_the_experts_share():
    """vLLM keeps it only once, with --enable-moe-shared-loras."""
    slots, x, ids, _ = batch()
    picks = lora_steps.Picks(ids, 4, torch.tensor(slots) - 1)
    a, b = torch.randn(2, 1, 8, 128), torch.randn(2, 4, 96, 8)
    shared, apart = (
        picks.terms(x[:, None], lora_steps.Factors(each, b)) for each in (a, a.repeat(1, 4, 1, 1))
    )
    assert shared.any()
    assert torch.equal(shared, apart)


@both_ways
@pytest.mark.parametrize("compiler", ["eager", thorough("inductor")])
def test_two_graphs_of_each_step_serve_every_batch(reference, monkeypatch, compiler):
    (rank,) = ranks_of(right := reference("gpt-oss"), **MIXED)
    counter = compile_steps(monkeypatch, compiler)
    monkeypatch.setattr(planning, "unfused_piece_tokens", lambda *_: 4)
    for tokens in 1, 3, 2, 1, 4, 6:
        given = batch(NUMBERS[:tokens])
        assert_rows(rank.experts(*given), right.experts(*given))
    assert counter.frame_count == 4


def test_the_products_are_warmed_up(reference):
    with mock.patch.object(lora_layer, "_prepare_once") as prepare:
        ranks_of(reference("gpt-oss"))
    (calls,) = prepare.call_args.args
    assert [(c.first.n, c.first.k, c.second) for c in calls] == [(192, 128, None), (128, 96, None)]
    assert {call.tokens for call in calls} == {MAX_TOKENS}


def test_the_benchmarks_check_of_layers_sees_its_adapter(checkpoint, tmp_path):
    folder = checkpoint("gpt-oss")
    options = serving.adapter_options("random", AutoConfig.from_pretrained(folder), tmp_path)
    requests, outputs = {1: LoRARequest("adapter", 1, options.pop("adapter"))}, []
    for own in {}, options | {"lora_dtype": "float16"}:  # the interpreter has no bfloat16
        ((config, model),) = configs_and_models(folder, **own)
        if own:
            Rank(config, model, requests).select([0])
        outputs += serving_worker.layer_outputs(model, config, [3]).values()
    assert relative_error(outputs[1], outputs[0].double()) > 0.01


@pytest.mark.parametrize(
    "options", [{"dp": 2}, {"pcp": 2}, {"dp": 2, "enable_expert_parallel": True}], ids=str
)
def test_ranks_that_pool_their_tokens_are_refused(reference, options):
    with pytest.raises(ValueError, match="with LoRA in data, context or sequence parallelism"):
        ranks_of(reference("gpt-oss"), **options)


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [(FusedMoEConfig, "ep_size", 3), (ExpertMapManager, "placement_strategy", "round_robin")],
)
def test_ranks_without_equal_runs_of_experts_are_refused(reference, owner, name, value):
    config, model = next(
        configs_and_models(reference("gpt-oss").folder, 2, **OPTIONS, enable_expert_parallel=True)
    )
    with mock.patch.object(owner, name, value), pytest.raises(ValueError, match="equal runs"):
        Rank(config, model, {})


def test_a_cpu_build_serves_only_other_adapters(reference, monkeypatch):
    punica = "vllm.lora.punica_wrapper.punica_cpu.PunicaWrapperCPU"
    monkeypatch.setattr(type(current_platform), "get_punica_wrapper", lambda _: punica)
    with pytest.raises(ValueError, match=r"on a CPU.*--lora-target-modules"):
        ranks_of(reference("gpt-oss"))
    (rank,) = ranks_of(reference("gpt-oss"), lora_target_modules=["o_proj"])
    assert rank.runner is None
