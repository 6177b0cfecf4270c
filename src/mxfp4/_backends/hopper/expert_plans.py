"""The two ways to run experts, as pure functions.

    unsorted:  experts_split_k -> experts_split_k
    sorted:    stage_picks -> experts_persistent -> [stage_picks] -> experts_persistent -> sum_picks

A product alone skips the middle of each.
"""

import functools
from dataclasses import dataclass, replace

import torch

from mxfp4._backends.call import Call
from mxfp4._backends.enumerators import TYPE_NAMES
from mxfp4._backends.gemm import Epilogue, Gemm
from mxfp4._backends.hopper import expert_operands as operands
from mxfp4._backends.hopper.build import CudaKernel
from mxfp4._backends.hopper.expert_operands import Rows, SortedPicks
from mxfp4._backends.hopper.launches import (
    CTA_RESERVED_BYTES,
    SM_SHARED_BYTES,
    WARP,
    Macros,
    operand_macros,
    spread_over,
)
from mxfp4._backends.hopper.plans import PERSISTENT_FEATURES, Ring, SplitKPlan
from mxfp4._backends.hopper.staging import (
    K_BLOCK,
    LANE_VALUES,
    MOST_ROW_TRIPS,
    TOKEN_SCALE_BYTES,
    WARP_TILE,
    Tiles,
)
from mxfp4._core.experts import SwiGLU
from mxfp4._core.integers import ceil_div, next_power_of_two, round_up
from mxfp4._core.memory import ALIGNMENT
from mxfp4._runtime.program import Launch, Program

_STAGING_WARPS = 16
# stage_picks holds a row in one CTA's registers, and two counts for each expert in shared memory.
LONGEST_K = _STAGING_WARPS * WARP * MOST_ROW_TRIPS * LANE_VALUES
MOST_EXPERTS = 4096
# The picks' outputs are made and summed for as many columns at a time as fit in this.
COLUMNS_BYTES = 1 << 29

# Larger tiles lose more to the fence before each count than the earlier start gains.
_MOST_COUNTED_TOKENS = 32
# Smaller tiles lose more to finding the scales of fp16 outputs than the fewer bytes gain.
_LEAST_SCALED_TOKENS = 64
_SUM_THREADS = 256
_INDEX_BYTES, _GROUP_BYTES = 4, 8


def _gate_macros(gemm: Gemm) -> Macros:
    glu, largest = gemm.epilogue.glu or SwiGLU(), torch.finfo(torch.float32).max
    constants = {"alpha": glu.alpha, "limit": glu.limit or 0.0, "up_offset": glu.up_offset}
    return {
        "gated": gemm.epilogue.glu is not None,
        "bias_is_halves": gemm.epilogue.bias_is_halves,
        **{name: repr(max(-largest, min(value, largest))) for name, value in constants.items()},
    }


def _with_output(gemm: Gemm, dtype: torch.dtype) -> Gemm:
    return replace(gemm, epilogue=replace(gemm.epilogue, out_dtype=dtype))


def pick_slots(call: Call) -> int:
    """An unsorted second product is built for a power of two of picks, and skips the spare ones."""
    return next_power_of_two(call.top_k)


@dataclass(frozen=True)
class UnsortedPlan:
    """experts_split_k.cu. The plans are fused, for one token."""

    sms: int
    first: SplitKPlan
    second: SplitKPlan | None = None  # for the K of all the slots together

    def program(self, call: Call) -> Program:
        gemm, plan, down = call.first, self.first, call.second
        first = plan.launch(
            "experts_split_k",
            gemm,
            operands.pick_operands(
                call, 0, Rows("x", call.tokens), operands.GATED if down else "out"
            ),
            (call.top_k * plan.cluster_blocks, ceil_div(gemm.n, plan.features), call.tokens),
            1,
            sums_picks=False,
            **_gate_macros(gemm),
        )
        if not (down and self.second):
            return Program((first,), {})
        second = self.second.launch(
            "experts_split_k",
            _with_output(down, gemm.x.dtype),
            operands.pick_operands(call, 1, Rows(operands.GATED, down.m), "out"),
            (self.second.cluster_blocks, ceil_div(down.n, self.second.features), call.tokens),
            pick_slots(call),
            sums_picks=True,
            **_gate_macros(down),
        )
        launches = tuple(spread_over(launch, self.sms) for launch in (first, second))
        return Program(launches, {operands.GATED: down.m * down.k * down.x.dtype.itemsize})


