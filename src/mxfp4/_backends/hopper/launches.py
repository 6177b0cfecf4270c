"""The limits on a launch, and the macros that tell its kernel of the product."""

import math

from mxfp4._backends.enumerators import MODE_NAMES, TYPE_NAMES, epilogue_macros
from mxfp4._backends.gemm import Gemm
from mxfp4._core.integers import ceil_div
from mxfp4._runtime.program import Launch

WARP = 32
SM_SHARED_BYTES = 228 * 1024
CTA_RESERVED_BYTES = 1024
_SHARED_GRAIN_BYTES = 128
_LARGEST_GRID_YZ = 65535

Macros = dict[str, int | str]


def spread_over(launch: Launch, sms: int) -> Launch:
    """Claims enough shared memory that no SM can take more than its share of the CTAs.

    Under dependent launch, they would otherwise pile up on the first SMs to fall free.
    """
    share = SM_SHARED_BYTES // ceil_div(math.prod(launch.grid), sms) - CTA_RESERVED_BYTES
    claimed = share - share % _SHARED_GRAIN_BYTES
    return launch._replace(shared_bytes=max(launch.shared_bytes, claimed))


def is_launchable(launch: Launch) -> bool:
    return max(launch.grid[1:]) <= _LARGEST_GRID_YZ


def input_macros(gemm: Gemm) -> Macros:
    return {
        "input": TYPE_NAMES[gemm.x.dtype],
        "activations": MODE_NAMES[gemm.x.format],
        "rotate": gemm.prologue.rotation is not None,
        "shape_n": gemm.n,
        "shape_k": gemm.k,
    }


def operand_macros(gemm: Gemm) -> Macros:
    return epilogue_macros(gemm) | input_macros(gemm)
