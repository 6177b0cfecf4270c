"""The portable back end, for every GPU that has no native one."""

import importlib.util
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import torch

from mxfp4._backends.gemm import Gemm
from mxfp4._backends.gpu import GpuBackend
from mxfp4._backends.moe import Moe
from mxfp4._backends.triton import build, planner, plans
from mxfp4._backends.triton.chips import TYPICAL, Chip, chip_of
from mxfp4._backends.triton.moe import program as moe_program
from mxfp4._backends.triton.plans import Plan
from mxfp4._core.format import Rule
from mxfp4._core.layouts import SHUFFLED
from mxfp4._runtime.launcher import Start
from mxfp4._runtime.program import Launch, Program

_LEAST_CAPABILITY = 80  # for bf16 matrix units
# The architectures and releases of Triton with which the tests have passed on real hardware.
_PROVEN = {("sm_90", "3.6.0")}
# Ragged in every dimension, and long enough to go round the loop.
_TRIAL_SHAPE = 37, 70, 1376


def _triton_version() -> str:
    return str(importlib.import_module("triton").__version__)


class Triton(GpuBackend[Chip]):
    name = "triton"
    layout = SHUFFLED
    status = "run and timed on an H100; emulated for gfx950; only compiled for other GPUs"
    targets: ClassVar = TYPICAL
    runs_experts = True

    def refusal(self, device: torch.device) -> str | None:
        if device.type != "cuda":
            return "it needs an NVIDIA or AMD GPU"
        if not importlib.util.find_spec("triton"):
            return "it needs Triton; run `pip install triton`"
        chip = chip_of(device)
        if 0 < chip.capability < _LEAST_CAPABILITY:
            return f"it needs sm_{_LEAST_CAPABILITY} or later, not {chip.architecture}"
        return None

    def is_proven(self, chip: Chip) -> bool:
        return (chip.architecture, _triton_version()) in _PROVEN

    experts_are_proven = is_proven

    def chip(self, device: torch.device) -> Chip:
        return chip_of(device)

    def ranked(self, gemm: Gemm, chip: Chip) -> Sequence[Plan]:
        return planner.ranked(gemm, chip)

    def program(self, gemm: Gemm, plan: Plan, chip: Chip) -> Program:
        return plan.program(gemm, chip)

    def moe_programs(self, moe: Moe, chip: Chip) -> Iterator[Program]:
        yield moe_program(moe, chip)

    def quantize_program(
        self, dtype: torch.dtype, rows: int, k: int, rule: Rule, chip: Chip
    ) -> Program:
        return plans.quantize_program(dtype, rows, k, rule, chip)

    def load(self, launches: Iterable[Launch], gpu: int) -> Start:
        return build.load(launches, gpu)

    def trials(self, device: torch.device, chip: Chip) -> Iterator[tuple[str, Gemm, Any]]:
        w4a4 = Gemm.dense(*_TRIAL_SHAPE, device)
        w4a8 = Gemm.dense(*_TRIAL_SHAPE, device, activations="fp8")
        w4a16 = Gemm.dense(*_TRIAL_SHAPE, device, activations="unquantized")
        for name, gemm, staged, split in (
            ("the fused kernel", w4a4, False, False),
            ("the staged kernel with split K", w4a4, True, True),
            ("the kernels for FP8 activations", w4a8, True, False),
            ("the kernel for unquantised activations", w4a16, False, False),
        ):
            ranked = self.ranked(gemm, chip)
            yield name, gemm, next(p for p in ranked if (p.staged, p.splits > 1) == (staged, split))

    def environment(self, device: torch.device) -> str:
        return f"{torch.cuda.get_device_name(device)}; Triton {_triton_version()}"
