"""Argument checks for experts. Each error names the values at fault and the fix."""

import math

import torch
from torch import Tensor

from mxfp4._core.experts import PackedExperts, Stack
from mxfp4._core.format import BLOCK
from mxfp4._core.tensor import MXFP4Tensor
from mxfp4._ops import checks

ID_DTYPES = (torch.int32, torch.int64)


def check_glu(glu: object) -> None:
    if glu is None:
        raise ValueError("experts with no gate are not supported, so glu cannot be None")
    if isinstance(glu, type) or not callable(glu):
        raise TypeError(
            f"glu must be an mxfp4.SwiGLU(...) or a function of (gate, up), not {glu!r}"
        )


def check_sizes(count: int, hidden: int, intermediate: int) -> None:
    if min(count, hidden, intermediate) < 1 or hidden % BLOCK or intermediate % BLOCK:
        raise ValueError(
            f"cannot make {count} experts with H = {hidden} and I = {intermediate}: all three "
            f"must be positive, and H and I multiples of {BLOCK}"
        )
    if count * max(hidden, 2 * intermediate) > checks.LARGEST_DIMENSION:
        raise ValueError(f"{count} such experts have more than 2^29 rows in all; split them")


def check_shapes(gate_up: tuple[int, ...], down: tuple[int, ...]) -> None:
    if len(gate_up) != 3 or len(down) != 3:
        raise ValueError(
            f"gate_up must be [E, 2I, H] and down [E, H, I], not {gate_up} and {down}; "
            "stack the experts first"
        )
    count, hidden, intermediate = down
    if gate_up == (count, intermediate, hidden):
        raise ValueError(
            f"gate_up has shape {gate_up}, with only as many rows as down has columns; "
            "experts with no gate are not supported"
        )
    if gate_up != (expected := (count, 2 * intermediate, hidden)):
        raise ValueError(
            f"gate_up has shape {gate_up}, but down of shape {down} needs {expected}; "
            "they are [E, 2I, H] and [E, H, I]"
        )
    check_sizes(count, hidden, intermediate)


def check_weights(gate_up: MXFP4Tensor, down: MXFP4Tensor) -> None:
    for name, weights in ("gate_up", gate_up), ("down", down):
        if not isinstance(weights, MXFP4Tensor):
            raise TypeError(
                f"{name} must be an MXFP4Tensor, not {type(weights).__name__}; "
                "make one with mxfp4.quantize"
            )
        checks.check_held_tensors(name, weights)
    check_shapes(tuple(gate_up.shape), tuple(down.shape))
    checks.check_device("down", down.device, gate_up.device)


def check_bias(
    name: str, bias: Tensor | None, shape: tuple[int, ...], device: torch.device
) -> None:
    """`shape` is the weights'."""
    if bias is None:
        return
    checks.check_floats(name, bias)
    if bias.shape != shape[:2]:
        raise ValueError(f"{name} has shape {tuple(bias.shape)}, but must be {tuple(shape[:2])}")
    checks.check_device(name, bias.device, device)


def check_experts(experts: object) -> None:
    if not isinstance(experts, PackedExperts):
        raise TypeError(
            f"experts must be PackedExperts, not {type(experts).__name__}; "
            "make them with mxfp4.pack_experts(gate_up, down)"
        )


def check_picks(x: Tensor, stack: Stack, ids: Tensor) -> None:
    hidden, device = stack.shape[2], stack.codes.device
    checks.check_floats("x", x)
    if x.shape[-1:] != (hidden,):
        raise ValueError(f"x has shape {tuple(x.shape)}, but these experts need [..., {hidden}]")
    if not isinstance(ids, Tensor) or ids.dtype not in ID_DTYPES:
        kind = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
        raise TypeError(f"topk_ids must be an int32 or int64 tensor, not {kind}")
    if ids.ndim != x.ndim or ids.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"topk_ids has shape {tuple(ids.shape)}, but x of shape {tuple(x.shape)} needs one "
            "row of picks for each token"
        )
    if math.prod(ids.shape) > checks.LARGEST_DIMENSION:
        raise ValueError(f"topk_ids has shape {tuple(ids.shape)}, with over 2^29 picks; split it")
    checks.check_device("x", x.device, device)
    checks.check_device("topk_ids", ids.device, device)


def check_moe(x: Tensor, gate_up: Stack, down: Stack, ids: Tensor, weights: Tensor) -> None:
    check_picks(x, gate_up, ids)
    checks.check_floats("topk_weights", weights)
    if weights.shape != ids.shape:
        raise ValueError(
            f"topk_weights has shape {tuple(weights.shape)}, but topk_ids has {tuple(ids.shape)}"
        )
    device = x.device
    checks.check_device("topk_weights", weights.device, device)
    checks.check_device("down", down.codes.device, device)
    # The biases are the caller's tensors, and saved experts may be damaged.
    check_shapes(gate_up.shape, down.shape)
    check_bias("gate_up_bias", gate_up.bias, gate_up.shape, device)
    check_bias("down_bias", down.bias, down.shape, device)
