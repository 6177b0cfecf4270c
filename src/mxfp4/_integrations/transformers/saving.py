"""Makes `save_pretrained` write what compressed-tensors and vLLM read."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, rename_source_key
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from mxfp4._checkpoints import compressed_tensors, experts, published
from mxfp4._checkpoints.files import layer_of
from mxfp4._integrations.transformers.supplies import converters_in, renamings_in
from mxfp4._layers import state
from mxfp4._layers.experts import Experts
from mxfp4._layers.float_experts import GATE_UP
from mxfp4._layers.linear import Linear
from mxfp4._layers.replacement import is_experts

# transformers has taken "mxfp4" for gpt-oss.
METHOD = "mxfp4-linear"


def _layers(model: Any, kind: type) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if isinstance(module, kind)}


def _reverse(step: Any) -> Any:
    return copy.deepcopy(step).reverse_transform()  # which rewrites its own step's patterns


class Layout:
    """How a quantised model is stored. `steps` are those of transformers' that a save undoes."""

    def __init__(self, model: Any, steps: Sequence[Any]) -> None:
        self._model = model
        self._undo = [_reverse(step) for step in reversed(renamings_in(steps))]
        self._converters = converters_in(get_model_conversion_mapping(model))
        self._linears, self.experts = _layers(model, Linear), _layers(model, Experts)
        # Neither transformers nor vLLM reads gpt-oss's experts as compressed-tensors has them.
        self._is_published = (
            model.config.model_type == "gpt_oss"
            and not self._linears
            and not any(map(is_experts, model.modules()))
            and all(
                (layer.activations, layer.down.weight.rotation) == ("unquantized", None)
                for layer in self.experts.values()
            )
        )

    def stored_name(self, module: str) -> str:
        return layer_of(rename_source_key(f"{module}.weight", self._undo, [])[0])

    def _spelling(self, module: str) -> experts.Spelling | None:
        """The one that transformers joins into this module's weights, if any."""
        for names in experts.USUAL, experts.MIXTRAL:
            joined, _ = rename_source_key(f"{module}.0.{names.gate}.weight", [], self._converters)
            if joined == f"{module}.{GATE_UP}":
                return names
        return None

    def expert_tensors(
        self, module: str, prefix: str, tensors: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """Some or all of the module's state dict, as it is stored under this prefix."""
        if self._is_published:
            return experts.as_published(prefix, tensors)
        return experts.per_expert(prefix, tensors, self._spelling(module) or experts.USUAL)

    def describe(
        self, names_of: Callable[[str], Iterable[str]], floats: Iterable[str]
    ) -> dict[str, Any]:
        """The `quantization_config`. The arguments are as in `compressed_tensors.describe`."""
        if self._is_published:
            return published.describe_gpt_oss()
        suits_transformers = all(map(self._spelling, self.experts)) and not any(
            layer._was_conv1d for layer in self._linears.values()
        )
        return compressed_tensors.describe(self._model, names_of, floats, suits_transformers)


class Saver(HfQuantizer):
    """`save_pretrained` asks a model's quantiser for the tensors to write."""

    __module__ = "mxfp4._moved"

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        layout = Layout(model, ())  # transformers undoes its renamings afterwards
        if not layout.experts:
            return None, {}
        tensors = model.state_dict()
        for name in layout.experts:
            keys = [key for key in tensors if key.startswith(f"{name}.")]
            own = {key.removeprefix(f"{name}."): tensors.pop(key) for key in keys}
            tensors |= layout.expert_tensors(name, name, own)
        return tensors, {}

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True  # adapters are

    @property
    def is_compileable(self) -> bool:
        return True


def _steps_to_undo(model: Any) -> list[Any]:
    """As `save_pretrained` chooses them: those that loading took, or else the usual ones."""
    if (steps := getattr(model, "_weight_conversions", None)) is not None:
        return list(steps)
    usual = get_model_conversion_mapping(model, add_legacy=False)
    return [step for step in usual if not isinstance(step, PrefixChange)]


def _keep_layers_apart(model: Any, steps: list[Any]) -> None:
    """A layer that was split from a fused one may now differ from its fellows in form."""
    keys = [f"{name}.{key}" for name in _layers(model, Linear) for key in ("weight", state.CODES)]
    undo = {step: _reverse(step) for step in converters_in(steps)}
    fusing = [s for s, back in undo.items() if any(back.rename_source_key(k)[1] for k in keys)]
    if fusing:
        model._weight_conversions = [step for step in steps if step not in fusing]


def _names_of(layout: Layout, prefix: str, module: str) -> list[str]:
    module = module.replace(".base_layer", "")  # as it will be without PEFT's wrapper
    names = dict.fromkeys((module, layout.stored_name(module)))
    return [*names, *(f"{prefix}.{name}" for name in names if prefix)]


def prepare_to_save(model: Any) -> None:
    """Records in the config what the model now holds."""
    steps = _steps_to_undo(model)
    _keep_layers_apart(model, steps)
    layout = Layout(model, steps)
    # A base model shares its config with any model that adds a head, and either may be saved.
    is_base = model.base_model is model and not hasattr(model, "lm_head")
    prefix = model.base_model_prefix if is_base else ""
    names_of = partial(_names_of, layout, prefix)
    model.config.quantization_config = layout.describe(names_of, ["lm_head"] if prefix else [])
    if layout.experts and not isinstance(getattr(model, "hf_quantizer", None), Saver):
        method: Any = METHOD
        model.hf_quantizer = Saver(QuantizationConfigMixin(method))


def forget(model: Any) -> None:
    """For a model that has no MXFP4 layers, but may have had."""
    recorded = getattr(model.config, "quantization_config", None)
    if isinstance(recorded, dict) and compressed_tensors.EXTENSION in recorded:
        del model.config.quantization_config
        vars(model).pop("hf_quantizer", None)
