"""The `moe` suite's contestants."""

import functools
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import mxfp4
from mxfp4._core.format import Activations
from mxfp4._tools.bench import contestants, read_floor
from mxfp4._tools.bench.clocks import Product
from mxfp4._tools.bench.entries import BASELINE, FLOOR, Contestant, Entry
from mxfp4._tools.bench.moe_workload import MoeWorkload
from mxfp4._tools.bench.peers import other_libraries


def _ours(mode: Activations, layer: MoeWorkload) -> Entry:
    return Entry([partial(layer.mix, copy, mode, layer.setting.backend) for copy in layer.packed])


def floats_of(weights: mxfp4.MXFP4Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """[E, K, N], an expert at a time to bound the temporaries."""
    floats = weights.codes.new_empty(weights.shape, dtype=dtype)
    for expert, parts in enumerate(zip(weights.codes, weights.scales, strict=True)):
        floats[expert] = mxfp4.MXFP4Tensor(*parts).dequantize(dtype)
    return floats.mT


def sorted_mix(
    layer: MoeWorkload, grouped_mm: Callable[..., Tensor], gate_up: object, down: object
) -> Callable[[Tensor], Tensor]:
    """The layer in torch's operators, around a product that is called as `torch._grouped_mm` is."""
    count, top_k = layer.down.shape[0], layer.ids.shape[1]
    numbers = torch.arange(count, device=layer.x.device)

    def mix(x: Tensor) -> Tensor:
        experts, order = layer.ids[: len(x)].flatten().sort()
        ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)

        def product(rows: Tensor, weights: object, bias: Tensor | None) -> Tensor:
            sums = grouped_mm(rows, weights, ends)
            return sums if bias is None else sums + bias[experts]

        rows = x.index_select(0, order // top_k)  # whose gradient, unlike indexing's, needs no sort
        gated = layer.glu(*product(rows, gate_up, layer.biases[0]).chunk(2, -1))
        outputs = product(gated, down, layer.biases[1])
        picks = torch.empty_like(outputs).index_copy_(0, order, outputs).view(len(x), top_k, -1)
        if layer.ranks > 1:  # nothing has written the rows of other ranks' picks
            picks = picks.where(layer.is_own(len(x))[..., None], 0)
        return torch.bmm(layer.weights[: len(x), None].to(x.dtype), picks).squeeze(1)

    return mix


def _torch_grouped(layer: MoeWorkload) -> Entry:
    floats = floats_of(layer.gate_up), floats_of(layer.down)
    others = layer.copies(sum(weights[0].nbytes for weights in floats))[1:]
    copies = [floats, *(tuple(weights.clone() for weights in floats) for _ in others)]
    return Entry([sorted_mix(layer, torch._grouped_mm, *copy) for copy in copies])


def _by_tokens(prepare: Callable[[int], Callable[[], object]]) -> Product:
    """For work that needs the routing on the host. Every clock makes one untimed call first."""
    prepared = functools.cache(prepare)
    return lambda x: prepared(len(x))()


def _dense_calls(mode: Activations, layer: MoeWorkload) -> Entry:
    def prepare(experts: mxfp4.PackedExperts, tokens: int) -> Callable[[], object]:
        linear = partial(mxfp4.linear, activations=mode, backend=layer.setting.backend)
        calls = [
            partial(linear, layer.x.new_ones(rows, k), stack.packed()._rows(expert * n, n))
            for expert, rows in enumerate(layer.own_ids(tokens).bincount().tolist())
            for stack in (experts._held.gate_up, experts._held.down)
            for _, n, k in [stack.shape]
            if rows
        ]
        return lambda: [call() for call in calls]

    return Entry([_by_tokens(partial(prepare, copy)) for copy in layer.packed])


def _own_picks(mode: Activations, layer: MoeWorkload) -> Entry:
    def prepare(experts: mxfp4.PackedExperts, tokens: int) -> Callable[[], object]:
        rows, places = layer.is_own(tokens).nonzero().unbind(1)
        ids, weights = (each[rows, places, None] for each in (layer.ids, layer.weights))
        whole = mxfp4.PackedExperts.__new__(mxfp4.PackedExperts)
        whole._hold(experts._held._replace(ranks=1))  # the same memory, planned for these picks
        moe = partial(mxfp4.moe, activations=mode, backend=layer.setting.backend)
        return partial(moe, layer.x[rows], whole, ids, weights)

    copies = layer.packed if layer.ranks > 1 else []
    return Entry([_by_tokens(partial(prepare, copy)) for copy in copies])


def _read_floor(layer: MoeWorkload) -> Entry:
    def prepare(buffer: Tensor, tokens: int) -> Callable[[], object]:
        touched = len(set(layer.own_ids(tokens).tolist()))
        words = touched * layer.expert_bytes // read_floor.WORD_BYTES
        read = read_floor.reader(words, buffer.device)
        return partial(read, buffer[: words * read_floor.WORD_BYTES])

    size = layer.gate_up.nbytes + layer.down.nbytes
    buffers = (layer.down.codes.new_ones(size) for _ in layer.packed)
    return Entry([_by_tokens(partial(prepare, buffer)) for buffer in buffers])


def ours(mode: Activations) -> Contestant:
    return replace(contestants.ours(mode), prepare=partial(_ours, mode), build=None)


def peers(device: torch.device, first_mode: Activations) -> list[Contestant]:
    meaning = "torch's grouped product on the weights expanded to bf16, with torch's sort and gate"
    found = [Contestant(BASELINE, _torch_grouped, "unquantized", meaning)]
    if device.type == "cpu":
        meaning = "only the picked experts' `linear` calls in our first mode, with nothing between"
        found.append(Contestant("linear calls", partial(_dense_calls, first_mode), None, meaning))
    found += other_libraries("experts", device)
    meaning = "our first mode on only a rank's own picks, each as a token with one expert"
    found.append(Contestant("own picks", partial(_own_picks, first_mode), None, meaning))
    meaning = "no product: only reading as many bytes as the picked experts have"
    return [*found, Contestant(FLOOR, _read_floor, None, meaning)]
