"""What the GPU back ends share. Each only turns a call into plans, and a plan into a program."""

import functools
from abc import abstractmethod
from collections.abc import Iterable
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from mxfp4._backends import expanded
from mxfp4._backends.call import Call, Run
from mxfp4._backends.conversion import Dequantization, Quantization
from mxfp4._backends.entry import DEQUANTIZER_ENTRY, QUANTIZER_ENTRY, as_rows, call_entry
from mxfp4._backends.first_use import CheckedBackend
from mxfp4._backends.route_call import ROUTE_ENTRY, RouteCall
from mxfp4._core.format import BLOCK, FLOAT_DTYPES, Rule
from mxfp4._core.memory import ALIGNMENT, dense
from mxfp4._core.rotation import rotate
from mxfp4._core.tensor import MXFP4Tensor, PackedWeight
from mxfp4._core.torch_internals import current_stream
from mxfp4._runtime.launcher import Bound, Entry, Start, bind
from mxfp4._runtime.program import Kernel, Launch, Program

Chip = TypeVar("Chip")


class GpuBackend(CheckedBackend, Generic[Chip]):
    """A `Chip` is what its plans depend on, such as the number of SMs.

    Given one of its `targets`, it plans for that with no GPU present.
    """

    # A typical chip for each name that `mxfp4 compile` knows.
    targets: ClassVar[dict[str, Any]]
    # The widest spacing of x's rows that the kernels take. A wider one is copied.
    most_row_bytes = 2**32 - 1

    def __init__(self, target: str | None = None) -> None:
        super().__init__()
        self._target = target
        self._quantizer = functools.lru_cache(maxsize=1024)(self._bind_quantizer)
        self._dequantizer = functools.lru_cache(maxsize=1024)(self._bind_dequantizer)

    @abstractmethod
    def find_chip(self, device: torch.device) -> Chip: ...

    @abstractmethod
    def program(self, call: Call, plan: Any) -> Program:
        """Its arguments are named as entry.py says."""

    @abstractmethod
    def quantize_program(self, job: Quantization, chip: Chip) -> Program | None:
        """None if it has no such kernel. torch then rotates or transposes x first."""

    def dequantize_program(self, job: Dequantization, chip: Chip) -> Program | None:
        return None

    @abstractmethod
    def load(self, launches: Iterable[Launch], gpu: int) -> Start:
        """The launcher's `Loader`."""

    def chip(self, device: torch.device) -> Chip:
        chip: Chip = self.targets[self._target] if self._target else self.find_chip(device)
        return chip

    def gpu_index(self, device: torch.device) -> int:
        return device.index

    def kernels(self, call: Call, plan: Any) -> tuple[Kernel, ...]:
        if not isinstance(plan, expanded.ExpandedPlan):
            return self.program(call, plan).kernels
        program = self.dequantize_program(Dequantization.of_weight(call), self.chip(call.device))
        return program.kernels if program else ()

    def quantize_kernels(self, device: torch.device) -> tuple[Kernel, ...]:
        chip = self.chip(device)
        programs = (self.quantize_program(Quantization(t, 1, BLOCK), chip) for t in FLOAT_DTYPES)
        return tuple(kernel for program in programs if program for kernel in program.kernels)

    def prepare_unchecked(self, call: Call, plan: Any) -> Run:
        if isinstance(plan, expanded.ExpandedPlan):
            # A failure to build must come now, while another back end can take the call.
            self._dequantizer(job := Dequantization.of_weight(call), call.device)
            return partial(expanded.run, call, lambda weight: partial(self._expand, job, weight))
        entry = call_entry(call, ALIGNMENT, self.most_row_bytes)
        return self._bind(self.program(call, plan), call.device, entry)

    def route_program(self, call: RouteCall) -> Program | None:
        """None, unless the back end has a kernel that beats separate launches for this call."""
        return None

    def prepare_route(self, call: RouteCall) -> Bound | None:
        program = self.route_program(call)
        return self._bind(program, call.device, ROUTE_ENTRY) if program else None

    def quantize_unchecked(self, x: Tensor, rule: Rule, rotates: bool = False) -> MXFP4Tensor | None:
        *leading, k = x.shape
        job = Quantization(x.dtype, x.numel() // k, k, rule, rotates)
        is_transposed = not x.is_contiguous() and bool(leading) and x.mT.is_contiguous()
        if is_transposed and (run := self._quantizer(job.by_columns(leading[-1]), x.device)):
            row_bytes = 0
        elif run := self._quantizer(job, x.device):
            x, row_bytes = as_rows(x, ALIGNMENT, self.most_row_bytes)
        else:
            return self.quantize_unchecked(rotate(x), rule) if rotates else None
        codes, scales = (x.new_empty((*leading, k // per), dtype=torch.uint8) for per in (2, BLOCK))
        run(x.data_ptr(), row_bytes, codes.data_ptr(), scales.data_ptr())
        return MXFP4Tensor(codes, scales)

    def dequantize_unchecked(self, x: MXFP4Tensor, dtype: torch.dtype) -> Tensor | None:
        k = x.shape[-1]
        job = Dequantization(dtype, x.shape.numel() // k, k, k, x.rotation is not None)
        if not (run := self._dequantizer(job, x.device)):
            return None
        codes, scales = dense(x.codes), x.scales.contiguous()
        out = codes.new_empty(x.shape, dtype=dtype)
        run(codes.data_ptr(), scales.data_ptr(), 0, out.data_ptr())
        return out

    def _expand(
        self, whole: Dequantization, weight: PackedWeight, first_block: int, out: Tensor
    ) -> None:
        run = self._dequantizer(whole._replace(columns=out.shape[1]), out.device)
        assert run
        run(weight._codes.data_ptr(), weight._scales.data_ptr(), first_block, out.data_ptr())

    def _bind_quantizer(self, job: Quantization, device: torch.device) -> Bound | None:
        program = self.quantize_program(job, self.chip(device))
        return self._bind(program, device, QUANTIZER_ENTRY) if program else None

    def _bind_dequantizer(self, job: Dequantization, device: torch.device) -> Bound | None:
        program = self.dequantize_program(job, self.chip(device))
        return self._bind(program, device, DEQUANTIZER_ENTRY) if program else None

    def _bind(self, program: Program, device: torch.device, entry: Entry) -> Bound:
        return bind(program, entry, self.load, device, self.gpu_index(device), current_stream)
