"""The back end for AMD's MI355X. Its kernels have run only in an emulator."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from mxfp4._backends.call import Call
from mxfp4._backends.conversion import Quantization
from mxfp4._backends.enumerators import GATE_NAMES
from mxfp4._backends.fields import DENSE, EXPERTS, ROTATION, Fields, with_gates
from mxfp4._backends.first_use import Subject
from mxfp4._backends.gemm import Gemm
from mxfp4._backends.gfx950 import build, expert_planner, planner
from mxfp4._backends.gfx950.chip import COMPUTE_UNITS, K_TILE, LDS_BYTES
from mxfp4._backends.gfx950.expert_plans import ExpertsPlan, SortedPlan
from mxfp4._backends.gfx950.formats import format_of
from mxfp4._backends.gfx950.launches import quantize_program
from mxfp4._backends.gfx950.plans import FusedPlan, Plan, TiledPlan
from mxfp4._backends.gpu import GpuBackend
from mxfp4._core.format import Activations, Rule
from mxfp4._core.integers import round_up
from mxfp4._core.layouts import SHUFFLED
from mxfp4._core.rotation import HADAMARD
from mxfp4._core.tensor import MXFP4Tensor
from mxfp4._runtime import hip_clang, hip_runtime
from mxfp4._runtime.launcher import Start
from mxfp4._runtime.program import Launch, Program

# Offsets within a tile have 31 bits, and a tile has up to 64 rows.
_LARGEST_ROW_BYTES = 1 << 24
_LARGEST_K = _LARGEST_ROW_BYTES // torch.float32.itemsize
# Experts gather rows from anywhere in x, with such offsets too. The sort has a counter for each.
_LARGEST_GATHERED_BYTES = 1 << 31
_MOST_EXPERTS = LDS_BYTES // 4 - 1
_SLOT_BYTES = 16  # what the sort writes, rounded up

# Ragged in every dimension, and long enough to go round each kernel's loop.
_TRIAL_SHAPE = 37, 70, 1376
_TRIALS: dict[str, tuple[Plan, dict[str, Any]]] = {
    "the fused kernel": (FusedPlan(32, 8, 2, 2, 1, raster_group=2), {}),
    "the fused kernel with split K": (
        FusedPlan(16, 4, 3, 1, 2, splits=3),
        {"x_dtype": torch.float32, "rotation": HADAMARD},
    ),
    "the tiled kernel": (TiledPlan(1, 2, 2, 1), {"out_dtype": torch.float32}),
}
_TILED_EXPERTS = SortedPlan(expert_planner.TILINGS[0], expert_planner.TILINGS[0])


class Gpu(NamedTuple):
    number: int
    name: str
    architecture: str
    compute_units: int  # fewer than the chip's, if it is partitioned


def _within_limits(k: int, program: Program) -> bool:
    most_threads = max(launch.grid[0] * launch.threads for launch in program.launches)
    return k <= _LARGEST_K and most_threads <= hip_runtime.MOST_LAUNCH_THREADS


def _can_gather(call: Call) -> bool:
    x_bytes = call.tokens * call.first.k * call.first.x.dtype.itemsize
    gated_bytes = call.second.m * call.second.k * call.out_dtype.itemsize if call.second else 0
    fits = max(x_bytes, gated_bytes) <= _LARGEST_GATHERED_BYTES
    return fits and call.first.groups <= _MOST_EXPERTS


class Gfx950(GpuBackend[int]):
    """Its chip is a number of compute units."""

    name = "gfx950"
    layout = SHUFFLED
    status = "verified by emulation, never run or timed on AMD hardware"
    targets: ClassVar = {"gfx950": COMPUTE_UNITS}
    implements: Mapping[str, Fields] = with_gates(
        {"dense": {**DENSE, **ROTATION}, **EXPERTS}, GATE_NAMES
    )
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

    def ranked(self, call: Call) -> Iterator[Plan | ExpertsPlan]:
        units, k = self.chip(call.device), max(gemm.k for gemm in call.products)
        if call.has_picks and not _can_gather(call):
            return
        for plan in (
            expert_planner.ranked(call, units)
            if call.has_picks
            else planner.ranked(call.first, units)
        ):
            if _within_limits(k, self.program(call, plan)):
                yield plan

    def program(self, call: Call, plan: Plan | ExpertsPlan) -> Program:
        return plan.program(call.first) if isinstance(plan, Plan) else plan.program(call)

    def planning_bucket(self, m: int) -> int:
        return planner.planning_bucket(m)

    def pick_scratch_bytes(self, call: Call) -> int:
        staged = (round_up(gemm.k, K_TILE) * format_of(gemm).value_bytes for gemm in call.products)
        slots = expert_planner.MOST_SLOTS_PER_PICK * (int(sum(staged)) + _SLOT_BYTES)
        # The usual bound covers the fused plans.
        return max(super().pick_scratch_bytes(call), slots + call.first.k * torch.float32.itemsize)

    def quantize_program(self, job: Quantization, chip: int) -> Program | None:
        if job.column_length:
            return None
        program = quantize_program(job.dtype, job.rows, job.k, job.rule, job.rotates)
        return program if _within_limits(job.k, program) else None

    def load(self, launches: Iterable[Launch], gpu: int) -> Start:
        return hip_runtime.launcher(gpu, [(build.function(s.kernel, gpu), s) for s in launches])

    def quantize_unchecked(
        self, x: Tensor, rule: Rule, rotates: bool = False
    ) -> MXFP4Tensor | None:
        # Blocks are independent, so dense rows can be cut anew to fill every workgroup.
        rows = x.view(-1, K_TILE) if x.is_contiguous() and x.numel() % K_TILE == 0 else x
        if not (result := super().quantize_unchecked(rows, rule, rotates)):
            return None
        return MXFP4Tensor(*(t.view(*x.shape[:-1], -1) for t in (result.codes, result.scales)))

    def trials(self, device: torch.device, mode: Activations) -> Iterator[tuple[str, Gemm, Any]]:
        for name, (plan, options) in _TRIALS.items():
            yield name, Gemm.dense(*_TRIAL_SHAPE, device, activations=mode, **options), plan

    def _trials(self, subject: Subject) -> Iterator[tuple[str, Call, Iterable[Any]]]:
        """The planner tiles no experts that are as small as the usual trials'."""
        yield from (usual := list(super()._trials(subject)))
        if subject.has_picks:
            yield "its tiled experts", usual[-1][1], [_TILED_EXPERTS]

    def environment(self, device: torch.device) -> str:
        name, compiler = self._accepted_gpu(device).name, hip_clang.toolchain().version
        return f"{name}; HIP {torch.version.hip}; {compiler}"
