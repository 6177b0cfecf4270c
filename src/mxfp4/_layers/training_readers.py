"""Serves a module that reads a layer's weight only in training, as Mamba's fused kernel does.

While such a module trains, the `weight` of each layer in it is a dequantised tensor. So the layer
can stay packed for inference, which only calls it.
"""

import torch

from mxfp4._layers.linear import Linear
from mxfp4._layers.weight_readers import reader_of


def _show(reader: torch.nn.Module, shows_floats: bool) -> None:
    for layer in reader.modules() if reader.training else ():
        if isinstance(layer, Linear):
            layer._shows_floats = shows_floats


def show_floats(reader: torch.nn.Module, *_: object) -> None:
    _show(reader, True)


def hide_floats(reader: torch.nn.Module, *_: object) -> None:
    _show(reader, False)


show_floats.__module__ = hide_floats.__module__ = "mxfp4._moved"


def serve(model: torch.nn.Module) -> None:
    for name, layer in model.named_modules():
        reader = reader_of(model, name, in_training=True) if isinstance(layer, Linear) else None
        if reader is not None and show_floats not in reader._forward_pre_hooks.values():
            reader.register_forward_pre_hook(show_floats)
            reader.register_forward_hook(hide_floats, always_call=True)
