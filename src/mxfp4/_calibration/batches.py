"""The inputs that a model is calibrated on, and calls of modules as values."""

from __future__ import annotations

import copy
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_leaves, tree_map

# Batches of token ids are cut into pieces of about this size, which bounds activations and logits.
_PIECE_TOKENS = 1024
_IGNORED_LABEL = -100
_ADVICE = "pass the model's inputs, such as [tokenizer(text, return_tensors='pt'), ...]"


def tensors_in(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def working(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy on the device, in float32 if it is floating."""
    dtype = torch.float32 if tensor.is_floating_point() else None
    return tensor.detach().to(device, dtype, copy=True)


@dataclass(frozen=True, eq=False)
class Call:
    """A module's arguments."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    @property
    def hidden(self) -> Tensor:
        """The first tensor, which is the hidden state if the module has one."""
        return next(iter(self.tensors), torch.empty(0))

    def copy(self, copy_tensor: Callable[[Tensor], Tensor] = torch.clone) -> Call:
        """One that a module may write in, be it in a tensor or in a cache, leaving this one be."""

        def leaf(value: object) -> object:
            if isinstance(value, Tensor):
                return copy_tensor(value)
            return value if callable(value) else copy.deepcopy(value)

        return Call(*tree_map(leaf, (self.args, self.kwargs)))

    def run(self, module: Module) -> Any:
        return module(*self.args, **self.kwargs)


@dataclass(frozen=True, eq=False)
class Batch:
    """A call of the whole model."""

    call: Call
    number: int  # among those that the caller gave
    tokens: int  # without any padding
    masks: list[Tensor]  # true for each token that is not padding. A decoder has its own

    def unpadded(self, rows: int) -> Tensor | None:
        """Which of a layer's input rows are not padding, if there is a mask for as many."""
        masks = [mask.flatten() for mask in self.masks if mask.numel() == rows]
        return None if not masks or (kept := torch.stack(masks).any(0)).all() else kept

    def rows(self, tensor: Tensor) -> Tensor:
        """As [tokens, width], without the padding."""
        rows = tensor.reshape(-1, tensor.shape[-1])
        kept = self.unpadded(len(rows))
        return rows if kept is None else rows[kept]

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise ValueError(
                f"a float32 copy of the model cannot run calibration batch {self.number}: {error}"
            ) from error


def _parameter_names(model: Module) -> list[str]:
    """Those of its `forward`, or of the model inside if that only passes `*args` on."""
    for module in model.modules():
        parameters = inspect.signature(module.forward).parameters.values()
        if names := [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]:
            return names
    return []


def _decoder_ids(model: Any, targets: Tensor) -> Tensor:
    """What a decoder is given while it learns to write these tokens."""
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        ids: Tensor = model.prepare_decoder_input_ids_from_labels(labels=targets)
        return ids
    start = getattr(model.config, "decoder_start_token_id", None) or 0
    return torch.nn.functional.pad(targets[:, :-1].clamp(min=0), (1, 0), value=start)


def _batch(model: Module, names: list[str], call: Call, number: int) -> Batch:
    named = dict(zip(names, call.args, strict=False)) | call.kwargs
    kwargs = {name: value for name, value in call.kwargs.items() if name != "labels"}
    ids, labels = named.get("input_ids"), named.get("labels")
    mask, decoder_mask = named.get("attention_mask"), named.get("decoder_attention_mask")

    config: Any = getattr(model, "config", None)
    if hasattr(config, "get_text_config") and hasattr(config.get_text_config(), "use_cache"):
        kwargs["use_cache"] = False
    lacks_decoder_input = getattr(config, "is_encoder_decoder", False) and all(
        named.get(name) is None for name in ("decoder_input_ids", "decoder_inputs_embeds")
    )
    if lacks_decoder_input and labels is not None:
        kwargs["decoder_input_ids"] = _decoder_ids(model, labels)
        decoder_mask = labels != _IGNORED_LABEL
    elif lacks_decoder_input and ids is not None and "decoder_input_ids" in names:
        kwargs["decoder_input_ids"] = _decoder_ids(model, ids)  # it repeats the encoder's text

    masks = [each != 0 for each in tensors_in((mask, decoder_mask)) if each.ndim == 2]
    first = call.hidden if ids is None else ids
    tokens = first.shape[:-1].numel() if first.is_floating_point() else first.numel()
    if masks and masks[0].numel() == tokens:
        tokens = int(masks[0].sum())
    return Batch(Call(call.args, kwargs), number, tokens, masks)


def _pieces(call: Call) -> Iterator[Call]:
    """Only token ids and their like are known to have one sequence in each row."""
    first = call.hidden
    is_text = first.ndim == 2 and not first.is_floating_point()
    if not is_text or any(each.ndim != 2 or len(each) != len(first) for each in call.tensors):
        yield call
        return
    step = max(1, _PIECE_TOKENS // first.shape[1])
    for start in range(0, len(first), step):
        yield call.copy(operator.itemgetter(slice(start, start + step)))


def read_batches(calibration: Iterable[Any], model: Module, device: torch.device) -> list[Batch]:
    if isinstance(calibration, Tensor | Mapping):
        calibration = [calibration]
    if isinstance(calibration, str | bytes) or not isinstance(calibration, Iterable):
        raise TypeError(f"calibration is a {type(calibration).__name__}; {_ADVICE}")
    names, batches = _parameter_names(model), []
    for number, given in enumerate(calibration):
        if isinstance(given, Mapping):
            call = Call((), dict(given))
        else:
            call = Call(tuple(given) if isinstance(given, tuple | list) else (given,), {})
        if not call.tensors:
            raise TypeError(f"calibration batch {number} holds no tensor; {_ADVICE}")
        if call.hidden.numel():
            pieces = _pieces(call.copy(lambda tensor: working(tensor, device)))
            batches += [_batch(model, names, piece, number) for piece in pieces]
    return batches
