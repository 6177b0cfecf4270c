"""What the dense kernels can fuse, and how a gated product feeds the next one directly."""

from collections.abc import Mapping
from typing import Any

import torch

from mxfp4._backends.call import WEIGHT_OPERANDS, Call
from mxfp4._backends.gemm import Gemm
from mxfp4._backends.nvidia.operands import STAGED, Output, renamed
from mxfp4._backends.nvidia.staging import FRAGMENT_TOKENS, LONGEST_PER_TOKEN_SCALES_K
from mxfp4._core.integers import ceil_div
from mxfp4._core.layouts import SCALE_TILE_ROWS
from mxfp4._runtime.program import Launch, Program

_GATED = "gated"  # the scratch buffer between a chain's products


def can_fuse(gemm: Gemm) -> bool:
    """A gate's up rows must start a scale tile, and a norm's token must fit one CTA."""
    epilogue = gemm.epilogue
    if epilogue.glu and (not epilogue.weight_is_halves or gemm.outputs % SCALE_TILE_ROWS):
        return False
    return not gemm.prologue.norm or (gemm.x.is_float and gemm.k <= LONGEST_PER_TOKEN_SCALES_K)


def can_chain(call: Call) -> bool:
    """Whether the second product's staging would only rearrange what the gate makes.

    A token scale needs the whole row, which no one CTA of the first product has.
    """

    def suits(gemm: Gemm) -> bool:
        is_bf16 = gemm.x.format == "unquantized" and gemm.x.dtype == torch.bfloat16
        return is_bf16 and gemm.weight.is_shuffled and not gemm.prologue.rotation

    return all(map(suits, call.products)) and not call.products[-1].epilogue.glu


def _replaced(members: Any, name: str, value: object) -> Any:
    """With another value for each member of this name, however deep it lies."""
    if not isinstance(members, Mapping):
        return members
    return {k: value if k == name else _replaced(v, name, value) for k, v in members.items()}


def chained(first: Program, second: Program, tile_tokens: int) -> Program:
    """Drops the second's staging launch. The first must be built to write its tiles instead."""
    reciprocal = ceil_div(FRAGMENT_TOKENS << 31, max(tile_tokens, FRAGMENT_TOKENS))
    gated = Output(_GATED, "bias", 0, tile_tokens, reciprocal)._asdict()
    names = {name: f"second_{name}" for name in second.scratch} | {STAGED: _GATED}
    scratch = {names[name]: size for name, size in second.scratch.items()}
    names |= dict(zip(*WEIGHT_OPERANDS, strict=True))

    def writing_tiles(launch: Launch) -> Launch:
        return launch._replace(arguments=_replaced(launch.arguments, "out", gated))

    _, product = second.launches
    arguments = _replaced(renamed(product.arguments, names), "prefetches_weights", 0)
    launches = *map(writing_tiles, first.launches), product._replace(arguments=arguments)
    return Program(launches, first.scratch | scratch)
