"""Writes one self-contained Python file that defines the leaderboard's `custom_kernel`.

A target's entry, such as `gfx950_entry.py`, is ordinary code that becomes the file, with copies of
what it imports from this package. The kernels' sources and the back end's programs fill its two
tables. The site refuses a file that runs generated code, so each program's launcher is written out.
"""

from collections.abc import Iterable, Mapping
from pprint import pformat

import torch

import mxfp4
from mxfp4._backends import for_target
from mxfp4._backends.call import Call
from mxfp4._backends.entry import constants_of
from mxfp4._backends.gemm import Gemm
from mxfp4._backends.gfx950.build import sources as gfx950_sources
from mxfp4._backends.hopper.build import sources as hopper_sources
from mxfp4._runtime.launcher import Entry, binder_source
from mxfp4._tools.export.inline import inlined
from mxfp4._tools.export.target import ExportError, Target
from mxfp4.leaderboard import _check_sizes

Shape = tuple[int, int, int]

TARGETS = {
    "gfx950": Target(f"{__name__}.gfx950_entry", gfx950_sources, banned_words=("stream",)),
    "sm_90": Target(f"{__name__}.hopper_entry", hopper_sources),
}

_LARGEST_FILE_BYTES = 1_000_000


def submission(target_name: str, shapes: Iterable[Shape]) -> str:
    """The text of a file that multiplies these (M, N, K)."""
    target, binders, plans = TARGETS[target_name], [], []
    for m, n, k in dict.fromkeys(shapes):
        try:
            _check_sizes(n, k)
        except ValueError as error:
            raise ExportError(str(error)) from None
        launches, binder = _program(target_name, (m, n, k), name := f"bind_{m}x{n}x{k}")
        binders.append(binder)
        plans.append(f"({m}, {n}, {k}): ({pformat(launches, compact=True)}, {name}),\n")
    tables = {
        "SOURCES": f"SOURCES = {_readable(target.sources())}",
        "PLANS": "\n\n\n".join([*binders, f"PLANS = {{\n{''.join(plans)}}}"]),
    }
    origin = f"# Written by `mxfp4 export --target {target_name}`, version {mxfp4.__version__}."
    text = f"{origin}\n{inlined(target.entry, tables)}"

    for word in target.banned_words:
        if word in text.lower():
            raise ExportError(f"the file would hold the word {word!r}, which the site refuses")
    if len(text.encode()) > _LARGEST_FILE_BYTES:
        raise ExportError("the file would be larger than the site's 1 MB; name fewer shapes")
    return text


def _program(target_name: str, shape: Shape, name: str) -> tuple[list[object], str]:
    """The launches of an `ExportedProgram`, and the source of its binder."""
    backend, call = for_target(target_name), Call(Gemm.dense(*shape, torch.device("cuda")))
    plan = next(backend.plans(call), None)
    if plan is None:
        raise ExportError("{}x{}x{} is too large for the {} kernels".format(*shape, target_name))
    program = backend.program(call, plan)
    entry = Entry((*call.operands, "out"), constants=constants_of(call))
    launches = ((kernel.name, kernel.options, *rest) for kernel, _, *rest in program.launches)
    return list(launches), binder_source(program, entry, name)


def _readable(files: Mapping[str, str]) -> str:
    """A dictionary's literal, in which each file keeps its lines."""

    def literal(text: str) -> str:
        return "'''\\\n" + text.replace("\\", "\\\\").replace("'''", "\\'\\'\\'") + "'''"

    return "{\n" + "".join(f"{name!r}: {literal(text)},\n" for name, text in files.items()) + "}"
