"""The products that a checkpoint's layers will be asked for, from its headers alone."""

from collections.abc import Iterator

import torch

from mxfp4._backends.base import Backend
from mxfp4._backends.gemm import Gemm
from mxfp4._backends.moe import Layer, Moe
from mxfp4._core.format import Activations
from mxfp4._integrations.transformers.plan import make_plan
from mxfp4._integrations.transformers.source import Source
from mxfp4._layers.experts import Experts
from mxfp4._layers.replacement import float_weights, is_experts
from mxfp4._ops.warm_up import moe_calls


def layer_products(
    source: Source,
    backend: Backend,
    most_tokens: int,
    dtype: torch.dtype | None,
    activations: Activations | None,
) -> Iterator[Gemm | Moe]:
    """As `from_pretrained` would run them on a GPU. The last two override the checkpoint's own."""
    dtype = dtype or source.skeleton.config.dtype or torch.bfloat16
    for name, (_, scheme, rotation) in make_plan(source, activations).layers.items():
        layer, mode = source.skeleton.get_submodule(name), scheme.activations
        if not is_experts(layer):
            n, k = float_weights(layer)[0].shape
            yield Gemm.dense(
                most_tokens,
                n,
                k,
                torch.device("cuda"),
                x_dtype=dtype,
                activations=mode,
                rule=scheme.rule,
                rotation=rotation,
                bias_dtype=None if layer.bias is None else dtype,
            )
        elif backend.runs_experts:
            experts = Experts.from_float(
                layer, activations=mode, rule=scheme.rule, rotation=rotation
            )
            gate_up, down, *others = experts.to(dtype)._layer()
            stacks = (stack._replace(layout=backend.layout.name) for stack in (gate_up, down))
            yield from moe_calls(Layer._make([*stacks, *others]), dtype, most_tokens, backend)
