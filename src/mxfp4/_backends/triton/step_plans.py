"""The launches of the steps in _backends/step_call.py. No kernel depends on the batch."""

from typing import Any

import torch

from mxfp4._backends.enumerators import gate_constants, gate_kind
from mxfp4._backends.step_call import BACKWARD_ENTRY, StepCall
from mxfp4._backends.triton.build import TritonKernel
from mxfp4._backends.triton.chips import Chip
from mxfp4._core.gates import Gate
from mxfp4._core.integers import ceil_div
from mxfp4._runtime.program import Launch, Program

_THREADS = 128
# Each thread then has 16 bytes of a 16-bit row.
_OUTPUTS = 8 * _THREADS


def gate_settings(glu: Gate | None) -> dict[str, Any]:
    constants = gate_constants(glu, no_limit=0.0)
    return {"GATE": gate_kind(glu), **{name.upper(): value for name, value in constants.items()}}


def id_words(dtype: torch.dtype | None) -> int:
    return 2 if dtype == torch.int64 else 1


def _kernel(name: str, call: StepCall, chip: Chip, threads: int, **settings: Any) -> TritonKernel:
    return TritonKernel.of(
        name,
        chip,
        threads // chip.warp_lanes,
        sums=torch.float32,
        ids=torch.int32,
        biases=call.bias_dtype or torch.float32,
        N=call.n,
        EXPERTS=call.experts,
        HAS_BIAS=call.bias_dtype is not None,
        **settings,
    )


def _gate(call: StepCall, chip: Chip, is_backward: bool) -> Launch:
    kernel = _kernel(
        *("gate_picks", call, chip, _THREADS),
        gated=call.out_dtype,
        for_sums=torch.float32,
        BIAS_IS_HALVES=call.bias_is_halves,
        **gate_settings(call.glu),
        FEATURES=2 * _OUTPUTS,
        BACKWARD=is_backward,
    )
    results = ("gradient", "for_sums") if is_backward else ("out", 0)
    grid = call.picks * ceil_div(call.n, 2 * _OUTPUTS), 1
    values = "sums", "ids", "bias", *results, call.picks, id_words(call.ids_dtype)
    return kernel.launch(grid, *values)


def sum_picks(call: StepCall, chip: Chip, threads: int, features: int) -> Launch:
    settings = {"weights": call.routing_dtype, "out": call.out_dtype, "FEATURES": features}
    kernel = _kernel("sum_picks", call, chip, threads, **settings)
    bias: str | int = "bias" if call.bias_dtype else 0  # a whole layer's "bias" is another
    pointers = "sums", "ids", bias, "routing_weights", "out"
    grid = call.tokens * ceil_div(call.n, features), 1
    return kernel.launch(grid, *pointers, call.tokens, call.top_k, id_words(call.ids_dtype))


def _sum_backward(call: StepCall, chip: Chip) -> Launch:
    kernel = _kernel(
        *("sum_picks_backward", call, chip, _THREADS),
        weights=call.routing_dtype,
        gradient=call.out_dtype,
        for_sums=torch.float32,
        for_weights=call.routing_dtype,
        FEATURES=_OUTPUTS,
    )
    sizes = call.picks, call.top_k, id_words(call.ids_dtype)
    return kernel.launch((call.picks, 1), *BACKWARD_ENTRY.parameters, *sizes)


def programs(call: StepCall, chip: Chip) -> tuple[Program, Program]:
    """Forward and backward."""
    if call.glu:
        forward, backward = _gate(call, chip, False), _gate(call, chip, True)
    else:
        forward, backward = sum_picks(call, chip, _THREADS, _OUTPUTS), _sum_backward(call, chip)
    return Program((forward,), {}), Program((backward,), {})
