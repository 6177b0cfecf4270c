"""The ways to run experts, as pure functions.

    unsorted:  experts_split_k -> experts_split_k
    few:       experts_few -> experts_few -> sum_picks
    sorted:    stage_picks -> experts_persistent -> [stage_picks] -> experts_persistent -> sum_picks

A product alone takes the first or the last, and skips its middle.
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from mxfp4._backends.call import Call
from mxfp4._backends.gemm import Gemm
from mxfp4._backends.hopper.build import CudaKernel
from mxfp4._backends.hopper.launches import SM_SHARED_BYTES, spread_over
from mxfp4._backends.hopper.plans import PERSISTENT_FEATURES, Ring, SplitKPlan
from mxfp4._backends.nvidia import expert_operands as operands
from mxfp4._backends.nvidia.expert_operands import Rows, SortedPicks, pick_slots
from mxfp4._backends.nvidia.launches import (
    CTA_RESERVED_BYTES,
    WARP,
    Macros,
    gate_macros,
    with_output,
)
from mxfp4._backends.nvidia.operands import Members
from mxfp4._backends.nvidia.sorted_experts import (
    COLUMN_FEATURES,
    INDEX_BYTES,
    SortedLaunches,
    all_columns,
    gate_stages,
    sum_picks,
)
from mxfp4._backends.nvidia.staging import FRAGMENT_TOKENS, K_BLOCK, Tiles
from mxfp4._core.integers import ceil_div, round_up
from mxfp4._runtime.program import Launch, Program

# Larger tiles lose more to the fence before each count than the earlier start gains.
_MOST_COUNTED_TOKENS = 32
MOST_FEW_PICKS = 128
_LIST_BYTES = 560
# With larger tiles, a call lasts long enough to afford two more launches that may find no work.
_MOST_TOKENS_WITHOUT_SPARSE = 64


class Tiling(NamedTuple):
    """The first fields of a SortedPlan."""

    value_bytes: int
    tokens: int
    width_step: int
    ctas_per_sm: int


# It waits on the weights, and so takes the 16-bit loop in any mode, which needs fewer registers.
SMALLEST_TILING = Tiling(value_bytes=2, tokens=32, width_step=16, ctas_per_sm=2)
MOST_SMALLEST_ROWS = 16  # of the mean expert


@dataclass(frozen=True)
class UnsortedPlan:
    """experts_split_k.cu. The plans are fused, for one token."""

    sms: int
    first: SplitKPlan
    second: SplitKPlan | None = None  # for the K of all the slots together

    @property
    def _shared_slots(self) -> tuple[int, int]:
        """Of each product, as in slot.cuh."""
        return 0, 0

    def program(self, call: Call) -> Program:
        gemm, plan, down = call.first, self.first, call.second
        slots = self._shared_slots[0] or call.top_k
        first = plan.launch(
            "experts_split_k",
            gemm,
            operands.pick_operands(
                call, 0, Rows("x", call.tokens), operands.GATED if down else "out"
            ),
            (slots * plan.cluster_blocks, ceil_div(gemm.n, plan.features), call.tokens),
            1,
            sums_picks=False,
            shared_slots=self._shared_slots[0],
            **gate_macros(gemm),
        )
        if not (down and self.second):
            return Program((first,), {})
        second = self.second.launch(
            "experts_split_k",
            with_output(down, gemm.x.dtype),
            operands.pick_operands(call, 1, Rows(operands.GATED, down.m), "out"),
            (self.second.cluster_blocks, ceil_div(down.n, self.second.features), call.tokens),
            self._shared_slots[1] or pick_slots(call),
            sums_picks=True,
            shared_slots=self._shared_slots[1],
            **gate_macros(down),
        )
        launches = tuple(spread_over(launch, self.sms) for launch in (first, second))
        return Program(launches, {operands.GATED: down.m * down.k * down.x.dtype.itemsize})


@dataclass(frozen=True)
class SharedSlotsPlan(UnsortedPlan):
    """For a rank that keeps about one of a token's picks."""

    first_slots: int = 1

    @property
    def _shared_slots(self) -> tuple[int, int]:
        return self.first_slots, 1


