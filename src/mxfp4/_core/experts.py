"""The weights of a mixture of experts.

Each of the two products keeps its E weights [N, K] as one packed weight [E * N, K]. N is a multiple
of 32, so an expert is a whole number of tiles in every layout. In the first product, gate and up
rows alternate, so that any tile of its output holds both inputs of the gate:

    | expert 0: gate 0, up 0, gate 1, up 1, ... | expert 1: gate 0, up 0, ...

Biases stay the caller's own tensors, in the caller's order, so that they can be trained.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxfp4._core.gates import Glu, is_described
from mxfp4._core.layouts import LAYOUTS
from mxfp4._core.rotation import Rotation
from mxfp4._core.tensor import MXFP4Tensor, PackedWeight, _token

# Version 2 adds `ranks`, and is written only where that is needed.
_STATE_VERSIONS = 1, 2
# Experts are packed about this many bytes at a time, to bound the temporaries.
_PACKING_BYTES = 1 << 26
_CPU_PACKING_BYTES = 1 << 22  # which malloc reuses, where larger ones would be new pages each time


def alternate(halves: Tensor) -> Tensor:
    """Turns [E, 2I, ...] with I gate rows and then I up rows into rows that alternate."""
    return torch.unflatten(halves, 1, (2, -1)).transpose(1, 2).flatten(1, 2)


def separate(alternating: Tensor) -> Tensor:
    """The inverse of `alternate`."""
    return torch.unflatten(alternating, 1, (-1, 2)).transpose(1, 2).flatten(1, 2)


def pack_stack(weights: MXFP4Tensor, *, alternates: bool = False) -> PackedWeight:
    """Packs [E, N, K] as [E * N, K] for its device, after `alternate` if asked."""
    count, n, k = weights.shape
    layout = PackedWeight._fastest_layout(weights.device)
    plain = weights._intact()
    codes, scales = (plain[0].new_empty(shape) for shape in layout.shapes(count * n, k))
    most = _CPU_PACKING_BYTES if codes.is_cpu else _PACKING_BYTES
    step = max(1, most * count // max(1, weights.nbytes))
    for first in range(0, count, step):
        some = (tensor[first : first + step] for tensor in plain)
        rows = slice(first * n, (first + step) * n)
        codes[rows], scales[rows] = layout.pack(
            *((alternate(tensor) if alternates else tensor).flatten(0, 1) for tensor in some)
        )
    return PackedWeight._wrap(codes, scales, (count * n, k), layout, weights.rotation)


def unpack_stack(weight: PackedWeight, count: int, *, separates: bool = False) -> MXFP4Tensor:
    """The inverse of `pack_stack`."""
    plain = weight.unpack()
    stacked = (torch.unflatten(tensor, 0, (count, -1)) for tensor in (plain.codes, plain.scales))
    return MXFP4Tensor(
        *(separate(tensor) if separates else tensor for tensor in stacked), rotation=weight.rotation
    )


class Stack(NamedTuple):
    """One product's weights and biases, as plain values that torch.compile can follow."""

    codes: Tensor
    scales: Tensor
    bias: Tensor | None  # [E, N]
    shape: tuple[int, int, int]  # E, N, K
    layout: str
    rotation: Rotation | None

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (
            (self.codes, self.scales) if self.bias is None else (self.codes, self.scales, self.bias)
        )

    @property
    def form(self) -> object:
        """All but what a guard on its tensors compares."""
        has_bias = None if self.bias is None else self.bias.is_nested
        return self.shape, self.layout, self.rotation, has_bias

    def packed(self) -> PackedWeight:
        count, n, k = self.shape
        layout = LAYOUTS[self.layout]
        return PackedWeight._wrap(self.codes, self.scales, (count * n, k), layout, self.rotation)


def stack_of(weight: PackedWeight, bias: Tensor | None, count: int) -> Stack:
    shape = count, weight._shape[0] // count, weight._shape[1]
    return Stack(weight._codes, weight._scales, bias, shape, weight._layout.name, weight._rotation)


