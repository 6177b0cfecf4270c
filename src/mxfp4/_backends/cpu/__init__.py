"""The back end for CPUs."""

import os

import torch
from torch import Tensor

from mxfp4._backends.base import Backend, Multiply
from mxfp4._backends.cpu import build, launch
from mxfp4._backends.gemm import Gemm
from mxfp4._backends.moe import Mix, Moe
from mxfp4._core.format import Rule
from mxfp4._core.layouts import SHUFFLED
from mxfp4._core.tensor import MXFP4Tensor


class Cpu(Backend):
    name = "cpu"
    layout = SHUFFLED
    status = "run and timed on Zen 5 (AVX-512, AVX2, portable) and AMX; emulated on aarch64"
    runs_experts = True

    def refusal(self, device: torch.device) -> str | None:
        if device.type != "cpu":
            return "it needs tensors on the CPU"
        return None if os.name == "posix" else "it needs Linux or macOS"

    def prepare(self, gemm: Gemm) -> Multiply:
        return launch.prepare(gemm, build.load(build.chosen_kernel()))

    def prepare_moe(self, moe: Moe) -> Mix:
        return launch.prepare_moe(moe, build.load(build.chosen_kernel()))

    def quantize(self, x: Tensor, rule: Rule) -> MXFP4Tensor:
        return launch.quantize(x, rule, build.load(build.chosen_kernel()))

    def quantize_rotated(self, x: Tensor, rule: Rule) -> MXFP4Tensor:
        return launch.quantize(x, rule, build.load(build.chosen_kernel()), rotate=True)

    def rotates(self, gemm: Gemm) -> bool:
        return True
