"""Builds many kernels at once. The compilers run outside the interpreter's lock."""

import contextlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed

from mxfp4._core.errors import BuildError
from mxfp4._runtime.program import Kernel

_MOST_COMPILERS = 32  # each may take half a gigabyte


def _build(kernel: Kernel) -> None:
    # Whoever needs the kernel meets the error again, and knows what to do instead.
    with contextlib.suppress(BuildError):
        kernel.build()


def fill_cache(kernels: Iterable[Kernel]) -> None:
    """Builds on every core, and shows its progress if standard error is a terminal."""
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    pool = ThreadPoolExecutor(min(_MOST_COMPILERS, os.cpu_count() or 1))
    try:
        builds = [pool.submit(_build, kernel) for kernel in dict.fromkeys(kernels)]
        for build in track(
            as_completed(builds),
            "Building mxfp4 kernels",
            total=len(builds),
            console=console,
            transient=True,
            disable=not (builds and console.is_terminal),
        ):
            build.result()
    finally:
        pool.shutdown(cancel_futures=True)  # so that Ctrl-C waits for the running builds alone
