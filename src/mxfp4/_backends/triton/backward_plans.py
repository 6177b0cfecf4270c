"""The ways to run a backward call.

Its kernel decodes and multiplies as the forward one does, with N and K exchanged. So its tiles come
from the forward planners.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch

from mxfp4._backends.base import batch_bucket
from mxfp4._backends.call import Call
from mxfp4._backends.expanded import ExpandedPlan
from mxfp4._backends.gemm import Gemm, Prologue
from mxfp4._backends.triton import expert_plans, planner
from mxfp4._backends.triton.build import TritonKernel
from mxfp4._backends.triton.chips import Chip
from mxfp4._backends.triton.plans import Plan, normalizer, sum_splits
from mxfp4._backends.triton.step_plans import id_words
from mxfp4._core.format import BLOCK
from mxfp4._core.integers import ceil_div, next_power_of_two
from mxfp4._core.memory import ALIGNMENT
from mxfp4._runtime.program import Program

# From here on, the speed of torch's product repays expanding the weight.
_LEAST_EXPANDED_ROWS = 257
# Narrower tiles would read half of each sector of a plain weight.
_LEAST_PLAIN_FEATURES = 64
_LEAST_DEPTH = min(planner.TILE_KS)
_MOST_GRADIENT_VALUES = 128 * _LEAST_DEPTH


def _multiplied_dtype(gemm: Gemm) -> torch.dtype:
    return torch.bfloat16 if gemm.epilogue.out_dtype == torch.bfloat16 else gemm.x.dtype


def _vector(gemm: Gemm) -> int:
    """The values of the gradient in one load."""
    values = ALIGNMENT // _multiplied_dtype(gemm).itemsize
    return 1 if gemm.n % values else values


def _most_gradient_values(gemm: Gemm, chip: Chip) -> int:
    """In one step of a tile. More would spill, and sooner if they pass through registers."""
    most = _MOST_GRADIENT_VALUES
    if gemm.epilogue.out_dtype != torch.bfloat16:
        is_light = gemm.x.dtype != torch.float32 and _vector(gemm) > 1
        most //= 2 if is_light else 4
    return 2 * most if chip.capability == 90 else most  # wgmma reads them from shared memory


def _tiles(call: Call, chip: Chip) -> Iterator[Plan]:
    gemm = call.first
    x, most = replace(gemm.x, dtype=_multiplied_dtype(gemm)), _most_gradient_values(gemm, chip)
    forward = replace(gemm, n=gemm.k, k=gemm.n, x=x, prologue=Prologue(), direction="forward")
    rows = min(gemm.m, most // _LEAST_DEPTH * gemm.groups)
    if call.has_picks:
        plans: Iterable[Plan] = expert_plans.tile_plans(replace(forward, m=rows), chip)
    else:  # further rows make more tiles, as further columns would
        columns = gemm.k * ceil_div(batch_bucket(gemm.m), batch_bucket(rows))
        plans = planner.ranked(replace(forward, m=rows, n=columns), chip)
    narrowest = BLOCK if gemm.weight.is_shuffled else _LEAST_PLAIN_FEATURES
    return (p for p in plans if p.tokens * p.tile_k <= most and p.features >= narrowest)


@dataclass(frozen=True)
class BackwardPlan:
    tiles: Plan  # whose features are columns of the weight, and whose K runs down its rows

    def program(self, call: Call, chip: Chip) -> Program:
        gemm, tiles, out_dtype = call.first, self.tiles, call.out_dtype
        m, n, k, dtype = gemm.m, gemm.n, gemm.k, _multiplied_dtype(gemm)
        program, gradient = Program((), {}), "x"
        if dtype != gemm.x.dtype:  # once, and not for each tile of columns
            rounding = sum_splits(chip, m, n, 1, ("x", gemm.x.dtype), ("rounded", dtype))
            program, gradient = Program((rounding,), {"rounded": m * n * dtype.itemsize}), "rounded"
        token_tiles = m if call.has_picks else ceil_div(m, tiles.tokens)
        if is_sorted := call.has_picks and expert_plans.sorts_picks(gemm):
            program = program.then(expert_plans.sort_program(call, chip))
            token_tiles = min(m, m // tiles.tokens + gemm.groups)
        sums = ("out", out_dtype) if tiles.splits == 1 else ("partial_sums", torch.float32)
        kernel = TritonKernel.of(
            "backward_gemm",
            chip,
            tiles.warps,
            tiles.stages,
            gradient=dtype,
            w_codes=torch.uint32,
            w_scales=torch.uint8,
            out=sums[1],
            **dict.fromkeys(("ids", "order", "starts"), torch.int32),
            VECTOR=_vector(gemm),
            EXPERTS=gemm.groups if call.has_picks else 0,
            PADDED_EXPERTS=next_power_of_two(gemm.groups),
            SORTED=is_sorted,
            SHUFFLED=gemm.weight.is_shuffled,
            RAGGED=bool(n % tiles.tile_k or k % tiles.features),
            WIDE=out_dtype != torch.bfloat16,
            NORMALIZER=normalizer(gemm.prologue.rotation is not None),
            AMD=not chip.capability,
            HIDES_JOINS=bool(chip.capability) and not chip.has_tensor_memory,
            TOKENS=tiles.tokens,
            TILE_BLOCKS=tiles.features // BLOCK,
            DEPTH=tiles.tile_k,
        )
        launch = kernel.launch(
            (token_tiles * ceil_div(k, tiles.features), tiles.splits),
            *(gradient, "codes", "scales", sums[0]),
            *(("ids", "order", "starts") if is_sorted else ("ids", 0, 0)),
            *(m, n // _vector(gemm), k // BLOCK, tiles.split_k_tiles(n) * tiles.tile_k),
            id_words(call.ids_dtype),
        )
        if tiles.splits == 1:
            return program.then(Program((launch,), {}))
        adder = sum_splits(chip, m, k, tiles.splits, sums, ("out", out_dtype))
        scratch = {sums[0]: tiles.splits * m * k * torch.float32.itemsize}
        return program.then(Program((launch, adder), scratch))


def ranked(call: Call, chip: Chip) -> Iterator[BackwardPlan | ExpandedPlan]:
    has_many_rows = call.first.m >= _LEAST_EXPANDED_ROWS
    if has_many_rows and not call.has_picks and call.out_dtype == torch.bfloat16:
        yield ExpandedPlan()
    yield from map(BackwardPlan, _tiles(call, chip))
