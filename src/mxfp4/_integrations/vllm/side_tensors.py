"""Tensors that are stored beside a weight, such as its Hadamard matrix.

A model's loader in vLLM goes by substrings of a tensor's name. It would reorder these as it does
the layer's rows, or miss them where it renames the layer by its weight's name. So it is handed them
under names that begin as a weight's does, and in a form that it cannot reorder.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from mxfp4._checkpoints.recipes import Recipe
from mxfp4._core.rotation import HADAMARD
from mxfp4._integrations.vllm.engine import refusal
from mxfp4._integrations.vllm.parameters import Take
from mxfp4._layers import state

MATRIX = "weight_rotation"
PRE_QUANT_SCALE = "weight_smoothing"  # loaders treat a name with "scale" in it specially


class _Rowless(Tensor):
    """Belongs to every row of a weight, so it stays whole when they are reordered or divided."""

    def _itself(self, *args: Any, **kwargs: Any) -> Any:
        return self

    view = reshape = transpose = permute = narrow = _itself

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
        return (self,) * chunks

    def split(self, sizes: Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:  # type: ignore[override]
        return (self,) * len(sizes)


def shielded(
    tensors: Iterable[tuple[str, Tensor]], transforms: Collection[str]
) -> Iterator[tuple[str, Tensor]]:
    """A checkpoint's tensors, as a model's loader should get them."""
    endings = {f".{transform}_input.weight": MATRIX for transform in transforms}
    endings[f".{state.PRE_QUANT_SCALE}"] = PRE_QUANT_SCALE
    for name, tensor in tensors:
        if ending := next(filter(name.endswith, endings), None):
            yield f"{name.removesuffix(ending)}.{endings[ending]}", tensor.as_subclass(_Rowless)
        else:
            yield name, tensor


def checks(layer: str, recipe: Recipe) -> dict[str, Take]:
    """For those that are not kept, by the names under which they arrive."""

    def check_matrix(matrix: Tensor) -> None:
        if not recipe.rotation:
            raise refusal(
                f"{layer!r}, which is stored with a rotation that the config does not give it",
                f"name it among the targets of the transform {HADAMARD!r}",
            )
        if not state.is_hadamard(matrix):
            raise refusal(f"the rotation of {layer!r}", "it is not Hadamard's matrix")

    def refuse_scale(scale: Tensor) -> None:
        raise refusal(f"{layer!r} with a {state.PRE_QUANT_SCALE}", "only dense layers have one")

    found: dict[str, Take] = {MATRIX: check_matrix, PRE_QUANT_SCALE: refuse_scale}
    if recipe.scheme.has_other_scales:  # our kernels find each token's scale themselves
        found["input_scale"] = lambda scale: None
    return found
