"""What we know in place of times. `python -m tests.backends.gfx950.counts` prints it.

Each count is from the machine code of the planner's own choice. test_counts.py holds them.
"""

import functools
from dataclasses import replace
from typing import NamedTuple

import torch

from mxfp4._backends import for_target, trials
from mxfp4._backends.call import Call
from mxfp4._backends.gemm import Gemm
from mxfp4._core.experts import ExpertWeights, Stack
from mxfp4._core.rotation import HADAMARD
from mxfp4._ops.planning import as_seen_by
from tests.backends.gfx950 import machine
from tests.backends.gfx950.emulator import Kernel, banks
from tests.backends.installing import installed
from tests.backends.triton.loops import vector_instructions_a_weight as triton_decoding
from tests.experts import GPT_OSS
from tests.support import ALL_MODES, RANKED_SHAPES

CPU = torch.device("cpu")
LARGE = 8192, 8192, 8192
DECODING = 1, 8192, 28672
# E, H, I and top_k.
MIXTURE = 128, 14336, 14336, 4  # long enough for each kernel to have a loop
MIXTURE_TOKENS = 1, 64, 4096


def dense(m, n, k, mode="mxfp4", dtype=torch.bfloat16, **options):
    return Call(Gemm.dense(m, n, k, CPU, x_dtype=dtype, activations=mode, **options))


def experts(tokens, mode, sizes=MIXTURE, rotation=None, dtype=torch.bfloat16):
    count, hidden, intermediate, top_k = sizes
    bias = torch.empty(0, dtype=dtype, device="meta")
    gate_up, down = (
        Stack(bias, bias, bias, (count, *shape), "shuffled", rotation)
        for shape in ((2 * intermediate, hidden), (hidden, intermediate))
    )
    weights = ExpertWeights(gate_up, down, False, GPT_OSS)
    return Call.experts(weights, CPU, tokens, top_k, dtype, mode)


def program(call):
    backend = for_target("gfx950")
    assert as_seen_by(backend, call) is call, "torch would rotate x"
    return backend.program(call, next(backend.plans(call)))


@functools.cache
def _loaded(kernel):
    return Kernel(kernel.build())


def products(call):
    return [_loaded(kernel) for kernel in program(call).kernels if "gemm" in kernel.name]


def _is_mfma(text):
    return text.startswith("v_mfma")


@functools.cache
def main_loop(kernel):
    """The loop with the most MFMAs. Rare paths, which lie after the kernel's end, are left out."""
    code, loops, address = {}, [], kernel.entry
    for text in kernel.listing():
        code[address] = text
        address += kernel.disassemble(address)[1]
        if text.startswith(("s_branch", "s_cbranch")):
            start = address + 4 * ((int(text.split()[1], 0) ^ 0x8000) - 0x8000)
            loops.append([each for place, each in code.items() if place >= start])
    loops = [loop for loop in loops if "s_endpgm" not in loop and any(map(_is_mfma, loop))]
    return max(loops, key=lambda loop: sum(map(_is_mfma, loop)))


def vector_instructions_a_weight(kernel):
    """Each convert gives a lane two weights."""
    loop = main_loop(kernel)
    vector = sum(text.startswith("v_") and not _is_mfma(text) for text in loop)
    return vector / (2 * sum(text.split()[0].endswith("_fp4") for text in loop))


def full_waits(kernel):
    return sum("vmcnt(0)" in text for text in main_loop(kernel))


def others_for_each_mfma(kernel):
    loop = main_loop(kernel)
    return len(loop) / sum(map(_is_mfma, loop)) - 1


def longest_run(kernel):
    """Of instructions with no MFMA, also across the loop's end."""
    return max(
        map(len, "".join(" " if _is_mfma(t) else "." for t in main_loop(kernel) * 2).split())
    )


def waits_for_arguments(kernel):
    """Before the first load from global memory, in a kernel whose firmware preloads."""
    code = list(kernel.listing())
    start = (
        code.index(next(t for t in code if t.startswith("s_branch")))
        if kernel.preloaded_words
        else 0
    )
    first_load = next(i for i, t in enumerate(code) if t.startswith(("buffer_load", "global_load")))
    return sum("lgkmcnt" in text for text in code[start:first_load])


def spills(kernel):
    return kernel.scratch_bytes + sum(kernel.metadata[f".{file}gpr_spill_count"] for file in "sv")


