"""Runs a program. Every compiled back end, and every exported file, launches through this."""

import itertools
import os
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from mxfp4._core.integers import round_up
from mxfp4._core.torch_internals import allocator
from mxfp4._runtime.program import Launch, Packing, Program

# Runs a program, given the parameters of its `Entry`.
Bound = Callable[..., None]
# Makes some launches in turn, given their packed arguments and the handle of a queue.
Start = Callable[[Any, int], None]
# Builds and loads launches that share their arguments, for the GPU of this index.
Loader = Callable[[Sequence[Launch], int], Start]

# An allocation costs about as much as a launch, so a call makes one for all its scratch buffers.
# Where torch's cache is off, as under memcheck, each has its own, so that an overrun is seen.
POOLS_SCRATCH = os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") == "0"
_BUFFER_ALIGNMENT = 512  # as torch's allocator has it


class Entry(NamedTuple):
    """How a bound program is called. Each value that it names is a parameter or is set here."""

    parameters: Sequence[str]
    lines: Sequence[str] = ()  # of Python, which run first
    scope: Mapping[str, Any] = {}  # what those lines use
    constants: Mapping[str, int] = {}


def _format_and_values(packing: Packing, constants: Mapping[Any, int]) -> tuple[str, list[str]]:
    """Every value costs an eager call, so each run of constants is packed beforehand, as one."""
    image, variables = bytearray(packing.size), []
    for offset, code, value in packing.fields:
        if isinstance(value := constants.get(value, value), str):
            variables.append((offset, code, value))
        else:
            struct.pack_into(code, image, offset, value)
    # Native pointers pack twice as fast as standard integers.
    struct_format, values, end = "@", [], 0
    for offset, code, name in [*variables, (packing.size, "", "")]:
        if offset > end:
            struct_format += f"{offset - end}s"
            values.append(repr(bytes(image[end:offset])))
        struct_format += code.replace("Q", "P")
        values += [name] if name else []
        end = offset + struct.calcsize(code)
    return struct_format, values


def _steps(program: Program, entry: Entry) -> Iterator[tuple[list[str], str]]:
    """For each run of launches with the same arguments, its setting up and its start."""
    packings = (launch.kernel.packing(launch.arguments) for launch in program.launches)
    end = 0
    for step, (packing, run) in enumerate(itertools.groupby(packings)):
        first, end = end, end + len(list(run))
        set_up = [f"start_{step} = load(launches[{first}:{end}], gpu)"]
        if isinstance(packing, Packing):
            struct_format, values = _format_and_values(packing, entry.constants)
            set_up.append(f"pack_{step} = Struct({struct_format!r}).pack")
            yield set_up, f"start_{step}(pack_{step}({', '.join(values)}), queue)"
        else:
            values = [f"{entry.constants.get(value, value)}, " for value in packing]
            yield set_up, f"start_{step}(({''.join(values)}), queue)"


def allocations(program: Program) -> list[tuple[int, dict[str, int]]]:
    """The bytes of each that a call makes, and the offsets of the scratch buffers in it."""
    sizes = {buffer: size for buffer, size in program.scratch.items() if size}
    if not POOLS_SCRATCH:
        return [(size, {buffer: 0}) for buffer, size in sizes.items()]
    offsets, end = {}, 0
    for buffer, size in sizes.items():
        offsets[buffer] = round_up(end, _BUFFER_ALIGNMENT)
        end = offsets[buffer] + size
    return [(end, offsets)] if offsets else []


def binder_source(program: Program, entry: Entry, name: str) -> str:
    """Walking a program would cost every eager call, so it is written out once, as Python:

        def name(launches, load, allocator, Struct, gpu, current_queue):
            new_staged = allocator(4160)
            start_0 = load(launches[0:2], gpu)
            pack_0 = Struct("@P16sPPP8sPP").pack

            def run(x, codes, scales, out):
                queue = current_queue(gpu)
                staged = (staged_buffer := new_staged()).data_ptr()
                sums = staged + 4096
                start_0(pack_0(x, b"...", codes, scales, out, b"...", staged, sums), queue)

            return run

    Scratch buffers live until `run` returns. After that, torch's allocator hands their memory only
    to later work on the same queue.
    """
    outer, inner = [], [*entry.lines, "queue = current_queue(gpu)"]
    for size, offsets in allocations(program):
        first, *others = offsets
        outer.append(f"new_{first} = allocator({size})")
        inner.append(f"{first} = ({first}_buffer := new_{first}()).data_ptr()")
        inner += [f"{buffer} = {first} + {offsets[buffer]}" for buffer in others]
    inner += [f"{buffer} = 0" for buffer, size in program.scratch.items() if not size]
    for set_up, start in _steps(program, entry):
        outer += set_up
        inner.append(start)
    run = "\n        ".join([f"def run({', '.join(entry.parameters)}):", *inner])
    header = f"def {name}(launches, load, allocator, Struct, gpu, current_queue):"
    return "\n    ".join([header, *outer, run, "return run"])


def apply_binder(
    binder: Callable[..., Bound],
    launches: Sequence[Launch],
    load: Loader,
    device: torch.device,
    gpu: int,
    current_queue: Callable[[int], int],
) -> Bound:
    def scratch(size: int) -> Callable[[], torch.Tensor]:
        return allocator((size,), torch.uint8, device)

    return binder(launches, load, scratch, struct.Struct, gpu, current_queue)


def bind(
    program: Program,
    entry: Entry,
    load: Loader,
    device: torch.device,
    gpu: int,
    current_queue: Callable[[int], int],
) -> Bound:
    """Loads all that the program needs. The result only launches."""
    scope = dict(entry.scope)
    exec(compile(binder_source(program, entry, "binder"), "<mxfp4 program>", "exec"), scope)
    return apply_binder(scope["binder"], program.launches, load, device, gpu, current_queue)
