"""Which batch sizes share a dense plan."""

from mxfp4._core.integers import round_up

TOKEN_STEP = 16


def planning_bucket(m: int) -> int:
    """Batches that round up to the same size share a plan, and so a kernel."""
    return 1 << (m - 1).bit_length() if m <= TOKEN_STEP else round_up(m, TOKEN_STEP)


def tuning_bucket(m: int) -> int:
    """Eight to an octave from 128 up. Batches in a bucket are offered the same plans."""
    return round_up(planning_bucket(m), max(1, 1 << (m - 1).bit_length() >> 4))
