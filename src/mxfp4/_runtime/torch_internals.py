"""Shortcuts into torch for the hot path, where the public routes cost more than a launch.

Each falls back on the public route, should a release of torch lack it.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

# The handle of a GPU's current stream, by the GPU's index.
current_stream: Callable[[int], int] = getattr(
    torch._C,
    "_cuda_getCurrentRawStream",
    lambda index: torch.cuda.current_stream(index).cuda_stream,
)

# By device type. A GPU's allocates on the current one.
_empty_strided = {
    kind: getattr(torch._C._dynamo.guards, f"_empty_strided_{kind}", None)
    for kind in ("cpu", "cuda")
}


def allocator(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """A function that does what `torch.empty` does with these arguments."""
    public = partial(torch.empty, shape, dtype=dtype, device=device)
    empty_strided = _empty_strided.get(device.type)
    if empty_strided is None or 0 in shape:
        return public
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    direct = partial(empty_strided, shape, strides, dtype)
    if device.type == "cpu" or torch.cuda.device_count() == 1:
        return direct
    return lambda: direct() if torch.cuda.current_device() == device.index else public()


def tensor_guard(*tensors: Tensor) -> Callable[..., bool]:
    """torch.compile's test that tensors are like these. It keeps no reference to them."""
    guard = getattr(torch._C._dynamo.guards, "TensorGuards", None)
    if guard is None:
        return lambda *others: False
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    guards = guard(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    check: Callable[..., bool] = guards.check
    return check
