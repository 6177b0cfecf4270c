"""What plans and kernels need to know of a GPU."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

_FP4_ARCHITECTURES = ("sm_100", "sm_103", "sm_120", "sm_121", "gfx950")


@dataclass(frozen=True)
class Chip:
    architecture: str  # such as "sm_90" or "gfx942"
    processors: int
    shared_bytes: int  # the most that one program may have

    @property
    def capability(self) -> int:
        """0 for AMD's GPUs."""
        return int(self.architecture[3:]) if self.architecture.startswith("sm_") else 0

    @property
    def has_fp4_units(self) -> bool:
        return self.architecture in _FP4_ARCHITECTURES

    @property
    def has_mixed_product(self) -> bool:
        """Whether Triton multiplies FP4 by FP8 natively. For sm_12x it wants one format."""
        return self.has_fp4_units and self.capability < 120

    @property
    def has_tensor_memory(self) -> bool:
        return 100 <= self.capability < 120

    @property
    def has_dependent_launch(self) -> bool:
        return self.capability >= 90

    @property
    def warp_lanes(self) -> int:
        return 64 if self.architecture.startswith("gfx9") else 32


# A typical chip of each architecture, for building with none present.
TYPICAL = {
    chip.architecture: chip
    for chip in (
        Chip("sm_80", 108, 163 << 10),
        Chip("sm_89", 128, 99 << 10),
        Chip("sm_90", 132, 227 << 10),
        Chip("sm_100", 148, 227 << 10),
        Chip("sm_120", 170, 99 << 10),
        Chip("gfx942", 304, 64 << 10),
        Chip("gfx950", 256, 160 << 10),
    )
}


@functools.cache
def chip_of(device: torch.device) -> Chip:
    facts: Any = torch.cuda.get_device_properties(device)
    if not torch.version.hip:
        name = f"sm_{facts.major}{facts.minor}"
        return Chip(name, facts.multi_processor_count, facts.shared_memory_per_block_optin)
    name = facts.gcnArchName.partition(":")[0]
    return Chip(
        name, facts.multi_processor_count, TYPICAL.get(name, TYPICAL["gfx942"]).shared_bytes
    )
