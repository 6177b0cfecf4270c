"""Build a target's kernels into a folder. No GPU is needed."""

import argparse
from pathlib import Path

from mxfp4._backends import BACKENDS
from mxfp4._tools.cli.arguments import UsageError, add_shapes, parse_shapes

# Of two back ends for one target, the faster wins.
_TARGETS = {
    target: backend for backend in reversed(BACKENDS.values()) for target in backend.targets
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", required=True, type=str.lower, choices=sorted(_TARGETS))
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="made if missing")
    add_shapes(parser)


def run(options: argparse.Namespace) -> None:
    shapes = parse_shapes(options.shapes)
    if options.out.exists() and not options.out.is_dir():
        raise UsageError(f"--out {options.out} is a file; name a folder")
    options.out.mkdir(parents=True, exist_ok=True)
    for name, code in _TARGETS[options.target].compile(options.target, shapes):
        path = options.out / name
        path.write_bytes(code)
        print(path, flush=True)
