"""The portable back end, for every GPU that has no native one."""

import importlib.util
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mxfp4._backends.base import Multiply, Problem
from mxfp4._backends.first_use import UnprovenBackend
from mxfp4._backends.triton import launch, planner
from mxfp4._backends.triton.chips import TYPICAL, chip_of
from mxfp4._backends.triton.plans import Plan, quantize_step
from mxfp4._core.format import FLOAT_DTYPES, Rule
from mxfp4._core.layouts import SHUFFLED
from mxfp4._core.tensor import MXFP4Tensor

_LEAST_CAPABILITY = 80  # for bf16 matrix units
_PROVEN_ARCHITECTURES = ("sm_90",)
# Ragged in every dimension, and long enough to go round the loop.
_TRIAL_SHAPE = 37, 70, 1376


class Triton(UnprovenBackend):
    name = "triton"
    layout = SHUFFLED
    status = "run and timed on an H100; emulated for gfx950; only compiled for other GPUs"
    targets = tuple(TYPICAL)

    def refusal(self, device: torch.device) -> str | None:
        if device.type != "cuda":
            return "it needs an NVIDIA or AMD GPU"
        if not importlib.util.find_spec("triton"):
            return "it needs Triton; run `pip install triton`"
        chip = chip_of(device)
        if 0 < chip.capability < _LEAST_CAPABILITY:
            return f"it needs sm_{_LEAST_CAPABILITY} or later, not {chip.architecture}"
        return None

    def has_run_on(self, device: torch.device) -> bool:
        return chip_of(device).architecture in _PROVEN_ARCHITECTURES

    def plans(self, problem: Problem) -> Sequence[Plan]:
        return planner.ranked(problem, chip_of(problem.device))

    def prepare_unchecked(self, problem: Problem, plan: Any) -> Multiply:
        return launch.prepare(problem, plan)

    def quantize_unchecked(self, x: Tensor, rule: Rule) -> MXFP4Tensor:
        return launch.quantize(x, rule)

    def trials(self, device: torch.device) -> Iterator[tuple[str, Problem, Multiply]]:
        w4a4 = Problem(*_TRIAL_SHAPE, device, SHUFFLED)
        for name, problem, staged, split in (
            ("the fused kernel", w4a4, False, False),
            ("the staged kernel with split K", w4a4, True, True),
            ("the kernel for unquantised activations", replace(w4a4, rule=None), False, False),
        ):
            plan = next(
                p for p in self.plans(problem) if (p.staged, p.slices > 1) == (staged, split)
            )
            yield name, problem, launch.prepare(problem, plan)

    def environment(self, device: torch.device) -> str:
        version = importlib.import_module("triton").__version__
        return f"{torch.cuda.get_device_name(device)}; Triton {version}"

    def compile(
        self, target: str, shapes: list[tuple[int, int, int]]
    ) -> Iterator[tuple[str, bytes]]:
        chip = TYPICAL[target]
        steps = [quantize_step(chip, dtype, torch.uint8, 1, 1) for dtype in FLOAT_DTYPES]
        for shape in shapes:
            for rule in ("even", None):
                problem = Problem(*shape, torch.device("cuda"), SHUFFLED, rule=rule)
                steps += planner.ranked(problem, chip)[0].steps(problem, chip).values()
        for kernel in dict.fromkeys(step.kernel for step in steps):
            yield kernel.file_name, kernel.compile().kernel
