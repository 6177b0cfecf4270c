"""The inputs that a model is calibrated on, and calls of modules as values."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

# Batches of token ids are cut into pieces of about this size, which bounds activations and logits.
_PIECE_TOKENS = 1024
_PROBE_TOKENS = 64
_MASK = "attention_mask"


def first_tensor(tree: object) -> Tensor | None:
    return next((leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)), None)


def with_first_tensor(tree: Any, tensor: Tensor) -> Any:
    leaves, structure = tree_flatten(tree)
    leaves[next(i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor))] = tensor
    return tree_unflatten(leaves, structure)


def working(tensor: Tensor, device: torch.device, copies: bool = False) -> Tensor:
    """On the device, and in float32 if it is floating."""
    return tensor.to(device, torch.float32 if tensor.is_floating_point() else None, copy=copies)


@dataclass(frozen=True)
class Call:
    """A module's arguments. The first tensor among them is taken to be the hidden state."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def hidden(self) -> Tensor:
        tensor = first_tensor((self.args, self.kwargs))
        if tensor is None:
            raise ValueError("a module was called without any tensor")
        return tensor

    def map(self, change: Callable[[Tensor], Tensor]) -> Call:
        """With each tensor changed, and with copies of what a module may write in, like a cache."""

        def leaf(value: object) -> object:
            if isinstance(value, Tensor):
                return change(value)
            return value if callable(value) else copy.deepcopy(value)

        return Call(*tree_map(leaf, (self.args, self.kwargs)))

    def given(self, hidden: Tensor) -> Call:
        return Call(*with_first_tensor((self.args, self.kwargs), hidden))

    def run(self, module: torch.nn.Module) -> Any:
        """Leaves the arguments fit for another call."""
        call = self.map(lambda tensor: tensor).given(self.hidden.clone())
        return module(*call.args, **call.kwargs)

    def hidden_after(self, module: torch.nn.Module) -> Tensor:
        hidden = first_tensor(self.run(module))
        if hidden is None:
            raise ValueError(f"{type(module).__name__} returns no tensor")
        return hidden

    def matches(self, other: Call) -> bool:
        """Whether all but the hidden state is known to be the same."""
        ours, structure = tree_flatten((self.args, self.kwargs))
        theirs, other_structure = tree_flatten((other.args, other.kwargs))
        return structure == other_structure and all(
            isinstance(b, Tensor) and (a is self.hidden or torch.equal(a, b))
            if isinstance(a, Tensor)
            else not isinstance(b, Tensor) and a == b
            for a, b in zip(ours, theirs, strict=True)
        )


class Batch(Call):
    """The arguments of the whole model."""

    @property
    def _is_text(self) -> bool:
        tensors = [t for t in tree_leaves((self.args, self.kwargs)) if isinstance(t, Tensor)]
        same = all(tensor.shape == self.hidden.shape for tensor in tensors)
        return same and self.hidden.ndim == 2 and not self.hidden.is_floating_point()

    @property
    def tokens(self) -> int:
        """With any padding."""
        hidden = self.hidden
        return hidden.numel() // (hidden.shape[-1] if hidden.is_floating_point() else 1)

    @property
    def unpadded_tokens(self) -> int:
        kept = self.unpadded(self.tokens)
        return self.tokens if kept is None else int(kept.sum())

    def unpadded(self, rows: int) -> Tensor | None:
        """Which of a layer's input rows are not padding, if there is a mask for as many."""
        mask = self.kwargs.get(_MASK)
        fits = isinstance(mask, Tensor) and mask.ndim == 2 and mask.numel() == rows
        return mask.flatten() != 0 if fits and mask is not None and not mask.all() else None

    def rows(self, tensor: Tensor) -> Tensor:
        """As [tokens, width], without the padding."""
        rows = tensor.reshape(-1, tensor.shape[-1])
        kept = self.unpadded(len(rows))
        return rows if kept is None else rows[kept]

    def _part(self, *index: slice) -> Batch:
        part = self.map(lambda tensor: tensor[index])
        return Batch(part.args, part.kwargs)

    def pieces(self) -> list[Batch]:
        if not self._is_text:
            return [self]
        count, length = self.hidden.shape
        step = max(1, _PIECE_TOKENS // length)
        return [self._part(slice(start, start + step)) for start in range(0, count, step)]

    def shortened(self) -> Batch:
        """Enough to show the model's structure."""
        if not self._is_text:
            return self
        mask = self.kwargs.get(_MASK)
        first = int(mask.flatten().ne(0).int().argmax()) if isinstance(mask, Tensor) else 0
        row, start = divmod(first, self.hidden.shape[1])
        return self._part(slice(row, row + 1), slice(start, start + _PROBE_TOKENS))


def _as_call(batch: object) -> Call:
    if isinstance(batch, Mapping):
        return Call((), {key: value for key, value in batch.items() if key != "labels"})
    return Call(tuple(batch) if isinstance(batch, tuple | list) else (batch,), {})


def read_batches(
    calibration: Iterable[Any], model: torch.nn.Module, device: torch.device
) -> Iterator[Batch]:
    advice = "pass the model's inputs, such as [tokenizer(text, return_tensors='pt'), ...]"
    if isinstance(calibration, Tensor | Mapping):
        calibration = [calibration]
    if isinstance(calibration, str | bytes) or not isinstance(calibration, Iterable):
        raise TypeError(f"calibration is a {type(calibration).__name__}; {advice}")
    config: Any = getattr(model, "config", None)
    has_cache = hasattr(config, "get_text_config") and hasattr(
        config.get_text_config(), "use_cache"
    )
    for number, batch in enumerate(calibration):
        call = _as_call(batch).map(lambda tensor: working(tensor.detach(), device, copies=True))
        if first_tensor((call.args, call.kwargs)) is None:
            raise TypeError(f"calibration batch {number} holds no tensor; {advice}")
        if call.hidden.numel():
            extra = {"use_cache": False} if has_cache else {}
            yield from Batch(call.args, call.kwargs | extra).pieces()
