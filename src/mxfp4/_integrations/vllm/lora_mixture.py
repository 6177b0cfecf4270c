"""Experts with LoRA. vLLM holds the adapters, and knows each token's.

    x -> our gate_up -> gate -> our down -> weighted sum
                         ^                       ^
                       terms                   terms

For few picks, lora_steps.py makes the terms on its way. For many, vLLM's kernels do, which sort the
picks and so read each factor once. They write only the adapters' type, and our sums are float32, so
those terms have buffers of their own. They run beside our products if vLLM gives LoRA a stream.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.utils.multi_stream_utils import maybe_execute_in_parallel

from mxfp4._core.experts import ExpertWeights, Stack
from mxfp4._core.format import Activations, Rule
from mxfp4._integrations.vllm import lora_steps
from mxfp4._integrations.vllm.lora_steps import Factors, Picks, gates_and_ups
from mxfp4._ops import planning
from mxfp4._ops.grouped import grouped_linear

# Up to so many picks times the rank, reading the factors for each pick costs less than sorting.
_MOST_UNSORTED_RANKS = 4096


class Adapters(LoRAExpertsMixin):
    """Those of one layer of experts. vLLM sets `_lora_context`, which holds them."""

    # Told of gpt-oss's gate, vLLM would spend two launches on alternating the terms.
    moe_config = SimpleNamespace(activation=None)

    def __init__(self, activations: Activations, rule: Rule) -> None:
        self._options = activations, rule, None

    @property
    def _batch(self) -> Any:
        return self._lora_context.punica_wrapper.token_mapping_meta

    def are_in_batch(self) -> bool:
        """vLLM's kernels go by this flag too. It is on the host, and each value has its graphs."""
        return not self._batch.no_lora_flag_cpu.item()

    def mix(
        self, x: Tensor, experts: ExpertWeights, ids: Tensor, weights: Tensor, id_map: Tensor | None
    ) -> Tensor:
        """`moe` with each token's adapter. Any `id_map` gives this rank's ids, and ends with -1."""
        rows = x, ids, weights, self._batch.token_lora_mapping[: len(x)]
        step = planning.unfused_piece_tokens(experts, ids.shape[1])
        pieces = zip(*(each.split(step) for each in rows), strict=True)
        results = [self._mix_piece(experts, id_map, *piece) for piece in pieces]
        return results[0] if len(results) == 1 else torch.cat(results)

    def _product(self, x: Tensor, stack: Stack, ids: Tensor) -> Tensor:
        out = x.new_empty((ids.numel(), stack.shape[1]), dtype=torch.float32)
        return grouped_linear(x, stack._replace(bias=None), ids, *self._options, out)

    def _mix_piece(
        self,
        experts: ExpertWeights,
        id_map: Tensor | None,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        slots: Tensor,
    ) -> Tensor:
        context = self._lora_context
        picks = Picks(ids if id_map is None else id_map[ids], experts.down.shape[0], slots)
        rank = context.w2_lora_a_stacked[0].shape[2]
        # A fully sharded adapter's terms need vLLM's exchanges between the ranks.
        if context.fully_sharded or ids.numel() * rank > _MOST_UNSORTED_RANKS:
            routing = {"topk_ids": ids, "expert_map": None if id_map is None else id_map[:-1]}
            return self._mix_sorted(experts, x, picks, weights, routing)

        gate_up, down, interleaved, glu, _ = experts
        all_a, all_b = context.w13_lora_a_stacked, context.w13_lora_b_stacked
        if context.w13_num_slices == 1:
            all_a, all_b = 2 * all_a, gates_and_ups(all_b[0], interleaved, 2)
        factors = tuple(map(Factors, all_a, all_b))
        pairs = self._product(x, gate_up, picks.ids)
        gated = lora_steps.gate(pairs, factors, x, picks, gate_up.bias, interleaved, glu)
        outputs = self._product(gated, down, picks.ids.reshape(-1, 1))
        for_down = Factors(context.w2_lora_a_stacked[0], context.w2_lora_b_stacked[0])
        return lora_steps.total(outputs, for_down, gated, picks, weights, down.bias)

    def _mix_sorted(
        self,
        experts: ExpertWeights,
        x: Tensor,
        picks: Picks,
        weights: Tensor,
        routing: dict[str, Tensor | None],
    ) -> Tensor:
        context = replace(self._lora_context, local_token_lora_mapping=picks.slots)
        gate_up, down, interleaved, glu, _ = experts
        tokens, top_k = picks.ids.shape
        dtype, events = context.w2_lora_a_stacked[0].dtype, context.events or [None] * 4
        # Of the weights, vLLM reads only the shapes.
        w1, w2 = (torch.empty(stack.shape, device="meta") for stack in (gate_up, down))
        shared = {"topk_weights": weights, "num_tokens": tokens, "top_k_num": top_k}

        def multiply(index: int, rows: Tensor, ids: Tensor, add: Callable[..., Any]) -> Any:
            """Returns the sums, and what vLLM's `add` does."""
            product = partial(self._product, rows, (gate_up, down)[index], ids)
            terms = partial(add, context, x=rows.to(dtype), w1=w1, w2=w2, **shared)
            fork, join = events[2 * index : 2 * index + 2]
            return maybe_execute_in_parallel(product, terms, fork, join, context.aux_stream)

        terms = x.new_zeros((tokens * top_k, gate_up.shape[1]), dtype=dtype)
        add = partial(self.apply_w13_lora, y=terms, **routing)
        pairs, (sorted_picks, block_experts, lengths, _) = multiply(0, x, picks.ids, add)
        halves = gates_and_ups(terms, interleaved and context.w13_num_slices == 1, 1)
        gated = lora_steps.gate(pairs, halves, x, picks, gate_up.bias, interleaved, glu)
        terms = x.new_zeros((tokens, top_k, down.shape[1]), dtype=dtype)
        add = partial(
            self.apply_w2_lora,
            y=terms,
            sorted_token_ids_lora=sorted_picks,
            expert_ids_lora=block_experts,
            num_tokens_post_padded_lora=lengths,
            token_lora_mapping=picks.slots,
        )
        outputs, _ = multiply(1, gated, picks.ids.reshape(-1, 1), add)
        return lora_steps.total(outputs, terms, gated, picks, weights, down.bias)
