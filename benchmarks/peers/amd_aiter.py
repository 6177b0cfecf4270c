"""AMD's aiter as a peer."""

import torch
from torch import Tensor

import mxfp4
from mxfp4 import leaderboard
from mxfp4._tools.bench.entries import ACTIVATIONS_ARE, Contestant, Entry, over_copies
from mxfp4._tools.bench.workload import Workload


def _prepare(workload: Workload) -> Entry:
    """The leaderboard's baseline: aiter's Triton quantiser, its shuffle and its product."""
    import aiter
    from aiter.ops.triton.quant import dynamic_mxfp4_quant
    from aiter.utility.fp4_utils import e8m0_shuffle

    def product(x: Tensor, weight_codes: Tensor, weight_scales: Tensor) -> object:
        codes, scales = dynamic_mxfp4_quant(x)
        codes, scales = (
            codes.view(weight_codes.dtype),
            e8m0_shuffle(scales).view(weight_scales.dtype),
        )
        return aiter.gemm_a4w4(
            codes, weight_codes, scales, weight_scales, dtype=torch.bfloat16, bpreshuffle=True
        )

    leaderboard._check_sizes(*workload.weight.shape)
    _, codes, scales = leaderboard._task_weights(workload.weight)

    def copy(tensor: Tensor) -> Tensor:
        return tensor.view(torch.uint8).clone().view(tensor.dtype)

    copies = workload.copies(workload.weight.nbytes)
    return Entry(over_copies(product, [(copy(codes), copy(scales)) for _ in copies]))


def _has_amds_aiter() -> bool:
    """Not our drop-in, which may answer to the same name."""
    try:
        import aiter
    except Exception as error:  # an aiter that is there but broken gets a note in the report
        return not (isinstance(error, ModuleNotFoundError) and error.name == "aiter")
    return not aiter.__name__.startswith(mxfp4.__name__)


def dense(device: torch.device) -> list[Contestant]:
    if not (device.type == "cuda" and torch.version.hip and _has_amds_aiter()):
        return []
    meaning = f"AMD's library: 4-bit weights, and activations {ACTIVATIONS_ARE['mxfp4']}"
    return [Contestant("aiter", _prepare, "mxfp4", meaning)]
