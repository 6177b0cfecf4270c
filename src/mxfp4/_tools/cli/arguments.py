"""What the commands share."""

import argparse
import os
import re
from pathlib import Path

from mxfp4._core.format import BLOCK
from mxfp4._ops.checks import LARGEST_DIMENSION
from mxfp4._tools.bench.suites import RANKED_SHAPES, Shape

_SEPARATOR = r"\s*[xX,*\N{MULTIPLICATION SIGN}]\s*"
_SHAPE = re.compile(rf"\(?\s*(\d{{1,12}}){_SEPARATOR}(\d{{1,12}}){_SEPARATOR}(\d{{1,12}})\s*\)?")
_BETWEEN_SHAPES = re.compile(r"[\s,;]*")


class UsageError(Exception):
    """The command line asks for something impossible."""


def add_shapes(parser: argparse.ArgumentParser, default: str = "the leaderboard's six") -> None:
    parser.add_argument(
        "--shapes",
        nargs="+",
        action="extend",
        metavar="MxNxK",
        help=f"such as 16x2112x7168 or 16,2112,7168 (default: {default})",
    )


def parse_shapes(words: list[str] | None) -> list[Shape]:
    if words is None:
        return RANKED_SHAPES
    text = " ".join(words)
    shapes = [(int(m), int(n), int(k)) for m, n, k in _SHAPE.findall(text)]
    gaps = _SHAPE.split(text)[:: _SHAPE.groups + 1]
    if not shapes or not all(_BETWEEN_SHAPES.fullmatch(gap) for gap in gaps):
        raise UsageError(f"cannot read the shapes {text!r}; write each as MxNxK, like 16x2112x7168")
    for m, n, k in shapes:
        if min(m, n, k) < 1 or max(m, n, k) > LARGEST_DIMENSION or k % BLOCK:
            raise UsageError(
                f"cannot use the shape {m}x{n}x{k}: sizes run from 1 to {LARGEST_DIMENSION}, "
                f"and K must be a multiple of {BLOCK}"
            )
    return list(dict.fromkeys(shapes))


def check_writable(flag: str, path: Path) -> None:
    """Fails now, and not after the work is done."""
    if path.is_dir():
        raise UsageError(f"{flag} {path} is a folder; name a file")
    if not path.parent.is_dir():
        raise UsageError(f"{flag} {path}: the folder {path.parent} does not exist")
    try:
        path.stat()
    except FileNotFoundError:
        pass
    except OSError as error:  # such as a loop of links
        raise UsageError(f"{flag} {path} cannot be written: {error.strerror}") from None
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"{flag} {path} cannot be written")
