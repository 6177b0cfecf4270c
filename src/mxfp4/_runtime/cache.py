"""A content-addressed cache of compiled kernels, which many processes and machines may share.

    | SHA-256 of the key and all that follows | verdict: one byte | code, or why it was rejected |

A file appears by an atomic rename, and is checked when read. So any fault here costs a recompile,
and never an error. A lock for each key makes the others wait while one process builds.
"""

import contextlib
import hashlib
import logging
import os
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path

from filelock import FileLock

from mxfp4._core.errors import RejectedBuildError

_FORMAT = "kernels-v2"
_DIGEST_BYTES = 32
_BUILT, _REJECTED = b"B", b"R"
# Far longer than a build takes. After that, its process is taken to be stuck.
_LOCK_SECONDS = 300

_log = logging.getLogger("mxfp4.build")


def directory() -> Path:
    if chosen := os.environ.get("MXFP4_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "mxfp4")


def check_writable() -> None:
    """Raises OSError. Only filling the cache for later needs this: a call can do without it."""
    (directory() / _FORMAT).mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=directory() / _FORMAT).close()


def get_or_build(inputs: Iterable[str], build: Callable[[], bytes], name: str = "code") -> bytes:
    """What `build` returns. `inputs` must hold everything that the result depends on.

    A RejectedBuildError is remembered, and raised again. `name` is for the log.
    """
    path = directory() / _FORMAT / hashlib.sha256("\0".join(inputs).encode()).hexdigest()
    if not (entry := _read(path)):
        with contextlib.ExitStack() as stack:
            # The folder may be read-only, or on a file system with no locks.
            with contextlib.suppress(OSError, NotImplementedError):
                path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(path.with_suffix(".lock"), timeout=_LOCK_SECONDS))
            if not (entry := _read(path)):
                entry = _build(build, name)
                _write(path, entry)
    if entry.startswith(_REJECTED):
        raise RejectedBuildError(entry[1:].decode())
    return entry[1:]


def _build(build: Callable[[], bytes], name: str) -> bytes:
    start = time.perf_counter()
    try:
        code = build()
    except RejectedBuildError as error:
        _log.info("rejected %s: %s", name, error)
        return _REJECTED + str(error).encode()
    _log.info("built %s in %.1f s", name, time.perf_counter() - start)
    return _BUILT + code


def _read(path: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST_BYTES] == _digest(path, entry := stored[_DIGEST_BYTES:]):
            return entry
    return None


def _write(path: Path, entry: bytes) -> None:
    temporary = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        temporary.write_bytes(_digest(path, entry) + entry)
        temporary.replace(path)
    except OSError as error:
        _log.warning("could not write to the kernel cache: %s", error)
        with contextlib.suppress(OSError):
            temporary.unlink()


def _digest(path: Path, entry: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + entry).digest()
