"""Compiles kernels ahead of their launch, so that no argument's value selects another build."""

import functools
import hashlib
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from mxfp4._backends.triton.chips import Chip
from mxfp4._core.errors import BuildError

_MODULES = {"quantize": "quantize", "gemm": "gemm", "add_slices": "gemm"}
_POINTER_TYPES = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.uint8: "*u8",
    torch.uint32: "*u32",
}
# These may be views that start anywhere. Every other pointer is 16-byte aligned.
_UNALIGNED = ("bias", "x_scales", "w_scales")


@dataclass(frozen=True)
class Kernel:
    """A function in kernels/, with its pointers' types and its constants. The rest are int32."""

    name: str
    chip: Chip
    warps: int
    stages: int
    settings: tuple[tuple[str, torch.dtype | int], ...]

    @classmethod
    def of(
        cls, name: str, chip: Chip, warps: int, stages: int = 1, **settings: torch.dtype | int
    ) -> "Kernel":
        settings["EARLY_LAUNCH"] = chip.has_dependent_launch
        return cls(name, chip, warps, stages, tuple(settings.items()))

    @property
    def constants(self) -> dict[str, int]:
        return {name: value for name, value in self.settings if isinstance(value, int)}

    @property
    def file_name(self) -> str:
        digest = hashlib.sha256(repr(self).encode()).hexdigest()[:8]
        return f"{self.name}-{digest}.{'cubin' if self.chip.capability else 'hsaco'}"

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
        for name, value in self.settings:
            signature[name] = "constexpr" if isinstance(value, int) else _POINTER_TYPES[value]
        aligned = {
            (index,): [["tt.divisibility", 16]]
            for index, (name, kind) in enumerate(signature.items())
            if kind.startswith("*") and name not in _UNALIGNED
        }
        chip = self.chip
        vendor = "cuda" if chip.capability else "hip"
        target = GPUTarget(vendor, chip.capability or chip.architecture, chip.warp_lanes)
        options = {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}
        if chip.has_dependent_launch:
            options["launch_pdl"] = True
        return compile(ASTSource(function, signature, self.constants, aligned), target, options)


@functools.cache
def _compiled_for(kernel: Kernel, device_index: int) -> Any:
    """Triton loads a CompiledKernel on one device only, so each device has its own."""
    return kernel.compile()


def launcher(kernel: Kernel, grid: tuple[int, int], device_index: int) -> Callable[..., None]:
    """A function of the run-time arguments, to be called with the device current."""
    compiled = _compiled_for(kernel, device_index)
    try:
        with torch.cuda.device(device_index):
            run = compiled[(*grid, 1)]
    except Exception as error:  # too little shared memory, or no C compiler for Triton's launcher
        raise BuildError(f"Triton could not load {kernel.name}: {error}") from error
    constants = kernel.constants.values()  # it wants a place for each, and reads none
    return lambda *arguments: run(*arguments, *constants)
