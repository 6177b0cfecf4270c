"""The ways to run a call on experts. Tiles come from the dense planner."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from mxfp4._backends.call import WEIGHT_OPERANDS, Call
from mxfp4._backends.gemm import Gemm, Prologue
from mxfp4._backends.step_call import StepCall
from mxfp4._backends.triton import planner
from mxfp4._backends.triton.build import TritonKernel
from mxfp4._backends.triton.chips import Chip
from mxfp4._backends.triton.plans import Plan, Rows, codes_dtype, main_loop_constants, stage
from mxfp4._backends.triton.step_plans import gate_settings, id_words, sum_picks
from mxfp4._core.format import BLOCK
from mxfp4._core.integers import ceil_div, next_power_of_two
from mxfp4._core.memory import ALIGNMENT
from mxfp4._core.rotation import NORMALIZER, rotated_dtype
from mxfp4._runtime.program import Program

# So few picks seldom share an expert, so sorting them would save little.
_MOST_UNSORTED_PICKS = 8
_EXPERTS_PER_UNSORTED_PICK = 4
_SORTED_AT_ONCE = 512
_ROTATED_BLOCKS = 32
_ADDED_FEATURES = 256
_INDEX = torch.int32


def sorts_picks(gemm: Gemm) -> bool:
    most = max(_MOST_UNSORTED_PICKS, gemm.groups // _EXPERTS_PER_UNSORTED_PICK)
    return next_power_of_two(gemm.m) > most


def _as_multiplied(gemm: Gemm) -> Gemm:
    """A launch of its own rotates x."""
    if not gemm.prologue.rotation:
        return gemm
    return replace(gemm, x=replace(gemm.x, dtype=rotated_dtype(gemm.x.dtype)), prologue=Prologue())


def tile_plans(gemm: Gemm, chip: Chip) -> list[Plan]:
    """Those of one expert's likely rows against all the experts that are likely to be picked."""
    share = ceil_div(next_power_of_two(gemm.m), gemm.groups)
    rows = planner.covering_tile(share if sorts_picks(gemm) else 1)
    experts = gemm.groups if sorts_picks(gemm) else min(gemm.groups, _MOST_UNSORTED_PICKS)
    ranked = planner.ranked(replace(gemm, m=rows, n=gemm.n * experts, groups=1), chip)
    staged = gemm.x.format != "unquantized"
    suited = (plan for plan in ranked if plan.splits == 1 and plan.staged == staged)
    return sorted(suited, key=lambda plan: -plan.tokens)  # the best of the tallest first