class ExpertWeights(NamedTuple):
    """What a layer of experts holds."""

    gate_up: Stack
    down: Stack
    interleaved: bool  # of gate_up's bias. Its rows always are.
    glu: Glu
    ranks: int = 1  # as in `Call`


class PackedExperts:
    """A layer's experts in their device's fastest layout. `mxfp4.pack_experts` makes one."""

    __module__ = "mxfp4"
    __slots__ = ("_held", "_operands")

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("make PackedExperts with mxfp4.pack_experts(gate_up, down)")

    def _pack(
        self,
        gate_up: MXFP4Tensor,
        down: MXFP4Tensor,
        gate_up_bias: Tensor | None,
        down_bias: Tensor | None,
        interleaved: bool,
        glu: Glu,
        ranks: int = 1,
    ) -> None:
        count = gate_up.shape[0]
        first = stack_of(pack_stack(gate_up, alternates=not interleaved), gate_up_bias, count)
        second = stack_of(pack_stack(down), down_bias, count)
        self._hold(ExpertWeights(first, second, interleaved, glu, ranks))

    def _hold(self, held: ExpertWeights) -> None:
        gate_up, down, *others = self._held = held
        form, tensors = (gate_up.form, down.form, *others), gate_up.tensors + down.tensors
        sizes = *gate_up.shape, *down.shape
        is_fixed = not torch.compiler.is_compiling() and all(type(size) is int for size in sizes)
        # Only a gate that kernels know has prepared calls, and the tokens' cache would keep others.
        self._operands = _token(form) if is_fixed and is_described(held.glu) else form, tensors

    @property
    def device(self) -> torch.device:
        return self._held.gate_up.codes.device

    @property
    def nbytes(self) -> int:
        """The size of the codes, scales and biases, with any padding."""
        tensors = (t for s in (self._held.gate_up, self._held.down) for t in s.tensors)
        return sum(tensor.nbytes for tensor in tensors)

    def unpack(self) -> tuple[MXFP4Tensor, MXFP4Tensor]:
        """Copies of `gate_up` and `down` as `pack_experts` was given them."""
        count, separates = self._held.gate_up.shape[0], not self._held.interleaved
        gate_up = unpack_stack(self._held.gate_up.packed(), count, separates=separates)
        return gate_up, unpack_stack(self._held.down.packed(), count)

    def to(self, device: torch.device | str | int) -> PackedExperts:
        """The same experts on `device`, packed for it."""

        def moved(stack: Stack) -> Stack:
            weight = stack.packed().to(device)
            bias = None if stack.bias is None else stack.bias.to(device)
            return stack_of(weight, bias, stack.shape[0])

        result, held = self.__new__(type(self)), self._held
        result._hold(held._replace(gate_up=moved(held.gate_up), down=moved(held.down)))
        return result

    def __repr__(self) -> str:
        count, hidden, intermediate = self._held.down.shape
        sizes = f"num_experts={count}, hidden_size={hidden}, intermediate_size={intermediate}"
        return f"PackedExperts({sizes}, glu={self._held.glu!r}, device='{self.device}')"

    # The state is in the plain layout, so that the packed order of rows is free to change.
    def __getstate__(self) -> dict[str, Any]:
        gate_up, down = self.unpack()
        state = {
            "version": 1,
            "gate_up": gate_up,
            "down": down,
            "gate_up_bias": self._held.gate_up.bias,
            "down_bias": self._held.down.bias,
            "interleaved": self._held.interleaved,
            "glu": self._held.glu,
        }
        return state if self._held.ranks == 1 else state | {"version": 2, "ranks": self._held.ranks}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state["version"]) not in _STATE_VERSIONS:
            raise ValueError(
                f"these PackedExperts were saved in format {version}, which this release cannot "
                "read; upgrade mxfp4"
            )
        self._pack(**{name: value for name, value in state.items() if name != "version"})


torch.serialization.add_safe_globals([PackedExperts])
