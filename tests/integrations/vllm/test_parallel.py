"""Ranks that each have tokens of their own, which must all reach every rank's experts."""

from collections import defaultdict
from unittest import mock

import pytest
import torch
import vllm
from vllm import distributed
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import MoERunner

from tests.integrations.vllm.compare import inputs
from tests.integrations.vllm.ranks import as_rank, configs_and_models


class Collectives:
    """Gives a rank what its peers last sent, so running all ranks again and again settles."""

    def __init__(self, tp, pcp, dp):
        self._ranks, self._sent = torch.arange(dp * pcp * tp).view(dp, pcp, tp), defaultdict(dict)

    def patches(self, rank):
        d, p, t = (self._ranks == rank).nonzero()[0]
        calls = iter(range(100))

        def exchange(peers, tensor):
            sent = self._sent[next(calls)]
            sent[rank] = tensor
            return [sent.get(peer, tensor) for peer in peers.flatten().tolist()]

        def reduce_scatter(peers, tensor):
            return sum(exchange(peers, tensor)).chunk(peers.numel())[
                peers.flatten().tolist().index(rank)
            ]

        tp, pcp, dp = self._ranks[d, p], self._ranks[d, :, t], self._ranks[:, :, t]
        return (
            mock.patch.multiple(
                distributed.get_tp_group(), all_reduce=lambda y: sum(exchange(tp, y))
            ),
            mock.patch.multiple(
                distributed.get_pcp_group(),
                all_gather=lambda x, dim: torch.cat(exchange(pcp, x)),
                reduce_scatter=lambda y, dim: reduce_scatter(pcp, y),
            ),
            mock.patch.multiple(
                distributed.get_ep_group(),
                dispatch_router_logits=lambda *given: [
                    torch.cat(exchange(dp, x)) for x in given[:2]
                ],
                combine=lambda y, _: reduce_scatter(dp, y),
            ),
        )


def run_experts(config, model, x, logits):
    (runner,) = (each for each in model.modules() if isinstance(each, MoERunner))
    with set_forward_context(None, config), mock.patch.object(runner, "gate", None):
        return runner(x, logits).float()


@pytest.mark.parametrize("kind", ["qwen", "gpt-oss"])
@pytest.mark.parametrize(
    ("tp", "pcp", "dp", "is_expert_parallel"),
    [
        (1, 2, 1, True),
        (2, 2, 1, True),
        (1, 2, 1, False),
        (1, 1, 2, True),
        (1, 1, 2, False),
        (1, 2, 2, True),
    ],
)
@torch.inference_mode()
def test_each_rank_gets_the_whole_sum_for_its_tokens(
    checkpoint, kind, tp, pcp, dp, is_expert_parallel
):
    if pcp > 1 and dp > 1 and vllm.__version__.startswith("0.26."):
        pytest.skip("this vLLM refuses the two together")
    folder, sizes = checkpoint(kind), {"tp": tp, "pcp": pcp, "dp": dp}
    (whole,) = configs_and_models(folder)
    ranks = list(configs_and_models(folder, **sizes, enable_expert_parallel=is_expert_parallel))
    torch.manual_seed(0)
    batches = [(inputs(128), inputs(4)) for _ in range(pcp * dp)]
    collectives, results = Collectives(**sizes), {}
    for _ in range(4):  # one round for each of gathering, scattering and adding up, and the last
        for rank, (config, model) in enumerate(ranks):
            first, second, third = collectives.patches(rank)
            with as_rank(rank, **sizes), first, second, third:
                results[rank] = run_experts(config, model, *batches[rank // tp])
    for rank, actual in results.items():
        expected = run_experts(*whole, *batches[rank // tp])
        assert (actual - expected).norm() < 2**-7 * expected.norm()
