"""Quantises a model's layers one by one, as transformers loads them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils import logging
from transformers.utils.quantization_config import QuantizationConfigMixin

from mxfp4._checkpoints.files import layer_of
from mxfp4._core.format import BLOCK, BLOCK_BYTES, Activations, Rule
from mxfp4._core.rotation import Rotation
from mxfp4._core.tensor import PackedWeight
from mxfp4._integrations.quantized_models import finish
from mxfp4._layers.default_mode import DEFAULT_ACTIVATIONS, advise, plain
from mxfp4._layers.linear import Linear, check_options
from mxfp4._layers.selection import DEFAULT_SKIP, as_patterns, select
from mxfp4._ops.quantize import pack, quantize

# transformers has taken "mxfp4" for gpt-oss.
_METHOD = "mxfp4-linear"


@register_quantization_config(_METHOD)
class TransformersConfig(QuantizationConfigMixin):
    """A `quantization_config` for transformers, with the arguments of `quantize_model`."""

    __module__ = "mxfp4.nn"

    def __init__(
        self,
        *,
        activations: Activations = DEFAULT_ACTIVATIONS,
        rule: Rule = "even",
        rotation: Rotation | None = None,
        skip: str | Iterable[str] = DEFAULT_SKIP,
    ) -> None:
        check_options(activations, rule, rotation)
        self.quant_method = _METHOD  # type: ignore[assignment]
        self.activations, self.rule, self.rotation = plain(activations), rule, rotation
        self.skip = as_patterns(skip)
        advise(activations)

    @classmethod
    def from_dict(cls, config_dict: Any, return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        options = {key: value for key, value in config_dict.items() if key != "quant_method"}
        return super().from_dict(options, return_unused_kwargs, **kwargs)  # type: ignore[no-untyped-call]


class _Quantize(ConversionOps):
    """Keeps each weight packed, and hands the loader a stand-in that occupies one element."""

    def __init__(self, config: TransformersConfig, layers: set[str]) -> None:
        self.config, self.layers = config, layers
        self.weights: dict[str, PackedWeight] = {}

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {name: self._take(name, value) for name, value in input_dict.items()}

    def _take(self, name: str, value: Tensor | list[Tensor]) -> Tensor:
        tensor = value[0] if isinstance(value, list) else value
        if layer_of(name) not in self.layers:  # it was split from the same tensor as one of ours
            return tensor
        weight = quantize(tensor.detach(), self.config.rule, rotation=self.config.rotation)
        self.weights[layer_of(name)] = pack(weight)
        return tensor.new_full((), torch.nan).expand(tensor.shape)


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    quantization_config: TransformersConfig

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if self.pre_quantized:
            raise ValueError("open a quantised checkpoint with mxfp4.from_pretrained")
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError("MXFP4 layers cannot be offloaded; use only GPUs, or only the CPU")

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self._report = select(model, self.quantization_config.skip)
        self._operation = _Quantize(self.quantization_config, set(self._report.quantized))

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name.endswith(".weight") and layer_of(param_name) in self._operation.layers

    @property
    def quantized_element_size(self) -> float:
        return (BLOCK_BYTES + 1) / BLOCK

    def get_quantize_ops(self) -> _Quantize:
        return self._operation

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        config = self.quantization_config
        for name in self._report.quantized:
            original = model.get_submodule(name)
            weight = self._operation.weights.pop(name, None)
            if weight is None:  # the checkpoint lacks it, so transformers has initialised it
                weight = pack(
                    quantize(original.weight.detach(), config.rule, rotation=config.rotation)
                )
            # The loader does not check the shape of what it hands to a quantiser.
            if weight.shape != (shape := (original.out_features, original.in_features)):
                raise ValueError(
                    f"{model.name_or_path}: '{name}.weight' has shape {list(weight.shape)}, but "
                    f"the config makes it {list(shape)}"
                )
            layer = Linear._replacing(original, weight, config.activations, config.rule)
            if hook := getattr(original, "_hf_hook", None):  # it brings inputs to the layer's GPU
                from accelerate.hooks import add_hook_to_module

                add_hook_to_module(layer, hook)
            model.set_submodule(name, layer)
        if not self._report.quantized:
            raise ValueError(f"the model has no layer that can be quantised. {self._report}")
        logging.get_logger("transformers.quantizers").info("%s", self._report)
        finish(model)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True
