"""Quantise a Hugging Face model into a compressed-tensors checkpoint."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from mxfp4._calibration.model import FEWEST_TOKENS
from mxfp4._checkpoints.files import Stored
from mxfp4._core.format import ACTIVATIONS, RULE_CARRIES
from mxfp4._core.progress import showing_progress
from mxfp4._core.rotation import HADAMARD
from mxfp4._core.text import one_line, printable
from mxfp4._layers.selection import DEFAULT_SKIP, Report, as_patterns, warn_if_small
from mxfp4._tools.cli.arguments import UsageError

if TYPE_CHECKING:
    from mxfp4._integrations.transformers.conversion import Options
    from mxfp4._integrations.transformers.source import Source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help="a model's folder, or its name on the Hub")
    parser.add_argument("destination", metavar="DST", type=Path, help="the folder to make")
    parser.add_argument(
        "--activations",
        choices=ACTIVATIONS,
        default="unquantized",
        help="unquantized for W4A16, fp8 for W4A8, or mxfp4 for W4A4 (default: %(default)s)",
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
        help="modules to leave as they are, in place of the default: heads, routers and towers",
    )
    parser.add_argument(
        "--calibration",
        type=Path,
        metavar="TEXT_FILE",
        help="fit the weights to this plain text, or JSON Lines of texts or chats",
    )
    parser.add_argument(
        "--calibration-tokens",
        type=int,
        metavar="COUNT",
        help="how much of it to use, at most (default: 16384 to 131072, by the model's width)",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace a model that is in DST")


def _round_to_nearest(
    source: "Source", destination: Path, settings: "Options"
) -> tuple[Report, list[str]]:
    from mxfp4._integrations.transformers.conversion import convert

    total, done = sum(entry.nbytes for entry in source.entries.values()), 0
    with showing_progress("Converting") as show:

        def advance(entry: Stored) -> None:
            nonlocal done
            done += entry.nbytes
            show(done / total, entry.file.name)

        return convert(source, destination, settings, advance)


def run(options: argparse.Namespace) -> None:
    from mxfp4._integrations.transformers.calibrated_conversion import convert_calibrated
    from mxfp4._integrations.transformers.conversion import Options
    from mxfp4._integrations.transformers.hub import locate
    from mxfp4._integrations.transformers.source import Source
    from mxfp4._integrations.transformers.texts import Text

    tokens = options.calibration_tokens
    if tokens is not None and (options.calibration is None or tokens < FEWEST_TOKENS):
        raise UsageError(f"--calibration-tokens needs --calibration, and at least {FEWEST_TOKENS}")
    text = None if options.calibration is None else Text(options.calibration)
    skip = as_patterns(DEFAULT_SKIP if options.skip is None else options.skip)
    settings = Options(options.activations, options.rule, options.rotation, skip, options.overwrite)
    source = Source(locate(options.source))
    if text is None:
        report, left = _round_to_nearest(source, options.destination, settings)
    else:
        report, left = convert_calibrated(source, options.destination, settings, text, tokens)
    warn_if_small(report)
    print(report)
    if left:
        print(f"Not copied: {one_line(', '.join(left))}")
    print(f"Wrote {printable(options.destination)}")
