"""Runs a model's own `load_weights`, and makes up for what that would miss."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from mxfp4._checkpoints.recipes import Recipe
from mxfp4._core.tensor import MXFP4Tensor
from mxfp4._integrations.vllm import side_tensors
from mxfp4._integrations.vllm.engine import logger, refusal
from mxfp4._integrations.vllm.parameters import Parameters, as_bytes, not_loaded
from mxfp4._layers import state

Tensors = Iterable[tuple[str, Tensor]]

_FLOAT_METHODS = UnquantizedLinearMethod, UnquantizedEmbeddingMethod, UnquantizedFusedMoEMethod
_KINDS = state.CODES, state.SCALES, side_tensors.MATRIX, side_tensors.PRE_QUANT_SCALE
_ROUTING_BIAS = "e_score_correction_bias"


class _FloatLayer:
    """Takes MXFP4 tensors for a layer that vLLM's model builds in float whatever the config says.

    Routers are such layers, and so are the projections of Mamba's mixer.
    """

    def __init__(self, name: str, layer: Any) -> None:
        self.name, self.layer, self._parameters = name, layer, Parameters(name)
        # By the float parameter, and the part of it. Then by kind, with its loader's arguments.
        self._parts: dict[tuple[str, str], dict[str, Any]] = defaultdict(dict)
        for stem in ("w13_", "w2_") if isinstance(layer, RoutedExperts) else ("",):
            for kind in _KINDS:
                receiver = self._parameters.add_loader(
                    layer, stem + kind, partial(self._receive, stem, kind)
                )
                receiver.output_dim = 0  # some loaders reorder rows only if this is set

    def _receive(
        self, stem: str, kind: str, /, param: Tensor, loaded_weight: Tensor, *args: Any, **more: Any
    ) -> bool:
        # Experts are also passed the tensor's name, which is all that differs between the kinds.
        part = [value for value in (*args, *more.values()) if kind not in str(value)]
        self._parts[stem, repr(part)][kind] = loaded_weight.as_subclass(Tensor), args, more
        return True

    @property
    def is_stored_packed(self) -> bool:
        return bool(self._parts)

    def close(self) -> None:
        self._parameters.remove(self.layer)

    def dequantize(self, recipe: object) -> None:
        if not isinstance(recipe, Recipe):
            raise refusal(
                f"{self.name!r}, which is stored in MXFP4 but is not so by the config",
                "name it among the targets of a config group",
            )
        check_matrix = side_tensors.checks(self.name, recipe)[side_tensors.MATRIX]
        for (stem, _), received in self._parts.items():
            tensors = {kind: tensor for kind, (tensor, _, _) in received.items()}
            for kind in sorted({state.CODES, state.SCALES} - tensors.keys()):
                raise not_loaded(self.name, kind)
            if side_tensors.MATRIX in tensors:
                check_matrix(tensors[side_tensors.MATRIX])
            stored = (as_bytes(self.name, tensors[kind]) for kind in (state.CODES, state.SCALES))
            floats = MXFP4Tensor(*stored, rotation=recipe.rotation).dequantize(torch.float32)
            floats *= tensors.get(side_tensors.PRE_QUANT_SCALE, 1)
            weight, (_, args, more) = getattr(self.layer, f"{stem}weight"), received[state.CODES]
            weight.weight_loader(weight, floats.to(weight.dtype), *args, **more)


def _load_experts(layer: Any, tensors: Tensors) -> Iterator[str]:
    """vLLM's loader drops a routing bias that is stored among the experts, as Laguna's is."""
    others = []

    def without_bias() -> Tensors:
        for name, tensor in tensors:
            if name == _ROUTING_BIAS and getattr(layer, name) is not None:
                getattr(layer, name).data.copy_(tensor)
                others.append(name)
            else:
                yield name, tensor

    yield from type(layer).load_weights(layer, without_bias())
    yield from others


def _check_complete(model: torch.nn.Module, loaded: Collection[str]) -> None:
    """For norms and the like. vLLM checks these in a float model, but not in a quantised one."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    sound = {id(parameters[name]) for name in loaded if name in parameters}
    for layer in model.modules():
        if getattr(layer, "quant_method", None):  # whose parameters a checkpoint may leave out
            sound.update(map(id, layer.parameters()))
    for name, parameter in parameters.items():
        if id(parameter) not in sound:
            raise not_loaded(*name.rpartition(".")[::2])


def load(model: Any, config: Any, load_weights: Callable[..., Any], tensors: Tensors) -> Any:
    """`config` is the model's, from configs.py. Returns what `load_weights` does."""
    float_layers = []
    with ExitStack() as stack:
        for name, layer in list(model.named_modules()):
            if isinstance(layer, RoutedExperts):
                name = layer.layer_name
                layer.load_weights = partial(_load_experts, layer)
                stack.callback(delattr, layer, "load_weights")
            is_float = isinstance(getattr(layer, "quant_method", None), _FLOAT_METHODS)
            if is_float and config.site(layer, name):
                float_layers.append(_FloatLayer(name, layer))
                stack.callback(float_layers[-1].close)
        loaded = load_weights(side_tensors.shielded(tensors, config.reader.rotations.names))
    if packed := [each for each in float_layers if each.is_stored_packed]:
        for each in packed:
            each.dequantize(config.reader.recipe(config.site(each.layer, each.name)))
        logger.warning(
            "mxfp4 dequantised %d layers, such as %s, which vLLM's model builds only in float",
            len(packed),
            packed[0].name,
        )
    if loaded is not None:
        _check_complete(model, loaded)
    return loaded