@dataclass(frozen=True)
class FewPicksPlan:
    """experts_few.cu. The plans are fused, for one fragment of tokens, and fill an SM."""

    sms: int
    first: SplitKPlan
    second: SplitKPlan

    def _product(self, call: Call, index: int, x: Rows, out: str, groups: int) -> Launch:
        plan, gemm = (self.first, self.second)[index], call.products[index]
        shared_bytes = few_shared_bytes(plan, gemm)
        arguments = operands.pick_operands(call, index, x, out)
        arguments |= {"row_of_pick": operands.ROW_OF_PICK, "rows": groups * FRAGMENT_TOKENS}
        ctas = min(self.sms, groups * ceil_div(gemm.n, plan.features))
        launch = plan.launch(
            "experts_few",
            gemm,
            arguments,
            (ctas, 1, 1),
            1,
            experts=gemm.groups,
            column_features=COLUMN_FEATURES,
            all_shared_bytes=shared_bytes,
            **gate_macros(gemm),
        )
        return launch._replace(shared_bytes=shared_bytes)

    def program(self, call: Call) -> Program:
        _, down = call.products
        groups = SortedPicks.for_call(call, FRAGMENT_TOKENS, FRAGMENT_TOKENS).most_groups
        rows, columns = groups * FRAGMENT_TOKENS, all_columns(down)
        launches = (
            self._product(call, 0, Rows("x", call.tokens), operands.GATED, groups),
            self._product(call, 1, Rows(operands.GATED, rows), operands.COLUMNS, groups),
            sum_picks(CudaKernel, call, torch.float32, rows, columns),
        )
        scratch = {
            operands.GATED: rows * down.k * down.x.dtype.itemsize,
            operands.COLUMNS: rows * len(columns) * COLUMN_FEATURES * torch.float32.itemsize,
            operands.ROW_OF_PICK: down.m * INDEX_BYTES,
        }
        return Program(launches, scratch)


def few_shared_bytes(plan: SplitKPlan, gemm: Gemm) -> int:
    """With pick_groups.cuh's: a bit for each pick of each expert, and the list."""
    return round_up(plan.shared_bytes(gemm.k), 16) + gemm.groups * MOST_FEW_PICKS // 8 + _LIST_BYTES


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
            tiles, PERSISTENT_FEATURES, most_bytes, round_up(self.tokens, WARP) * INDEX_BYTES
        )

    def _launches(self, call: Call) -> SortedLaunches:
        ring, most_ctas = self._ring, self.sms * self.ctas_per_sm

        def product(
            index: int, groups: int, columns: int, arguments: Members, macros: Macros
        ) -> Launch:
            gemm = call.products[index]
            kernel = CudaKernel.of(
                "experts_persistent",
                tokens=self.tokens,
                width_step=self.width_step,
                ctas_per_sm=self.ctas_per_sm,
                stages=ring.stages,
                split_grain=ceil_div(gemm.k, K_BLOCK),
                shared_bytes=ring.shared_bytes,
                cores=ring.tiles.cores(gemm),
                has_long_runs=False,  # they would gain under 5%
                counts_tiles=gate_stages(call, ring.tiles) and self.tokens <= _MOST_COUNTED_TOKENS,
                **macros,
            )
            grid = min(groups * columns, most_ctas), 1, 1
            return Launch(kernel, arguments, grid, ring.threads, ring.shared_bytes)

        parked_bytes = ring.parked_bytes(call.first, most_ctas)
        return SortedLaunches(CudaKernel, ring.tiles, self.width_step, product, parked_bytes)

    def program(self, call: Call) -> Program:
        launches, smallest = self._launches(call), SortedPlan(*SMALLEST_TILING, self.sms)
        if call.second and self.value_bytes == 2 and self.tokens > _MOST_TOKENS_WITHOUT_SPARSE:
            sparse, rows = smallest._launches(call), MOST_SMALLEST_ROWS * call.first.groups + 1
            parked_bytes = max(launches.parked_bytes, sparse.parked_bytes)
            launches = replace(launches, parked_bytes=parked_bytes, sparse=sparse, sparse_rows=rows)
        return launches.program(call)


ExpertPlan = UnsortedPlan | FewPicksPlan | SortedPlan
