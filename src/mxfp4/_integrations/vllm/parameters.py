"""The parameters that vLLM's loaders fill, which last until a layer's weights are packed.

For a quantised model, vLLM does not check that each was filled, and it casts whatever it is given.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mxfp4._core.rotation import HADAMARD
from mxfp4._integrations.vllm.engine import Engine, refusal
from mxfp4._integrations.vllm.recipes import Recipe
from mxfp4._layers.state import is_hadamard

Loader = Callable[..., Any]
Take = Callable[[Tensor], object]

# As a scale, this is NaN. As codes, no row of a trained weight is made of it alone.
_UNFILLED = 0xFF
# For --load-format dummy, which may leave bytes as they are. It is sound as a scale too.
_DUMMY = 0x78


def unfilled(engine: Engine, shape: tuple[int, ...], dtype: torch.dtype = torch.uint8) -> Tensor:
    if dtype.is_floating_point:
        return torch.full(shape, torch.nan, dtype=dtype)
    return torch.full(shape, _UNFILLED if engine.loads_weights else _DUMMY, dtype=dtype)


def check_filled(layer: str, name: str, tensor: Tensor) -> None:
    if not tensor.numel():
        return
    gaps = tensor.isnan() if tensor.is_floating_point() else tensor.amin(-1) == _UNFILLED
    if gaps.any():
        raise refusal(
            f"{layer!r}, since some or all of its {name} was not loaded",
            "the checkpoint lacks it, or has it in a form that vLLM's model does not read",
        )


def as_bytes(layer: str, tensor: Tensor) -> Tensor:
    if tensor.dtype not in (torch.uint8, torch.float8_e8m0fnu):
        raise refusal(
            f"{layer!r}, which is MXFP4 by the config but is stored as {tensor.dtype}",
            "if it is not quantised, have the config leave it out",
        )
    return tensor.view(torch.uint8)


def byte_loader(layer: str, loader: Loader) -> Loader:
    @functools.wraps(loader)  # vLLM reads its attributes
    def load(param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        return loader(param, as_bytes(layer, loaded_weight), *args, **kwargs)

    return load


def side_tensors(layer: str, recipe: Recipe) -> dict[str, Take]:
    """What may be stored beside a weight but is not kept, with the check for each."""

    def check_matrix(matrix: Tensor) -> None:
        if not recipe.rotation:
            raise refusal(
                f"{layer!r}, which is stored with a rotation that the config does not give it",
                f"name it among the targets of the transform {HADAMARD!r}",
            )
        if not is_hadamard(matrix):
            raise refusal(f"the rotation of {layer!r}", "it is not Hadamard's matrix")

    checks: dict[str, Take] = {
        f"{transform}_input.weight": check_matrix for transform in recipe.transforms
    }
    if recipe.scheme.has_other_scales:  # our kernels find each token's scale themselves
        checks["input_scale"] = lambda scale: None
    return checks


class Parameters:
    """Adds parameters to a layer, and later takes them all away."""

    def __init__(self, name: str) -> None:
        self._name, self._is_spent = name, False
        self._added: list[str] = []

    def add(self, layer: torch.nn.Module, name: str, parameter: Tensor) -> None:
        child, _, leaf = name.rpartition(".")
        if child:
            layer.add_module(child, torch.nn.Module())
            vars(layer)[name] = parameter  # the experts' loader passes the whole name to getattr
            self._added.append(child)
        setattr(layer.get_submodule(child), leaf, parameter)
        self._added.append(name)

    def add_inlet(self, layer: torch.nn.Module, name: str, take: Take) -> None:
        """An empty parameter, which hands what is loaded under its name to `take`."""

        def load(param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> bool:
            take(loaded_weight)
            return True

        inlet: Any = torch.nn.Parameter(torch.empty(0, dtype=torch.float32), requires_grad=False)
        inlet.weight_loader = load
        self.add(layer, name, inlet)

    def check_first_load(self) -> None:
        if self._is_spent:
            raise refusal(f"{self._name!r} with reloaded weights", "restart the server")

    def remove(self, layer: torch.nn.Module) -> None:
        for name in self._added:
            delattr(layer, name)
        self._added, self._is_spent = [], True
