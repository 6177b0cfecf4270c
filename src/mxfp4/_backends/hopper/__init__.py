"""The back end for NVIDIA's H100 and H200."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import torch

from mxfp4._backends.gemm import Gemm
from mxfp4._backends.gpu import GpuBackend
from mxfp4._backends.hopper import build, conversions, expert_planner, planner
from mxfp4._backends.hopper.costs import H100_SMS
from mxfp4._backends.hopper.plans import ExactPlan, PersistentPlan, Plan, SplitKPlan
from mxfp4._backends.moe import Moe
from mxfp4._core.format import Rule
from mxfp4._core.layouts import SHUFFLED
from mxfp4._runtime import cuda_driver, nvrtc
from mxfp4._runtime.launcher import Start
from mxfp4._runtime.program import Launch, Program

_CAPABILITY = (9, 0)
# The releases of NVRTC whose builds have passed the tests on real hardware.
_PROVEN_COMPILERS = ("12.8", "13.0")
_PROVEN_EXPERT_COMPILERS = ("13.0",)

# Each main loop and each staging kernel. ptxas once miscompiled the largest tile on a short K.
_TRIALS: dict[str, tuple[Plan, tuple[int, int, int]]] = {
    "the fused kernel": (SplitKPlan(1, 16, 64, True, 2, 3, 3, 3, 128), (13, 100, 1824)),
    "the split-K kernel": (SplitKPlan(1, 32, 64, False, 1, 1, 2, 2, 128), (70, 77, 1696)),
    "the 16-bit split-K kernel": (SplitKPlan(2, 32, 64, False, 2, 1, 4, 2, 128), (70, 77, 1696)),
    "the persistent kernel": (PersistentPlan(1, 256, 128, 4, 2), (300, 296, 1536)),
    "the small persistent kernel": (PersistentPlan(1, 96, 128, 6, 3), (150, 100, 2880)),
    "the persistent kernel with no loop": (PersistentPlan(1, 256, 128, 2), (300, 296, 64)),
    "the 16-bit persistent kernel": (PersistentPlan(2, 256, 128, 2), (270, 165, 608)),
    "the exact kernel": (ExactPlan(32, 2, 4), (45, 70, 1184)),
}
_FP8_TRIALS = ("the fused kernel", "the small persistent kernel")


class Hopper(GpuBackend[int]):
    """Its chip is a number of SMs."""

    name = "hopper"
    layout = SHUFFLED
    status = "run and timed on an H100"
    targets: ClassVar = {"sm_90": H100_SMS, "sm_90a": H100_SMS}
    runs_experts = True

    def refusal(self, device: torch.device) -> str | None:
        if device.type != "cuda" or torch.version.hip:
            return "it needs an NVIDIA GPU of compute capability 9.0 (H100 or H200)"
        major, minor = torch.cuda.get_device_capability(device)
        if (major, minor) != _CAPABILITY:
            return f"it needs compute capability 9.0 (H100 or H200), not {major}.{minor}"
        return None

    def is_proven(self, chip: int) -> bool:
        return nvrtc.version() in _PROVEN_COMPILERS

    def experts_are_proven(self, chip: int) -> bool:
        return nvrtc.version() in _PROVEN_EXPERT_COMPILERS

    def chip(self, device: torch.device) -> int:
        return torch.cuda.get_device_properties(device).multi_processor_count

    def ranked(self, gemm: Gemm, chip: int) -> Iterator[Plan]:
        return planner.ranked(gemm, chip)

    def program(self, gemm: Gemm, plan: Plan, chip: int) -> Program:
        return conversions.shuffle_program(gemm).then(plan.program(gemm))

    def moe_programs(self, moe: Moe, chip: int) -> Iterator[Program]:
        return (plan.program(moe) for plan in expert_planner.ranked(moe, chip))

    def pick_scratch_bytes(self, moe: Moe) -> int:
        return expert_planner.pick_scratch_bytes(moe) or self.stand_in.pick_scratch_bytes(moe)

    def quantize_program(
        self, dtype: torch.dtype, rows: int, k: int, rule: Rule, chip: int
    ) -> Program:
        return conversions.quantize_program(dtype, rows, k, rule)

    def load(self, launches: Iterable[Launch], gpu: int) -> Start:
        return cuda_driver.launcher(
            (build.function(launch.kernel, gpu, launch.shared_bytes > 0), launch)
            for launch in launches
        )

    def planning_bucket(self, m: int) -> int:
        return planner.planning_bucket(m)

    def tuning_bucket(self, m: int) -> int:
        return planner.tuning_bucket(m)

    def rotates(self, gemm: Gemm) -> bool:
        # Unquantised and rotated, any other type becomes float32, which no tile holds.
        return gemm.x.format != "unquantized" or gemm.x.dtype == torch.bfloat16

    def trials(self, device: torch.device, chip: int) -> Iterator[tuple[str, Gemm, Any]]:
        for name, (plan, shape) in _TRIALS.items():
            is_16_bit = getattr(plan, "value_bytes", 1) == 2
            gemm = Gemm.dense(*shape, device, activations="unquantized" if is_16_bit else "mxfp4")
            yield name, gemm, plan
        for name in _FP8_TRIALS:
            plan, shape = _TRIALS[name]
            yield f"{name} in W4A8", Gemm.dense(*shape, device, activations="fp8"), plan

    def environment(self, device: torch.device) -> str:
        return f"{torch.cuda.get_device_name(device)}; NVRTC {nvrtc.version()}"
