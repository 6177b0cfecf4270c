"""The `moe` suite's inputs. Routing is given, so no router is timed."""

from functools import partial

import torch
from torch import Tensor

import mxfp4
from mxfp4._backends.trials import random_weight
from mxfp4._core.accuracy import MOE_TOLERANCES
from mxfp4._core.format import Activations, Rule
from mxfp4._core.layouts import PLAIN
from mxfp4._tools.bench.entries import Contestant, Setting
from mxfp4._tools.bench.suites import MoeShape, moe_share
from mxfp4._tools.bench.workload import ProductWorkload, activations_for

_PEER_TOLERANCE = 2e-2  # peers round to bf16 after every step
_FP8_PEER_TOLERANCE = 8e-2  # against W4A16, after two roundings to E4M3


def _random_weights(count: int, n: int, k: int, generator: torch.Generator) -> mxfp4.MXFP4Tensor:
    flat = random_weight(count * n, k, PLAIN, generator)
    return mxfp4.MXFP4Tensor(*(tensor.view(count, n, -1) for tensor in flat))


class MoeWorkload(ProductWorkload):
    """One layer and its routing. A batch is their first tokens.

    With several `ranks`, ids from the number of experts upwards are those of the other ranks.
    """

    def __init__(self, shapes: list[MoeShape], device: torch.device, setting: Setting) -> None:
        tokens, name, routing = max(shapes)
        (count, top_k, hidden, intermediate, is_gpt_oss), self.ranks, self.glu = moe_share(name)
        generator = torch.Generator(device).manual_seed(0)
        super().__init__(activations_for(tokens, hidden, generator, setting), setting)
        self.batches = [shape.tokens for shape in shapes]
        sizes = (2 * intermediate, hidden), (hidden, intermediate)
        self.gate_up, self.down = (_random_weights(count, n, k, generator) for n, k in sizes)
        self.biases = [
            torch.randn(count, n, generator=generator, device=device).bfloat16()
            if is_gpt_oss
            else None
            for n, _ in sizes
        ]
        total = count * self.ranks
        # Zipf's law: the expert of rank r is picked in proportion to 1 / r.
        odds = torch.arange(1, total + 1, device=device) ** (-1.0 if routing == "skewed" else 0.0)
        self.ids = torch.multinomial(odds.expand(tokens, -1), top_k, generator=generator)
        if self.ranks > 1:  # ours is the first pick's rank, lest a small batch leave it idle
            self.ids = (self.ids - self.ids[0, 0]) % total
        logits = torch.randn(tokens, top_k, generator=generator, device=device)
        self.weights = logits.softmax(-1)
        self.expert_bytes = (self.gate_up.nbytes + self.down.nbytes) // count
        pack = partial(mxfp4.pack_experts, self.gate_up, self.down, self.biases[0], self.biases[1])
        self.packed = [pack(glu=self.glu, ranks=self.ranks) for _ in self.copies(self.expert_bytes)]

    def copies(self, expert_bytes: int) -> range:
        """Enough to keep even one token's experts out of the caches."""
        return super().copies(max(1, self.ids.shape[1] // self.ranks) * expert_bytes)

    def is_own(self, tokens: int) -> Tensor:
        """For each pick of a batch, whether its expert is here."""
        return self.ids[:tokens] < self.down.shape[0]

    def own_ids(self, tokens: int) -> Tensor:
        return self.ids[:tokens][self.is_own(tokens)]

    def mix(
        self,
        experts: mxfp4.PackedExperts,
        mode: Activations,
        backend: str | None,
        x: Tensor,
        rule: Rule = "even",
    ) -> Tensor:
        ids, weights = self.ids[: len(x)], self.weights[: len(x)]
        return mxfp4.moe(x, experts, ids, weights, activations=mode, rule=rule, backend=backend)

    def _reference(self, mode: Activations, rule: Rule) -> Tensor:
        return self.mix(self.packed[0], mode, "reference", self.x, rule).float()

    def _is_right(self, contestant: Contestant, result: Tensor, expected: Tensor) -> bool:
        assert contestant.activations
        most = MOE_TOLERANCES[contestant.activations]
        if not contestant.is_ours:
            most = max(most, _FP8_PEER_TOLERANCE if contestant.rounds_to_fp8 else _PEER_TOLERANCE)
        return bool((result - expected).norm() <= most * expected.norm())
