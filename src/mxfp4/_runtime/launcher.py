"""Runs a program. Every GPU back end, and every exported file, launches through this."""

import itertools
import operator
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from mxfp4._runtime.program import CALL_VALUES, Arguments, Launch, Program
from mxfp4._runtime.torch_internals import allocator

# Runs a program, given the parameters of its `Entry`.
Run = Callable[..., None]
# Makes some launches in turn, given their packed arguments and the handle of a queue.
Start = Callable[[Any, int], None]
# Builds and loads launches that share their arguments, for the GPU of this index.
Loader = Callable[[Sequence[Launch], int], Start]


class Entry(NamedTuple):
    """How a bound program is called. Each value that it names is a parameter or is set here."""

    parameters: Sequence[str] = CALL_VALUES
    lines: Sequence[str] = ()  # of Python, which run first
    scope: Mapping[str, Any] = {}  # what those lines use
    constants: Mapping[str, int] = {}


_BY_VALUE = Entry()


def _with_constants_packed(
    arguments: Arguments, constants: Mapping[Any, int]
) -> tuple[Callable[..., Any], list[str]]:
    """A function that packs them, and the source text of what to pass it.

    Each run of constants is packed once and for all, since every field costs an eager call.
    """
    values = [constants.get(value, value) for value in arguments.values]
    if not (struct_format := arguments.struct_format):
        return lambda *given: given, list(map(str, values))
    fields = re.findall(r"[^x=\s\d](?:\s*\d*x)*", struct_format)  # each with its padding
    # Native pointers pack twice as fast as standard integers. A C struct's fields are aligned.
    shorter_format, texts = "@", []
    pairs = zip(fields, values, strict=True)
    for is_name, run in itertools.groupby(pairs, lambda pair: isinstance(pair[1], str)):
        run_fields, run_values = zip(*run, strict=True)
        if is_name:
            shorter_format += "".join(run_fields).replace("Q", "P")
            texts += run_values
        else:
            packed = struct.pack("=" + "".join(run_fields), *run_values)
            shorter_format += f"{len(packed)}s"
            texts.append(repr(packed))
    assert struct.calcsize(shorter_format) == struct.calcsize(struct_format)
    return struct.Struct(shorter_format).pack, texts


def bind(
    program: Program,
    load: Loader,
    device: torch.device,
    gpu: int,
    current_queue: Callable[[int], int],
    entry: Entry = _BY_VALUE,
) -> Run:
    """Loads all that the program needs. The result only launches.

    Walking the program would cost every eager call, so it is written out once as a function:

        def run(x, x_scales, row_bytes, row_vectors, codes, scales, bias, out):
            queue = current_queue(gpu)
            staged = (staged_buffer := new_staged()).data_ptr()
            start_0(pack_0(x, row_bytes, b"...", codes, scales, out, staged), queue)

    Scratch buffers live until it returns. After that, torch's allocator hands their memory only
    to later work on the same queue.
    """
    scope: dict[str, Any] = {**entry.scope, "current_queue": current_queue, "gpu": gpu}
    lines = [f"def run({', '.join(entry.parameters)}):", *entry.lines, "queue = current_queue(gpu)"]
    for name, size in program.scratch.items():
        scope[f"new_{name}"] = allocator((size,), torch.uint8, device)
        lines.append(f"{name} = ({name}_buffer := new_{name}()).data_ptr()")
    steps = itertools.groupby(program.launches, operator.attrgetter("arguments"))
    for step, (arguments, launches) in enumerate(steps):
        scope[f"pack_{step}"], texts = _with_constants_packed(arguments, entry.constants)
        scope[f"start_{step}"] = load(list(launches), gpu)
        lines.append(f"start_{step}(pack_{step}({', '.join(texts)}), queue)")
    exec(compile("\n    ".join(lines), "<mxfp4 program>", "exec"), scope)
    run: Run = scope["run"]
    return run
