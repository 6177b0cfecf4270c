"""The back end for AMD's MI355X. Its kernels have run only in an emulator."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from mxfp4._backends.call import Call
from mxfp4._backends.fields import DENSE, Fields
from mxfp4._backends.gemm import Gemm
from mxfp4._backends.gfx950 import build, planner, plans
from mxfp4._backends.gfx950.chip import COMPUTE_UNITS, K_TILE
from mxfp4._backends.gfx950.plans import FusedPlan, Plan
from mxfp4._backends.gpu import GpuBackend
from mxfp4._core.format import Activations, Rule
from mxfp4._core.layouts import SHUFFLED
from mxfp4._core.tensor import MXFP4Tensor
from mxfp4._runtime import hip_clang, hip_runtime
from mxfp4._runtime.launcher import Start
from mxfp4._runtime.program import Launch, Program

# Offsets within a tile have 31 bits, and a tile has up to 64 rows.
_LARGEST_ROW_BYTES = 1 << 24
_LARGEST_K = _LARGEST_ROW_BYTES // torch.float32.itemsize

# Ragged in every dimension, and long enough to go round each kernel's loop.
_TRIAL_SHAPE = 37, 70, 1376
_TRIALS: dict[str, tuple[Plan, torch.dtype]] = {
    "the fused kernel": (FusedPlan(32, 8, 2, 2, 1, raster_group=2), torch.bfloat16),
    "the fused kernel with split K": (FusedPlan(16, 4, 3, 1, 2, splits=3), torch.float32),
    "the tiled kernel": (planner.TILINGS[0], torch.float32),
}


class Gpu(NamedTuple):
    number: int
    name: str
    architecture: str
    compute_units: int  # fewer than the chip's, if it is partitioned


def _within_limits(k: int, program: Program) -> bool:
    most_threads = max(launch.grid[0] * launch.threads for launch in program.launches)
    return k <= _LARGEST_K and most_threads <= hip_runtime.MOST_LAUNCH_THREADS


class Gfx950(GpuBackend[int]):
    """Its chip is a number of compute units."""

    name = "gfx950"
    layout = SHUFFLED
    status = "verified by emulation, never run or timed on AMD hardware"
    targets: ClassVar = {"gfx950": COMPUTE_UNITS}
    implements: Mapping[str, Fields] = {"dense": {**DENSE, "x.format": ("mxfp4",)}}
    most_row_bytes = _LARGEST_ROW_BYTES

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

    def gpu_index(self, device: torch.device) -> int:
        return self._accepted_gpu(device).number

    def find_chip(self, device: torch.device) -> int:
        return self._accepted_gpu(device).compute_units

    def ranked(self, call: Call) -> Iterator[Plan]:
        for plan in planner.ranked(call.first, self.chip(call.device)):
            if _within_limits(call.first.k, self.program(call, plan)):
                yield plan

    def program(self, call: Call, plan: Plan) -> Program:
        return plan.program(call.first)

    def quantize_program(
        self, dtype: torch.dtype, rows: int, k: int, rule: Rule, chip: int
    ) -> Program:
        return plans.quantize_program(dtype, rows, k, rule)

    def load(self, launches: Iterable[Launch], gpu: int) -> Start:
        return hip_runtime.launcher(gpu, [(build.function(s.kernel, gpu), s) for s in launches])

    def quantize_unchecked(self, x: Tensor, rule: Rule) -> MXFP4Tensor | None:
        # Blocks are independent, so dense rows can be cut anew to fill every workgroup.
        rows = x.view(-1, K_TILE) if x.is_contiguous() and x.numel() % K_TILE == 0 else x
        k = rows.shape[-1]
        if not _within_limits(k, plans.quantize_program(x.dtype, x.numel() // k, k, rule)):
            return None
        result, leading = super().quantize_unchecked(rows, rule), x.shape[:-1]
        assert result
        return MXFP4Tensor(result.codes.view(*leading, -1), result.scales.view(*leading, -1))

    def trials(self, device: torch.device, mode: Activations) -> Iterator[tuple[str, Gemm, Any]]:
        for name, (plan, out_dtype) in _TRIALS.items():
            yield name, Gemm.dense(*_TRIAL_SHAPE, device, out_dtype=out_dtype), plan

    def environment(self, device: torch.device) -> str:
        name, compiler = self._accepted_gpu(device).name, hip_clang.toolchain().version
        return f"{name}; HIP {torch.version.hip}; {compiler}"
