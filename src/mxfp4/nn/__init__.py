"""Layers with MXFP4 weights, and ways to put them into a model."""

from typing import TYPE_CHECKING

from mxfp4._integrations.guards import guard_libraries as _guard_libraries
from mxfp4._layers import holder as _holder
from mxfp4._layers.experts import Experts
from mxfp4._layers.linear import Linear
from mxfp4.nn._model import quantize_model

_holder.WeightHolder._guard_libraries = _guard_libraries

if TYPE_CHECKING:
    from mxfp4._integrations.transformers.loading.quantizer import (
        TransformersConfig as TransformersConfig,
    )
    from mxfp4._layers.parallel import ColwiseParallel, RowwiseParallel
else:

    def __getattr__(name: str) -> object:
        """Imports on first use the names that bring in torch.distributed or transformers."""
        if name in ("ColwiseParallel", "RowwiseParallel"):
            from mxfp4._layers import parallel

            return getattr(parallel, name)
        if name == "TransformersConfig":
            from mxfp4._integrations.transformers.loading import quantizer

            return quantizer.TransformersConfig
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


# TransformersConfig is public too, but a star import must not need the extra.
__all__ = ["ColwiseParallel", "Experts", "Linear", "RowwiseParallel", "quantize_model"]
