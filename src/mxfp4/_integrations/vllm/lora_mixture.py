"""Experts with LoRA. vLLM holds the adapters, knows each token's, and has the kernels for them.

            +-> our gate_up --+           +-> our down -----+
    zeros --+                 +--> gate --+                 +--> weighted sum
            +-> vLLM's terms -+           +-> vLLM's terms -+

vLLM's kernels write only the adapters' type, and our sums are float32, so the terms have buffers of
their own. That also lets them run beside our products, where vLLM gives LoRA a stream.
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

from mxfp4._core.experts import ExpertWeights, alternate
from mxfp4._core.format import Activations, Rule
from mxfp4._core.gates import Glu
from mxfp4._ops import composition, planning
from mxfp4._ops.grouped import grouped_linear


# Each is then one launch. Step by step they would take dozens.
@torch.compile
def _gate(
    sums: Tensor,
    terms: Tensor,
    terms_alternate: bool,
    ids: Tensor,
    count: int,
    bias: Tensor | None,
    interleaved: bool,
    glu: Glu,
    dtype: torch.dtype,
) -> Tensor:
    sums = sums + (terms if terms_alternate else alternate(terms))
    return composition.gate_picks(sums, ids, count, bias, interleaved, glu).to(dtype)


@torch.compile
def _sum(
    sums: Tensor,
    weighted_terms: Tensor,
    ids: Tensor,
    weights: Tensor,
    count: int,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    total = composition.sum_picks(sums, ids, weights, count, bias)
    return (total + weighted_terms.sum(1, dtype=torch.float32)).to(dtype)


def _zeros(like: Tensor, rows: int, kinds: list[tuple[int, torch.dtype]]) -> list[Tensor]:
    """A matrix of each width and type, in one launch."""
    sizes = [rows * width * dtype.itemsize for width, dtype in kinds]
    parts = torch.split(like.new_zeros(sum(sizes), dtype=torch.uint8), sizes)
    return [part.view(kind).view(rows, n) for part, (n, kind) in zip(parts, kinds, strict=True)]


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

    def _mix_piece(
        self,
        experts: ExpertWeights,
        id_map: Tensor | None,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        slots: Tensor,
    ) -> Tensor:
        context = replace(self._lora_context, local_token_lora_mapping=slots)
        local_ids, expert_map = (ids, None) if id_map is None else (id_map[ids], id_map[:-1])
        gate_up, down, interleaved, glu, _ = experts
        (tokens, top_k), (count, hidden, inner) = ids.shape, down.shape
        dtype, events = context.w2_lora_a_stacked[0].dtype, context.events or [None] * 4
        kinds = [(n, kind) for n in (2 * inner, hidden) for kind in (torch.float32, dtype)]
        pairs, pair_terms, outputs, output_terms = _zeros(x, tokens * top_k, kinds)
        output_terms = output_terms.view(tokens, top_k, hidden)
        # Of the weights, vLLM reads only the shapes.
        w1, w2 = (torch.empty(stack.shape, device="meta") for stack in (gate_up, down))
        shared = {"topk_weights": weights, "num_tokens": tokens, "top_k_num": top_k}

        def multiply(
            index: int, rows: Tensor, picks: Tensor, out: Tensor, add: Callable[..., Any]
        ) -> Any:
            """Returns what vLLM's `add` does."""
            stack = (gate_up, down)[index]._replace(bias=None)
            product = partial(grouped_linear, rows, stack, picks, *self._options, out)
            terms = partial(add, context, x=rows.to(dtype), w1=w1, w2=w2, **shared)
            fork, join = events[2 * index : 2 * index + 2]
            return maybe_execute_in_parallel(product, terms, fork, join, context.aux_stream)[1]

        add = partial(self.apply_w13_lora, y=pair_terms, topk_ids=ids, expert_map=expert_map)
        sorted_picks, block_experts, lengths, _ = multiply(0, x, local_ids, pairs, add)
        terms_alternate = interleaved and context.w13_num_slices == 1
        layer = count, gate_up.bias, interleaved, glu
        gated = _gate(pairs, pair_terms, terms_alternate, local_ids, *layer, x.dtype)
        add = partial(
            self.apply_w2_lora,
            y=output_terms,
            sorted_token_ids_lora=sorted_picks,
            expert_ids_lora=block_experts,
            num_tokens_post_padded_lora=lengths,
            token_lora_mapping=slots,
        )
        multiply(1, gated, local_ids.reshape(-1, 1), outputs, add)
        result: Tensor = _sum(outputs, output_terms, local_ids, weights, count, down.bias, x.dtype)
        return result
