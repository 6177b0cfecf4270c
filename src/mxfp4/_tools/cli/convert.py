"""Quantise a Hugging Face model into a compressed-tensors checkpoint."""

import argparse
import sys
from pathlib import Path

from rich.console import Console
from rich.progress import DownloadColumn, Progress

from mxfp4._checkpoints.files import Stored
from mxfp4._core.format import ACTIVATIONS, RULE_CARRIES
from mxfp4._core.rotation import HADAMARD
from mxfp4._layers.selection import DEFAULT_SKIP

# A log cannot redraw a bar, so it gets this many lines at most.
_LOG_STEPS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help="a model's folder, or its name on the Hub")
    parser.add_argument("destination", metavar="DST", type=Path, help="the folder to make")
    parser.add_argument(
        "--activations",
        choices=ACTIVATIONS,
        default="mxfp4",
        help="mxfp4 for W4A4, or unquantized for W4A16 (default: %(default)s)",
    )
    parser.add_argument(
        "--rule", choices=list(RULE_CARRIES), default="even", help="(default: %(default)s)"
    )
    parser.add_argument(
        "--rotation",
        nargs="?",
        choices=[HADAMARD],
        const=HADAMARD,
        help="rotate weights and activations before they are quantised",
    )
    parser.add_argument(
        "--skip",
        nargs="*",
        action="extend",
        metavar="PATTERN",
        help=f"modules to leave as they are, in place of the default: {' '.join(DEFAULT_SKIP)}",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace a model that is in DST")


def run(options: argparse.Namespace) -> None:
    from mxfp4._integrations.transformers.conversion import Options, convert
    from mxfp4._integrations.transformers.hub import locate
    from mxfp4._integrations.transformers.source import Source

    skip = list(DEFAULT_SKIP) if options.skip is None else options.skip
    settings = Options(options.activations, options.rule, options.rotation, skip, options.overwrite)
    source = Source(locate(options.source))
    total, done = sum(entry.nbytes for entry in source.entries.values()), 0
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), DownloadColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Converting", total=total)

        def advance(entry: Stored) -> None:
            nonlocal done
            before, done = done, done + entry.nbytes
            bar.update(task, completed=done)
            new_step = _LOG_STEPS * done // total > _LOG_STEPS * before // total
            if new_step and not console.is_terminal:
                print(f"[{done / total:4.0%}] {entry.file.name}", file=sys.stderr)

        report = convert(source, options.destination, settings, advance)
    print(report)
    print(f"Wrote {options.destination}")
