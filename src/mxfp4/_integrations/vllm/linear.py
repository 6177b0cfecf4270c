"""The method for vLLM's dense layers. N and K are this rank's, and vLLM adds up the ranks."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    RowParallelLinear,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.parameter import ModelWeightParameter

from mxfp4._checkpoints.recipes import Recipe
from mxfp4._core.format import BLOCK
from mxfp4._core.tensor import MXFP4Tensor
from mxfp4._integrations.vllm import parameters, side_tensors
from mxfp4._integrations.vllm.engine import Engine, refusal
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
        self.parameters = parameters.Parameters(name)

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
        self._input_size, self._parts_loaded = input_size, 0
        self._pre_quant_scales: list[Tensor] = []

        @functools.wraps(loader)
        def load_scales(*args: Any, **kwargs: Any) -> Any:
            self._parts_loaded += 1
            return loader(*args, **kwargs)

        for name, per_byte, load in (
            (self._recipe.codes, 2, loader),
            (state.SCALES, BLOCK, load_scales),
        ):
            data = parameters.unfilled(self._engine, (n, k // per_byte))
            parameter = ModelWeightParameter(
                data=data, input_dim=1, output_dim=0, weight_loader=load
            )
            self.parameters.add(layer, name, parameter)
        receivers = side_tensors.checks(self._name, self._recipe)
        receivers[side_tensors.PRE_QUANT_SCALE] = self._pre_quant_scales.append
        for name, take in receivers.items():
            self.parameters.add_receiver(layer, name, take)

    def _pre_quant_scale(self, layer: Any, k: int) -> Tensor:
        """For this rank's inputs. The parts of a fused layer have one input, so they must agree."""
        first, *others = self._pre_quant_scales
        is_shared = len(others) + 1 == self._parts_loaded and all(map(first.equal, others))
        if not is_shared or first.shape != (self._input_size,):
            raise refusal(
                f"{self._name!r} with the {state.PRE_QUANT_SCALE} that is stored for it",
                f"each of its parts must have the same {self._input_size} values",
            )
        return first if k == self._input_size else first.narrow(0, layer.tp_rank * k, k)

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        self.parameters.check_first_load()
        recipe, engine = self._recipe, self._engine
        stored = {name: layer.get_parameter(name).data for name in (recipe.codes, state.SCALES)}
        for name, tensor in stored.items():
            parameters.check_filled(self._name, name, tensor)
        weight = MXFP4Tensor(*stored.values(), rotation=recipe.rotation)

        n, k = weight.shape
        activations, rule = engine.activations(recipe), recipe.scheme.rule
        held = Linear(
            k, n, False, "meta", activations=activations, rule=rule, rotation=recipe.rotation
        )
        entries = state.entries("", weight)
        if self._pre_quant_scales:
            scale = self._pre_quant_scale(layer, k)
            entries[state.PRE_QUANT_SCALE] = scale.to(weight.device, copy=True)
            self._pre_quant_scales.clear()  # they keep the checkpoint's files mapped
        held.load_state_dict(entries, assign=True)
        self.parameters.remove(layer)
        layer.add_module("mxfp4", held)
        # LoRA and latent attention find a layer's device from this.
        layer.register_buffer(state.CODES, weight.codes.new_empty(0), persistent=False)
        engine.add_layer(held.weight, (n, k), recipe, self._dtype, _bias_dtype(layer))

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        held: Linear = layer.mxfp4
        return held._multiply(x, bias, None)
