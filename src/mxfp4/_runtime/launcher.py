"""Runs a program. Every GPU back end, and every exported file, launches through this."""

import itertools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mxfp4._runtime.program import CALL_VALUES, Launch, Program
from mxfp4._runtime.torch_internals import allocator

# Runs a program, given the values that `CALL_VALUES` names.
Run = Callable[[tuple[int, ...]], None]
# Makes some launches in turn, given their packed arguments and the handle of a queue.
Start = Callable[[Any, int], None]
# Builds and loads launches that share their arguments, for the GPU of this index.
Loader = Callable[[Sequence[Launch], int], Start]


def bind(
    program: Program,
    load: Loader,
    device: torch.device,
    gpu: int,
    current_queue: Callable[[int], int],
) -> Run:
    """Loads all that the program needs. The result only launches."""
    given = (value for launch in program.launches for value in launch.arguments.values)
    constants = tuple({value for value in given if not isinstance(value, str)})
    order = [*CALL_VALUES, *constants, *program.scratch]
    allocators = [allocator((size,), torch.uint8, device) for size in program.scratch.values()]
    steps = []
    for arguments, launches in itertools.groupby(
        program.launches, operator.attrgetter("arguments")
    ):
        select = operator.itemgetter(*map(order.index, arguments.values))
        layout = arguments.struct_format
        pack: Callable[..., Any] = struct.Struct(layout).pack if layout else lambda *values: values
        steps.append((select, pack, load(list(launches), gpu)))

    # Every eager call pays for each line here. Scratch buffers stay alive until the launch, after
    # which torch's allocator hands their memory only to later work on the same queue.
    def run(values: tuple[int, ...]) -> None:
        values += constants
        buffers: tuple[Tensor, ...] = ()
        for allocate in allocators:
            buffer = allocate()
            buffers, values = buffers + (buffer,), values + (buffer.data_ptr(),)  # noqa: RUF005
        for select, pack, start in steps:
            start(pack(*select(values)), current_queue(gpu))

    return run
