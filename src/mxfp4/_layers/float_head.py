"""Keeps a language model's float head fast once its weight requires no gradient.

After a prompt, the head is given the last position: a slice, with the whole prompt's strides. torch
flattens such input only for a weight that requires a gradient. Otherwise it takes a batched
product, for which oneDNN's bf16 path first copies the weight, once for each sequence.
"""

from typing import Any

import torch


def flatten_input(_: torch.nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """A forward pre-hook. Pickles of whole models name it."""
    # contiguous() would leave the stride of a dimension of size 1, which torch's test reads.
    return tuple(x.reshape(-1).view(x.shape) for x in inputs)


def keep_fast(model: torch.nn.Module) -> None:
    for name, module in model.named_modules():
        is_head = name.endswith("lm_head") and type(module) is torch.nn.Linear
        if is_head and flatten_input not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(flatten_input)
