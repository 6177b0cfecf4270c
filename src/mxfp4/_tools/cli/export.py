"""Write one self-contained file for GPU MODE's amd-mxfp4-mm leaderboard. No GPU is needed."""

import argparse
from pathlib import Path

from mxfp4._tools.bench.suites import RANKED_SHAPES
from mxfp4._tools.cli.arguments import UsageError, add_shapes, check_writable, parse_shapes
from mxfp4._tools.export import TARGETS, submission
from mxfp4._tools.export.target import ExportError

# The leaderboard tests these before it times the ranked ones.
_TEST_SHAPES = [(8, 2112, 7168), (16, 3072, 1536), (64, 3072, 1536), (256, 2880, 512)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", required=True, type=str.lower, choices=list(TARGETS))
    parser.add_argument("--out", required=True, type=Path, metavar="FILE")
    add_shapes(parser, default="the leaderboard's four test shapes and six ranked ones")


def run(options: argparse.Namespace) -> None:
    shapes = parse_shapes(options.shapes) if options.shapes else _TEST_SHAPES + RANKED_SHAPES
    check_writable("--out", options.out)
    try:
        text = submission(options.target, shapes)
    except ExportError as error:
        raise UsageError(str(error)) from None
    options.out.write_text(text, encoding="utf-8")
    print(options.out)
