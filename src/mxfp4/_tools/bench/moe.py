"""The `moe` suite's inputs and contestants. Routing is given, so no router is timed."""

import functools
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import mxfp4
from mxfp4._core.accuracy import MOE_TOLERANCES
from mxfp4._core.format import BLOCK, Activations
from mxfp4._tools.bench import contestants, read_floor
from mxfp4._tools.bench.clocks import Product
from mxfp4._tools.bench.contestants import Contestant
from mxfp4._tools.bench.entries import Entry, Setting, copies_for
from mxfp4._tools.bench.suites import MOE_LAYERS, MoeShape
from mxfp4._tools.bench.workload import BaseWorkload, activations_for

_GPT_OSS_GATE = mxfp4.SwiGLU(alpha=1.702, limit=7.0, up_offset=1.0)
_PEER_TOLERANCE = 2e-2  # peers round to bf16 after every step
_CODES_DEVIATION = 2.9  # of uniformly random E2M1 values
_UNIT_SCALE = 127


def _random_weights(count: int, n: int, k: int, generator: torch.Generator) -> mxfp4.MXFP4Tensor:
    """Random bytes, which are far quicker to make than to quantise. Products keep their size."""
    draw = partial(torch.randint, generator=generator, device=generator.device, dtype=torch.uint8)
    scale = _UNIT_SCALE - round(torch.tensor(_CODES_DEVIATION * k**0.5).log2().item())
    scales = draw(scale - 1, scale + 2, (count, n, k // BLOCK))
    return mxfp4.MXFP4Tensor(draw(0, 256, (count, n, k // 2)), scales)


class MoeWorkload(BaseWorkload):
    """One layer and its routing. A batch is their first tokens."""

    def __init__(self, shapes: list[MoeShape], device: torch.device, setting: Setting) -> None:
        tokens, name, routing = max(shapes)
        count, top_k, hidden, intermediate, is_gpt_oss = MOE_LAYERS[name]
        generator = torch.Generator(device).manual_seed(0)
        super().__init__(activations_for(tokens, hidden, generator, setting), setting)
        self.inputs = self
        sizes = (2 * intermediate, hidden), (hidden, intermediate)
        self.gate_up, self.down = (_random_weights(count, n, k, generator) for n, k in sizes)
        self.biases = [
            torch.randn(count, n, generator=generator, device=device).bfloat16()
            if is_gpt_oss
            else None
            for n, _ in sizes
        ]
        self.glu = _GPT_OSS_GATE if is_gpt_oss else mxfp4.SwiGLU()
        # Zipf's law: the expert of rank r is picked in proportion to 1 / r.
        odds = torch.arange(1, count + 1, device=device) ** (-1.0 if routing == "skewed" else 0.0)
        self.ids = torch.multinomial(odds.expand(tokens, -1), top_k, generator=generator)
        logits = torch.randn(tokens, top_k, generator=generator, device=device)
        self.weights = logits.softmax(-1)
        self.expert_bytes = (self.gate_up.nbytes + self.down.nbytes) // count
        self.packed = [self._pack() for _ in self.copies(self.expert_bytes)]

    def _pack(self) -> mxfp4.PackedExperts:
        first, second = self.biases
        return mxfp4.pack_experts(self.gate_up, self.down, first, second, glu=self.glu)

    def copies(self, expert_bytes: int) -> range:
        """Enough to keep even one token's experts out of the caches."""
        return copies_for(self.ids.shape[1] * expert_bytes, self.x.device, self.setting)

    def mix(
        self, experts: mxfp4.PackedExperts, mode: Activations, backend: str | None, x: Tensor
    ) -> Tensor:
        ids, weights = self.ids[: len(x)], self.weights[: len(x)]
        return mxfp4.moe(x, experts, ids, weights, activations=mode, backend=backend)

    def _reference(self, mode: Activations) -> Tensor:
        return self.mix(self.packed[0], mode, "reference", self.x).float()

    def _is_right(self, contestant: Contestant, result: Tensor, expected: Tensor) -> bool:
        assert contestant.activations
        most = MOE_TOLERANCES[contestant.activations] if contestant.is_ours else _PEER_TOLERANCE
        return bool((result - expected).norm() <= most * expected.norm())


def _ours(mode: Activations, layer: MoeWorkload) -> Entry:
    return Entry([partial(layer.mix, copy, mode, layer.setting.backend) for copy in layer.packed])


def _floats(weights: mxfp4.MXFP4Tensor) -> Tensor:
    """[E, K, N], an expert at a time to bound the temporaries."""
    floats = weights.codes.new_empty(weights.shape, dtype=torch.bfloat16)
    for expert, parts in enumerate(zip(weights.codes, weights.scales, strict=True)):
        floats[expert] = mxfp4.MXFP4Tensor(*parts).dequantize()
    return floats.mT


def _torch_grouped(layer: MoeWorkload) -> Entry:
    count, top_k = layer.down.shape[0], layer.ids.shape[1]
    numbers = torch.arange(count, device=layer.x.device)

    def mix(gate_up: Tensor, down: Tensor, x: Tensor) -> Tensor:
        experts, order = layer.ids[: len(x)].flatten().sort()
        ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)

        def product(rows: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
            sums = torch._grouped_mm(rows, weights, ends)
            return sums if bias is None else sums + bias[experts]

        gated = layer.glu(*product(x[order // top_k], gate_up, layer.biases[0]).chunk(2, -1))
        outputs = product(gated, down, layer.biases[1])
        picks = torch.empty_like(outputs).index_copy_(0, order, outputs).view(len(x), top_k, -1)
        return torch.bmm(layer.weights[: len(x), None].to(x.dtype), picks).squeeze(1)

    floats = _floats(layer.gate_up), _floats(layer.down)
    others = layer.copies(sum(weights[0].nbytes for weights in floats))[1:]
    copies = [floats, *(tuple(weights.clone() for weights in floats) for _ in others)]
    return Entry([partial(mix, *copy) for copy in copies])


def _by_tokens(prepare: Callable[[int], Callable[[], object]]) -> Product:
    """For work that needs the routing on the host. Every clock makes one untimed call first."""
    prepared = functools.cache(prepare)
    return lambda x: prepared(len(x))()


def _dense_calls(mode: Activations, layer: MoeWorkload) -> Entry:
    def prepare(experts: mxfp4.PackedExperts, tokens: int) -> Callable[[], object]:
        linear = partial(mxfp4.linear, activations=mode, backend=layer.setting.backend)
        calls = [
            partial(linear, layer.x.new_ones(rows, k), stack.packed()._rows(expert * n, n))
            for expert, rows in enumerate(layer.ids[:tokens].flatten().bincount().tolist())
            for stack in (experts._gate_up, experts._down)
            for _, n, k in [stack.shape]
            if rows
        ]
        return lambda: [call() for call in calls]

    return Entry([_by_tokens(partial(prepare, copy)) for copy in layer.packed])


def _read_floor(layer: MoeWorkload) -> Entry:
    def prepare(buffer: Tensor, tokens: int) -> Callable[[], object]:
        touched = len(set(layer.ids[:tokens].flatten().tolist()))
        words = touched * layer.expert_bytes // read_floor.WORD_BYTES
        read = read_floor.reader(words, buffer.device)
        return partial(read, buffer[: words * read_floor.WORD_BYTES])

    size = layer.gate_up.nbytes + layer.down.nbytes
    buffers = (layer.down.codes.new_ones(size) for _ in layer.packed)
    return Entry([_by_tokens(partial(prepare, buffer)) for buffer in buffers])


def ours(mode: Activations) -> Contestant:
    dense = contestants.ours(mode)
    return Contestant(dense.name, partial(_ours, mode), mode, dense.meaning)


def peers(device: torch.device, first_mode: Activations) -> list[Contestant]:
    meaning = "torch's grouped product on the weights expanded to bf16, with torch's sort and gate"
    found = [Contestant(contestants.BASELINE, _torch_grouped, "unquantized", meaning)]
    if device.type == "cpu":
        meaning = "only the picked experts' `linear` calls in our first mode, with nothing between"
        found.append(Contestant("linear calls", partial(_dense_calls, first_mode), None, meaning))
    meaning = "no product: only reading as many bytes as the picked experts have"
    return [*found, Contestant(contestants.FLOOR, _read_floor, None, meaning)]