def _dense_rows(dtype: torch.dtype, buffer: str, k: int) -> Rows:
    return Rows(dtype, buffer, 0, k * dtype.itemsize // ALIGNMENT)


def sort_program(call: Call, chip: Chip) -> Program:
    picks, experts = call.first.m, call.first.groups
    pointers = dict.fromkeys(("ids", "order", "starts"), _INDEX)
    kernel = TritonKernel.of(
        "sort_picks", chip, 4, 1, **pointers, EXPERTS=experts, TILE=_SORTED_AT_ONCE
    )
    launch = kernel.launch((experts, 1), *pointers, picks, id_words(call.ids_dtype))
    sizes = {"order": picks * _INDEX.itemsize, "starts": (experts + 1) * _INDEX.itemsize}
    return Program((launch,), sizes)


def _rotate(chip: Chip, m: int, k: int, source: Rows, name: str) -> tuple[Program, Rows]:
    dtype, blocks = rotated_dtype(source.dtype), m * k // BLOCK
    kernel = TritonKernel.of(
        "rotate",
        chip,
        2,
        x=source.dtype,
        out=dtype,
        NORMALIZER=NORMALIZER,
        TILE_BLOCKS=_ROTATED_BLOCKS,
    )
    launch = kernel.launch((ceil_div(blocks, _ROTATED_BLOCKS), 1), source.buffer, name, blocks)
    return Program((launch,), {name: m * k * dtype.itemsize}), _dense_rows(dtype, name, k)


def _product(call: Call, index: int, plan: Plan, chip: Chip, source: str, out: str) -> Program:
    gemm = call.products[index]
    picks_per_row = 1 if index else call.top_k
    rows, epilogue = gemm.m // picks_per_row, gemm.epilogue
    program, x = Program((), {}), _dense_rows(gemm.x.dtype, source, gemm.k)
    if gemm.prologue.rotation:
        program, x = _rotate(chip, rows, gemm.k, x, f"rotated_{index}")
        gemm = _as_multiplied(gemm)
    is_sorted = sorts_picks(gemm)
    if plan.staged:
        staging, x = stage(gemm, chip, rows, x, f"staged_{index}")
        program = program.then(staging)
    kernel = TritonKernel.of(
        "grouped_gemm",
        chip,
        plan.warps,
        plan.stages,
        x=x.dtype,
        x_scales=torch.uint8,
        w_codes=codes_dtype(gemm, chip),
        w_scales=torch.uint8,
        bias=epilogue.bias_dtype or torch.float32,
        out=epilogue.out_dtype,
        ids=_INDEX,
        order=_INDEX,
        starts=_INDEX,
        N=gemm.n,
        BLOCKS=gemm.k // BLOCK,
        EXPERTS=gemm.groups,
        PADDED_EXPERTS=next_power_of_two(gemm.groups),
        SORTED=is_sorted,
        SHUFFLED=gemm.weight.is_shuffled,
        **main_loop_constants(gemm, chip),
        HAS_BIAS=epilogue.bias_dtype is not None,
        BIAS_IS_HALVES=epilogue.bias_is_halves,
        GATED=epilogue.glu is not None,
        **gate_settings(epilogue.glu),
        TOKENS=plan.tokens,
        FEATURES=plan.features,
        TILE_BLOCKS=plan.tile_k // BLOCK,
    )
    # At worst, every expert has a last tile that is not full.
    tiles = min(gemm.m, gemm.m // plan.tokens + gemm.groups) if is_sorted else gemm.m
    launch = kernel.launch(
        (tiles * ceil_div(gemm.n, plan.features), 1),
        *(x.buffer, x.scales, *WEIGHT_OPERANDS[index], out),
        *(("ids", "order", "starts") if is_sorted else ("ids", 0, 0)),
        *(gemm.m, id_words(call.ids_dtype), picks_per_row, x.row_vectors),
    )
    return program.then(Program((launch,), {}))


def _sum(call: Call, chip: Chip) -> Program:
    assert call.ids_dtype
    gemm = call.first
    sizes = call.tokens, call.top_k, gemm.groups, gemm.k
    step = StepCall(*sizes, gemm.x.dtype, call.device, call.ids_dtype, None, call.routing_dtype)
    return Program((sum_picks(step, chip, 2 * chip.warp_lanes, _ADDED_FEATURES),), {})


@dataclass(frozen=True)
class ExpertPlan:
    first: Plan
    second: Plan | None = None

    def program(self, call: Call, chip: Chip) -> Program:
        start = sort_program(call, chip) if sorts_picks(call.first) else Program((), {})
        if not ((down := call.second) and self.second):
            return start.then(_product(call, 0, self.first, chip, "x", "out"))
        between = {
            "gated": down.m * down.k * down.x.dtype.itemsize,
            "sums": down.m * down.n * torch.float32.itemsize,
        }
        return (
            start.then(Program((), between))
            .then(_product(call, 0, self.first, chip, "x", "gated"))
            .then(_product(call, 1, self.second, chip, "gated", "sums"))
            .then(_sum(call, chip))
        )


def ranked(call: Call, chip: Chip) -> Iterator[ExpertPlan]:
    """Each product's best plan, then each one's second best, and so on."""
    return map(ExpertPlan, *(tile_plans(_as_multiplied(gemm), chip) for gemm in call.products))
