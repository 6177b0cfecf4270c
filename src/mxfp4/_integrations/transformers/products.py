"""The products that a checkpoint's dense layers will be asked for, from its headers alone."""

from collections.abc import Iterator

import torch

from mxfp4._backends.gemm import Gemm
from mxfp4._core.format import Activations
from mxfp4._integrations.transformers.plan import make_plan
from mxfp4._integrations.transformers.source import Source
from mxfp4._layers.replacement import float_weights, is_experts


def layer_products(
    source: Source, m: int, dtype: torch.dtype | None, activations: Activations | None
) -> Iterator[Gemm]:
    """As `from_pretrained` would run them on a GPU. The last two override the checkpoint's own."""
    dtype = dtype or source.skeleton.config.dtype or torch.bfloat16
    model = source.skeleton
    for name, (_, scheme, rotation) in make_plan(source, activations).layers.items():
        if is_experts(layer := model.get_submodule(name)):
            continue
        n, k = float_weights(layer)[0].shape
        yield Gemm.dense(
            m,
            n,
            k,
            torch.device("cuda"),
            x_dtype=dtype,
            activations=scheme.activations,
            rule=scheme.rule,
            rotation=rotation,
            bias_dtype=None if layer.bias is None else dtype,
        )
