"""The launches that run experts on sorted picks, round a back end's own product:

    stage_picks -> product -> [stage_picks] -> product -> sum_picks

A product alone skips the middle.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch

from mxfp4._backends.call import Call
from mxfp4._backends.enumerators import TYPE_NAMES
from mxfp4._backends.gemm import Epilogue, Gemm
from mxfp4._backends.nvidia import expert_operands as operands
from mxfp4._backends.nvidia.build import NvidiaKernel
from mxfp4._backends.nvidia.expert_operands import Rows, SortedPicks
from mxfp4._backends.nvidia.launches import WARP, Macros, gate_macros, operand_macros, with_output
from mxfp4._backends.nvidia.operands import Members
from mxfp4._backends.nvidia.staging import (
    K_BLOCK,
    LANE_VALUES,
    MOST_ROW_TRIPS,
    TOKEN_SCALE_BYTES,
    WARP_TILE,
    Tiles,
    can_rotate,
)
from mxfp4._core.integers import ceil_div, next_power_of_two, round_up
from mxfp4._core.memory import ALIGNMENT
from mxfp4._runtime.program import Launch, Program

COLUMN_FEATURES = 128
_STAGING_WARPS = 16
# stage_picks holds a row in one CTA's registers, and two counts for each expert in shared memory.
LONGEST_K = _STAGING_WARPS * WARP * MOST_ROW_TRIPS * LANE_VALUES
MOST_EXPERTS = 4096
# The picks' outputs are made and summed for as many columns at a time as fit in this.
COLUMNS_BYTES = 1 << 29

# Smaller tiles lose more to finding the scales of fp16 outputs than the fewer bytes gain.
_LEAST_SCALED_TOKENS = 64
_SUM_THREADS = 256
INDEX_BYTES, _GROUP_BYTES = 4, 8
# Every CTA of the sort reads all the ids. Counting this much for each keeps their number down.
_LEAST_PICK_BYTES = 4096


def suits_sorting(call: Call) -> bool:
    def suits(gemm: Gemm) -> bool:
        is_16_bit = gemm.x.dtype != torch.float32 and can_rotate(gemm)
        return is_16_bit and gemm.weight.is_shuffled and gemm.k <= LONGEST_K

    return call.first.groups <= MOST_EXPERTS and all(map(suits, call.products))


def pick_scratch_bytes(call: Call) -> int:
    """For a whole layer, beside its columns."""
    x_row, gated_row = (round_up(gemm.k, K_BLOCK) * gemm.x.dtype.itemsize for gemm in call.products)
    # W4A16 has only 16-bit tiles, so with them its second product's input is never staged again.
    is_staged_once = call.first.x.format == "unquantized" and gate_stages(call, Tiles(2, 0, False))
    rows = gated_row + max(0 if is_staged_once else gated_row, ceil_div(x_row, call.top_k))
    return max(_LEAST_PICK_BYTES, rows + rows // 16)  # the extra covers indices and parked sums


def gate_stages(call: Call, tiles: Tiles) -> bool:
    """Whether the first product's epilogue can stage the second's input."""
    if not (down := call.second) or tiles.value_bytes == 1 or down.prologue.rotation:
        return False
    return down.x.format != "mxfp4" and down.x.dtype == torch.bfloat16


def stage_picks(
    kernels: type[NvidiaKernel], gemm: Gemm, tiles: Tiles, arguments: Members, trips: int
) -> Launch:
    """Each row gets the warps to cover it in so many `trips`, or else a whole CTA."""
    threads = _STAGING_WARPS * WARP
    row_warps = min(next_power_of_two(ceil_div(gemm.k, WARP * LANE_VALUES * trips)), _STAGING_WARPS)
    kernel = kernels.of(
        "stage_picks",
        threads=threads,
        row_warps=row_warps,
        experts=gemm.groups,
        cores=tiles.cores(gemm),
        **operand_macros(replace(gemm, epilogue=Epilogue(torch.float32))),
    )
    ctas = arguments["sort_ctas"] + ceil_div(arguments["x"]["tokens"] * row_warps, _STAGING_WARPS)
    return Launch(kernel, arguments, (ctas, 1, 1), threads)


def _sort_ctas(picks: int) -> int:
    return ceil_div(picks, _STAGING_WARPS * WARP)


def _sort_scratch(count: int, picks: SortedPicks) -> dict[str, int]:
    return {
        picks.token_of_row: count * INDEX_BYTES,
        picks.row_of_pick: count * INDEX_BYTES,
        picks.groups: picks.most_groups * _GROUP_BYTES,
        picks.stored_warp_tiles: picks.most_groups * INDEX_BYTES,
    }


def sort_program(kernels: type[NvidiaKernel], call: Call, picks: SortedPicks) -> Program:
    """stage_picks with no row to stage. One kernel then serves all layers of so many experts."""
    count, device = call.first.m, call.device
    least = Gemm.dense(count, WARP_TILE, K_BLOCK, device, activations="unquantized")
    gemm = replace(least, groups=call.first.groups)
    arguments = operands.staging_operands(call, 0, Rows("x", 0), picks, _sort_ctas(count))
    launch = stage_picks(kernels, gemm, Tiles(2, 0, False), arguments | {"staged": None}, 1)
    return Program((launch,), _sort_scratch(count, picks))


def sum_picks(
    kernels: type[NvidiaKernel], call: Call, dtype: torch.dtype, rows: int, columns: range
) -> Launch:
    """Of columns with so many rows. For a product alone, it only restores the picks' order."""
    last, summed_picks = call.products[-1], call.top_k if call.second else 1
    kernel = kernels.of(
        "sum_picks",
        threads=_SUM_THREADS,
        features=COLUMN_FEATURES,
        shape_n=last.n,
        shape_k=last.k,
        input=TYPE_NAMES[dtype],
        output=TYPE_NAMES[call.first.epilogue.out_dtype],
        bias=TYPE_NAMES[None],
    )
    token_lanes = COLUMN_FEATURES * dtype.itemsize // ALIGNMENT
    grid = ceil_div(last.m // summed_picks * token_lanes, _SUM_THREADS), len(columns), 1
    arguments = operands.sum_operands(call, summed_picks, rows, columns.start)
    return Launch(kernel, arguments, grid, _SUM_THREADS)


@dataclass(frozen=True)
class SortedLaunches:
    kernels: type[NvidiaKernel]
    tiles: Tiles  # with the most tokens in a group
    width_step: int
    # Given which product it is, the most groups, the columns, SortedOperands and the shared macros.
    product: Callable[[int, int, int, Members, Macros], Launch]
    parked_bytes: int = 0
    # Only the device knows how many picks are kept. If they are fewer than `sparse_rows`, the
    # products of `sparse` get the groups. Both are launched, and one finds nothing to do.
    sparse: "SortedLaunches | None" = None
    sparse_rows: int = 0

    def _sorted_picks(self, call: Call) -> SortedPicks:
        return SortedPicks.for_call(call, self.width_step, self.tiles.tokens)

    def _lists(self, call: Call) -> list[tuple["SortedLaunches", SortedPicks]]:
        lists = [(self, self._sorted_picks(call))]
        if sparse := self.sparse:
            picks = sparse._sorted_picks(call).as_sparse(self.sparse_rows, call.first.groups)
            lists.append((sparse, picks))
        return lists

    def _column_dtype(self, call: Call) -> torch.dtype:
        """Of each pick's output. Rounding to it must not show beside the call's other roundings."""
        x = call.first.x
        if not call.second or x.dtype != torch.bfloat16:
            return torch.float32
        if x.format == "fp8":
            return torch.bfloat16
        return torch.float16 if self.tiles.tokens >= _LEAST_SCALED_TOKENS else torch.float32

    def _column_row_bytes(self, call: Call) -> int:
        """With the scales of columns.cuh."""
        dtype = self._column_dtype(call)
        scales = COLUMN_FEATURES // WARP_TILE if dtype == torch.float16 else 0
        return COLUMN_FEATURES * dtype.itemsize + scales

    def _staged_bytes(self, rows: int, k: int) -> int:
        return rows * round_up(k, K_BLOCK) * self.tiles.value_bytes

    def _stage(self, call: Call, product: int, x: Rows) -> Launch:
        gemm = call.products[product]
        sort_ctas = 0 if product else _sort_ctas(gemm.m)
        arguments = operands.staging_operands(call, product, x, self._sorted_picks(call), sort_ctas)
        for _, picks in self._lists(call)[1:]:
            arguments["sparse"] = {"sorted": picks._asdict(), "end_rows": self.sparse_rows}
        return stage_picks(self.kernels, gemm, self.tiles, arguments, MOST_ROW_TRIPS)

    def _multiply(self, call: Call, product: int, x: Rows, columns: range) -> Iterator[Launch]:
        """The sparse products are neighbours, as the second may start before the first ends."""
        gemm = call.products[product]
        if not gemm.epilogue.glu:
            gemm = with_output(gemm, self._column_dtype(call))
        macros: Macros = {
            "features": COLUMN_FEATURES,
            "is_second": product,
            "stages_output": gate_stages(call, self.tiles),
            **gate_macros(gemm),
            **operand_macros(gemm),
        }
        staged = (
            operands.GATED if product and gate_stages(call, self.tiles) else operands.STAGED_VALUES
        )
        out = operands.GATED if gemm.epilogue.glu else operands.COLUMNS
        for way, picks in self._lists(call)[:: -1 if product else 1]:
            arguments = operands.sorted_operands(call, product, x, staged, out, picks, columns)
            yield way.product(product, picks.most_groups, len(columns), arguments, macros)

    def program(self, call: Call) -> Program:
        picks, x = call.first.m, Rows("x", call.tokens)
        launches = [self._stage(call, 0, x)]
        staged_bytes, scratch = self._staged_bytes(x.tokens, call.first.k), {}
        if down := call.second:
            launches += self._multiply(call, 0, x, all_columns(call.first))
            x = Rows(operands.GATED, picks)
            scratch[operands.GATED] = picks * round_up(down.k, K_BLOCK) * down.x.dtype.itemsize
            if not gate_stages(call, self.tiles):
                launches.append(self._stage(call, 1, x))
                staged_bytes = max(staged_bytes, self._staged_bytes(picks, down.k))

        columns = all_columns(call.products[-1])
        column_bytes = picks * self._column_row_bytes(call)
        passes = ceil_div(len(columns), max(1, COLUMNS_BYTES // column_bytes))
        step = ceil_div(len(columns), passes)
        for some in (columns[first : first + step] for first in columns[::step]):
            launches += self._multiply(call, len(call.products) - 1, x, some)
            launches.append(sum_picks(self.kernels, call, self._column_dtype(call), picks, some))
        scratch |= {
            operands.STAGED_VALUES: staged_bytes,
            operands.COLUMNS: step * column_bytes,
            operands.PARKED: self.parked_bytes,
            operands.TOKEN_SCALES: picks * TOKEN_SCALE_BYTES,
        }
        for _, each in self._lists(call):
            scratch |= _sort_scratch(picks, each)
        return Program(tuple(launches), scratch)


def all_columns(gemm: Gemm) -> range:
    return range(ceil_div(gemm.n, COLUMN_FEATURES))
