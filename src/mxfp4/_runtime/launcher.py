"""Runs a program. Every GPU back end, and every exported file, launches through this."""

import itertools
import operator
import re
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch

from mxfp4._runtime.program import CALL_VALUES, Arguments, Launch, Program
from mxfp4._runtime.torch_internals import allocator

# Runs a program, given the values that its parameters name.
Run = Callable[..., None]
# Makes some launches in turn, given their packed arguments and the handle of a queue.
Start = Callable[[Any, int], None]
# Builds and loads launches that share their arguments, for the GPU of this index.
Loader = Callable[[Sequence[Launch], int], Start]


def _with_constants_packed(arguments: Arguments) -> tuple[Callable[..., Any], list[str]]:
    """A function that packs them, and the source text of what to pass it.

    Each run of constants is packed once and for all, since every field costs an eager call.
    """
    values, struct_format = arguments
    if not struct_format:
        return lambda *given: given, list(map(str, values))
    fields = re.findall(r"[^x=\s\d](?:\s*\d*x)*", struct_format)  # each with its padding
    shorter_format, texts = "=", []
    pairs = zip(fields, values, strict=True)
    for is_name, run in itertools.groupby(pairs, lambda pair: isinstance(pair[1], str)):
        run_fields, run_values = zip(*run, strict=True)
        if is_name:
            shorter_format += "".join(run_fields)
            texts += run_values
        else:
            packed = struct.pack("=" + "".join(run_fields), *run_values)
            shorter_format += f"{len(packed)}s"
            texts.append(repr(packed))
    return struct.Struct(shorter_format).pack, texts


def bind(
    program: Program,
    load: Loader,
    device: torch.device,
    gpu: int,
    current_queue: Callable[[int], int],
    parameters: Sequence[str] = CALL_VALUES,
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
    scope: dict[str, Any] = {"current_queue": current_queue, "gpu": gpu}
    lines = [f"def run({', '.join(parameters)}):", "queue = current_queue(gpu)"]
    for name, size in program.scratch.items():
        scope[f"new_{name}"] = allocator((size,), torch.uint8, device)
        lines.append(f"{name} = ({name}_buffer := new_{name}()).data_ptr()")
    steps = itertools.groupby(program.launches, operator.attrgetter("arguments"))
    for step, (arguments, launches) in enumerate(steps):
        scope[f"pack_{step}"], texts = _with_constants_packed(arguments)
        scope[f"start_{step}"] = load(list(launches), gpu)
        lines.append(f"start_{step}(pack_{step}({', '.join(texts)}), queue)")
    exec(compile("\n    ".join(lines), "<mxfp4 program>", "exec"), scope)
    run: Run = scope["run"]
    return run
