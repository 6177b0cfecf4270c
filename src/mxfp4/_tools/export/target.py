"""What `mxfp4 export` needs to know of a GPU."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from mxfp4._backends.gpu import GpuBackend


class ExportError(Exception):
    """The file cannot be written within the leaderboard's rules."""


@dataclass(frozen=True)
class Target:
    # The module that becomes the file. It defines `custom_kernel`, `SOURCES` and `PLANS`.
    entry: str
    # The value of `SOURCES`: the kernels' files by name.
    sources: Callable[[], Mapping[str, str]]
    # Its programs become `PLANS`.
    backend: GpuBackend[Any]
    # In lower case.
    banned_words: tuple[str, ...] = ()
