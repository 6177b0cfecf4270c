"""What `mxfp4 export` needs to know of a GPU."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass


class ExportError(Exception):
    """The file cannot be written within the leaderboard's rules."""


@dataclass(frozen=True)
class Target:
    # The module that becomes the file. It defines `custom_kernel`, `SOURCES` and `PLANS`.
    entry: str
    # The value of `SOURCES`: the kernels' files by name.
    sources: Callable[[], Mapping[str, str]]
    # In lower case.
    banned_words: tuple[str, ...] = ()
