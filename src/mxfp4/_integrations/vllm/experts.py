"""The method for vLLM's routed experts. vLLM runs shared experts and adds up the ranks."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from vllm.distributed import get_pcp_group
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.utils import set_weight_attrs

from mxfp4._checkpoints.recipes import Recipe
from mxfp4._core.format import BLOCK, Activations, Rule
from mxfp4._integrations.vllm import gpt_oss, parameters
from mxfp4._integrations.vllm.engine import Engine, refusal
from mxfp4._integrations.vllm.gates import gate_of
from mxfp4._integrations.vllm.parameters import Loader
from mxfp4._integrations.vllm.storage import BIAS, Storage
from mxfp4._layers import state
from mxfp4._ops.moe import moe, pack_experts

if TYPE_CHECKING:
    from mxfp4._integrations.vllm.lora_mixture import Adapters

_GATE_UP, _DOWN = "w13_", "w2_"
_GATHERING = "allgather_reducescatter"


class LocalIds(NamedTuple):
    """Picks that name this rank's experts already."""

    ids: Tensor


def _check_features(layer: Any, engine: Engine) -> None:
    name, parallel = layer.layer_name, layer.moe_config.moe_parallel_config
    if parallel.enable_eplb:
        raise refusal(f"the experts {name!r} with load balancing", "leave out --enable-eplb")
    if parallel.use_all2all_kernels and parallel.all2all_backend != _GATHERING:
        raise refusal(
            f"the experts {name!r} over {parallel.all2all_backend!r}",
            f"pass --all2all-backend {_GATHERING}",
        )
    if engine.has_microbatches:  # they take turns inside vLLM's own kernels for experts
        raise refusal(
            f"the experts {name!r} in micro-batches", "leave out --enable-dbo and --ubatch-size"
        )
    if layer.expert_map_manager.num_fused_shared_experts:
        raise refusal(f"{name!r} with shared experts fused in", "turn that fusion off")
    if layer.apply_router_weight_on_input:
        raise refusal(f"{name!r}, which weights its experts' inputs", "leave out --quantization")


