"""The products that a checkpoint's layers will be asked for, from its headers alone."""

from collections.abc import Iterator

import torch

from mxfp4._backends.gemm import Gemm
from mxfp4._checkpoints.files import layer_of
from mxfp4._core.format import Activations
from mxfp4._integrations.transformers.pretrained import quantized_layers
from mxfp4._integrations.transformers.source import Source


def layer_products(
    source: Source, m: int, dtype: torch.dtype | None, activations: Activations | None
) -> Iterator[Gemm]:
    """As `from_pretrained` would run them on a GPU. The last two override the checkpoint's own."""
    dtype = dtype or source.skeleton.config.dtype or torch.bfloat16
    for weight, scheme in quantized_layers(source).values():
        n, k = weight.shape
        has_bias = f"{layer_of(weight.name)}.bias" in source.entries
        yield Gemm.dense(
            m,
            n,
            k,
            torch.device("cuda"),
            x_dtype=dtype,
            activations=activations or scheme.activations,
            rule=scheme.rule,
            rotation=weight.rotation,
            bias_dtype=dtype if has_bias else None,
        )
