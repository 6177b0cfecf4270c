"""The ways to run a call: each plan's kernels, grids and memory, as pure functions."""

from dataclasses import dataclass

from mxfp4._backends.call import Call
from mxfp4._backends.mma import rows
from mxfp4._backends.mma.chips import Chip
from mxfp4._backends.mma.tiling import Schedule, Tiling
from mxfp4._backends.nvidia import exact
from mxfp4._backends.nvidia.expert_operands import GATED, Rows, pick_operands, pick_slots
from mxfp4._backends.nvidia.launches import (
    Macros,
    dense_epilogue_macros,
    gate_macros,
    operand_macros,
    with_output,
)
from mxfp4._backends.nvidia.operands import Members, gemm_operands
from mxfp4._backends.nvidia.sorted_experts import COLUMN_FEATURES, SortedLaunches
from mxfp4._backends.nvidia.staging import FLAG_BYTES, FRAGMENT_BYTES, K_BLOCK
from mxfp4._core.integers import ceil_div, round_up
from mxfp4._runtime.program import Launch, Program


@dataclass(frozen=True)
class ExactPlan(exact.ExactPlan):
    def program(self, call: Call, chip: Chip) -> Program:
        return self.compiled_as(chip.kernels, call.first)


@dataclass(frozen=True)
class TiledPlan:
    """gemm_tiles.cu."""

    tiling: Tiling
    wave: int  # the CTAs among which the last tiles are shared
    most_splits: int  # of such a tile along K
    has_late_rows: bool = False  # whether the main loop does a staging kernel's work

    def schedule(self, m: int, n: int, k: int) -> Schedule:
        tiling, k_blocks = self.tiling, ceil_div(k, K_BLOCK)
        token_tiles = ceil_div(m, tiling.tokens)
        tiles = token_tiles * ceil_div(n, tiling.features)
        shared = tiles % self.wave
        even = round_up(ceil_div(k_blocks, self.most_splits), tiling.teams)
        share = max(even, round_up(ceil_div(shared * k_blocks, self.wave), tiling.teams))
        if not shared or share >= k_blocks:
            return Schedule(token_tiles, tiles, 0, k_blocks, k_blocks)
        # A CTA that keeps to one tile fills its pipeline only once.
        is_aligned = shared * ceil_div(k_blocks, share) <= self.wave
        span = round_up(k_blocks, share) if is_aligned else k_blocks
        return Schedule(token_tiles, tiles - shared, shared, span, share)

    def program(self, call: Call, chip: Chip) -> Program:
        gemm, tiling = call.first, self.tiling
        is_staged = not (self.has_late_rows or rows.are_plain(gemm))
        staging, operands = Program((), {}), {"product": gemm_operands(gemm), "staged": None}
        if is_staged:
            staging, operands = rows.dense_staging(gemm, tiling.bits, chip)
        schedule = self.schedule(gemm.m, gemm.n, gemm.k)
        warps, scratch = schedule.sharing_ctas * tiling.warps, {}
        if warps:
            warp_bytes = ceil_div(tiling.warp_fragments, tiling.teams) * FRAGMENT_BYTES
            scratch = {"flags": warps * FLAG_BYTES, "partials": warps * warp_bytes}
        arguments = {
            **operands,
            "hand_over": {name: name for name in scratch} or None,
            **schedule._asdict(),
        }
        grid = schedule.whole_tiles + schedule.sharing_ctas, 1, 1
        macros = operand_macros(gemm) | {"is_staged": is_staged, "gathers": False}
        macros |= dense_epilogue_macros(gemm)
        launch = tiling.launch(chip, "gemm_tiles", gemm, arguments, grid, macros)
        return staging.then(Program((launch,), scratch))


@dataclass(frozen=True)
class UnsortedPlan:
    """experts_unsorted.cu, once for each product."""

    first: Tiling
    second: Tiling | None = None

    def program(self, call: Call, chip: Chip) -> Program:
        def launch(product: int, tiling: Tiling, x: Rows, out: str, out_rows: int) -> Launch:
            gemm = call.products[product]
            gemm = with_output(gemm, gemm.x.dtype) if product else gemm
            macros = operand_macros(gemm) | gate_macros(gemm)
            macros |= {
                "is_staged": False,
                "gathers": False,
                "pick_slots": product and pick_slots(call),
            }
            arguments = pick_operands(call, product, x, out)
            grid = ceil_div(gemm.n, tiling.features), out_rows, 1
            return tiling.launch(chip, "experts_unsorted", gemm, arguments, grid, macros)

        picks, down = call.first.m, call.second
        first = launch(0, self.first, Rows("x", call.tokens), GATED if down else "out", picks)
        if not (down and self.second):
            return Program((first,), {})
        second = launch(1, self.second, Rows(GATED, picks), "out", call.tokens)
        return Program((first, second), {GATED: picks * down.k * down.x.dtype.itemsize})


@dataclass(frozen=True)
class SortedPlan:
    """experts_sorted.cu, with the kernels round it. The tilings have the same tokens and bits."""

    first: Tiling
    second: Tiling
    width_step: int

    def program(self, call: Call, chip: Chip) -> Program:
        def product(
            index: int, groups: int, columns: int, arguments: Members, macros: Macros
        ) -> Launch:
            tiling, gemm = (self.first, self.second)[index], call.products[index]
            grid = groups * ceil_div(columns * COLUMN_FEATURES, tiling.features), 1, 1
            # The second product's rows are in order already.
            own = {"is_staged": True, "gathers": index == 0, "width_step": self.width_step}
            return tiling.launch(chip, "experts_sorted", gemm, arguments, grid, macros | own)

        tiles = rows.tiles(self.first.bits, self.first.tokens)
        return SortedLaunches(chip.kernels, tiles, self.width_step, product).program(call)


Plan = ExactPlan | TiledPlan | UnsortedPlan | SortedPlan
