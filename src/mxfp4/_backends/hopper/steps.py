"""One launch of a plan, and the macros that tell its kernel of the product."""

import math
from dataclasses import dataclass, replace

from mxfp4._backends.base import Problem
from mxfp4._backends.hopper.build import Kernel, load
from mxfp4._backends.shared import input_type, output_macros
from mxfp4._core.integers import ceil_div
from mxfp4._runtime.cuda_driver import Launch

WARP = 32
SM_SHARED_BYTES = 228 * 1024
BLOCK_RESERVED_BYTES = 1024
_SHARED_GRAIN_BYTES = 128
_LARGEST_GRID_YZ = 65535

Macros = dict[str, int | str]


@dataclass(frozen=True)
class Step:
    kernel: Kernel
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int = 0
    cluster_blocks: int = 1

    def loaded(self, device_index: int) -> Launch:
        function = load(self.kernel, device_index, dynamic_shared=self.shared_bytes > 0)
        return Launch(function, self.grid, self.threads, self.shared_bytes, self.cluster_blocks)

    def spread_over(self, sms: int) -> "Step":
        """Claims enough shared memory that no SM can take more than its share of the blocks.

        Under dependent launch, they would otherwise pile up on the first SMs to fall free.
        """
        share = SM_SHARED_BYTES // ceil_div(math.prod(self.grid), sms) - BLOCK_RESERVED_BYTES
        return replace(
            self, shared_bytes=max(self.shared_bytes, share - share % _SHARED_GRAIN_BYTES)
        )

    @property
    def launchable(self) -> bool:
        return max(self.grid[1:]) <= _LARGEST_GRID_YZ


def input_macros(problem: Problem) -> Macros:
    return {
        "input": input_type(problem.x_dtype),
        "rotate": problem.rotate_x,
        "shape_n": problem.n,
        "shape_k": problem.k,
    }


def operand_macros(problem: Problem) -> Macros:
    return output_macros(problem) | input_macros(problem)
