"""The back end for CPUs."""

import os
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from mxfp4._backends import expanded
from mxfp4._backends.base import Backend
from mxfp4._backends.call import Call, Run
from mxfp4._backends.cpu import build, launch
from mxfp4._backends.enumerators import GATE_NAMES
from mxfp4._backends.fields import BACKWARD, EXPERTS, FUSED, INT8, ROTATION, Fields, with_gates
from mxfp4._core.format import Rule
from mxfp4._core.layouts import SHUFFLED
from mxfp4._core.tensor import MXFP4Tensor

_PARTS = with_gates({"dense": FUSED, **EXPERTS}, GATE_NAMES)
# With these, torch multiplies bfloat16 at twice the rate of our float32, or more. That repays
# expanding a weight, if it meets this many rows.
_FAST_IN_BF16, _LEAST_EXPANDED_ROWS = ("avx512_zen", "amx"), 128


def _is_for_torch(backward: Call, kernel: str) -> bool:
    has_many_rows = backward.first.m >= _LEAST_EXPANDED_ROWS * backward.first.groups
    return kernel in _FAST_IN_BF16 and backward.out_dtype == torch.bfloat16 and has_many_rows


class Cpu(Backend):
    name = "cpu"
    layout = SHUFFLED
    status = "run and timed on x86-64, from AVX2 to AMX; emulated on aarch64"
    implements: Mapping[str, Fields] = {
        **{part: {**fields, **ROTATION, **INT8} for part, fields in _PARTS.items()},
        **BACKWARD,
    }

    def refusal(self, device: torch.device) -> str | None:
        if device.type != "cpu":
            return "it needs tensors on the CPU"
        return None if os.name == "posix" else "it needs Linux or macOS"

    def prepare(self, call: Call, plan: object) -> Run:
        kernel = build.chosen_kernel()
        if call.first.is_backward and _is_for_torch(call, kernel):
            return partial(
                expanded.run, call, lambda weight: partial(launch.expand, weight, kernel)
            )
        return launch.prepare(call, kernel)

    def quantize(self, x: Tensor, rule: Rule) -> MXFP4Tensor:
        return launch.quantize(x, rule, build.chosen_kernel())

    def quantize_rotated(self, x: Tensor, rule: Rule) -> MXFP4Tensor:
        return launch.quantize(x, rule, build.chosen_kernel(), rotate=True)

    def dequantize(self, x: MXFP4Tensor, dtype: torch.dtype) -> Tensor:
        return launch.dequantize(x, dtype, build.chosen_kernel())
