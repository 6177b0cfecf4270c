"""What a contestant is given, and what it hands back to be timed."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import mxfp4
from mxfp4._tools.bench import clocks
from mxfp4._tools.bench.clocks import Product


@dataclass(frozen=True)
class Setting:
    backend: str | None = None  # ours, or None for the fastest
    outliers: bool = False  # whether a few channels of x are far larger than the rest
    dram: bool = False  # whether a CPU is also timed with the weights out of its caches
    gpu_clocks: tuple[str, ...] = clocks.GPU_CLOCKS


def copies_for(weight_bytes: int, device: torch.device, setting: Setting) -> range:
    if device.type == "cuda":
        return range(clocks.copies_needed(weight_bytes))
    return range(clocks.dram_copies_needed(weight_bytes) if setting.dram else 1)


@dataclass(frozen=True)
class Inputs:
    weight: mxfp4.MXFP4Tensor
    setting: Setting

    def copies(self, weight_bytes: int) -> range:
        return copies_for(weight_bytes, self.weight.device, self.setting)


@dataclass(frozen=True)
class Entry:
    """A contestant's work on one weight, for activations of any M."""

    products: list[Product]  # one for each copy of the weight
    eager: Product | None = None  # what the host clock times, if not the first of `products`
    x_dtype: torch.dtype = torch.bfloat16


def over_copies(product: Callable[..., object], copies: list[tuple[Tensor, ...]]) -> list[Product]:
    """`product(x, *tensors)` for the tensors of each copy of a weight."""

    def bound(tensors: tuple[Tensor, ...]) -> Product:
        return lambda x: product(x, *tensors)

    return [bound(tensors) for tensors in copies]
