"""Shows how far a run has come, and keeps its figures in case it is cut short."""

import json
import sys
import time
from pathlib import Path

from rich.progress import Progress

from mxfp4._tools.bench.results import Results


class Tracker:
    """An `Observer` that moves a bar on a terminal, and elsewhere logs each measurement."""

    def __init__(self, bar: Progress, total: int, partial_file: Path | None) -> None:
        self._bar, self._total, self._partial_file = bar, total, partial_file
        self._task = bar.add_task("", total=total)
        self._done, self._start = 0, time.monotonic()

    def starting(self, label: str) -> None:
        self._bar.update(self._task, description=label, completed=self._done, refresh=True)

    def measured(self, label: str, times: dict[str, float]) -> None:
        self._done += 1
        if not self._bar.console.is_terminal:
            place = f"[{self._done}/{self._total}, {time.monotonic() - self._start:.0f} s]"
            figures = ", ".join(f"{clock} {us:.2f} µs" for clock, us in times.items())
            print(f"{place} {label}: {figures or 'no time'}", file=sys.stderr)

    def finished_shape(self, so_far: Results) -> None:
        if self._partial_file:
            self._partial_file.write_text(json.dumps(so_far.to_json()) + "\n", encoding="utf-8")
