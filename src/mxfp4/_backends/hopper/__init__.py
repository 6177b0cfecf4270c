"""The back end for NVIDIA's H100 and H200."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from mxfp4._backends.base import Backend, Multiply, Problem
from mxfp4._backends.hopper import launch, planner
from mxfp4._backends.hopper.costs import H100_SMS
from mxfp4._backends.hopper.plans import Plan
from mxfp4._core.format import FLOAT_DTYPES, Rule
from mxfp4._core.layouts import SHUFFLED
from mxfp4._core.tensor import MXFP4Tensor
from mxfp4._runtime.nvrtc import SerializedError

T = TypeVar("T")

_CAPABILITY = (9, 0)


def _first_sound(problem: Problem, plans: Iterator[Plan], build: Callable[[Problem, Plan], T]) -> T:
    """Builds plans until ptxas leaves one's `wgmma` alone. The last plan has none."""
    while True:
        with contextlib.suppress(SerializedError):
            return build(problem, next(plans))


def _cubins(problem: Problem, plan: Plan) -> dict[str, bytes]:
    return {step.kernel.file_name: step.kernel.cubin() for step in plan.steps(problem)}


class Hopper(Backend):
    name = "hopper"
    layout = SHUFFLED
    status = "run and timed on an H100"
    targets = ("sm_90", "sm_90a")

    def refusal(self, device: torch.device) -> str | None:
        if device.type != "cuda" or torch.version.hip:
            return "it needs an NVIDIA GPU of compute capability 9.0 (H100 or H200)"
        major, minor = torch.cuda.get_device_capability(device)
        if (major, minor) != _CAPABILITY:
            return f"it needs compute capability 9.0 (H100 or H200), not {major}.{minor}"
        return None

    def plans(self, problem: Problem) -> Iterator[Plan]:
        sms = torch.cuda.get_device_properties(problem.device).multi_processor_count
        return planner.ranked(problem, sms)

    def tuning_bucket(self, m: int) -> int:
        return planner.tuning_bucket(m)

    def prepare_plan(self, problem: Problem, plan: Any) -> Multiply:
        return launch.prepare(problem, plan)

    def prepare(self, problem: Problem) -> Multiply:
        return _first_sound(problem, self.plans(problem), launch.prepare)

    def rotates(self, problem: Problem) -> bool:
        # Unquantised and rotated, any other type becomes float32, which no tile holds.
        return problem.w4a4 or problem.x_dtype == torch.bfloat16

    def quantize(self, x: Tensor, rule: Rule) -> MXFP4Tensor:
        return launch.quantize(x, rule)

    def compile(
        self, target: str, shapes: list[tuple[int, int, int]]
    ) -> Iterator[tuple[str, bytes]]:
        kernels = launch.SHUFFLE, *map(launch.quantize_kernel, FLOAT_DTYPES)
        files = {kernel.file_name: kernel.cubin() for kernel in kernels}
        for shape in shapes:
            for rule in ("even", None):
                problem = Problem(*shape, torch.device("cuda"), SHUFFLED, rule=rule)
                files |= _first_sound(problem, planner.ranked(problem, H100_SMS), _cubins)
        yield from files.items()
