"""A content-addressed cache of compiled kernels.

A file is the SHA-256 of its key and payload, then the payload. It appears by an atomic rename, and
is checked when read. So any fault here costs a recompile, and never an error.
"""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path

_FORMAT = "kernels-v1"
_DIGEST_BYTES = 32


def directory() -> Path:
    if chosen := os.environ.get("MXFP4_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "mxfp4")


def get_or_build(inputs: Iterable[str], build: Callable[[], bytes]) -> bytes:
    """What `build` returns. `inputs` must hold everything that the result depends on."""
    key = hashlib.sha256("\0".join(inputs).encode()).hexdigest()
    path = directory() / _FORMAT / key
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        payload = stored[_DIGEST_BYTES:]
        if stored[:_DIGEST_BYTES] == _digest(key, payload):
            return payload

    payload = build()
    temporary = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.write_bytes(_digest(key, payload) + payload)
        temporary.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            temporary.unlink()
    return payload


def _digest(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()
