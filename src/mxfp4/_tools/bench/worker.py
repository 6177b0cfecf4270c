"""Makes calls in another process, since a faulty kernel can abort its process or never end."""

import contextlib
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

_LAST_LINES = 5
_SECONDS_TO_DIE = 10


class CallFailedError(Exception):
    pass


def _serve(connection: Connection, log: Path) -> None:
    with log.open("wb") as file:  # the runtimes of GPUs write their last words to these themselves
        for descriptor in 1, 2:
            os.dup2(file.fileno(), descriptor)
    while True:
        function, arguments = connection.recv()
        try:
            connection.send((function(*arguments), None))
        except Exception as error:  # kernels, compilers and peers can fail in any way
            connection.send((None, f"{type(error).__name__}: {error}"))


class Worker(contextlib.ExitStack):
    """One process serves until a call fails. An error can leave a GPU's context unusable."""

    def __init__(self, most_seconds: float) -> None:
        super().__init__()
        self._most_seconds = most_seconds
        self._log = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="mxfp4-")), "log")
        self._running: tuple[BaseProcess, Connection] | None = None
        self.callback(self._stop)

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")  # a GPU does not survive a fork
        ours, theirs = context.Pipe()
        self._log.write_bytes(b"")
        process = context.Process(target=_serve, args=(theirs, self._log))
        process.start()
        theirs.close()
        return process, ours

    def _stop(self) -> None:
        if self._running:
            (process, connection), self._running = self._running, None
            process.kill()
            process.join(_SECONDS_TO_DIE)
            connection.close()

    def _death(self, process: BaseProcess) -> str:
        process.join(_SECONDS_TO_DIE)
        status = process.exitcode or 0
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        lines = self._log.read_text(encoding="utf-8", errors="replace").splitlines()
        return "\n".join([f"the process ended ({cause})", *lines[-_LAST_LINES:]])

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """All of these must pickle. Raises CallFailedError, after which the next call works."""
        process, connection = self._running = self._running or self._start()
        result: T
        try:
            connection.send((function, arguments))
            if connection.poll(self._most_seconds):
                result, failure = connection.recv()
                if failure is None:
                    return result
            else:
                failure = f"it had not ended after {self._most_seconds:.0f} seconds"
        except (EOFError, ConnectionError):
            failure = self._death(process)
        self._stop()
        raise CallFailedError(failure)
