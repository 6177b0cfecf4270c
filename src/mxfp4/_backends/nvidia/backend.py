"""What a back end for NVIDIA's GPUs does in the same way as any other."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from mxfp4._backends.call import Call
from mxfp4._backends.conversion import Dequantization, Quantization
from mxfp4._backends.enumerators import GATE_NAMES
from mxfp4._backends.fields import EXPERTS, FUSED, ROTATION, Fields, with_gates
from mxfp4._backends.first_use import Subject
from mxfp4._backends.gemm import Gemm
from mxfp4._backends.gpu import Chip, GpuBackend
from mxfp4._backends.nvidia import build, conversions, sorted_experts, terms
from mxfp4._core.layouts import SHUFFLED
from mxfp4._runtime import cuda_driver, nvrtc
from mxfp4._runtime.launcher import Start
from mxfp4._runtime.program import Launch, Program

_TERMS_TRIAL = 21, 70, 416


class NvidiaBackend(GpuBackend[Chip]):
    layout = SHUFFLED
    implements: Mapping[str, Fields] = with_gates(
        {"dense": {**FUSED, **ROTATION}, **EXPERTS}, GATE_NAMES
    )
    # Whether its kernels wait for their predecessors themselves.
    has_dependent_launch: bool

    @abstractmethod
    def kernel_type(self, chip: Chip) -> type[build.NvidiaKernel]: ...

    @abstractmethod
    def shuffled_program(self, call: Call, plan: Any) -> Program:
        """`program`, once the weight is in the shuffled layout."""

    @abstractmethod
    def own_plans(self, call: Call) -> Iterator[Any]:
        """`ranked`, but for the plan that multiplies float32 as terms."""

    def ranked(self, call: Call) -> Iterator[Any]:
        gemm, tokens = call.first, self.planning_bucket(call.first.m)
        if call == Call(gemm) and terms.suits(gemm, tokens):
            if gemm.is_fused:
                return  # torch's steps round the terms' product beat the exact kernel with them
            yield terms.TermsPlan.for_sizes(tokens, gemm.n, gemm.k)
        yield from self.own_plans(call)

    def program(self, call: Call, plan: Any) -> Program:
        kernels = self.kernel_type(self.chip(call.device))
        shuffle = conversions.shuffle_program(kernels, call.first)
        if isinstance(plan, terms.TermsPlan):
            return shuffle.then(plan.program(kernels, call.first, self._default_program))
        return shuffle.then(self.shuffled_program(call, plan))

    def _default_program(self, gemm: Gemm) -> Program:
        return self.shuffled_program(call := Call(gemm), next(self.own_plans(call)))

    def _trials(self, subject: Subject) -> Iterator[tuple[str, Call, Iterable[Any]]]:
        yield from super()._trials(subject)
        if subject == Subject(subject.device, "unquantized"):
            gemm = Gemm.dense(*_TERMS_TRIAL, subject.device, SHUFFLED, torch.float32, subject.mode)
            yield "float32 as terms", Call(gemm), [terms.TermsPlan(gemm.m // 2 + 1)]

    def pick_scratch_bytes(self, call: Call) -> int:
        return sorted_experts.pick_scratch_bytes(call)

    def quantize_program(self, job: Quantization, chip: Chip) -> Program:
        return conversions.quantize_program(self.kernel_type(chip), job)

    def dequantize_program(self, job: Dequantization, chip: Chip) -> Program:
        return conversions.dequantize_program(self.kernel_type(chip), job)

    def load(self, launches: Iterable[Launch], gpu: int) -> Start:
        loaded = (
            (build.function(each.kernel, gpu, each.shared_bytes > 0), each) for each in launches
        )
        return cuda_driver.launcher(loaded, self.has_dependent_launch)

    def environment(self, device: torch.device) -> str:
        return f"{torch.cuda.get_device_name(device)}; NVRTC {nvrtc.version()}"
