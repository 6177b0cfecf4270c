"""Writes one self-contained Python file that defines the leaderboard's `custom_kernel`.

A target's entry, such as `gfx950_entry.py`, is ordinary code that becomes the file, with copies of
what it imports from this package. The kernels' sources and the back end's programs fill its two
tables.
"""

from collections.abc import Iterable, Mapping
from pprint import pformat

import torch

import mxfp4
from mxfp4._backends import GFX950, HOPPER
from mxfp4._backends.gemm import Gemm
from mxfp4._backends.gfx950.build import sources as gfx950_sources
from mxfp4._backends.hopper.build import sources as hopper_sources
from mxfp4._tools.export.inline import inlined
from mxfp4._tools.export.target import ExportError, Target
from mxfp4._tools.export.task import ExportedProgram
from mxfp4.leaderboard import _check_sizes

Shape = tuple[int, int, int]

TARGETS = {
    "gfx950": Target(f"{__name__}.gfx950_entry", gfx950_sources, GFX950, banned_words=("stream",)),
    "sm_90": Target(f"{__name__}.hopper_entry", hopper_sources, HOPPER),
}

_LARGEST_FILE_BYTES = 1_000_000


def submission(target_name: str, shapes: Iterable[Shape]) -> str:
    """The text of a file that multiplies these (M, N, K)."""
    target, plans = TARGETS[target_name], {}
    for m, n, k in shapes:
        try:
            _check_sizes(n, k)
        except ValueError as error:
            raise ExportError(str(error)) from None
        plans[m, n, k] = _program(target_name, (m, n, k))
    tables = {"SOURCES": _readable(target.sources()), "PLANS": pformat(plans, compact=True)}
    origin = f"# Written by `mxfp4 export --target {target_name}`, version {mxfp4.__version__}."
    text = f"{origin}\n{inlined(target.entry, tables)}"

    for word in target.banned_words:
        if word in text.lower():
            raise ExportError(f"the file would hold the word {word!r}, which the site refuses")
    if len(text.encode()) > _LARGEST_FILE_BYTES:
        raise ExportError("the file would be larger than the site's 1 MB; name fewer shapes")
    return text


def _program(target_name: str, shape: Shape) -> ExportedProgram:
    backend, gemm = TARGETS[target_name].backend, Gemm.dense(*shape, torch.device("cuda"))
    chip = backend.targets[target_name]
    plan = next(iter(backend.ranked(gemm, chip)), None)
    if plan is None:
        raise ExportError("{}x{}x{} is too large for the {} kernels".format(*shape, target_name))
    launches, scratch = backend.program(gemm, plan, chip)
    rows = [(kernel.name, kernel.options, tuple(given), *rest) for kernel, given, *rest in launches]
    return rows, scratch


def _readable(files: Mapping[str, str]) -> str:
    """A dictionary's literal, in which each file keeps its lines."""

    def literal(text: str) -> str:
        return "'''\\\n" + text.replace("\\", "\\\\").replace("'''", "\\'\\'\\'") + "'''"

    return "{\n" + "".join(f"{name!r}: {literal(text)},\n" for name, text in files.items()) + "}"