@dataclass(frozen=True)
class SortedPlan:
    """experts_persistent.cu, with the kernels round it."""

    value_bytes: int  # as in Tiles
    tokens: int  # the most in a tile
    width_step: int
    ctas_per_sm: int
    sms: int

    @functools.cached_property
    def _ring(self) -> Ring:
        tiles = Tiles(self.value_bytes, self.tokens, per_token_scales=self.value_bytes == 1)
        most_bytes = SM_SHARED_BYTES // self.ctas_per_sm - CTA_RESERVED_BYTES
        return Ring(
            tiles, PERSISTENT_FEATURES, most_bytes, round_up(self.tokens, WARP) * _INDEX_BYTES
        )

    def _sorted_picks(self, call: Call) -> SortedPicks:
        # At worst, every expert has a group that is not full.
        picks, experts = call.first.m, call.first.groups
        return SortedPicks(min(picks, picks // self.tokens + experts), self.width_step, self.tokens)

    def _gate_stages(self, call: Call) -> bool:
        """Whether the first product's epilogue can stage the second's input."""
        if not (down := call.second) or self.value_bytes == 1 or down.prologue.rotation:
            return False
        return down.x.format != "mxfp4" and down.x.dtype == torch.bfloat16

    def _column_dtype(self, call: Call) -> torch.dtype:
        """Of each pick's output. Rounding to it must not show beside the call's other roundings."""
        x = call.first.x
        if not call.second or x.dtype != torch.bfloat16:
            return torch.float32
        if x.format == "fp8":
            return torch.bfloat16
        return torch.float16 if self.tokens >= _LEAST_SCALED_TOKENS else torch.float32

    def _column_row_bytes(self, call: Call) -> int:
        """With the scales of columns.cuh."""
        dtype = self._column_dtype(call)
        scales = PERSISTENT_FEATURES // WARP_TILE if dtype == torch.float16 else 0
        return PERSISTENT_FEATURES * dtype.itemsize + scales

    def _staged_bytes(self, rows: int, k: int) -> int:
        return rows * round_up(k, K_BLOCK) * self.value_bytes

    def _stage(self, call: Call, product: int, x: Rows) -> Launch:
        gemm, threads = call.products[product], _STAGING_WARPS * WARP
        row_warps = next_power_of_two(ceil_div(gemm.k, WARP * LANE_VALUES * MOST_ROW_TRIPS))
        kernel = CudaKernel.of(
            "stage_picks",
            threads=threads,
            row_warps=row_warps,
            experts=gemm.groups,
            cores=self._ring.tiles.cores(gemm),
            **operand_macros(replace(gemm, epilogue=Epilogue(torch.float32))),
        )
        sort_ctas = 0 if product else ceil_div(gemm.m, threads)
        grid = sort_ctas + ceil_div(x.tokens * row_warps, _STAGING_WARPS), 1, 1
        arguments = operands.staging_operands(call, product, x, self._sorted_picks(call), sort_ctas)
        return Launch(kernel, arguments, grid, threads)

    def _multiply(self, call: Call, product: int, x: Rows, columns: range) -> Launch:
        gemm, ring, picks = call.products[product], self._ring, self._sorted_picks(call)
        if not gemm.epilogue.glu:
            gemm = _with_output(gemm, self._column_dtype(call))
        kernel = CudaKernel.of(
            "experts_persistent",
            tokens=self.tokens,
            width_step=self.width_step,
            ctas_per_sm=self.ctas_per_sm,
            features=ring.features,
            stages=ring.stages,
            split_grain=ceil_div(gemm.k, K_BLOCK),
            shared_bytes=ring.shared_bytes,
            cores=ring.tiles.cores(gemm),
            is_second=product,
            counts_tiles=self._gate_stages(call) and self.tokens <= _MOST_COUNTED_TOKENS,
            stages_output=self._gate_stages(call),
            **_gate_macros(gemm),
            **operand_macros(gemm),
        )
        staged = operands.GATED if product and self._gate_stages(call) else operands.STAGED_VALUES
        out = operands.GATED if gemm.epilogue.glu else operands.COLUMNS
        arguments = operands.sorted_operands(call, product, x, staged, out, picks, columns)
        grid = min(picks.most_groups * len(columns), self.sms * self.ctas_per_sm), 1, 1
        return Launch(kernel, arguments, grid, ring.threads, ring.shared_bytes)

    def _sum(self, call: Call, columns: range) -> Launch:
        """For a product alone, it only puts the rows back in the picks' order."""
        last, summed_picks = call.products[-1], call.top_k if call.second else 1
        kernel = CudaKernel.of(
            "sum_picks",
            threads=_SUM_THREADS,
            features=PERSISTENT_FEATURES,
            shape_n=last.n,
            shape_k=last.k,
            input=TYPE_NAMES[self._column_dtype(call)],
            output=TYPE_NAMES[call.first.epilogue.out_dtype],
            bias=TYPE_NAMES[None],
        )
        token_lanes = PERSISTENT_FEATURES * self._column_dtype(call).itemsize // ALIGNMENT
        grid = ceil_div(last.m // summed_picks * token_lanes, _SUM_THREADS), len(columns), 1
        arguments = operands.sum_operands(call, summed_picks, columns.start)
        return Launch(kernel, arguments, grid, _SUM_THREADS)

    def program(self, call: Call) -> Program:
        picks, x = call.first.m, Rows("x", call.tokens)
        launches = [self._stage(call, 0, x)]
        staged_bytes, scratch = self._staged_bytes(x.tokens, call.first.k), {}
        if down := call.second:
            launches.append(self._multiply(call, 0, x, _all_columns(call.first)))
            x = Rows(operands.GATED, picks)
            scratch[operands.GATED] = picks * round_up(down.k, K_BLOCK) * down.x.dtype.itemsize
            if not self._gate_stages(call):
                launches.append(self._stage(call, 1, x))
                staged_bytes = max(staged_bytes, self._staged_bytes(picks, down.k))

        columns, groups = _all_columns(call.products[-1]), self._sorted_picks(call).most_groups
        column_bytes = picks * self._column_row_bytes(call)
        passes = ceil_div(len(columns), max(1, COLUMNS_BYTES // column_bytes))
        step = ceil_div(len(columns), passes)
        for some in (columns[first : first + step] for first in columns[::step]):
            launches += self._multiply(call, len(call.products) - 1, x, some), self._sum(call, some)
        scratch |= {
            operands.STAGED_VALUES: staged_bytes,
            operands.COLUMNS: step * column_bytes,
            operands.PARKED: self._ring.parked_bytes(call.first, self.sms * self.ctas_per_sm),
            operands.TOKEN_SCALES: picks * TOKEN_SCALE_BYTES,
            operands.TOKEN_OF_ROW: picks * _INDEX_BYTES,
            operands.ROW_OF_PICK: picks * _INDEX_BYTES,
            operands.GROUPS: groups * _GROUP_BYTES,
            operands.STORED_WARP_TILES: groups * _INDEX_BYTES,
        }
        return Program(tuple(launches), scratch)


def _all_columns(gemm: Gemm) -> range:
    return range(ceil_div(gemm.n, PERSISTENT_FEATURES))


ExpertPlan = UnsortedPlan | SortedPlan
