"""The portable back end, for every GPU that has no native one."""

import functools
import importlib.util
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

import torch

from mxfp4._backends.call import Call
from mxfp4._backends.conversion import Dequantization, Quantization
from mxfp4._backends.enumerators import GATE_NAMES
from mxfp4._backends.fields import BACKWARD, DENSE, EXPERTS, Fields, with_gates
from mxfp4._backends.gemm import Gemm
from mxfp4._backends.gpu import GpuBackend
from mxfp4._backends.triton import backward_plans, build, conversions, expert_plans, planner, plans
from mxfp4._backends.triton.chips import TYPICAL, Chip, chip_of
from mxfp4._core.format import Activations
from mxfp4._core.layouts import SHUFFLED
from mxfp4._runtime.launcher import Start
from mxfp4._runtime.program import Launch, Program
from mxfp4._runtime.sources import digest, read_kernels

_LEAST_CAPABILITY = 80  # for bf16 matrix units
# Each `build_identity` with which the tests have passed on real hardware.
_PROVEN = {("sm_90", "3.6.0", "89f2f09c5cc842e3")}
# Ragged in every dimension, and long enough to go round the loop.
_TRIAL_SHAPE = 37, 70, 1376
# Whether each is staged, and whether it splits K.
_TRIALS = {
    "mxfp4": {"the fused kernel": (False, False), "the staged kernel with split K": (True, True)},
    "fp8": {"the staged kernel": (True, False), "the staged kernel with split K": (True, True)},
    "unquantized": {"the kernel": (False, False), "the kernel with split K": (False, True)},
}


@functools.cache  # the search takes longer than a small call
def _is_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


def _triton_version() -> str:
    return str(importlib.import_module("triton").__version__)


class Triton(GpuBackend[Chip]):
    name = "triton"
    layout = SHUFFLED
    status = "run and timed on an H100; emulated for gfx950; only compiled for other GPUs"
    targets: ClassVar = TYPICAL
    implements: Mapping[str, Fields] = with_gates(
        {"dense": DENSE, **EXPERTS, **BACKWARD}, GATE_NAMES
    )

    def refusal(self, device: torch.device) -> str | None:
        if device.type != "cuda":
            return "it needs an NVIDIA or AMD GPU"
        if not _is_installed():
            return "it needs Triton; run `pip install triton`"
        chip = chip_of(device)
        if 0 < chip.capability < _LEAST_CAPABILITY:
            return f"it needs sm_{_LEAST_CAPABILITY} or later, not {chip.architecture}"
        return None

    def build_identity(self, device: torch.device) -> tuple[str, ...]:
        kernels = digest(read_kernels(__package__, ".py"))
        return self.chip(device).architecture, _triton_version(), kernels

    def is_proven(self, device: torch.device) -> bool:
        return self.build_identity(device) in _PROVEN

    def find_chip(self, device: torch.device) -> Chip:
        return chip_of(device)

    def ranked(self, call: Call) -> Iterable[Any]:
        chip = self.chip(call.device)
        if call.first.is_backward:
            return backward_plans.ranked(call, chip)
        return (
            expert_plans.ranked(call, chip) if call.has_picks else planner.ranked(call.first, chip)
        )

    def program(self, call: Call, plan: Any) -> Program:
        subject = call.first if isinstance(plan, plans.Plan) else call
        program: Program = plan.program(subject, self.chip(call.device))
        return program

    def quantize_program(self, job: Quantization, chip: Chip) -> Program | None:
        return conversions.quantize_program(job, chip)

    def dequantize_program(self, job: Dequantization, chip: Chip) -> Program | None:
        return conversions.dequantize_program(job, chip)

    def load(self, launches: Iterable[Launch], gpu: int) -> Start:
        return build.load(launches, gpu)

    def trials(self, device: torch.device, mode: Activations) -> Iterator[tuple[str, Gemm, Any]]:
        gemm = Gemm.dense(*_TRIAL_SHAPE, device, activations=mode)
        for name, kind in _TRIALS[mode].items():
            ranked = self.ranked(Call(gemm))
            yield (
                name,
                gemm,
                next(plan for plan in ranked if (plan.staged, plan.splits > 1) == kind),
            )

    def environment(self, device: torch.device) -> str:
        return f"{torch.cuda.get_device_name(device)}; Triton {_triton_version()}"
