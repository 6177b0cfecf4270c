"""Check and time the product beside torch bf16, installed peers and the read floor."""

import argparse
import contextlib
import importlib.util
import json
import sys
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import Progress

from mxfp4._backends import BACKENDS
from mxfp4._core.format import BLOCK, BLOCK_BYTES, Activations
from mxfp4._tools.bench import clocks, contestants, report
from mxfp4._tools.bench import run as benchmark
from mxfp4._tools.bench.results import Results
from mxfp4._tools.bench.suites import SUITES, Shape
from mxfp4._tools.cli.arguments import UsageError, add_shapes, check_writable, parse_shapes
from mxfp4._tools.cli.products import default_device

_STANDARD_OUTPUT = Path("-")
_CHART_SUFFIXES = (".png", ".svg", ".pdf")
_UNWRAPPED_WIDTH = 200
_MODES: dict[str, tuple[Activations, ...]] = {
    "mxfp4": ("mxfp4",),
    "unquantized": ("unquantized",),
    "both": ("mxfp4", "unquantized"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shapes(parser)
    parser.add_argument(
        "--suite",
        choices=list(SUITES),
        help="a named set of shapes instead: the leaderboard's, a large model's at small or "
        "large M, or M from 1 to 8192",
    )
    parser.add_argument(
        "--backend",
        choices=list(BACKENDS),
        help="time this back end, on the GPU if it runs there (default: the fastest)",
    )
    parser.add_argument(
        "--activations",
        choices=list(_MODES),
        help="time our W4A4 product (mxfp4), our W4A16 one (unquantized) or both "
        "(default: both for decode, prefill and sweep, and otherwise mxfp4)",
    )
    parser.add_argument(
        "--outliers",
        action="store_true",
        help="make 1 channel of the activations in 512 larger by 200 times",
    )
    parser.add_argument(
        "--dram",
        action="store_true",
        help="on a CPU, also time each call with its weights coming from DRAM",
    )
    parser.add_argument(
        "--json",
        nargs="?",
        type=Path,
        const=_STANDARD_OUTPUT,
        metavar="FILE",
        help="write the figures as JSON to FILE, or with no FILE to standard output",
    )
    parser.add_argument(
        "--plot",
        nargs="?",
        type=Path,
        const=Path("mxfp4-bench.png"),
        metavar="FILE",
        help="draw a chart into a .png, .svg or .pdf (default FILE: %(const)s)",
    )


def _check_plot(path: Path) -> None:
    if path.suffix.lower() not in _CHART_SUFFIXES:
        raise UsageError(f"--plot {path} must end in {', '.join(_CHART_SUFFIXES)}")
    check_writable("--plot", path)
    if not importlib.util.find_spec("matplotlib"):
        raise UsageError("--plot needs the `plot` extra; run `pip install matplotlib`")


def _device_for(backend: str | None) -> torch.device:
    default = default_device()
    if backend is None or not (refusal := BACKENDS[backend].refusal(default)):
        return default
    if BACKENDS[backend].refusal(torch.device("cpu")):
        raise UsageError(f"--backend {backend} cannot run here: {refusal}")
    return torch.device("cpu")


def _check_dram(shapes: list[Shape], device: torch.device) -> None:
    if device.type != "cpu":
        raise UsageError(
            "--dram is for CPUs, since a GPU's clocks always read weights from its memory; "
            "to time the CPU, add --backend cpu"
        )
    least = clocks.least_dram_weight_bytes()
    for m, n, k in shapes:
        if n * k // BLOCK * (BLOCK_BYTES + 1) < least:
            raise UsageError(
                f"--dram cannot keep the weights of {m}x{n}x{k} out of this CPU's caches; "
                f"they must take at least {least:,} bytes"
            )


def _run_with_progress(
    shapes: list[Shape],
    device: torch.device,
    setting: contestants.Setting,
    modes: tuple[Activations, ...],
) -> Results:
    console = Console(stderr=True)
    # Peers print while they load and compile, and standard output may be carrying JSON.
    with (
        contextlib.redirect_stdout(sys.stderr),
        Progress(
            console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
        ) as progress,
    ):
        entrants = contestants.available(device, modes)
        total, started = len(shapes) * len(entrants), 0
        task = progress.add_task("", total=total)

        def announce(shape: Shape, name: str) -> None:
            nonlocal started
            text = f"{report.shape_label(shape)} {name}"
            progress.update(task, description=text, completed=started, refresh=True)
            started += 1
            if not console.is_terminal:
                print(f"[{started}/{total}] {text}", file=sys.stderr)

        return benchmark.run(shapes, entrants, device, announce, setting)


def run(options: argparse.Namespace) -> None:
    if options.suite and options.shapes:
        raise UsageError("give --suite or --shapes, not both")
    shapes = SUITES[options.suite] if options.suite else parse_shapes(options.shapes)
    usual_mode = "mxfp4" if options.suite in (None, "ranked") else "both"
    json_to_stdout = options.json == _STANDARD_OUTPUT
    if options.json and not json_to_stdout:
        check_writable("--json", options.json)
    if options.plot:
        _check_plot(options.plot)
    device = _device_for(options.backend)
    if options.dram:
        _check_dram(shapes, device)

    setting = contestants.Setting(options.backend, options.outliers, options.dram)
    results = _run_with_progress(shapes, device, setting, _MODES[options.activations or usual_mode])
    console = Console(stderr=json_to_stdout, highlight=False)
    if not console.is_terminal:
        console.width = _UNWRAPPED_WIDTH
    report.print_tables(results, console)
    document = json.dumps(results.to_json(), indent=1) + "\n"
    if json_to_stdout:
        sys.stdout.write(document)
    elif options.json:
        options.json.write_text(document, encoding="utf-8")
    if options.plot:
        from mxfp4._tools.bench import chart  # it needs the `plot` extra

        chart.save(results, options.plot)
        print(f"Drew {options.plot}", file=sys.stderr)
