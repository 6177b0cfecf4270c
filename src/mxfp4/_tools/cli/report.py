"""Check and time every mode and experts on this machine, and write a report to send to us."""

import argparse
import io
import sys
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from rich.console import Console

from mxfp4._backends import BACKENDS, candidates
from mxfp4._backends.first_use import CheckedBackend, Subject
from mxfp4._core.format import STORED_ACTIVATIONS
from mxfp4._core.progress import showing_progress
from mxfp4._tools.bench import report, survey
from mxfp4._tools.bench.entries import OURS, Setting
from mxfp4._tools.bench.privacy import without_private_words
from mxfp4._tools.bench.results import Results
from mxfp4._tools.bench.run import WrongResultError, grouped_by_weight
from mxfp4._tools.bench.suites import RANKED_SHAPES, Case, MoeShape, shape_label
from mxfp4._tools.bench.worker import CallFailedError, Worker
from mxfp4._tools.cli.arguments import check_writable
from mxfp4._tools.cli.bench import device_for

T = TypeVar("T")

_MOST_STEP_SECONDS = 1200  # a peer may compile its library in its first call
_LONGEST_MESSAGE = 2000
_MODE_NAMES = {"mxfp4": "W4A4", "fp8": "W4A8", "unquantized": "W4A16"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("mxfp4-report.txt"),
        metavar="FILE",
        help="it is brought up to date after every step (default: %(default)s)",
    )
    parser.add_argument(
        "--backend",
        choices=list(BACKENDS),
        help="time this back end, on the GPU if it runs there (default: the fastest)",
    )


def _suites(device: torch.device) -> dict[str, Sequence[Case]]:
    if device.type == "cpu":
        experts = [MoeShape(tokens, "Qwen3-30B-A3B", "uniform") for tokens in (1, 32)]
        return {"Dense products": RANKED_SHAPES, "Experts": experts}
    return {
        "Dense products": [*RANKED_SHAPES, *((m, 8192, 8192) for m in (1, 16, 128, 1024, 8192))],
        "Experts": [
            MoeShape(tokens, layer, "uniform")
            for layer in ("gpt-oss-20b", "DeepSeek-R1/8")
            for tokens in (1, 16, 128, 1024)
        ],
    }


def _quoted(message: object) -> str:
    """A message that we did not write, fit to be sent."""
    text = without_private_words(str(message))[:_LONGEST_MESSAGE]
    return textwrap.indent(text, "    ").lstrip()


class _Report:
    def __init__(self, path: Path, worker: Worker) -> None:
        self._path, self._worker = path, worker
        self._parts: list[str | Results] = []
        self.failures = 0  # of ours

    def save(self, state: str) -> None:
        text = io.StringIO()
        console = Console(file=text, width=report.UNWRAPPED_WIDTH, force_terminal=False)
        print(f"mxfp4 report: {state}", file=text)
        for part in self._parts:
            if isinstance(part, str):
                print(part, file=text)
            else:
                report.print_tables(part, console)
        lines = text.getvalue().splitlines()
        self._path.write_text("".join(f"{line.rstrip()}\n" for line in lines), encoding="utf-8")

    def _step(self, label: str, function: Callable[..., T], *arguments: Any) -> T:
        self.save(f"unfinished, at {label}")  # which is what stays if the machine goes down
        return self._worker.call(function, *arguments)

    def _fail(self, label: str, reason: object) -> None:
        self.failures += 1
        self._parts.append(f"{label}: FAILED: {_quoted(reason)}")

    def _attempt(self, label: str, function: Callable[..., T], *arguments: Any) -> T | None:
        try:
            return self._step(label, function, *arguments)
        except CallFailedError as error:
            self._fail(label, error)
            return None

    def check(self, device: torch.device) -> None:
        self._parts += _quoted(survey.software()), "\n## Back ends\n"
        for name, backend in BACKENDS.items():
            if refusal := backend.refusal(device):
                self._parts.append(f"{name}: not for this device: {_quoted(refusal)}")
            elif not isinstance(backend, CheckedBackend):
                self._parts.append(f"{name}: has no first-use check")
            else:
                if environment := self._attempt(name, survey.environment, name, device):
                    self._parts.append(f"{name}: {_quoted(environment)}")
                self._check_backend(name, device)

    def _check_backend(self, name: str, device: torch.device) -> None:
        subjects = {
            "quantize": Subject(device, task="quantize"),
            "dequantize": Subject(device, task="dequantize"),
        }
        for has_picks, kind in enumerate(("dense", "experts")):
            plain = Subject(device, "unquantized", bool(has_picks))
            for mode in STORED_ACTIVATIONS:
                subjects[f"{kind} {_MODE_NAMES[mode]}"] = plain._replace(mode=mode)
            subjects[f"{kind} backward"] = plain._replace(task="backward")
        for words, subject in subjects.items():
            label = f"{name}, {words}"
            print(f"Checking {label}", file=sys.stderr)
            try:
                faults = self._step(label, survey.faults, name, subject)
            except CallFailedError as error:
                faults = [str(error)]
            if faults:
                self._fail(label, "\n".join(faults))
            else:
                verdict = "left to the next back end" if faults is None else "passed"
                self._parts.append(f"{label}: {verdict}")

    def time(self, title: str, shapes: Sequence[Case], device: torch.device, backend: str) -> None:
        self._parts.append(f"\n## {title}\n")
        setting = Setting(backend, gpu_clocks=("graph",))
        if not (results := self._attempt(title, survey.empty_results, shapes, device, setting)):
            return
        self._parts.append(results)
        groups = grouped_by_weight(shapes)
        steps = [(n, shape, group) for group in groups for shape in group for n in results.legend]
        with showing_progress(title) as show:
            for done, (name, shape, group) in enumerate(steps):
                show(done / len(steps), label := f"{name} on {shape_label(shape)}")
                try:
                    times = self._step(label, survey.times, name, shape, group, device, setting)
                except CallFailedError as error:
                    self.failures += name in OURS.values()
                    results.fail(name, shape, _quoted(error))
                else:
                    results.record(name, shape, times)


def run(options: argparse.Namespace) -> None:
    check_writable("--out", options.out)
    device = device_for(options.backend)
    # By name, so that no other back end is timed in its place if it fails.
    backend = candidates(options.backend, device)[0].name
    with Worker(_MOST_STEP_SECONDS) as worker:
        document = _Report(options.out, worker)
        document.check(device)
        for title, shapes in _suites(device).items():
            document.time(title, shapes, device, backend)
    failures = document.failures
    verdict = f"{failures} of mxfp4's steps failed" if failures else "all of mxfp4's steps passed"
    document.save(verdict)
    advice = f"{verdict}. Please read {options.out}, and send it to us"
    if failures:
        raise WrongResultError(advice)
    print(advice[0].upper() + advice[1:])
