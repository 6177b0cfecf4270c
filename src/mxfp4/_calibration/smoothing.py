"""Moves some of the scale of a layer's input channels into its weight, as SmoothQuant does.

The layer itself multiplies its input by the factors. Folding them into the norm before it would
cost nothing to run, but would change what an adapter or any other reader of that norm computes.
"""

from torch import Tensor

from mxfp4._calibration.grid import Mode

_LARGEST_FACTOR = 16.0


def is_smoothed(mode: Mode) -> bool:
    """Only 4-bit activations gain, and a checkpoint without a rotation must stay standard."""
    return mode.activations == "mxfp4" and mode.rotation is not None


def pre_quant_scale(inputs: Tensor, weight: Tensor, gradients: Tensor | None) -> Tensor:
    """Factors [K] that leave inputs and weights equally uneven.

    `inputs` [K] and `gradients` [N] are sums of squares. The factors are at most 1, so that no
    float16 input overflows, and are exact in both 16-bit types.
    """
    squares = weight.square()
    columns = squares.sum(0) if gradients is None else gradients / gradients.mean() @ squares
    inputs, columns = ((each + 1e-6 * each.mean()).log() for each in (inputs, columns))
    logs = (columns - inputs) / 4
    factors = (logs - logs.mean()).exp().nan_to_num(1).clamp(1 / _LARGEST_FACTOR, _LARGEST_FACTOR)
    return (factors / factors.max()).bfloat16()
