"""cuBLAS FP8 as a peer: E4M3 operands, with a scale for each token and each weight row."""

import importlib.util

import torch
from torch import Tensor

from mxfp4._tools.bench.entries import ACTIVATIONS_ARE, Contestant, Entry, over_copies
from mxfp4._tools.bench.workload import Workload

# Before Hopper, torch gives products with row scales to CUTLASS, and there is no dependent launch.
_LEAST_CAPABILITY = (9, 0)
_E4M3_TOP_EXPONENT = 8  # it holds everything below 2^8


def _runs_on(device: torch.device) -> bool:
    return (
        device.type == "cuda"
        and not torch.version.hip
        and importlib.util.find_spec("triton") is not None
        and torch.cuda.get_device_capability(device) >= _LEAST_CAPABILITY
    )


def prepare(workload: Workload) -> Entry:
    from . import _fp8_quantizer  # it needs Triton

    def product(x: Tensor, weight: Tensor, weight_scales: Tensor) -> Tensor:
        values, scales = _fp8_quantizer.quantize(x)
        return torch._scaled_mm(
            values, weight, scales, weight_scales, out_dtype=torch.bfloat16, use_fast_accum=True
        )

    # Scales that are powers of two keep the MXFP4 values exact, so all multiply the same weight.
    exact = workload.weight.dequantize(torch.float32)
    exponents = torch.frexp(exact.abs().amax(1, keepdim=True)).exponent
    row_scales = torch.exp2((exponents - _E4M3_TOP_EXPONENT).float())
    rows = (exact / row_scales).to(torch.float8_e4m3fn)
    copies = workload.copies(rows.nbytes)
    return Entry(
        over_copies(product, [(rows.clone().T, row_scales.view(1, -1).clone()) for _ in copies])
    )


def dense(device: torch.device) -> list[Contestant]:
    if not _runs_on(device):
        return []
    meaning = f"weights expanded to FP8, and activations {ACTIVATIONS_ARE['fp8']}"
    return [Contestant("cuBLAS FP8", prepare, "unquantized", meaning, rounds_to_fp8=True)]
