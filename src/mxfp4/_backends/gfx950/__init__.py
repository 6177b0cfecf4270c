"""The back end for AMD's MI355X. Its kernels have run only in an emulator."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxfp4._backends.base import Multiply, OnlyPlan, Problem
from mxfp4._backends.first_use import UnprovenBackend
from mxfp4._backends.gfx950 import launch, planner
from mxfp4._backends.gfx950.plans import FusedPlan, Plan, quantize_step
from mxfp4._core.format import FLOAT_DTYPES, Rule
from mxfp4._core.layouts import SHUFFLED
from mxfp4._core.tensor import MXFP4Tensor
from mxfp4._runtime import hip_clang

# Ragged in every dimension, and long enough to go round each kernel's loop.
_TRIAL_SHAPE = 37, 70, 1376
_TRIALS: dict[str, tuple[Plan, torch.dtype]] = {
    "the fused kernel": (FusedPlan(32, 8, 2, 2, 1, band_tiles=2), torch.bfloat16),
    "the fused kernel with split K": (FusedPlan(16, 4, 3, 1, 2, splits=3), torch.float32),
    "the tiled kernel": (planner.TILINGS[0], torch.float32),
}


class Gpu(NamedTuple):
    number: int
    name: str
    architecture: str
    compute_units: int  # fewer than the chip's, if it is partitioned


class Gfx950(UnprovenBackend):
    """Unquantised activations, and sizes past the kernels' limits, go to the stand-in."""

    name = "gfx950"
    layout = SHUFFLED
    status = "verified by emulation, never run or timed on AMD hardware"
    targets = ("gfx950",)

    def gpu(self, device: torch.device) -> Gpu | None:
        if device.type != "cuda" or not torch.version.hip:
            return None
        found = torch.cuda.get_device_properties(device)
        architecture = found.gcnArchName.partition(":")[0]  # then come features, such as xnack-
        return Gpu(device.index, found.name, architecture, found.multi_processor_count)

    def _accepted_gpu(self, device: torch.device) -> Gpu:
        gpu = self.gpu(device)
        assert gpu, "refusal() comes first"
        return gpu

    def refusal(self, device: torch.device) -> str | None:
        gpu = self.gpu(device)
        if gpu is None:
            return "it needs a gfx950 GPU (MI350X or MI355X) and a ROCm build of torch"
        if gpu.architecture != "gfx950":
            return f"it needs a gfx950 GPU (MI350X or MI355X), not {gpu.architecture}"
        return None

    def plans(self, problem: Problem) -> Iterator[Plan | OnlyPlan]:
        """`OnlyPlan` is the stand-in's work."""
        plans = launch.launchable_plans(problem, self._accepted_gpu(problem.device).compute_units)
        yield next(plans, OnlyPlan())
        yield from plans

    def prepare_unchecked(self, problem: Problem, plan: Any) -> Multiply:
        if isinstance(plan, OnlyPlan):
            return self.stand_in.prepare(problem)
        return launch.prepare(problem, plan, self._accepted_gpu(problem.device).number)

    def quantize_unchecked(self, x: Tensor, rule: Rule) -> MXFP4Tensor:
        if not launch.can_quantize(x):
            return self.stand_in.quantize(x, rule)
        return launch.quantize(x, rule, self._accepted_gpu(x.device).number)

    def trials(self, device: torch.device) -> Iterator[tuple[str, Problem, Multiply]]:
        for name, (plan, out_dtype) in _TRIALS.items():
            problem = Problem(*_TRIAL_SHAPE, device, SHUFFLED, out_dtype=out_dtype)
            yield name, problem, launch.prepare(problem, plan, self._accepted_gpu(device).number)

    def environment(self, device: torch.device) -> str:
        name, compiler = self._accepted_gpu(device).name, hip_clang.toolchain().version
        return f"{name}; HIP {torch.version.hip}; {compiler}"

    def compile(
        self, target: str, shapes: list[tuple[int, int, int]]
    ) -> Iterator[tuple[str, bytes]]:
        steps = [quantize_step(dtype, 1, 1, shuffled=False) for dtype in FLOAT_DTYPES]
        steps.append(quantize_step(None, 1, 1, shuffled=True))
        for shape in shapes:
            problem = Problem(*shape, torch.device("cuda"), SHUFFLED)
            if plan := next(launch.launchable_plans(problem), None):
                steps += plan.steps(problem)
        for kernel in dict.fromkeys(step.kernel for step in steps):
            yield kernel.file_name, kernel.code_object()
