"""Quantise activations to MXFP4 on the fly and multiply them by MXFP4 weights."""

from mxfp4 import _moved, compat, leaderboard, nn  # noqa: F401 (_moved serves old pickles)
from mxfp4._core.tensor import MXFP4Tensor, PackedWeight
from mxfp4._layers.warm_up import warm_up
from mxfp4._loading import from_pretrained, load
from mxfp4._ops import operators as _operators  # noqa: F401 (registers with torch)
from mxfp4._ops.linear import linear
from mxfp4._ops.quantize import pack, quantize

__version__ = "0.1.0"
__all__ = [
    "MXFP4Tensor",
    "PackedWeight",
    "compat",
    "from_pretrained",
    "leaderboard",
    "linear",
    "load",
    "nn",
    "pack",
    "quantize",
    "warm_up",
]
