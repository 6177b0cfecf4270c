"""How checkpoints store a layer's experts. Below the module's name, a weight or bias is one of:

    7.gate_proj, 7.up_proj, 7.down_proj     one expert's. We write these, or w1, w3 and w2
    7.gate_up_proj                          one expert's, with rows in the model's own order
    gate_proj, gate_up_proj, ...            all the experts', stacked
    gate_up, down                           an `Experts` state dict's: stacked, with gates first

gpt-oss is published with `gate_up_proj_blocks` and `_scales`, which are stacked and interleaved.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mxfp4._checkpoints.files import CheckpointError, Entry, check_shape
from mxfp4._core.experts import alternate
from mxfp4._core.format import BLOCK_BYTES
from mxfp4._layers import state
from mxfp4._layers.float_experts import DOWN, GATE_UP


class Spelling(NamedTuple):
    """What a family calls an expert's three layers."""

    gate: str
    up: str
    down: str


USUAL, MIXTRAL = Spelling("gate_proj", "up_proj", DOWN), Spelling("w1", "w3", "w2")
OUR_GATE_UP, OUR_DOWN = "gate_up", "down"

_PARTS = dict(zip((*USUAL, *MIXTRAL), 2 * USUAL, strict=True))
_PARTS |= {GATE_UP: GATE_UP, OUR_GATE_UP: OUR_GATE_UP, OUR_DOWN: DOWN}
_NAME = re.compile(
    r"(?P<module>.+?)(?:(?<=experts)\.experts)?(?:\.(?P<expert>\d+))?"
    rf"\.(?P<part>{'|'.join(_PARTS)})(?:\.weight|(?P<bias>\.bias))?"
)


class Piece(NamedTuple):
    """Where a stored tensor belongs."""

    parameter: str  # of the float module
    part: str
    expert: int | None  # None if it holds them all


def piece_of(name: str) -> Piece | None:
    if not (match := _NAME.fullmatch(name)):
        return None
    part, expert = _PARTS[match["part"]], match["expert"]
    parameter = (DOWN if part == DOWN else GATE_UP) + ("_bias" if match["bias"] else "")
    return Piece(f"{match['module']}.{parameter}", part, None if expert is None else int(expert))


def check_pieces(pieces: Sequence[Piece], entries: Sequence[Entry], shape: Sequence[int]) -> None:
    """Raises unless they make up one parameter of this shape: [E, N, K], or [E, N] for a bias."""
    (count, rows, *rest), first = shape, pieces[0]
    halves = USUAL.gate, USUAL.up
    parts = halves if first.part in halves else (first.part,)
    experts: Sequence[int | None] = [None] if first.expert is None else range(count)
    missing = {first._replace(part=part, expert=e): None for part in parts for e in experts}
    expected = (*([count] if first.expert is None else []), rows // len(parts), *rest)
    for piece, entry in zip(pieces, entries, strict=True):
        if missing.pop(piece, True):
            raise CheckpointError(
                entry.file,
                f"{entry.name!r} does not fit beside {entries[0].name!r} in {count} experts",
            )
        check_shape(entry.file, repr(entry.name), entry.shape, expected)
    for piece in missing:
        whose = "" if piece.expert is None else f"expert {piece.expert}'s "
        raise CheckpointError(
            entries[0].file, f"{first.parameter!r} needs {whose}{piece.part}, which is missing"
        )


def join(pieces: Sequence[Piece], interleaved: bool, tensors: Sequence[Tensor]) -> Tensor:
    """Joins the codes, scales or floats of checked pieces, with rows in the module's order."""
    # As it happens, gate_proj sorts before up_proj.
    order = sorted(range(len(pieces)), key=lambda i: (pieces[i].expert or 0, pieces[i].part))
    ordered, first = [tensors[i] for i in order], pieces[order[-1]]
    if first.expert is None:
        whole = torch.cat(ordered, 1) if len(ordered) > 1 else ordered[0]
    else:
        whole = torch.unflatten(torch.cat(ordered), 0, (first.expert + 1, -1))
    return alternate(whole) if interleaved and first.part not in (GATE_UP, DOWN) else whole


def per_expert(module: str, tensors: Mapping[str, Tensor], names: Spelling) -> dict[str, Tensor]:
    """Some or all of an `Experts` state dict, as compressed-tensors and vLLM name it."""
    result = {}
    for key, tensor in tensors.items():
        product, _, kind = key.partition(".")
        parts = (names.gate, names.up) if product == OUR_GATE_UP else (names.down,)
        if kind == state.ROTATION:  # each layer has a copy
            count = len(tensors[f"{product}.{state.CODES}"])
            tensor = tensor.repeat(count, len(parts), 1)
        for expert, rows in enumerate(tensor):
            for part, value in zip(parts, rows.chunk(len(parts)), strict=True):
                # safetensors stores no tensors that share memory.
                result[f"{module}.{expert}.{part}.{kind}"] = value.clone()
    return result


def as_published(module: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The same, as gpt-oss is published. It has no rotation."""
    result = {}
    for key, tensor in tensors.items():
        product, _, kind = key.partition(".")
        name, rows = (GATE_UP, alternate(tensor)) if product == OUR_GATE_UP else (DOWN, tensor)
        ending = {state.CODES: "blocks", state.SCALES: "scales", "bias": "bias"}[kind]
        rows = torch.unflatten(rows, -1, (-1, BLOCK_BYTES)) if kind == state.CODES else rows
        result[f"{module}.{name}_{ending}"] = rows.contiguous()
    return result
