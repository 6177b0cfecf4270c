"""The back end for NVIDIA's H100 and H200."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

import torch

from mxfp4._backends.call import Call
from mxfp4._backends.fields import BACKWARD, Fields
from mxfp4._backends.first_use import Subject
from mxfp4._backends.gemm import Gemm
from mxfp4._backends.hopper import backward, build, expert_planner, planner, router
from mxfp4._backends.hopper.costs import H100_SMS
from mxfp4._backends.hopper.plans import ExactPlan, PersistentPlan, Plan, SplitKPlan, StreamKPlan
from mxfp4._backends.nvidia import buckets
from mxfp4._backends.nvidia.backend import NvidiaBackend
from mxfp4._backends.route_call import RouteCall
from mxfp4._core.format import Activations
from mxfp4._runtime import nvrtc
from mxfp4._runtime.program import Program
from mxfp4._runtime.sources import digest

_CAPABILITY = (9, 0)
# Each `build_identity` with which the tests have passed on an H100.
_PROVEN = {("13.0", "541176ebc79a928f")}

# Each main loop and each staging kernel. ptxas once miscompiled the largest tile on a short K.
_TRIALS: dict[str, tuple[Plan, tuple[int, int, int]]] = {
    "the fused kernel": (SplitKPlan(1, 16, 64, True, 2, 3, 3, 3, 128), (13, 100, 1824)),
    "the split-K kernel": (SplitKPlan(1, 32, 64, False, 1, 1, 2, 2, 128), (70, 77, 1696)),
    "the 16-bit split-K kernel": (SplitKPlan(2, 32, 64, False, 2, 1, 4, 2, 128), (70, 77, 1696)),
    "the persistent kernel": (PersistentPlan(1, 256, 128, 4, 2), (300, 296, 1536)),
    "the small persistent kernel": (PersistentPlan(1, 96, 128, 6, 3), (150, 100, 2880)),
    "the persistent kernel with no loop": (PersistentPlan(1, 256, 128, 2), (300, 296, 64)),
    "the 16-bit persistent kernel": (PersistentPlan(2, 256, 128, 2), (270, 165, 608)),
    "stream-K": (StreamKPlan(1, 96, 128, 5), (150, 100, 2880)),
    "16-bit stream-K": (StreamKPlan(2, 96, 128, 5), (150, 100, 2880)),
    "the exact kernel": (ExactPlan(32, 2, 4), (45, 70, 1184)),
}


class Hopper(NvidiaBackend[int]):
    """Its chip is a number of SMs."""

    name = "hopper"
    status = "run and timed on an H100"
    targets: ClassVar = {"sm_90": H100_SMS, "sm_90a": H100_SMS}
    implements: Mapping[str, Fields] = {
        **NvidiaBackend.implements,
        "chained": NvidiaBackend.implements["dense"],
        **BACKWARD,
    }
    has_dependent_launch = True

    def refusal(self, device: torch.device) -> str | None:
        if device.type != "cuda" or torch.version.hip:
            return "it needs an NVIDIA GPU of compute capability 9.0 (H100 or H200)"
        major, minor = torch.cuda.get_device_capability(device)
        if (major, minor) != _CAPABILITY:
            return f"it needs compute capability 9.0 (H100 or H200), not {major}.{minor}"
        return None

    def build_identity(self, device: torch.device) -> tuple[str, ...]:
        return nvrtc.version(), digest(build.sources())

    def is_proven(self, device: torch.device) -> bool:
        return self.build_identity(device) in _PROVEN

    def find_chip(self, device: torch.device) -> int:
        return torch.cuda.get_device_properties(device).multi_processor_count

    def own_plans(self, call: Call) -> Iterator[Any]:
        sms = self.chip(call.device)
        if call.first.is_backward:
            return backward.ranked(call, sms)
        if call.has_picks:
            return expert_planner.ranked(call, sms)
        return planner.chains(call, sms) if call.second else planner.ranked(call.first, sms)

    def kernel_type(self, chip: int) -> type[build.CudaKernel]:
        return build.CudaKernel

    def shuffled_program(self, call: Call, plan: Any) -> Program:
        program: Program = plan.program(call.first if isinstance(plan, Plan) else call)
        return program

    def route_program(self, call: RouteCall) -> Program | None:
        plan = router.choose(call)
        return plan.program(call) if plan else None

    def planning_bucket(self, m: int) -> int:
        return buckets.planning_bucket(m)

    def tuning_bucket(self, m: int) -> int:
        return buckets.tuning_bucket(m)

    def trials(self, device: torch.device, mode: Activations) -> Iterator[tuple[str, Gemm, Any]]:
        for name, (plan, shape) in _TRIALS.items():
            # W4A4 takes the 16-bit kernels for float32 output.
            for out_dtype in torch.bfloat16, torch.float32:
                gemm = Gemm.dense(*shape, device, activations=mode, out_dtype=out_dtype)
                if isinstance(plan, ExactPlan) or plan.value_bytes == planner.tile_value_bytes(
                    gemm
                ):
                    yield name, gemm, plan
                    break

    def _trials(self, subject: Subject) -> Iterator[tuple[str, Call, Iterable[Any]]]:
        """The planner keeps two kinds of plan for a rank's share of a layer."""
        yield from (usual := list(super()._trials(subject)))
        if subject.has_picks and subject.task == "forward":
            call, sms = usual[-1][1], self.chip(subject.device)
            if plan := expert_planner.few_picks_plan(call, sms):
                yield "its kernel for few picks", call, [plan]
            if shared := expert_planner.shared_slots_plan(call := call.with_tokens(2, 3), sms):
                yield "picks that share a slot", call, [shared]
