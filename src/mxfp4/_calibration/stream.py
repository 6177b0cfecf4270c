"""Takes every batch through a block, a stage at a time."""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_map_only

from mxfp4._calibration.batches import Call
from mxfp4._calibration.layers import watching
from mxfp4._calibration.shell import Stop


def _copied(tree: Any) -> Any:
    """A block may work in place on what a module took or returned."""
    return tree_map_only(Tensor, torch.clone, tree)


Outputs = dict[tuple[str, int], Any]  # by module, and the number of its call


@dataclass
class Visit:
    """What one pass saw on its way to a layer."""

    outputs: Outputs
    inputs: tuple[Tensor, ...] = ()  # none if the batch never reached the layer


class Stream:
    """Each stage runs the block again from its start, as far as that stage's layer.

    With `remembers`, modules that finished in an earlier pass return what they did then. Otherwise
    only the outputs of the layers in `kept` are held, and only for that pass.
    """

    def __init__(
        self,
        block: Module,
        layers: Collection[str],
        calls: list[Call],
        kept: Collection[str],
        remembers: bool,
    ) -> None:
        self.block, self.calls, self._remembers = block, calls, remembers
        self.unsettled: set[str] = set()  # layers whose weights are still to change
        self._memory: list[Outputs] = [{} for _ in calls]
        paths = [name.split(".") for name in layers]
        parents = {".".join(path[:end]) for path in paths for end in range(1, len(path))}
        self._forwards = {n: block.get_submodule(n).forward for n in (*layers, *sorted(parents))}
        self._kept = set(self._forwards if remembers else kept)
        for name in self._forwards:
            block.get_submodule(name).forward = partial(self._intercept, name)

    def settle(self, layer: str, forward: Any) -> None:
        self._forwards[layer] = forward
        self.unsettled.discard(layer)

    def close(self) -> None:
        """Breaks the cycle of references, so that the memory is freed now."""
        for name in self._forwards:
            del self.block.get_submodule(name).forward
        self._forwards.clear()
        self._memory.clear()

    def _intercept(self, name: str, *args: Any, **kwargs: Any) -> Any:
        visit, key = self._visit, (name, self._counts[name])
        self._counts[name] += 1
        if name == self._goal:
            visit.inputs = (*args, *kwargs.values())
            if not self._wants_output:
                raise Stop
        elif key in visit.outputs:
            return _copied(visit.outputs[key])
        self._is_final &= name not in self.unsettled
        output = self._forwards[name](*args, **kwargs)
        if name == self._goal:
            visit.outputs[key] = output
            raise Stop
        if self._is_final and self._goal is not None and name in self._kept:
            visit.outputs[key] = _copied(output)
        return output

    def _begin(self, batch: int, goal: str | None, wants_output: bool) -> Visit:
        self._visit = Visit(self._memory[batch] if self._remembers else {})
        self._goal, self._wants_output, self._is_final = goal, wants_output, True
        self._counts: Counter[str] = Counter()
        return self._visit

    def visit(self, batch: int, layer: str, wants_output: bool = False) -> Visit:
        visit = self._begin(batch, layer, wants_output)
        with suppress(Stop):
            self.calls[batch].run(self.block)
        return visit

    def finish(self, batch: int) -> Tensor:
        """The block's output. The batch cannot be run again."""
        self._begin(batch, None, False)
        output = self.calls[batch].hidden_after(self.block)
        self._memory[batch].clear()
        return output


class Recording:
    """Stands in for the stream of a block that does not change, if memory allows: it runs once."""

    def __init__(
        self, block: Module, read: Collection[str], calls: list[Call], kept: Collection[str]
    ) -> None:
        self.calls = calls
        self._inputs: list[dict[str, tuple[Tensor, ...]]] = []
        self._outputs: list[Outputs] = []
        self._results = []

        def see(name: str, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            self._inputs[-1].setdefault(name, _copied(inputs))
            if name in kept:
                self._outputs[-1].setdefault((name, 0), output.clone())

        with watching(block, sorted({*read, *kept}), see):
            for call in calls:
                self._inputs.append({})
                self._outputs.append({})
                self._results.append(call.hidden_after(block))

    def visit(self, batch: int, layer: str, wants_output: bool = False) -> Visit:
        return Visit(self._outputs[batch], self._inputs[batch].get(layer, ()))

    def finish(self, batch: int) -> Tensor:
        return self._results[batch]

    def close(self) -> None:
        self._inputs.clear()
