"""Takes many batches through a model together, with one block on the device at a time.

Each batch runs the model's own `forward` as a coroutine, on a working copy in which every block is
a proxy. A proxy pauses the pass and hands its arguments over, and the pass resumes with the real
block's result. So whatever blocks share or pass on reaches them as it does in use, for each batch,
and no structure is assumed. The caller's model is only ever read.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

# Threads would do, but each would take a cuBLAS workspace and a team of OpenMP threads.
from greenlet import getcurrent, greenlet
from torch.nn import Module, ModuleDict, ModuleList, Sequential

from mxfp4._calibration.batches import Batch, Call
from mxfp4._calibration.layers import working_copy


def dotted(*parts: str) -> str:
    return ".".join(filter(None, parts))


@dataclass(frozen=True, eq=False)
class Block:
    """A member of a list of modules, or a layer that lies outside any such list."""

    name: str
    module: Module
    layers: list[str]  # those to quantise, named from the block

    def copy(self, device: torch.device) -> Module:
        return working_copy(self.module, device, self.layers)


def _inside(layers: Sequence[str], child: str) -> list[str]:
    """The layers that are in a child module, named from it."""
    return [name[len(child) + 1 :] for name in layers if f"{name}.".startswith(f"{child}.")]


def _find_blocks(parent: Block) -> Iterator[Block]:
    is_list = isinstance(parent.module, ModuleList | Sequential)
    for key, module in parent.module.named_children():
        child = Block(dotted(parent.name, key), module, _inside(parent.layers, key))
        if "" in child.layers or (is_list and not isinstance(module, ModuleList | ModuleDict)):
            yield child
        elif child.layers:
            yield from _find_blocks(child)


def _shallow_copy(module: Module, copy_child: Callable[[str, Module], Module]) -> Module:
    """Of the same class and with the same attributes, which the model's code may read."""
    other = object.__new__(type(module))
    children = {k: None if m is None else copy_child(k, m) for k, m in module._modules.items()}
    vars(other).update(vars(module), _modules=children, _compiled_call_impl=None)
    return other


def _proxy(block: Block) -> Module:
    """Its children are proxies too, since a model may call them from outside the block."""

    def child(key: str, module: Module) -> Module:
        return _proxy(Block(dotted(block.name, key), module, _inside(block.layers, key)))

    def forward(*args: Any, **kwargs: Any) -> Any:
        scheduler: Any = getcurrent().parent
        return scheduler.switch((block, Call(args, kwargs)))

    proxy = _shallow_copy(block.module, child)
    hooks: dict[str, Any] = {"_forward_hooks": OrderedDict(), "_forward_pre_hooks": OrderedDict()}
    vars(proxy).update(hooks, forward=forward, training=False)
    return proxy


class ForwardPass:
    """One batch on its way through the model."""

    block: Block | None  # where it is paused, or None once it has ended
    call: Call  # of that block

    def __init__(self, model: Module, batch: Batch, device: torch.device, has_grad: bool) -> None:
        self.batch, self._device, self._has_grad = batch, device, has_grad
        self._coroutine = greenlet(lambda _: batch.call.copy().run(model))

    @contextmanager
    def _own_modes(self) -> Iterator[None]:
        """torch's modes belong to the thread, and a pass may pause inside one of its own."""
        autocast = torch.autocast(self._device.type, enabled=False)
        with torch.inference_mode(False), torch.set_grad_enabled(self._has_grad), autocast:
            yield

    def resume(self, result: Any) -> Any:
        """Goes on, given what the present block returns. At the end, returns the model's output."""
        with self._own_modes(), self.batch.named_in_errors():
            state = self._coroutine.switch(result)
        if self._coroutine.dead:
            self.block, self.call = None, Call((), {})
            return state
        self.block, self.call = state
        return None

    def result_of(self, module: Module) -> Any:
        """Runs a copy of the block on the pass's own arguments, in which it may leave things."""
        with self.batch.named_in_errors():
            return self.call.run(module)

    def close(self) -> None:
        with self._own_modes():
            self._coroutine.throw()
        self.block, self.call = None, Call((), {})


class Pipeline:
    def __init__(self, model: Module, layers: Sequence[str], device: torch.device) -> None:
        self.device = device
        proxies = {b.module: _proxy(b) for b in _find_blocks(Block("", model, list(layers)))}
        self._model = working_copy(model, device, stand_ins=proxies)
        self._proxies = set(proxies.values())
        self._paths: dict[Batch, list[Block]] = {}

    def _own_copy(self, module: Module) -> Module:
        """Shares the tensors, but not what a `forward` keeps in attributes between blocks."""
        if module in self._proxies or self._proxies.isdisjoint(module.modules()):
            return module
        return _shallow_copy(module, lambda _, child: self._own_copy(child))

    @contextmanager
    def passes(
        self, batches: Sequence[Batch], has_grad: bool = False
    ) -> Iterator[list[ForwardPass]]:
        """Each paused at its first block."""
        passes = [
            ForwardPass(self._own_copy(self._model), batch, self.device, has_grad)
            for batch in batches
        ]
        try:
            for each in passes:
                each.resume(None)
            yield passes
        finally:
            for each in passes:
                each.close()

    def _blocks_after(self, block: Block, batch: Batch) -> list[Block]:
        if batch not in self._paths:
            self._paths[batch] = []
            with self.passes([batch]) as (scout,):
                while scout.block is not None:
                    self._paths[batch].append(scout.block)
                    scout.resume(scout.result_of(scout.block.copy(self.device)))
        path = self._paths[batch]
        return path[path.index(block) + 1 :] if block in path else []

    def steps(self, passes: list[ForwardPass]) -> Iterator[tuple[Block, list[ForwardPass]]]:
        """Each block in turn, with the passes that are paused at it. The caller resumes them.

        Where passes part, as texts do from pictures, a block waits for those still to come to it.
        """
        while True:
            waiting: dict[Block, list[ForwardPass]] = {}
            for each in passes:
                if each.block is not None:
                    waiting.setdefault(each.block, []).append(each)
            if not waiting:
                return
            later = {
                block
                for start, group in waiting.items()
                if len(waiting) > 1
                for block in self._blocks_after(start, group[0].batch)
                if block is not start
            }
            block = min(waiting, key=later.__contains__)
            yield block, waiting[block]

    def outputs(self, batches: list[Batch], copy_block: Callable[[Block], Module]) -> list[Any]:
        """The model's, with these versions of its blocks."""
        outputs: dict[Batch, Any] = dict.fromkeys(batches)
        with self.passes(batches) as passes:
            for block, waiting in self.steps(passes):
                module = copy_block(block)
                for each in waiting:
                    outputs[each.batch] = each.resume(each.result_of(module))
        return list(outputs.values())