def read_conflicts(call):
    """Runs the first workgroup of each of the call's launches, with its plan, on a short K."""
    plan = next(for_target("gfx950").plans(call))
    short = [replace(gemm, n=256, k=512, groups=min(gemm.groups, 2)) for gemm in call.products]
    if call.second:
        short[1] = replace(short[1], n=512, k=128)
    call = replace(call, first=short[0], second=short[1] if call.second else None)
    call = call.with_tokens(min(call.tokens, 64), min(call.top_k, 2))
    with machine.emulated_hip() as hip, installed(machine.EmulatedGfx950()) as backend:
        hip.choose_workgroups = lambda count: [0]
        operands = trials.random_operands(call, torch.Generator().manual_seed(0))
        trials.result_of(backend.prepare(call, plan), call, operands)
        assert any(launch.memory.lds_reads for launch in hip.launches)
        return sum(banks.read_conflicts(launch.memory) for launch in hip.launches)


def _large_and_experts():
    return [
        *(dense(*LARGE, mode) for mode in ALL_MODES),
        *(experts(tokens, mode) for mode in ALL_MODES for tokens in MIXTURE_TOKENS),
    ]


def _all_calls():
    return [
        *_large_and_experts(),
        dense(*DECODING, "unquantized"),
        *(dense(*shape) for shape in RANKED_SHAPES),
    ]


def _decoding(*calls):
    return max(vector_instructions_a_weight(kernel) for call in calls for kernel in products(call))


def _launches(call):
    return len(program(call).launches)


def _added_by_rotation():
    shapes = [(*shape, mode) for shape in (DECODING, LARGE) for mode in ALL_MODES]
    pairs = [(dense(*each, rotation=HADAMARD), dense(*each)) for each in shapes]
    for mode in ALL_MODES:
        pairs += [(experts(n, mode, rotation=HADAMARD), experts(n, mode)) for n in MIXTURE_TOKENS]
    return max(_launches(rotated) - _launches(plain) for rotated, plain in pairs)


def _over(count, calls):
    return sum(count(kernel) for call in calls for kernel in products(call))


class Count(NamedTuple):
    measure: object
    most: float


_A_WEIGHT = "vector instructions a weight in W4A16's loop"
COUNTS = {
    f"{_A_WEIGHT}, bf16": Count(lambda: _decoding(dense(*DECODING, "unquantized")), 1),
    f"{_A_WEIGHT}, fp16": Count(lambda: _decoding(dense(*DECODING, "unquantized", torch.half)), 1),
    f"{_A_WEIGHT}, experts": Count(
        lambda: _decoding(*(experts(tokens, "unquantized") for tokens in MIXTURE_TOKENS)), 1
    ),
    f"{_A_WEIGHT}, Triton": Count(lambda: triton_decoding("gfx950"), 3),
    "launches that the rotation adds": Count(_added_by_rotation, 0),
    "launches for experts, with a few picks": Count(
        lambda: max(_launches(experts(n, mode)) for mode in ALL_MODES for n in (1, 8)), 2
    ),
    "launches for experts, at most": Count(
        lambda: max(_launches(experts(1 << n, mode)) for mode in ALL_MODES for n in range(14)), 5
    ),
    "`vmcnt(0)` in the main loops of large products and experts": Count(
        lambda: _over(full_waits, _large_and_experts()), 0
    ),
    "other instructions for each MFMA at 8192³, W4A4": Count(
        lambda: _over(others_for_each_mfma, [dense(*LARGE)]), 0.8
    ),
    "longest run with no MFMA at 8192³, W4A4": Count(
        lambda: _over(longest_run, [dense(*LARGE)]), 8
    ),
    "waits for arguments before the first load, on the ranked shapes": Count(
        lambda: _over(waits_for_arguments, (dense(*shape) for shape in RANKED_SHAPES)), 0
    ),
    "spills": Count(lambda: _over(spills, _all_calls()), 0),
    "LDS bank conflicts on reads": Count(lambda: sum(map(read_conflicts, _all_calls())), 0),
}


def main():
    print("| Count | Now | At most |\n|---|---|---|")
    for name, (measure, most) in COUNTS.items():
        print(f"| {name} | {round(measure(), 2):g} | {most} |", flush=True)


if __name__ == "__main__":
    main()
