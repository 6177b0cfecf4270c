"""Runs compilers and linkers, and tells a failed run from one that was only stopped."""

import re
import shlex
import signal
import subprocess
from collections.abc import Sequence

from mxfp4._core.errors import BuildError

# These come from outside. The signal of a crash, such as SIGSEGV, would come again.
_STOP_SIGNALS = ("SIGHUP", "SIGINT", "SIGKILL", "SIGQUIT", "SIGTERM")
# A wrapper script whose command dies of a signal exits with this plus the signal's number.
_SHELL_SIGNAL_BASE = 128
# What GCC's driver prints when it outlives the compiler proper, as after the OOM killer.
_GCC_CHILD_STOPPED = re.compile(r"(Interrupt|Killed|Quit|Terminated) signal terminated program")


def _was_stopped(status: int, log: str) -> bool:
    stops = [number for number in signal.Signals if number.name in _STOP_SIGNALS]
    signalled = -status in stops or status - _SHELL_SIGNAL_BASE in stops
    return signalled or bool(_GCC_CHILD_STOPPED.search(log))


def run_tool(command: Sequence[str], folder: str | None = None, advice: str = "") -> str:
    """The command's output.

    Callers remember a BuildError and turn to a slower back end. A tool that was stopped says
    nothing of the next run, so that raises InterruptedError, which they must let through.
    """
    try:
        result = subprocess.run(
            command, cwd=folder, input="", capture_output=True, encoding="utf-8", errors="replace"
        )
    except OSError as error:
        raise BuildError(f"{command[0]} could not be run: {error}") from None
    if not result.returncode:
        return result.stdout
    if _was_stopped(result.returncode, result.stderr):
        raise InterruptedError(
            f"{command[0]} was stopped by a signal, as from Ctrl-C or a lack of memory, while it "
            "built a kernel; the next call builds it again"
        )
    raise BuildError(f"`{shlex.join(command)}` failed{advice}:\n{result.stderr}".strip())
