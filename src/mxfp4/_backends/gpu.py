"""What the GPU back ends share. Each only turns a product into plans, and a plan into a program."""

import functools
import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from mxfp4._backends.base import Backend, Multiply, OnlyPlan, first_accepted
from mxfp4._backends.first_use import CheckedBackend
from mxfp4._backends.gemm import FP4, Gemm
from mxfp4._backends.moe import MOE_VALUES, Mix, Moe
from mxfp4._core.experts import Stack
from mxfp4._core.format import BLOCK, FLOAT_DTYPES, Rule
from mxfp4._core.memory import ALIGNMENT, address, dense
from mxfp4._core.tensor import MXFP4Tensor
from mxfp4._runtime.launcher import Entry, Run, Start, bind
from mxfp4._runtime.program import Kernel, Launch, Program
from mxfp4._runtime.torch_internals import current_stream

Chip = TypeVar("Chip")

# The enumerators of `Type`, in both operands.cuh and operands.hpp.
TYPE_NAMES = {
    None: "kNone",
    torch.bfloat16: "kBf16",
    torch.float16: "kFp16",
    torch.float32: "kFp32",
    FP4: "kMxfp4",
}


def epilogue_macros(gemm: Gemm) -> dict[str, int | str]:
    epilogue = gemm.epilogue
    return {"output": TYPE_NAMES[epilogue.out_dtype], "bias": TYPE_NAMES[epilogue.bias_dtype]}


