"""Keeps a language model's float head fast once its weight requires no gradient.

After a prompt, the head is given the last position: a slice, with the whole prompt's strides. torch
flattens such input only for a weight that requires a gradient. Otherwise it takes a batched
product, which is many times slower on a CPU with AMX.
"""

from typing import Any

import torch


def _is_ordinary_on_cpu(x: Any) -> bool:
    return type(x) is torch.Tensor and x.is_cpu and x.layout == torch.strided and not x.is_nested


def flatten_input(_: torch.nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """A forward pre-hook."""
    # contiguous() would leave the stride of a dimension of size 1, which torch's test reads.
    return tuple(x.reshape(-1).view(x.shape) if _is_ordinary_on_cpu(x) else x for x in inputs)


flatten_input.__module__ = "mxfp4._moved"


def keep_fast(model: torch.nn.Module) -> None:
    for name, module in model.named_modules():
        is_head = name.endswith("lm_head") and type(module) is torch.nn.Linear
        if is_head and flatten_input not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(flatten_input)
