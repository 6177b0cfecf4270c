"""Builds many kernels at once. The compilers run outside the interpreter's lock."""

import contextlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed

from mxfp4._core.errors import BuildError
from mxfp4._core.progress import showing_progress
from mxfp4._runtime.program import Kernel

_MOST_COMPILERS = 32  # each may take half a gigabyte


def _build(kernel: Kernel) -> None:
    # Whoever needs the kernel meets the error again, and knows what to do instead.
    with contextlib.suppress(BuildError):
        kernel.build()


def fill_cache(kernels: Iterable[Kernel]) -> None:
    """Builds on every core, and shows its progress if standard error is a terminal."""
    if not (distinct := dict.fromkeys(kernels)):
        return
    pool = ThreadPoolExecutor(min(_MOST_COMPILERS, os.cpu_count() or 1))
    try:
        builds = {pool.submit(_build, kernel): kernel.name for kernel in distinct}
        with showing_progress("Building mxfp4 kernels", log_lines=0) as show:
            for done, build in enumerate(as_completed(builds), 1):
                build.result()
                show(done / len(builds), builds[build])
    finally:
        pool.shutdown(cancel_futures=True)  # so that Ctrl-C waits for the running builds alone
