"""How the CTAs of a launch share Hopper's SMs."""

import math

from mxfp4._backends.nvidia.launches import CTA_RESERVED_BYTES
from mxfp4._core.integers import ceil_div
from mxfp4._runtime.program import Launch

SM_SHARED_BYTES = 228 * 1024
_SHARED_GRAIN_BYTES = 128


def spread_over(launch: Launch, sms: int) -> Launch:
    """Claims enough shared memory that no SM can take more than its share of the CTAs.

    Under dependent launch, they would otherwise pile up on the first SMs to fall free.
    """
    share = SM_SHARED_BYTES // ceil_div(math.prod(launch.grid), sms) - CTA_RESERVED_BYTES
    claimed = share - share % _SHARED_GRAIN_BYTES
    return launch._replace(shared_bytes=max(launch.shared_bytes, claimed))
