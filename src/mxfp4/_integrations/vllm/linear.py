"""The method for vLLM's dense layers. N and K are this rank's, and vLLM adds up the ranks."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    RowParallelLinear,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.parameter import ModelWeightParameter

from mxfp4._core.format import BLOCK
from mxfp4._core.tensor import MXFP4Tensor
from mxfp4._integrations.vllm import parameters
from mxfp4._integrations.vllm.engine import Engine, refusal
from mxfp4._integrations.vllm.recipes import Recipe
from mxfp4._layers import state
from mxfp4._layers.linear import Linear


def _bias_dtype(layer: Any) -> torch.dtype | None:
    """That of the bias that `apply` will be given."""
    bias = getattr(layer, "bias", None)
    is_another_ranks = isinstance(layer, RowParallelLinear) and layer.tp_rank > 0
    if bias is None or is_another_ranks or getattr(layer, "skip_bias_add", False):
        return None
    dtype: torch.dtype = bias.dtype
    return dtype


@register_weight_loader_v2_supported_method  # which goes by the class's name
class Mxfp4KernelsLinearMethod(LinearMethodBase):
    def __init__(self, name: str, recipe: Recipe, engine: Engine) -> None:
        # Latent attention recovers this weight by multiplying an identity matrix. That survives
        # quantisation, but not once it is rotated.
        is_rounded = engine.activations(recipe) != "unquantized"
        if name.endswith("kv_b_proj") and recipe.rotation and is_rounded:
            raise refusal(
                f"{name!r} in vLLM with both a rotation and quantised activations",
                "convert the model with --skip lm_head '*kv_b_proj'",
            )
        self._name, self._recipe, self._engine = name, recipe, engine
        self._parameters = parameters.Parameters(name)
        engine.enrol(name, recipe, has_experts=False)

    def create_weights(
        self,
        layer: torch.nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        n, k = sum(output_partition_sizes), input_size_per_partition
        if k % BLOCK:
            raise refusal(
                f"{self._name!r} with {k} of its {input_size} inputs on each rank",
                f"that must be a multiple of {BLOCK}, so choose another --tensor-parallel-size",
            )
        self._dtype = params_dtype
        # Not every kind of layer has this, and latent attention reads it.
        vars(layer).setdefault("input_size_per_partition", k)
        loader = parameters.byte_loader(self._name, extra_weight_attrs["weight_loader"])
        for name, per_byte in (self._recipe.codes, 2), (state.SCALES, BLOCK):
            data = parameters.unfilled(self._engine, (n, k // per_byte))
            parameter = ModelWeightParameter(
                data=data, input_dim=1, output_dim=0, weight_loader=loader
            )
            self._parameters.add(layer, name, parameter)
        for name, check in parameters.side_tensors(self._name, self._recipe).items():
            self._parameters.add_inlet(layer, name, check)

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        self._parameters.check_first_load()
        recipe, engine = self._recipe, self._engine
        stored = {name: layer.get_parameter(name).data for name in (recipe.codes, state.SCALES)}
        for name, tensor in stored.items():
            parameters.check_filled(self._name, name, tensor)
        weight = MXFP4Tensor(*stored.values(), rotation=recipe.rotation)
        engine.report(weight.device)

        n, k = weight.shape
        activations, rule = engine.activations(recipe), recipe.scheme.rule
        held = Linear(
            k, n, False, "meta", activations=activations, rule=rule, rotation=recipe.rotation
        )
        held.load_state_dict(state.entries("", weight), assign=True)
        self._parameters.remove(layer)
        layer.add_module("mxfp4", held)
        # LoRA and latent attention find a layer's device from this.
        layer.register_buffer(state.CODES, weight.codes.new_empty(0), persistent=False)
        engine.warm_up(held.weight, (n, k), recipe, self._dtype, _bias_dtype(layer))

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        held: Linear = layer.mxfp4
        return held._multiply(x, bias, None)