class Mxfp4KernelsExpertsMethod(FusedMoEMethodBase):
    def __init__(self, layer: Any, recipe: Recipe, engine: Engine, is_gpt_oss: bool) -> None:
        super().__init__(layer.moe_config)
        _check_features(layer, engine)
        self._glu, self._interleaved = gate_of(layer)
        self._name, self._recipe, self._engine = layer.layer_name, recipe, engine
        self._activations, self._is_gpt_oss = engine.activations(recipe), is_gpt_oss
        # vLLM gathers the ranks' tokens for us, except in expert parallelism that has only the
        # ranks of prefill context parallelism to gather from. That it leaves to the method.
        parallel = self.moe.moe_parallel_config
        is_gathered = parallel.dp_size > 1 or parallel.is_sequence_parallel
        self._gathers = parallel.use_all2all_kernels and not is_gathered
        self.adapters: Adapters | None = None
        if engine.has_lora:  # no other engine depends on those hooks
            from mxfp4._integrations.vllm import lora_layer

            lora_layer.install()

    def maybe_roundup_sizes(
        self,
        hidden_size: int,
        intermediate_size_per_partition: int,
        act_dtype: torch.dtype,
        moe_parallel_config: Any,
    ) -> tuple[int, int]:
        whole, room = self.moe.intermediate_size, intermediate_size_per_partition
        ranks, rank = moe_parallel_config.tp_size, moe_parallel_config.tp_rank
        if self._is_gpt_oss:
            self._share = gpt_oss.share(whole, ranks, rank)
            return hidden_size, max(len(self._share), BLOCK)
        # Kimi-K3's model pads small shares for the sake of other kernels.
        if unpadded := self.moe.intermediate_size_per_partition_unpadded:
            whole, room = unpadded * ranks, unpadded
        if room % BLOCK:
            raise refusal(
                f"{self._name!r} with {room} of each expert's {whole} inner features on a rank",
                f"that must be a multiple of {BLOCK}, so pass --enable-expert-parallel or another "
                "--tensor-parallel-size",
            )
        self._share = range(rank * room, (rank + 1) * room)
        return hidden_size, room

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        inner, loader = intermediate_size_per_partition, extra_weight_attrs["weight_loader"]
        self._dtype = params_dtype
        self.storage = storage = Storage(layer, self._name, self._recipe, self._engine)
        storage.is_idle = not self._share
        byte_loader = parameters.byte_loader(self._name, loader)

        def add(stem: str, kind: str, dtype: torch.dtype, load: Loader, *shape: int) -> None:
            data = parameters.unfilled(self._engine, (num_experts, *shape), dtype)
            parameter = torch.nn.Parameter(data, requires_grad=False)
            # "group" tells vLLM's loader to cut scales as it does their weights.
            set_weight_attrs(parameter, {"weight_loader": load, "quant_method": "group"})
            storage.add(stem, kind, parameter)

        for stem, n, k in (_GATE_UP, 2 * inner, hidden_size), (_DOWN, hidden_size, inner):
            for kind, per_byte in (self._recipe.codes, 2), (state.SCALES, BLOCK):
                add(stem, kind, torch.uint8, byte_loader, n, k // per_byte)
            if self.moe.has_bias:
                add(stem, BIAS, params_dtype, loader, n)
            for kind, check in storage.sides().items():
                storage.parameters.add_receiver(stem + kind, check)
        if self._is_gpt_oss:
            gpt_oss.add_receivers(storage, self._share)
        storage.attach()

    def process_weights_after_loading(self, layer: Any) -> None:
        storage, stems = self.storage, (_GATE_UP, _DOWN)
        if storage.is_packed:  # a reload has packed its own weights
            return
        storage.check()
        gate_up, down = map(storage.plain, stems)
        biases = storage.bias(_GATE_UP), storage.bias(_DOWN)
        self._experts = pack_experts(
            gate_up, down, *biases, self._interleaved, self._glu, ranks=self.moe.ep_size
        )

        self.local_ids: Tensor | None = layer.expert_map_manager.expert_map
        if self.local_ids is not None:
            # Padding rows pick expert -1, which as an index is this extra entry.
            padded = torch.nn.functional.pad(self.local_ids, (0, 1), value=-1)
            self.local_ids = padded.to(down.device, torch.int32)
        held = self._experts._held
        weights = {_GATE_UP: held.gate_up.packed(), _DOWN: held.down.packed()}
        alternated = None if self._interleaved else _GATE_UP
        storage.hold(weights, {"local_ids": self.local_ids}, alternated)
        form = down.shape, self._glu, self._interleaved, self.moe.has_bias
        ranks = self.moe.dp_size * self.moe.pcp_size
        self._engine.add_layer(self._experts, form, self._recipe, self._dtype, ranks=ranks)

    @property
    def options(self) -> tuple[int, torch.dtype, Activations, Rule]:
        """The most tokens that a rank has, their type, and how they are quantised."""
        return self._engine.max_tokens, self._dtype, self._activations, self._recipe.scheme.rule

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def maybe_make_prepare_finalize(self, routing_tables: Any = None) -> None:
        """Has vLLM 0.26 gather and scatter tokens itself, as later releases do unasked."""

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor | LocalIds,
        shared_experts: Any = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        if not self._gathers:
            return self._run(x, topk_ids, topk_weights)
        group = get_pcp_group()
        gathered = (group.all_gather(part, dim=0) for part in (x, topk_ids, topk_weights))
        own_share: Tensor = group.reduce_scatter(self._run(*gathered), dim=0)
        return own_share

    def _run(self, x: Tensor, ids: Tensor | LocalIds, weights: Tensor) -> Tensor:
        if isinstance(ids, LocalIds):
            assert not self.adapters
            ids = ids.ids
        elif self.adapters and self.adapters.are_in_batch():
            return self.adapters.mix(x, self._experts._held, ids, weights, self.local_ids)
        elif self.local_ids is not None:
            ids = self.local_ids[ids]
        rule = self._recipe.scheme.rule
        return moe(x, self._experts, ids, weights, activations=self._activations, rule=rule)
