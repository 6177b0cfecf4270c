"""The arguments of the experts' kernels, as members of their structs."""

from typing import NamedTuple

import torch

from mxfp4._backends.call import WEIGHT_OPERANDS, Call
from mxfp4._backends.enumerators import TYPE_NAMES
from mxfp4._backends.gemm import Gemm
from mxfp4._backends.nvidia.operands import Members, Output, Staging, activations
from mxfp4._core.integers import next_power_of_two

# Scratch buffers.
GATED = "gated"
COLUMNS = "columns"
PARKED = "parked"
STAGED_VALUES, TOKEN_SCALES = "staged_values", "token_scales"
TOKEN_OF_ROW, ROW_OF_PICK, GROUPS = "token_of_row", "row_of_pick", "groups"
STORED_WARP_TILES = "stored_warp_tiles"


class Rows(NamedTuple):
    """A product's input, as dense rows."""

    buffer: str
    tokens: int


class SortedPicks(NamedTuple):
    most_groups: int
    step_rows: int
    most_group_rows: int
    token_of_row: str = TOKEN_OF_ROW
    row_of_pick: str = ROW_OF_PICK
    groups: str = GROUPS
    stored_warp_tiles: str = STORED_WARP_TILES

    @classmethod
    def for_call(cls, call: Call, step_rows: int, most_group_rows: int) -> "SortedPicks":
        # At worst, every expert has a group that is not full.
        picks, experts = call.first.m, call.first.groups
        return cls(min(picks, picks // most_group_rows + experts), step_rows, most_group_rows)

    def as_sparse(self, end_rows: int, experts: int) -> "SortedPicks":
        """As a second list, for fewer picks than `end_rows`."""
        return self._replace(
            most_groups=min(self.most_groups, end_rows // self.most_group_rows + experts),
            groups=f"sparse_{self.groups}",
            stored_warp_tiles=f"sparse_{self.stored_warp_tiles}",
        )


def _activations(gemm: Gemm, x: Rows) -> Members:
    row_bytes = gemm.k * gemm.x.dtype.itemsize
    return activations(gemm) | {"values": x.buffer, "row_bytes": row_bytes, "tokens": x.tokens}


def _operands(call: Call, product: int, x: Rows, out: str, parked: int | str = 0) -> Members:
    codes, scales, bias = WEIGHT_OPERANDS[product]
    return {
        "x": _activations(call.products[product], x),
        "weights": {"codes": codes, "scales": scales},
        "out": Output(out, bias)._asdict(),
        "staging": Staging(parked)._asdict(),
        "schedule": None,
    }


def _routing(call: Call, top_k: int) -> Members:
    return {
        "ids": "ids",
        "weights": "routing_weights",
        "experts": call.first.groups,
        "picks": call.first.m,
        "top_k": top_k,
        "id_words": 2 if call.ids_dtype == torch.int64 else 1,
        "weight_type": TYPE_NAMES[call.routing_dtype],
    }


def pick_operands(call: Call, product: int, x: Rows, out: str) -> Members:
    return {"all": _operands(call, product, x, out), "routing": _routing(call, call.top_k)}


def staging_operands(
    call: Call, product: int, x: Rows, picks: SortedPicks, sort_ctas: int
) -> Members:
    return {
        "x": _activations(call.products[product], x),
        "staged": {"values": STAGED_VALUES, "token_scales": TOKEN_SCALES},
        "routing": _routing(call, call.top_k),
        "sorted": picks._asdict(),
        "sparse": None,
        "sort_ctas": sort_ctas,
    }


def sorted_operands(
    call: Call, product: int, x: Rows, staged: str, out: str, picks: SortedPicks, columns: range
) -> Members:
    return {
        "all": _operands(call, product, x, out, PARKED),
        "sorted": picks._asdict(),
        "staged": {"values": staged, "token_scales": TOKEN_SCALES},
        "picks": call.first.m,
        "first_column": columns.start,
        "columns": len(columns),
    }


def sum_operands(call: Call, summed_picks: int, rows: int, first_column: int) -> Members:
    return {
        "routing": _routing(call, summed_picks),
        "row_of_pick": ROW_OF_PICK,
        "columns": COLUMNS,
        "out": "out",
        "tokens": call.first.m // summed_picks,
        "rows": rows,
        "first_column": first_column,
    }


def pick_slots(call: Call) -> int:
    """An unsorted second product is built for a power of two of picks, and skips the spare ones."""
    return next_power_of_two(call.top_k)
