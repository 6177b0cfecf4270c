"""Quantises a model's layers one by one, as transformers loads them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers.utils import logging

from mxfp4._core.format import BLOCK, BLOCK_BYTES, Activations, Rule
from mxfp4._core.rotation import Rotation
from mxfp4._core.tensor import MXFP4Tensor
from mxfp4._integrations.quantized_models import finish
from mxfp4._integrations.transformers.internals import (
    ConversionOps,
    QuantizationConfigMixin,
    register_quantization_config,
    register_quantizer,
)
from mxfp4._integrations.transformers.saving import METHOD, Saver
from mxfp4._layers.linear import check_options
from mxfp4._layers.replacement import (
    float_weights,
    is_transposed,
    quantize_weight,
    replace_layer,
    weight_names,
)
from mxfp4._layers.selection import DEFAULT_SKIP, as_patterns, select, warn_if_small

ELEMENT_BYTES = (BLOCK_BYTES + 1) / BLOCK


def refuse_offloading(device_map: object) -> None:
    places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
    if "disk" in places or ("cpu" in places and len(places) > 1):
        raise ValueError("MXFP4 layers cannot be offloaded; use only GPUs, or only the CPU")


def refuse_sharding(distributed_config: object) -> None:
    """transformers would shard the float layers, and ours would then take their place whole."""
    if distributed_config is not None:
        raise ValueError(
            "MXFP4 layers cannot be loaded with tp_plan, tp_size or distributed_config. Load the "
            "model without them, and shard it with mxfp4.nn.ColwiseParallel and RowwiseParallel; "
            'or spread its layers with device_map="auto"; or serve it with vLLM'
        )


@register_quantization_config(METHOD)
class TransformersConfig(QuantizationConfigMixin):
    """A `quantization_config` for transformers, with the arguments of `quantize_model`."""

    __module__ = "mxfp4.nn"

    def __init__(
        self,
        *,
        activations: Activations = "unquantized",
        rule: Rule = "even",
        rotation: Rotation | None = None,
        skip: str | Iterable[str] = DEFAULT_SKIP,
    ) -> None:
        check_options(activations, rule, rotation)
        self.quant_method = METHOD  # type: ignore[assignment]
        self.activations, self.rule, self.rotation = activations, rule, rotation
        self.skip = as_patterns(skip)

    @classmethod
    def from_dict(cls, config_dict: Any, return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        options = {key: value for key, value in config_dict.items() if key != "quant_method"}
        return super().from_dict(options, return_unused_kwargs, **kwargs)  # type: ignore[no-untyped-call]


class _Quantize(ConversionOps):
    """Keeps each weight packed, and hands the loader a stand-in that occupies one element."""

    __module__ = "mxfp4._moved"

    def __init__(self, config: TransformersConfig, model: Any, layers: list[str]) -> None:
        self.config = config
        modules = {name: model.get_submodule(name) for name in layers}
        # For each weight that is ours, its shape and whether that is [..., K, N].
        self.forms = {
            f"{name}.{weight}": (getattr(module, weight).shape, is_transposed(module))
            for name, module in modules.items()
            for weight in weight_names(module)
        }
        self.weights: dict[str, MXFP4Tensor] = {}
        self.misfits: list[str] = []

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {name: self._take(name, value) for name, value in input_dict.items()}

    def _take(self, name: str, value: Tensor | list[Tensor]) -> Tensor:
        tensor = (value[0] if isinstance(value, list) else value).detach()
        if name not in self.forms:  # it was split from the same tensor as one of ours
            return tensor
        shape, is_flipped = self.forms[name]
        if tensor.shape == shape:
            self.weights[name] = self._quantize(tensor.mT if is_flipped else tensor)
        else:  # the loader checks no shape that it hands to a quantiser, and hides our errors
            self.misfits.append(
                f"{name!r} has shape {list(tensor.shape)}, but the config makes it {list(shape)}"
            )
        return tensor.new_full((), torch.nan).expand(shape)

    def hand_over(self, name: str, floats: Tensor) -> MXFP4Tensor:
        """If the checkpoint lacks a weight, transformers has initialised its `floats`."""
        return self.weights.pop(name) if name in self.weights else self._quantize(floats)

    def _quantize(self, weight: Tensor) -> MXFP4Tensor:
        return quantize_weight(weight, self.config.rule, self.config.rotation)


@register_quantizer(METHOD)
class _Quantizer(Saver):
    __module__ = "mxfp4._moved"
    quantization_config: TransformersConfig

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if self.pre_quantized:
            raise ValueError("open a quantised checkpoint with mxfp4.from_pretrained")
        refuse_offloading(device_map)

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        refuse_sharding(getattr(model.config, "distributed_config", None))
        config = self.quantization_config
        self._report = select(model, config.skip)
        self._operation = _Quantize(config, model, self._report.quantized)

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name in self._operation.forms

    @property
    def quantized_element_size(self) -> float:
        return ELEMENT_BYTES

    def get_quantize_ops(self) -> _Quantize:
        return self._operation

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        config, operation = self.quantization_config, self._operation
        if operation.misfits:
            raise ValueError(f"{model.name_or_path}: {operation.misfits[0]}")
        if not self._report.quantized:
            raise ValueError(f"the model has no layer that can be quantised. {self._report}")
        for name in self._report.quantized:
            module = model.get_submodule(name)
            weights = [
                operation.hand_over(f"{name}.{each}", floats)
                for each, floats in zip(weight_names(module), float_weights(module), strict=True)
            ]
            replace_layer(model, name, weights, config.activations, config.rule)
        logging.get_logger("transformers.quantizers").info("%s", self._report)
        warn_if_small(self._report)
        finish(model)
