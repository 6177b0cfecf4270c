"""Compiles kernels ahead of their launch, so that no argument's value selects another build."""

import functools
import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from mxfp4._backends.triton.chips import Chip
from mxfp4._core.errors import BuildError
from mxfp4._runtime.launcher import Start
from mxfp4._runtime.program import Kernel, Launch

_MODULES = {
    "quantize": "quantize",
    "quantize_columns": "quantize",
    "quantize_fp8": "quantize",
    "rotate": "quantize",
    "gemm": "gemm",
    "sum_splits": "gemm",
    "backward_gemm": "backward",
    "expand": "expand",
    "sort_picks": "experts",
    "grouped_gemm": "experts",
    "sum_picks": "experts",
    "gate_picks": "steps",
    "sum_picks_backward": "steps",
}
# These must match torch's bits, so a product is rounded before it is added.
_UNFUSED = ("expand",)
_POINTER_TYPES = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.uint8: "*u8",
    torch.uint32: "*u32",
    torch.int32: "*i32",
}
# These may be views that start anywhere. Every other pointer is 16-byte aligned.
_UNALIGNED = ("bias", "x_columns", "x_scales", "w_scales")


@dataclass(frozen=True)
class TritonKernel(Kernel):
    """A function in kernels/. Its options are its pointers' types and its constants, by name.

    Its other parameters are int32.
    """

    chip: Chip
    warps: int
    stages: int

    @classmethod
    def of(
        cls, name: str, chip: Chip, warps: int, stages: int = 1, **settings: torch.dtype | float
    ) -> "TritonKernel":
        settings["EARLY_LAUNCH"] = chip.has_dependent_launch
        return cls(name, tuple(settings.items()), chip, warps, stages)

    @property
    def constants(self) -> dict[str, float]:
        return {name: value for name, value in self.options if value not in _POINTER_TYPES}

    @property
    def suffix(self) -> str:
        return "cubin" if self.chip.capability else "hsaco"

    def launch(self, grid: tuple[int, int], *values: int | str) -> Launch:
        return Launch(self, values, (*grid, 1), self.warps * self.chip.warp_lanes)

    def build(self) -> bytes:
        code: bytes = self.compile().kernel
        return code

    def compile(self) -> Any:
        """Triton's CompiledKernel, from its own cache if it is there. No GPU is needed."""
        try:
            return self._compile()
        except Exception as error:  # Triton's stages fail with many types, or the import does
            raise BuildError(f"Triton could not compile {self.name}: {error}") from error

    def _compile(self) -> Any:
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource, compile

        module = importlib.import_module(f"{__package__}.kernels.{_MODULES[self.name]}")
        function = getattr(module, self.name)
        signature = dict.fromkeys(function.arg_names, "i32")
        for name, value in self.options:
            signature[name] = _POINTER_TYPES.get(value, "constexpr")
        aligned = {
            (index,): [["tt.divisibility", 16]]
            for index, (name, kind) in enumerate(signature.items())
            if kind.startswith("*") and name not in _UNALIGNED
        }
        chip = self.chip
        vendor = "cuda" if chip.capability else "hip"
        target = GPUTarget(vendor, chip.capability or chip.architecture, chip.warp_lanes)
        fuses = self.name not in _UNFUSED
        options = {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": fuses}
        if chip.has_dependent_launch:
            options["launch_pdl"] = True
        return compile(ASTSource(function, signature, self.constants, aligned), target, options)


@functools.cache
def _compiled_for(kernel: TritonKernel, device_index: int) -> Any:
    """Triton loads a CompiledKernel on one device only, so each device has its own."""
    return kernel.compile()


def _runner(launch: Launch, gpu: int) -> tuple[Callable[..., None], tuple[float, ...]]:
    kernel = launch.kernel
    assert isinstance(kernel, TritonKernel)
    compiled = _compiled_for(kernel, gpu)
    try:
        with torch.cuda.device(gpu):
            run = compiled[launch.grid]
    except Exception as error:  # too little shared memory, or no C compiler for Triton's launcher
        raise BuildError(f"Triton could not load {kernel.name}: {error}") from error
    return run, tuple(kernel.constants.values())  # it wants a place for each, and reads none


def load(launches: Iterable[Launch], gpu: int) -> Start:
    runners = [_runner(launch, gpu) for launch in launches]

    def start(arguments: tuple[int, ...], stream: int) -> None:
        with torch.cuda.device(gpu):
            for run, constants in runners:
                run(*arguments, *constants, stream=stream)

    return start
