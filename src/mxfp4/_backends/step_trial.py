"""The first-use check of a step's kernels: made-up operands, and the judging of the results."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mxfp4._backends.step_call import StepCall, StepOperands
from mxfp4._core.accuracy import excess_error

_TOLERANCE = 1e-5
_DEVIATION = 4  # so that sums lie on both sides of the usual limits
# A gradient jumps at a limit, so biased sums keep to a grid that passes no round number.
_GRID = 2**-6
_RESULTS = "output", "sums' gradient", "routing weights' gradient"

# Given `StepOperands` and the output's gradient, returns `_RESULTS`.
BothWays = Callable[[Sequence[Any], Tensor], Sequence[Tensor | None]]


def random_operands(call: StepCall, generator: torch.Generator) -> tuple[StepOperands, Tensor]:
    """On the CPU, with the output's gradient. The last expert is picked, and some are skipped."""
    normal = partial(torch.randn, generator=generator, device="cpu", dtype=torch.float32)
    shape = call.tokens, call.top_k
    ids = torch.randint(call.experts, shape, generator=generator, device="cpu")
    ids[:3, 0] = ids.new_tensor([call.experts - 1, call.experts, -1])
    bias = (normal(call.experts, call.n) / _GRID).round() * _GRID
    operands = StepOperands(
        (_DEVIATION / _GRID * normal(call.picks, call.n)).round() * _GRID + _GRID / 3,
        ids.to(call.ids_dtype),
        bias.to(call.bias_dtype) if call.bias_dtype else None,
        normal(shape).to(call.routing_dtype) if call.routing_dtype else None,
    )
    return operands, normal(call.out_shape).to(call.out_dtype)


def _with_skipped(call: StepCall, operands: StepOperands, value: float) -> StepOperands:
    sums, ids, bias, weights = operands
    is_kept = (ids >= 0) & (ids < call.experts)
    weights = None if weights is None else weights.where(is_kept, value)
    return StepOperands(sums.where(is_kept.view(-1, 1), value), ids, bias, weights)


def fault(call: StepCall, kernels: BothWays, in_torch: BothWays) -> str | None:
    """What the kernels get wrong in such a call, against torch in float64, if anything."""
    operands, gradient = random_operands(call, torch.Generator("cpu").manual_seed(0))
    poisoned = _with_skipped(call, operands, torch.nan)
    placed = [None if each is None else each.to(call.device) for each in poisoned]
    try:
        actual = kernels(placed, gradient.to(call.device))
    except torch.OutOfMemoryError:
        raise  # no verdict, so the next call checks again
    except RuntimeError as failure:
        return f"a launch failed: {failure}"

    sums, ids, bias, weights = _with_skipped(call, operands, 0)
    wide = StepOperands(sums.double(), ids, bias, None if weights is None else weights.double())
    expected = in_torch(wide, gradient.double())
    for name, own, right in zip(_RESULTS, actual, expected, strict=True):
        if own is None or right is None:
            continue
        if call.glu and name != "output":  # the product ignores it, so torch leaves it as it comes
            right = _with_skipped(call, wide._replace(sums=right), 0).sums
        if not (error := excess_error(own.cpu(), right)) <= _TOLERANCE:
            return f"its {name} had a relative error of {error:.1e}"
    return None
