"""The ways to run experts, on the dense products' kernels. A grouped call stops after `first`.

few picks       first, a pick at a time -> second, which sums each token's picks
sorted, fused   sort_picks -> first -> second -> sum_picks
sorted, tiled   sort_picks -> quantize -> first, which stages its output -> second -> sum_picks
"""

import math
from dataclasses import dataclass, replace

import torch

from mxfp4._backends.call import Call
from mxfp4._backends.enumerators import TYPE_NAMES, gate_constants
from mxfp4._backends.gemm import Epilogue
from mxfp4._backends.gfx950 import launches
from mxfp4._backends.gfx950.build import HipKernel
from mxfp4._backends.gfx950.launches import Members, launch, output_macros, product_operands
from mxfp4._backends.gfx950.plans import FusedPlan, Plan, TiledPlan
from mxfp4._core.integers import ceil_div
from mxfp4._runtime.program import Launch, Program

_SORT_THREADS, _SUM_THREADS = 1024, 256
_WORD_BYTES = 4
_SORTED = ("tiles", "sorted_picks", "sorted_rows")


def _picks(call: Call, is_sorted: bool) -> Members:
    assert call.ids_dtype
    return {
        "ids": "ids",
        "routing_weights": "routing_weights",
        "id_words": call.ids_dtype.itemsize // _WORD_BYTES,
        "experts": call.first.groups,
        "top_k": call.top_k,
        **{name: name if is_sorted else None for name in _SORTED},
    }


def _first_operands(call: Call, picks: Members, is_staged: bool = False) -> Members:
    staged_x = launches.matrix("staged") if is_staged else None
    if not (glu := call.first.epilogue.glu):
        return product_operands(call.first, picks=picks, staged_x=staged_x)
    numbers = gate_constants(glu, no_limit=math.inf)
    floats = torch.tensor(list(numbers.values()), dtype=torch.float32, device="cpu")
    gate: Members = dict(zip(numbers, floats.view(torch.uint32).tolist(), strict=True))
    gate["staged_out"] = launches.matrix("gated") if is_staged else None
    out = None if is_staged else "gated"
    return product_operands(call.first, picks=picks, staged_x=staged_x, gate=gate, out=out)


def _gated_rows(call: Call) -> tuple[Members, dict[str, int]]:
    """The gate's output, with a row for each pick, as the second product's x."""
    assert call.second
    row_bytes = call.second.k * call.second.x.dtype.itemsize
    return {"values": "gated", "row_bytes": row_bytes}, {"gated": call.second.m * row_bytes}


def _with_shuffles(call: Call, steps: list[Launch], scratch: dict[str, int]) -> Program:
    program = Program(tuple(steps), scratch)
    for index, gemm in enumerate(call.products):
        program = launches.shuffle(gemm, index).then(program)
    return program


@dataclass(frozen=True)
class FewPicksPlan:
    first: FusedPlan
    second: FusedPlan | None = None

    def program(self, call: Call) -> Program:
        picks = _picks(call, is_sorted=False)
        steps = [
            self.first.multiply(call.first, _first_operands(call, picks), "kOnePick", call.first.m)
        ]
        if not (call.second and self.second):
            return _with_shuffles(call, steps, {})
        down = replace(
            call.second, epilogue=replace(call.second.epilogue, out_dtype=call.out_dtype)
        )
        x, scratch = _gated_rows(call)
        arguments = product_operands(down, 1, x=x, picks=picks)
        steps += [
            self.second.multiply(down, arguments, "kTokensPicks", call.tokens, call.routing_dtype)
        ]
        return _with_shuffles(call, steps, scratch)


@dataclass(frozen=True)
class SortedPlan:
    """Its two plans are of one kind, and have as many tokens in a tile."""

    first: Plan
    second: Plan | None = None

    def program(self, call: Call) -> Program:
        gemm, tokens, picks = call.first, self.first.tokens, _picks(call, is_sorted=True)
        # Whatever the routing is, each expert has at most one tile that is not full.
        tiles = (gemm.m + min(gemm.m, gemm.groups) * (tokens - 1)) // tokens
        words = 1 + 2 * tiles, tiles * tokens, tiles * tokens
        scratch = {name: count * _WORD_BYTES for name, count in zip(_SORTED, words, strict=True)}
        arguments = _first_operands(call, picks, is_staged=isinstance(self.first, TiledPlan))
        sort = HipKernel.of("sort_picks", threads=_SORT_THREADS, tokens=tokens, experts=gemm.groups)
        steps = [launch(sort, arguments, 1, _SORT_THREADS)]
        if isinstance(self.first, TiledPlan):
            scratch |= launches.staged_buffers("staged", gemm, tiles, tokens)
            steps += [launches.stage(gemm, tiles * tokens, tokens, arguments)]
            steps += [self.first.multiply(gemm, arguments, "kSorted", tiles, call.second)]
        else:
            steps += [self.first.multiply(gemm, arguments, "kSorted", tiles)]
        if not (call.second and self.second):
            return _with_shuffles(call, steps, scratch)

        if isinstance(self.second, TiledPlan):
            scratch |= launches.staged_buffers("gated", call.second, tiles, tokens)
            source = {"staged_x": launches.matrix("gated"), "picks": picks}
        else:
            x, gated = _gated_rows(call)
            scratch |= gated
            source = {"x": x, "picks": picks | {"sorted_rows": "sorted_picks"}}
        arguments = product_operands(call.second, 1, out="pick_outputs", **source)
        steps += [self.second.multiply(call.second, arguments, "kSorted", tiles)]
        scratch["pick_outputs"] = gemm.m * call.second.n * _WORD_BYTES
        return _with_shuffles(call, [*steps, _sum_picks(call, picks)], scratch)


def _sum_picks(call: Call, picks: Members) -> Launch:
    assert call.second
    total = replace(call.second, epilogue=Epilogue(call.out_dtype))
    routing = TYPE_NAMES[call.routing_dtype]
    kernel = HipKernel.of(
        "sum_picks", threads=_SUM_THREADS, routing=routing, **output_macros(total)
    )
    x = {"values": "pick_outputs", "row_bytes": total.n * _WORD_BYTES}
    arguments = launches.operands(
        launches.activations(total.m, 0, None) | x, out="out", picks=picks
    )
    columns = ceil_div(total.n, _SUM_THREADS * launches.LANE_FEATURES)
    return launch(kernel, arguments, call.tokens * columns, _SUM_THREADS)


ExpertsPlan = FewPicksPlan | SortedPlan
