"""The figures of one run."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Any

import torch

import mxfp4
from mxfp4._tools.bench.contestants import FLOOR
from mxfp4._tools.bench.peak import Peak
from mxfp4._tools.bench.suites import Shape

_JSON_VERSION = 1


@dataclass
class Results:
    hardware: str
    backend: str
    kernel: str | None  # the instruction set, on a CPU
    shapes: list[Shape]
    outliers: bool
    subject: str  # the contestant of ours that ratios compare with
    peak: Peak
    # clock -> contestant -> shape -> µs
    times: dict[str, dict[str, dict[Shape, float]]] = field(default_factory=dict)
    # Why a peer has no time on some shape.
    notes: list[str] = field(default_factory=list)

    def row(self, clock: str, shape: Shape | None) -> dict[str, float]:
        """Each contestant's time on a shape, or for None the geometric mean if it ran them all."""
        columns = self.times[clock].items()
        if shape:
            return {name: times[shape] for name, times in columns if shape in times}
        complete = ((name, times) for name, times in columns if len(times) == len(self.shapes))
        return {name: statistics.geometric_mean(times.values()) for name, times in complete}

    def roofline(self, clock: str, shape: Shape | None) -> float | None:
        """The longer of the read floor and the arithmetic at the peak rate. See `row`."""
        if FLOOR not in self.row(clock, shape):
            return None
        return statistics.geometric_mean(
            max(self.times[clock][FLOOR][one], 2 * math.prod(one) / self.peak.operations_per_us)
            for one in ([shape] if shape else self.shapes)
        )

    def to_json(self) -> dict[str, Any]:
        def figures(shape: Shape | None) -> dict[str, Any]:
            rows = {clock: self.row(clock, shape) for clock in self.times}
            return {
                clock: {
                    name: {"us": us, "ratio": us / row[self.subject]} for name, us in row.items()
                }
                for clock, row in rows.items()
            }

        return {
            "version": _JSON_VERSION,
            "hardware": self.hardware,
            "backend": self.backend,
            "kernel": self.kernel,
            "outliers": self.outliers,
            "ratios_to": self.subject,
            "peak": self.peak._asdict(),
            "mxfp4": mxfp4.__version__,
            "torch": torch.__version__,
            "shapes": [{"shape": shape, "clocks": figures(shape)} for shape in self.shapes],
            "geometric_mean": figures(None),
            "notes": self.notes,
        }
