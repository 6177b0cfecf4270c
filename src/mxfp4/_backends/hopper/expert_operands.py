"""The argument structs of the experts' kernels. Each function mirrors the struct of its name."""

from typing import NamedTuple

import torch

from mxfp4._backends.gemm import Gemm
from mxfp4._backends.hopper.operands import (
    ACTIVATIONS_FORMAT,
    OPERANDS_FORMAT,
    Schedule,
    Staging,
    rule_carry,
)
from mxfp4._backends.moe import Moe
from mxfp4._runtime.program import Arguments

# Scratch buffers.
GATED = "gated"
COLUMNS = "columns"
PARKED = "parked"
STAGED_VALUES, TOKEN_SCALES = "staged_values", "token_scales"
TOKEN_OF_ROW, ROW_OF_PICK, GROUPS = "token_of_row", "row_of_pick", "groups"
STORED_WARP_TILES = "stored_warp_tiles"

# The values of `Type`, in operands.cuh.
_TYPE_NUMBERS = {None: 0, torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}
_ROUTING_FORMAT = "QQ IIIII4x"
_SORTED_PICKS_FORMAT = "QQQQ III4x"

Values = tuple[int | str, ...]


class Rows(NamedTuple):
    """A product's input, as dense rows."""

    buffer: str
    tokens: int


class SortedPicks(NamedTuple):
    most_groups: int
    step_rows: int
    most_group_rows: int

    @property
    def values(self) -> Values:
        return TOKEN_OF_ROW, ROW_OF_PICK, GROUPS, STORED_WARP_TILES, *self


def _activations(gemm: Gemm, x: Rows) -> Values:
    return x.buffer, 0, gemm.k * gemm.x.dtype.itemsize, x.tokens, rule_carry(gemm)


def _operands(moe: Moe, product: int, x: Rows, out: str, parked: int | str = 0) -> Values:
    weights = f"codes_{product}", f"scales_{product}"
    activations = _activations(moe.products[product], x)
    return *activations, *weights, out, f"bias_{product}", *Staging(parked), *Schedule()


def _routing(moe: Moe, top_k: int) -> Values:
    id_words = moe.ids_dtype.itemsize // torch.int32.itemsize
    sizes = moe.first.groups, moe.first.m, top_k, id_words
    return "ids", "routing_weights", *sizes, _TYPE_NUMBERS[moe.routing_dtype]


def pick_operands(moe: Moe, product: int, x: Rows, out: str) -> Arguments:
    values = *_operands(moe, product, x, out), *_routing(moe, moe.top_k)
    return Arguments(values, f"={OPERANDS_FORMAT} {_ROUTING_FORMAT}")


def staging_operands(
    moe: Moe, product: int, x: Rows, picks: SortedPicks, sort_ctas: int
) -> Arguments:
    rows = *_activations(moe.products[product], x), STAGED_VALUES, TOKEN_SCALES
    return Arguments(
        (*rows, *_routing(moe, moe.top_k), *picks.values, sort_ctas),
        f"={ACTIVATIONS_FORMAT} QQ {_ROUTING_FORMAT} {_SORTED_PICKS_FORMAT} I4x",
    )


def sorted_operands(
    moe: Moe, product: int, x: Rows, staged: str, out: str, picks: SortedPicks, columns: range
) -> Arguments:
    values = *_operands(moe, product, x, out, PARKED), *picks.values, staged, TOKEN_SCALES
    return Arguments(
        (*values, moe.first.m, columns.start, len(columns)),
        f"={OPERANDS_FORMAT} {_SORTED_PICKS_FORMAT} QQ III4x",
    )


def sum_operands(moe: Moe, summed_picks: int, first_column: int) -> Arguments:
    sums = moe.first.m // summed_picks
    values = *_routing(moe, summed_picks), ROW_OF_PICK, COLUMNS, "out", sums, first_column
    return Arguments(values, f"={_ROUTING_FORMAT} QQQ II")
