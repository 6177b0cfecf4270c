"""Writes one self-contained Python file that defines the leaderboard's `custom_kernel`.

A target is two modules. Its entry, such as `gfx950_entry.py`, is ordinary code that becomes the
file, with copies of what it imports from this package. Its description, such as `gfx950.py`,
supplies the kernels' sources and the planner's choices, which fill the entry's two tables.
"""

from collections.abc import Iterable, Mapping
from pprint import pformat

import mxfp4
from mxfp4._tools.export import gfx950, hopper
from mxfp4._tools.export.inline import inlined
from mxfp4._tools.export.target import ExportError, Shape, Target
from mxfp4.leaderboard import _check_sizes

TARGETS: dict[str, Target] = {"gfx950": gfx950.TARGET, "sm_90": hopper.TARGET}

_LARGEST_FILE_BYTES = 1_000_000


def submission(target_name: str, shapes: Iterable[Shape]) -> str:
    """The text of a file that multiplies these (M, N, K)."""
    target, plans = TARGETS[target_name], {}
    for m, n, k in shapes:
        try:
            _check_sizes(n, k)
        except ValueError as error:
            raise ExportError(str(error)) from None
        plans[m, n, k] = target.plan((m, n, k))
    tables = {"SOURCES": _readable(target.sources()), "PLANS": pformat(plans, compact=True)}
    origin = f"# Written by `mxfp4 export --target {target_name}`, version {mxfp4.__version__}."
    text = f"{origin}\n{inlined(target.entry, tables)}"

    for word in target.banned_words:
        if word in text.lower():
            raise ExportError(f"the file would hold the word {word!r}, which the site refuses")
    if len(text.encode()) > _LARGEST_FILE_BYTES:
        raise ExportError("the file would be larger than the site's 1 MB; name fewer shapes")
    return text


def _readable(files: Mapping[str, str]) -> str:
    """A dictionary's literal, in which each file keeps its lines."""

    def literal(text: str) -> str:
        return "'''\\\n" + text.replace("\\", "\\\\").replace("'''", "\\'\\'\\'") + "'''"

    return "{\n" + "".join(f"{name!r}: {literal(text)},\n" for name, text in files.items()) + "}"
