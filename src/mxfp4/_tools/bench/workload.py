"""The inputs of a benchmark, and the check of each contestant's result."""

import torch
from torch import Tensor

import mxfp4
from mxfp4._core import accuracy
from mxfp4._core.format import Activations
from mxfp4._tools.bench.contestants import Contestant
from mxfp4._tools.bench.entries import Entry, Inputs, Setting
from mxfp4._tools.bench.suites import Shape

_TOLERANCE = 1e-2  # the leaderboard's
_E4M3_ROUNDING = 2.0**-4  # the most that it changes a value by, relatively
# As in the accuracy contract.
_OWN_TOLERANCES: dict[str | None, dict[torch.dtype, float]] = {
    "fp8": {torch.bfloat16: 2e-3, torch.float32: 1e-3}
}
_OUTLIER_CHANNELS = slice(17, None, 512)
_OUTLIER_FACTOR = 200


class Workload:
    """One weight and its activations, for shapes that differ only in M.

    A batch is their first M rows, so the weight's copies and the reference's products are shared.
    """

    def __init__(self, shapes: list[Shape], device: torch.device, setting: Setting) -> None:
        m, n, k = max(shapes)
        generator = torch.Generator(device).manual_seed(0)
        x, w = (torch.randn(rows, k, generator=generator, device=device) for rows in (m, n))
        if setting.outliers:
            x[:, _OUTLIER_CHANNELS] *= _OUTLIER_FACTOR
        self.x = x.bfloat16()
        self.inputs = Inputs(mxfp4.quantize(w), setting)
        self._entries: dict[Contestant, Entry] = {}
        self._expected: dict[Activations, Tensor] = {}

    def entry(self, contestant: Contestant) -> Entry:
        if self.inputs.setting.dram:  # too many copies to keep for all the contestants at once
            return contestant.prepare(self.inputs)
        if contestant not in self._entries:
            self._entries[contestant] = contestant.prepare(self.inputs)
        return self._entries[contestant]

    def expected(self, mode: Activations) -> Tensor:
        if mode not in self._expected:
            weight = self.inputs.weight
            self._expected[mode] = mxfp4.linear(
                self.x, weight, activations=mode, out_dtype=torch.float32, backend="reference"
            )
        return self._expected[mode]


def fault(contestant: Contestant, result: Tensor, expected: Tensor, outliers: bool) -> str | None:
    """What is wrong with a result, if anything is."""
    if result.shape != expected.shape:
        return f"its result has the shape {tuple(result.shape)}, not {tuple(expected.shape)}"
    difference = result - expected
    error = float(difference.norm() / expected.norm())
    is_exact = accuracy.excess_error(result, expected) <= accuracy.TOLERANCES["mxfp4"]
    if not contestant.is_ours:
        # Peers may round partial sums, which spoils single outputs near zero.
        is_right = error <= _TOLERANCE + (_E4M3_ROUNDING if contestant.rounds_to_fp8 else 0)
    elif tolerances := _OWN_TOLERANCES.get(contestant.activations):
        # Among a few outputs, rounding to bf16 can by itself exceed the tolerance.
        is_right = is_exact or error <= tolerances[result.dtype]
    else:
        # The contract holds single outputs to the leaderboard's test on normal input only.
        is_right = is_exact and (
            outliers or torch.allclose(result.float(), expected, rtol=_TOLERANCE, atol=_TOLERANCE)
        )
    if is_right:
        return None
    return (
        f"its result differs from the reference by up to {float(difference.abs().max()):.3g}, "
        f"and by {error:.2e} of its norm"
    )
