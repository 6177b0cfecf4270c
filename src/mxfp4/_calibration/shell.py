"""Runs a model with only one of its blocks on the device at a time.

The shell is a working copy of all that lies outside the blocks, such as the embedding and the head.
In it each block is a stand-in, which can run the block, or record its arguments and skip it. The
caller's model is only ever read.
"""

from __future__ import annotations

import copy
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleDict, ModuleList, Sequential
from torch.utils._pytree import tree_map_only

from mxfp4._calibration import smoothing
from mxfp4._calibration.batches import Batch, Call, first_tensor, with_first_tensor, working
from mxfp4._calibration.layers import working_copy
from mxfp4._calibration.smoothing import Link
from mxfp4._calibration.structure import Stage, trace


class Stop(BaseException):
    """Ends a forward pass that has given what was wanted. A model's own handlers let it by."""


def dotted(*parts: str) -> str:
    return ".".join(filter(None, parts))


@dataclass(eq=False)
class Block:
    """A member of a list of modules, or a layer that lies outside any such list."""

    name: str
    module: Module
    layers: list[str]  # those to quantise, named from the block
    stages: list[Stage] = field(default_factory=list)
    residual_shares: dict[str, float] = field(default_factory=dict)
    links: list[Link] = field(default_factory=list)

    def copy(self, device: torch.device) -> Module:
        return working_copy(self.module, device, self.layers)


def _find_blocks(module: Module, name: str, layers: Sequence[str], listed: bool) -> Iterator[Block]:
    prefix = f"{name}." if name else ""
    inside = [n[len(prefix) :] for n in layers if f"{n}.".startswith(prefix)]
    is_list = isinstance(module, ModuleList | Sequential)
    if name in layers or (listed and not isinstance(module, ModuleList | ModuleDict)):
        yield Block(name, module, inside)
    elif inside:
        for key, child in module.named_children():
            yield from _find_blocks(child, dotted(name, key), layers, is_list)


Behaviour = Callable[[Block, Call], Any]


class Shell:
    def __init__(self, model: Module, layers: Sequence[str], device: torch.device) -> None:
        self.device, self.blocks = device, list(_find_blocks(model, "", layers, False))
        self._behaviour: Behaviour = self._execute
        stand_ins = {block.module: self._stand_in(block) for block in self.blocks}
        self._model = working_copy(model, device, stand_ins=stand_ins)
        uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
        self._shared = {key for key, count in uses.items() if count > 1}
        self._calls: dict[Block, Call] = {}  # on the probe, in the order that they run
        self._outputs: dict[Block, Any] = {}
        self._followers: set[Block] = set()  # those that take the output of the block before

    def close(self) -> None:
        """Breaks the cycle of references, so that the device's memory is freed now."""
        del self._model, self._behaviour

    def _stand_in(self, block: Block) -> Module:
        # Of the same class and with the same attributes, which the model's code may read.
        other = copy.copy(block.module)
        other._forward_hooks, other._forward_pre_hooks = OrderedDict(), OrderedDict()

        def forward(*args: Any, **kwargs: Any) -> Any:
            return self._behaviour(block, Call(args, kwargs))

        other.forward = forward
        return other

    def _working(self, call: Call) -> Call:
        return call.map(lambda tensor: working(tensor, self.device))

    def _execute(self, block: Block, call: Call, module: Module | None = None) -> Any:
        # Unlike `Call.run`, this lets the block write in its arguments, for later blocks to read.
        args, kwargs = call.args, call.kwargs
        if (hidden := working(call.hidden, self.device)) is not call.hidden:
            args, kwargs = with_first_tensor((args, kwargs), hidden)
        return (block.copy(self.device) if module is None else module)(*args, **kwargs)

    def _run(self, batch: Batch, behaviour: Behaviour) -> Any:
        self._behaviour = behaviour
        return batch.run(self._model)

    def study(self, probe: Batch) -> list[list[Block]]:
        """Fills in each block that runs, and returns them in chains.

        In a chain, a block needs nothing from the one before but its output. So all the batches can
        go through one block before any goes through the next.
        """
        latest: Tensor | None = None

        def look(block: Block, call: Call) -> Any:
            nonlocal latest
            if block in self._calls:
                latest = None
                return self._execute(block, call)
            if latest is call.hidden and torch.equal(latest, self._last_output()):
                self._followers.add(block)
            module, kept = block.copy(self.device), self._working(call).map(torch.clone)
            block.stages, block.residual_shares = trace(module, block.layers, kept)
            named = block.module.named_parameters()
            shared = {name.rpartition(".")[0] for name, p in named if id(p) in self._shared}
            block.links = smoothing.find_links(module, block.stages, kept, shared)
            output = self._execute(block, call)  # on a copy that no trial has touched
            self._calls[block] = kept
            self._outputs[block] = tree_map_only(Tensor, torch.clone, output)
            latest = first_tensor(output)
            return output

        self._check_links(probe, self._run(probe, look))
        chains, rest = [], list(self._calls)
        while rest:
            chains.append(self._longest_chain(probe, rest))
            rest = rest[len(chains[-1]) :]
        return chains

    def _last_output(self) -> Any:
        return first_tensor(next(reversed(self._outputs.values())))

    def _check_links(self, probe: Batch, expected: Any) -> None:
        """A link that holds in its block may still break the model, as if values are shared."""

        def smoothed(block: Block, call: Call) -> Any:
            module = block.copy(self.device)
            for link in block.links:
                link.apply(module, link.trial_factors(module))
            return self._execute(block, call, module)

        for keeps_norms in True, False:
            if smoothing.agree(self._run(probe, smoothed), expected):
                return
            for block in self.blocks:
                block.links = [link for link in block.links if link.is_norm and keeps_norms]

    def _longest_chain(self, probe: Batch, blocks: list[Block]) -> list[Block]:
        length = 1
        while length < len(blocks) and blocks[length] in self._followers:
            length += 1
        calls: dict[Block, Call] = {}
        if length > 1:
            with suppress(Exception):  # the model may need what a skipped block does not give
                self._record(probe, blocks[:length], calls)
        for index, block in enumerate(blocks[1:length], 1):
            if block not in calls or not calls[block].matches(self._calls[block]):
                return blocks[:index]
        return blocks[:length]

    def _skipped(self, block: Block, hidden: Tensor) -> Any:
        return with_first_tensor(self._outputs[block], hidden)

    def _record(self, batch: Batch, chain: list[Block], calls: dict[Block, Call]) -> None:
        def record(block: Block, call: Call) -> Any:
            if block not in chain:
                return self._execute(block, call)
            calls.setdefault(block, self._working(call))
            if block is chain[-1]:
                raise Stop
            return self._skipped(block, call.hidden)

        with suppress(Stop):
            self._run(batch, record)

    def arguments(self, batch: Batch, chain: list[Block]) -> list[Call] | None:
        """Each block's, with the first's hidden state. None unless the batch reaches them all."""
        calls: dict[Block, Call] = {}
        self._record(batch, chain, calls)
        return [calls[block] for block in chain] if len(calls) == len(chain) else None

    def finish(self, batch: Batch, chain: list[Block], hidden: Tensor) -> Any:
        """The model's output, if the chain gave this hidden state."""

        def skip(block: Block, call: Call) -> Any:
            if block not in chain:
                return self._execute(block, call)
            return self._skipped(block, hidden if block is chain[-1] else call.hidden)

        return self._run(batch, skip)
