"""The back end for NVIDIA's GPUs that multiply with `mma.sync`: Ampere, Ada and RTX Blackwell."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

import torch

from mxfp4._backends.call import Call
from mxfp4._backends.gemm import Gemm
from mxfp4._backends.mma import chips, expert_planner, planner
from mxfp4._backends.mma.chips import Chip
from mxfp4._backends.mma.plans import ExactPlan, Plan, TiledPlan
from mxfp4._backends.mma.rows import least_bits
from mxfp4._backends.mma.tiling import Tiling
from mxfp4._backends.nvidia.backend import NvidiaBackend
from mxfp4._backends.nvidia.staging import FRAGMENT_TOKENS
from mxfp4._core.format import Activations
from mxfp4._runtime.program import Program

# Each kind of team, with tiles that are whole, split evenly and split unevenly.
_TRIALS: dict[str, tuple[Plan, tuple[int, int, int]]] = {
    "teams of one warp": (TiledPlan(Tiling(4, 2, 1, 8, 3, 1), 8, 2), (3, 100, 4128)),
    "rows with no staging": (TiledPlan(Tiling(4, 2, 1, 8, 3, 1), 8, 2, True), (3, 100, 4128)),
    "teams of several warps": (TiledPlan(Tiling(32, 2, 2, 2, 3, 1), 4, 4), (70, 77, 1696)),
    "one wide team": (TiledPlan(Tiling(96, 2, 8, 1, 2, 1), 4, 4), (270, 296, 608)),
    "the exact kernel": (ExactPlan(32, 2, 4), (45, 70, 1184)),
}


class Mma(NvidiaBackend[Chip]):
    name = "mma"
    status = "run and timed on Hopper, never on Ampere, Ada or Blackwell"
    targets: ClassVar = chips.TYPICAL
    has_dependent_launch = False

    def refusal(self, device: torch.device) -> str | None:
        is_nvidia = device.type == "cuda" and not torch.version.hip
        if is_nvidia and chips.architecture_of(device) in chips.TYPICAL:
            return None
        return "it needs an NVIDIA GPU of compute capability 8.0, 8.6, 8.9, 9.0, 12.0 or 12.1"

    def find_chip(self, device: torch.device) -> Chip:
        return chips.find(device)

    def kernel_type(self, chip: Chip) -> type[chips.MmaKernel]:
        return chip.kernels

    def own_plans(self, call: Call) -> Iterator[Any]:
        chip = self.chip(call.device)
        if call.has_picks:
            return expert_planner.ranked(call, chip)
        return planner.ranked(call.first, chip)

    def shuffled_program(self, call: Call, plan: Plan) -> Program:
        return plan.program(call, self.chip(call.device))

    def planning_bucket(self, m: int) -> int:
        return planner.planning_bucket(m)

    def tuning_bucket(self, m: int) -> int:
        return planner.tuning_bucket(m)

    def trials(self, device: torch.device, mode: Activations) -> Iterator[tuple[str, Gemm, Any]]:
        chip = self.chip(device)
        for name, (plan, shape) in _TRIALS.items():
            gemm = Gemm.dense(*shape, device, activations=mode)
            yield name, gemm, plan
            bits = least_bits(gemm, chip)
            if bits < 16 and isinstance(plan, TiledPlan) and plan.tiling.tokens > FRAGMENT_TOKENS:
                narrow = replace(plan, tiling=plan.tiling.narrowed(bits, chip))
                yield f"{name} on the FP{bits} cores", gemm, narrow