class GpuBackend(CheckedBackend, Generic[Chip]):
    """`Chip` is the type of `chip`'s result."""

    # A typical chip for each name that `mxfp4 compile` knows, to plan for with no GPU present.
    targets: ClassVar[dict[str, Any]]
    # The widest spacing of x's rows that the kernels take. A wider one is copied.
    most_row_bytes = 2**32 - 1

    def __init__(self, stand_in: Backend) -> None:
        super().__init__(stand_in)
        self._quantizer = functools.lru_cache(maxsize=1024)(self._bind_quantizer)

    @abstractmethod
    def ranked(self, gemm: Gemm, chip: Chip) -> Iterable[Any]:
        """Every plan that can run the product, the default first. With none, the stand-in does."""

    @abstractmethod
    def program(self, gemm: Gemm, plan: Any, chip: Chip) -> Program: ...

    @abstractmethod
    def quantize_program(
        self, dtype: torch.dtype, rows: int, k: int, rule: Rule, chip: Chip
    ) -> Program:
        """It reads `x`, and writes plain `codes` and `scales`."""

    @abstractmethod
    def load(self, launches: Iterable[Launch], gpu: int) -> Start:
        """The launcher's `Loader`."""

    def moe_programs(self, moe: Moe, chip: Chip) -> Iterator[Program]:
        """For a back end that `runs_experts`, as `ranked`. Their parameters are `MOE_VALUES`."""
        raise NotImplementedError

    def gpu_index(self, device: torch.device) -> int:
        return device.index

    def plans(self, gemm: Gemm) -> Iterator[Any]:
        plans = iter(self.ranked(gemm, self.chip(gemm.device)))
        yield next(plans, OnlyPlan())
        yield from plans

    def kernels(self, gemm: Gemm, plan: Any) -> tuple[Kernel, ...]:
        if isinstance(plan, OnlyPlan):
            return self.stand_in.kernels(gemm, next(iter(self.stand_in.plans(gemm))))
        return self.program(gemm, plan, self.chip(gemm.device)).kernels

    def moe_kernels(self, moe: Moe) -> tuple[Kernel, ...]:
        kernels = self.likely_kernels(moe, self.chip(moe.first.device))
        return kernels or self.stand_in.moe_kernels(moe)

    def first_use_kernels(self, device: torch.device) -> tuple[Kernel, ...]:
        return self.trial_kernels(self.chip(device))

    def trial_kernels(self, chip: Chip) -> tuple[Kernel, ...]:
        """What the first-use check would run on such a chip."""
        if self.is_proven(chip):
            return ()
        trials = self.trials(torch.device("cuda"), chip)
        programs = (self.program(gemm, plan, chip) for _, gemm, plan in trials)
        return (*self.quantize_kernels(chip), *(k for program in programs for k in program.kernels))

    def quantize_kernels(self, chip: Chip) -> tuple[Kernel, ...]:
        programs = (self.quantize_program(t, 1, BLOCK, "even", chip) for t in FLOAT_DTYPES)
        return tuple(kernel for program in programs for kernel in program.kernels)

    def _programs(self, call: Gemm | Moe, chip: Chip) -> Iterator[Program]:
        if isinstance(call, Moe):
            return self.moe_programs(call, chip)
        return (self.program(call, plan, chip) for plan in self.ranked(call, chip))

    def likely_kernels(self, call: Gemm | Moe, chip: Chip) -> tuple[Kernel, ...]:
        """Those of the default plan on such a chip."""
        program = next(self._programs(call, chip), None)
        return program.kernels if program else ()

    def built_program(self, call: Gemm | Moe, chip: Chip) -> Program | None:
        """Builds what `prepare` would on such a chip, with no GPU. None if that is not for us."""
        return first_accepted(self._programs(call, chip), Program.built)

    def prepare_unchecked(self, gemm: Gemm, plan: Any) -> Multiply:
        if isinstance(plan, OnlyPlan):
            return self.stand_in.prepare(gemm)
        program = self.program(gemm, plan, self.chip(gemm.device))
        return self._bind(program, gemm.device, self._multiply_entry(gemm))

    def _multiply_entry(self, gemm: Gemm) -> Entry:
        """That of a `Multiply`. Copies stay in locals until the launch.

        Every eager call pays for each line, so a product gets only those that it needs.
        """
        constants = {}
        if gemm.x.is_float:
            constants["x_scales"] = 0
            row_bytes = gemm.k * gemm.x.dtype.itemsize
            or_strided = "" if gemm.x.is_contiguous else " or not rows.is_contiguous()"
            lines = [
                f"if (x := rows.data_ptr()) % {ALIGNMENT}{or_strided}:",
                "    rows, row_bytes = aligned_rows(rows)",
                f"    x, row_vectors = rows.data_ptr(), row_bytes // {ALIGNMENT}",
                "else:",
                f"    row_bytes, row_vectors = {row_bytes}, {row_bytes // ALIGNMENT}",
            ]
        else:
            lines = [
                "x_scales = (dense_x_scales := rows.scales.contiguous()).data_ptr()",
                "rows, row_bytes = aligned_rows(rows.codes)",
                f"x, row_vectors = rows.data_ptr(), row_bytes // {ALIGNMENT}",
            ]
        if gemm.weight.is_shuffled:  # only a PackedWeight is, and its tensors are dense
            lines += ["codes, scales = weight._codes.data_ptr(), weight._scales.data_ptr()"]
        else:
            lines += [
                "codes = (dense_codes := dense(weight._codes)).data_ptr()",
                "scales = (dense_scales := weight._scales.contiguous()).data_ptr()",
            ]
        if gemm.epilogue.bias_dtype:
            lines += ["bias = (dense_bias := bias.contiguous()).data_ptr()"]
        else:
            constants["bias"] = 0
        lines += ["out = result.data_ptr()"]
        scope = {"aligned_rows": self._aligned_rows, "dense": dense}
        return Entry(("rows", "weight", "bias", "result"), lines, scope, constants)

    def prepare_moe_unchecked(self, moe: Moe) -> Mix:
        device = moe.first.device
        programs = self.moe_programs(moe, self.chip(device))
        entry = Entry(MOE_VALUES)
        run = first_accepted(programs, lambda program: self._bind(program, device, entry))
        if not run:
            return self.stand_in.prepare_moe(moe)

        def mix(
            x: Tensor, stacks: Sequence[Stack], ids: Tensor, weights: Tensor | None, out: Tensor
        ) -> None:
            tensors = [x, ids, weights, out]
            for stack in stacks:
                tensors += stack.codes, stack.scales, stack.bias
            run(*map(address, tensors), *[0] * (len(MOE_VALUES) - len(tensors)))

        return mix

    def quantize_unchecked(self, x: Tensor, rule: Rule) -> MXFP4Tensor:
        *leading, k = x.shape
        run = self._quantizer(x.dtype, math.prod(leading), k, rule, x.device)
        rows, row_bytes = self._aligned_rows(x)
        codes, scales = (x.new_empty((*leading, k // per), dtype=torch.uint8) for per in (2, BLOCK))
        outputs = codes.data_ptr(), scales.data_ptr(), 0, 0
        run(rows.data_ptr(), 0, row_bytes, row_bytes // ALIGNMENT, *outputs)
        return MXFP4Tensor(codes, scales)

    def _bind_quantizer(
        self, dtype: torch.dtype, rows: int, k: int, rule: Rule, device: torch.device
    ) -> Run:
        program = self.quantize_program(dtype, rows, k, rule, self.chip(device))
        return self._bind(program, device, Entry())

    def _bind(self, program: Program, device: torch.device, entry: Entry) -> Run:
        return bind(program, self.load, device, self.gpu_index(device), current_stream, entry)

    def _aligned_rows(self, tensor: Tensor) -> tuple[Tensor, int]:
        """The tensor as evenly spaced, aligned rows, and the bytes from one to the next."""
        if not tensor.is_contiguous():
            tensor = tensor.reshape(-1, tensor.shape[-1])
            row_bytes = tensor.stride(0) * tensor.itemsize
            aligned = not (tensor.data_ptr() | row_bytes) % ALIGNMENT
            if tensor.stride(1) == 1 and aligned and row_bytes <= self.most_row_bytes:
                return tensor, row_bytes
        return dense(tensor), tensor.shape[-1] * tensor.itemsize
