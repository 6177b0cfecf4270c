"""The `mxfp4` command."""

import argparse
import sys
from collections.abc import Sequence

import torch

import mxfp4
from mxfp4._backends.tuning.file import TuningFileError
from mxfp4._core.errors import BuildError
from mxfp4._core.extras import MissingExtraError
from mxfp4._core.text import printable
from mxfp4._tools.bench.run import WrongResultError
from mxfp4._tools.cli import bench, compile, convert, eval, export, info, inspect, report, tune
from mxfp4._tools.cli.arguments import UsageError

_INTERRUPTED = 130
# The library raises ValueError for a bad file, argument or environment variable.
_EXPECTED = (
    BuildError,
    MemoryError,
    MissingExtraError,
    OSError,
    TuningFileError,
    ValueError,
    WrongResultError,
    torch.OutOfMemoryError,
)


def _is_expected(error: Exception) -> bool:
    # On the CPU, torch has no class of error for memory that it cannot get.
    return isinstance(error, _EXPECTED) or "can't allocate memory" in str(error)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="mxfp4", description=mxfp4.__doc__)
    parser.add_argument("--version", action="version", version=f"mxfp4 {mxfp4.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for module in (bench, info, report, tune, compile, export, convert, eval, inspect):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run, parser=command)

    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except UsageError as error:
        options.parser.error(str(error))
    except Exception as error:
        if not _is_expected(error):
            raise
        # A compiler's messages keep their lines.
        message = "\n".join(map(printable, str(error).split("\n"))) or type(error).__name__
        print(f"mxfp4 {options.command}: error: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0
