"""The flat part of the roofline: the fastest that torch multiplies large matrices of any type."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from mxfp4._tools.bench import clocks
from mxfp4._tools.bench.clocks import Call

# Sides of square matrices that are large enough to reach the device's full rate.
_GPU_SIDE, _CPU_SIDE = 8192, 1024


class Peak(NamedTuple):
    source: str
    operations_per_us: float  # a multiply-add counts as two


def _floats(dtype: torch.dtype, values: torch.Tensor) -> Call:
    values = values.to(dtype)
    return partial(torch.mm, values, values.T)


def _fp8(values: torch.Tensor) -> Call:
    values, one = values.to(torch.float8_e4m3fn), values.new_ones(())
    return partial(torch._scaled_mm, values, values.T, one, one, out_dtype=torch.bfloat16)


def _int8(values: torch.Tensor) -> Call:
    values = values.to(torch.int8)
    return partial(torch._int_mm, values, values.T)


def measure(device: torch.device) -> Peak:
    products: dict[str, Callable[[torch.Tensor], Call]]
    if device.type == "cuda":
        side, products = _GPU_SIDE, {"bf16": partial(_floats, torch.bfloat16), "fp8": _fp8}
    else:
        side, products = _CPU_SIDE, {"fp32": partial(_floats, torch.float32), "int8": _int8}
    values = torch.randn(side, side, device=device)
    times = {}
    for name, product in products.items():
        with contextlib.suppress(RuntimeError, ValueError):  # the device may lack the 8-bit type
            call = product(values)
            times[name] = clocks.graph([call]) if values.is_cuda else clocks.wall(call)
    fastest = min(times, key=times.__getitem__)
    return Peak(f"torch {fastest}", 2 * side**3 / times[fastest])
