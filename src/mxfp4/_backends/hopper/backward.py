"""The backward pass in bf16, which backward/backward.cuh draws:

[stage_picks, to sort] -> stage_gradient -> gemm_backward -> [sum_parts, if N was split]
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from mxfp4._backends.call import Call
from mxfp4._backends.enumerators import TYPE_NAMES
from mxfp4._backends.expanded import ExpandedPlan
from mxfp4._backends.hopper.build import CudaKernel
from mxfp4._backends.nvidia import sorted_experts, terms
from mxfp4._backends.nvidia.expert_operands import SortedPicks
from mxfp4._backends.nvidia.launches import WARP
from mxfp4._backends.nvidia.operands import STAGED, weight_operands
from mxfp4._backends.nvidia.staging import VECTOR_VALUES
from mxfp4._core.format import BLOCK
from mxfp4._core.integers import ceil_div, round_up
from mxfp4._runtime.program import Launch, Program

# These mirror the kernels' constants.
_STEP_FEATURES, _COLUMN_VALUES = 64, 256
_MOST_GROUP_ROWS, _WIDTH_STEP = 128, 16
_STAGE_BYTES = 25 * 1024 + 8
_THREADS = 384

_STAGES = 8
_STAGING_THREADS = 512
# The tensor cores truncate their float32 sums, which would show over more features.
_LONGEST_SPLIT = 1 << 16
_MOST_FEATURES = 65535 * WARP * VECTOR_VALUES  # by the staging kernel's grid
_MOST_SPLITS = 32
# Microseconds on an H100.
_LEAST_STEP_US, _STEP_ROW_US, _TILE_US = 0.44, 0.0055, 2.0
_SUM_LAUNCH_US, _SUMMED_VALUE_US = 2.0, 2.2e-6
# From here on, torch's product wins back the time of expanding the weight.
_LEAST_EXPANDED_ROWS = 769


@dataclass(frozen=True)
class BackwardPlan:
    ctas: int
    splits: int = 1

    def program(self, call: Call) -> Program:
        gemm, start = call.first, Program((), {})
        if call.has_picks:
            picks = SortedPicks.for_call(call, _WIDTH_STEP, _MOST_GROUP_ROWS)
            start, groups = sorted_experts.sort_program(CudaKernel, call, picks), picks.most_groups
        else:
            groups = ceil_div(gemm.m, _MOST_GROUP_ROWS)
            rows = round_up(ceil_div(gemm.m, groups), _WIDTH_STEP)
            picks = SortedPicks(groups, _WIDTH_STEP, rows, "", "", "", "")
        operands = {
            "gradient": "x",
            "staged": STAGED,
            "weights": weight_operands(gemm),
            "out": terms.PARTS if self.splits > 1 else "out",
            "sorted": picks._asdict(),
            "rows": gemm.m,
            "features": gemm.n,
            "blocks": gemm.k // BLOCK,
            "splits": self.splits,
        }
        tiles = {"cores": "kBf16", "activations": "kUnquantized"}  # for tiles.cuh
        stage = CudaKernel.of(
            "stage_gradient",
            threads=_STAGING_THREADS,
            input=TYPE_NAMES[gemm.x.dtype],
            has_whole_vectors=gemm.n % VECTOR_VALUES == 0,
            rotate=False,
            **tiles,
        )
        product = CudaKernel.of(
            "gemm_backward",
            stages=_STAGES,
            shared_bytes=_STAGES * _STAGE_BYTES,
            input="kBf16",
            output="kFp32" if self.splits > 1 else "kBf16",
            is_ragged=gemm.n % _STEP_FEATURES > 0,
            rotate=gemm.prologue.rotation is not None,
            **tiles,
        )
        ctas = min(self.ctas, groups * self.splits * ceil_div(gemm.k, _COLUMN_VALUES))
        staging_grid = groups, ceil_div(gemm.n, WARP * VECTOR_VALUES), 1
        launches = [
            Launch(stage, operands, staging_grid, _STAGING_THREADS),
            Launch(product, operands, (ctas, 1, 1), _THREADS, _STAGES * _STAGE_BYTES),
        ]
        scratch = {STAGED: gemm.m * round_up(gemm.n, _STEP_FEATURES) * 2}
        if self.splits > 1:
            launches.append(terms.sum_parts(CudaKernel, gemm, self.splits, gemm.m))
            scratch[terms.PARTS] = self.splits * gemm.m * gemm.k * 4
        return start.then(Program(tuple(launches), scratch))


def _best_splits(m: int, n: int, k: int, sms: int) -> int:
    steps, least = ceil_div(n, _STEP_FEATURES), ceil_div(n, _LONGEST_SPLIT)
    groups = ceil_div(m, _MOST_GROUP_ROWS)
    tiles = groups * ceil_div(k, _COLUMN_VALUES)
    step = max(_LEAST_STEP_US, _STEP_ROW_US * m / groups)

    def time(splits: int) -> float:
        product = ceil_div(tiles * splits, sms) * (ceil_div(steps, splits) * step + _TILE_US)
        return product + (splits > 1) * (_SUM_LAUNCH_US + splits * m * k * _SUMMED_VALUE_US)

    return min(range(least, max(least, min(steps, _MOST_SPLITS)) + 1), key=time)


def ranked(call: Call, sms: int) -> Iterator[BackwardPlan | ExpandedPlan]:
    gemm = call.first
    if call.out_dtype != torch.bfloat16 or gemm.n > _MOST_FEATURES:
        return
    if call.has_picks:
        is_sortable = gemm.weight.is_shuffled and gemm.groups <= sorted_experts.MOST_EXPERTS
        if is_sortable and gemm.n <= _LONGEST_SPLIT:
            yield BackwardPlan(sms)
    else:
        # The pieces of a taller weight, such as a head, would be too narrow to keep the SMs busy.
        if gemm.m >= _LEAST_EXPANDED_ROWS and gemm.weight.is_shuffled and gemm.n <= _LONGEST_SPLIT:
            yield ExpandedPlan()
        yield BackwardPlan(sms, _best_splits(gemm.m, gemm.n, gemm.k, sms))
