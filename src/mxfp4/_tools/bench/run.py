"""Checks and times each contestant on each shape."""

import contextlib
import functools
import platform
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import mxfp4
from mxfp4._backends import candidates
from mxfp4._backends.cpu import Cpu, build
from mxfp4._core import accuracy
from mxfp4._core.errors import BuildError
from mxfp4._core.format import Activations
from mxfp4._tools.bench import clocks, peak
from mxfp4._tools.bench.contestants import Contestant, Inputs, Setting
from mxfp4._tools.bench.report import shape_label
from mxfp4._tools.bench.results import Results
from mxfp4._tools.bench.suites import Shape

_TOLERANCE = 1e-2  # the leaderboard's
# As in the accuracy contract.
_OUTLIER_CHANNELS = slice(17, None, 512)
_OUTLIER_FACTOR = 200


class WrongResultError(RuntimeError):
    pass


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                name = line.partition(":")[2].strip()
    return f"{name}, {torch.get_num_threads()} threads"


def _inputs(shape: Shape, device: torch.device, setting: Setting) -> Inputs:
    m, n, k = shape
    generator = torch.Generator(device).manual_seed(0)
    x, w = (torch.randn(rows, k, generator=generator, device=device) for rows in (m, n))
    if setting.outliers:
        x[:, _OUTLIER_CHANNELS] *= _OUTLIER_FACTOR
    return Inputs(x.bfloat16(), mxfp4.quantize(w), setting)


def _expected(inputs: Inputs, activations: Activations) -> Tensor:
    x, weight = inputs.x, inputs.weight
    return mxfp4.linear(
        x, weight, activations=activations, out_dtype=torch.float32, backend="reference"
    )


def _check(contestant: Contestant, result: Tensor, expected: Tensor, setting: Setting) -> None:
    if contestant.is_ours:
        # The contract holds single outputs to the leaderboard's test on normal input only.
        right = accuracy.excess_error(result, expected) <= accuracy.TOLERANCE and (
            setting.outliers
            or torch.allclose(result.float(), expected, rtol=_TOLERANCE, atol=_TOLERANCE)
        )
    else:  # peers may round partial sums to bf16, which spoils single outputs near zero
        right = bool((result - expected).norm() <= _TOLERANCE * expected.norm())
    if not right:
        error = (result - expected).abs().max().item()
        raise WrongResultError(f"its result differs from the reference by up to {error:.3g}")


def _measure(
    contestant: Contestant, inputs: Inputs, expected: Callable[[Activations], Tensor]
) -> dict[str, float]:
    entry = contestant.prepare(inputs)
    eager = entry.eager or entry.calls[0]
    if contestant.activations:
        for call in dict.fromkeys([entry.calls[0], entry.calls[-1], eager]):
            result = call()
            assert isinstance(result, Tensor)
            _check(contestant, result, expected(contestant.activations), inputs.setting)
    if not inputs.x.is_cuda:
        wall = {"wall": clocks.wall(eager)}
        return wall | {"dram": clocks.dram(entry.calls)} if inputs.setting.dram else wall
    times = {"graph": clocks.graph(entry.calls), "cold": clocks.cold(entry.calls[0])}
    if contestant.activations:
        times["host"] = clocks.host(eager)
    return times


def _backend_and_kernel(name: str | None, device: torch.device) -> tuple[str, str | None]:
    first, *fallbacks = candidates(name, device)
    if not isinstance(first, Cpu):
        return first.name, None
    try:
        kernel = build.chosen_kernel()
        build.load(kernel)
    except BuildError:
        if not fallbacks:
            raise
        return fallbacks[0].name, None
    return first.name, kernel


def run(
    shapes: list[Shape],
    contestants: list[Contestant],
    device: torch.device,
    announce: Callable[[Shape, str], None],
    setting: Setting,
) -> Results:
    """Calls `announce` before each measurement. A wrong result of ours raises WrongResultError."""
    backend, kernel = _backend_and_kernel(setting.backend, device)
    times: dict[str, dict[str, dict[Shape, float]]] = {}
    notes: list[str] = []
    for shape in shapes:
        inputs = _inputs(shape, device, setting)
        expected = functools.cache(functools.partial(_expected, inputs))
        for contestant in contestants:
            announce(shape, contestant.name)
            label = f"{contestant.name} on {shape_label(shape)}"
            try:
                measured = _measure(contestant, inputs, expected)
            except Exception as error:
                if not contestant.is_ours:  # a peer can fail in any way, and need not stop the run
                    notes.append(f"{label}: {type(error).__name__}: {error}")
                    continue
                if isinstance(error, WrongResultError):
                    raise WrongResultError(f"{label}: {error}; please report this") from None
                raise
            for clock, us in measured.items():
                times.setdefault(clock, {}).setdefault(contestant.name, {})[shape] = us
    # Last, because full power can lower a device's clock for a while.
    rate = peak.measure(device)
    subject = next(contestant.name for contestant in contestants if contestant.is_ours)
    hardware = hardware_name(device)
    return Results(hardware, backend, kernel, shapes, setting.outliers, subject, rate, times, notes)
