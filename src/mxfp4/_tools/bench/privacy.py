"""Takes what could name a person or a machine out of messages that others wrote."""

import contextlib
import getpass
import re
import socket
import sys
import tempfile
from pathlib import Path

from mxfp4._core.text import printable

# Whatever has a slash: a quotation, which may hold spaces, or else a word. That covers URLs too.
_PATH = re.compile(r"""(?<!\w)(['"])[^'"\n]*/[^'"\n]*\1|(?<!\S)\S*/\S*""")


def _own_names() -> list[str]:
    """Longest first, since one may hold another."""
    host = socket.gethostname()
    names = {host, host.partition(".")[0]}
    with contextlib.suppress(KeyError, OSError, RuntimeError):  # a container's user may be unknown
        names.add(getpass.getuser())
        names.add(Path.home().name)
    return sorted(filter(None, names), key=len, reverse=True)


def _own_folders() -> list[str]:
    """Those that messages are likely to hold unquoted, though they may have spaces."""
    folders = {sys.prefix, tempfile.gettempdir(), str(Path(__file__).parents[3])}
    for find in Path.home, Path.cwd:
        with contextlib.suppress(OSError, RuntimeError):
            folders.add(str(find()))
    return sorted(folders - {"/"}, key=len, reverse=True)


def without_private_words(message: str) -> str:
    for folder in _own_folders():
        message = message.replace(folder, "/")
    message = _PATH.sub("<path>", message)
    names = "|".join(map(re.escape, _own_names()))
    if names:
        message = re.sub(rf"(?i)(?<![^\W_])({names})(?![^\W_])", "<name>", message)
    return "\n".join(map(printable, message.splitlines()))
