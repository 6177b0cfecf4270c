"""Runs a block as far as one of its layers, and records what its layers take and give."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from mxfp4._calibration.batches import Call

LayerCall = tuple[str, int]  # a layer's name, and how many times the block had called it before


class _Stop(BaseException):
    """Ends a run that has given what was wanted. A model's own handlers let it by."""


@dataclass
class Recording:
    """Copies, since a block may work in place. Calls that share an input share its copy."""

    hidden: Tensor  # the block's input
    inputs: dict[LayerCall, tuple[Tensor, ...]] = field(default_factory=dict)
    outputs: dict[LayerCall, Tensor] = field(default_factory=dict)
    result: Any = None  # the block's, if it ran to its end


class Stream:
    """A working copy of a block, whose layers are quantised one after another."""

    def __init__(self, block: Module, layers: Iterable[str]) -> None:
        self.block = block
        self.pending: set[str] = set()  # layers whose weights are still to change
        self._forwards = {name: block.get_submodule(name).forward for name in layers}

    def settle(self, layer: str, forward: Callable[..., Tensor]) -> None:
        self._forwards[layer] = forward
        self.pending.discard(layer)

    def run(
        self,
        call: Call,
        goal: LayerCall | None = None,
        wants_output: bool = False,
        cache: dict[LayerCall, Tensor] | None = None,
    ) -> Recording:
        """`cache` holds this call's outputs that can no longer change, from one run to the next.

        Only layers are cached. The modules around them may leave things for others to read.
        """
        recording, counts = Recording(call.hidden.clone()), Counter[str]()
        copies: dict[int, Tensor] = {}
        is_final = cache is not None

        def copied(x: Tensor) -> Tensor:
            if id(x) not in copies or not torch.equal(copies[id(x)], x):
                copies[id(x)] = x.clone()
            return copies[id(x)]

        def intercept(name: str, *args: Any, **kwargs: Any) -> Tensor:
            nonlocal is_final
            key = name, counts[name]
            counts[name] += 1
            if cache and key in cache:
                recording.outputs[key] = cache[key]
                return cache[key].clone()
            recording.inputs[key] = tuple(map(copied, (*args, *kwargs.values())))
            if key == goal and not wants_output:
                raise _Stop
            output: Tensor = self._forwards[name](*args, **kwargs)
            recording.outputs[key] = output
            if key == goal:
                raise _Stop
            is_final &= name not in self.pending
            if is_final and cache is not None:
                cache[key] = output
            return output.clone()

        layers = {name: self.block.get_submodule(name) for name in self._forwards}
        for name, layer in layers.items():
            layer.forward = partial(intercept, name)
        try:
            with suppress(_Stop):
                recording.result = call.run(self.block)
        finally:
            for layer in layers.values():  # a cycle would keep the device's memory
                del layer.forward
        return recording
