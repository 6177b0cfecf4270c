"""Counts the vector instructions in W4A16's main loop, from the machine code.

`python -m tests.backends.triton.loops` prints the count for each GPU.
"""

import dataclasses
import re
import subprocess
import tempfile

import networkx
import torch
import triton

from mxfp4._backends.gemm import Gemm
from mxfp4._backends.triton import expert_plans, planner
from mxfp4._backends.triton.chips import TYPICAL
from mxfp4._core.format import BLOCK
from mxfp4._core.layouts import SHUFFLED
from tests.experts import Mixture

_LONGER = 64  # times K, so that the compiler cannot unroll the loop away
_BRANCH = re.compile(r"(?:s_c?branch|BRA).*?(\.L\w+)")
_LEAVES = re.compile(r"s_branch|s_endpgm|BRA `|EXIT")  # with no predicate
_MATRIX = re.compile(r"v_mfma|\w*MMA")
# NVIDIA's mnemonics have no prefix for the vector unit, so all count but these.
_NOT_VECTOR = re.compile(r"[a-uw-z]|U|LD|ST|BAR|BRA|DEPBAR|WARP|NOP|SYNCS|FENCE")


def assembly(kernel):
    compiled = kernel.compile()
    if not kernel.chip.capability:
        return compiled.asm["amdgcn"]
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.kernel)
        file.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def main_loop(listing):
    """The mnemonics on all the paths round the loop that has the most matrix instructions."""
    lines = (re.sub(r"/\*.*?\*/|(;|//).*", "", line).strip() for line in listing.splitlines())
    lines = [line for line in lines if line.endswith(":") or line[:1] not in ("", ".")]
    flow = networkx.DiGraph()
    for index, line in enumerate(lines):
        if branch := _BRANCH.search(line):
            flow.add_edge(index, lines.index(f"{branch[1]}:"))
        if not _LEAVES.match(line):
            flow.add_edge(index, index + 1)
    loops = (
        [re.sub(r"@\S+", "", lines[index]).split()[0] for index in cycle if lines[index][-1] != ":"]
        for cycle in networkx.strongly_connected_components(flow)
        if len(cycle) > 1
    )
    loop = max(loops, key=lambda loop: sum(bool(_MATRIX.match(name)) for name in loop))
    assert any(map(_MATRIX.match, loop))
    return loop


def _program(chip, experts):
    """Of one token, on a large layer."""
    if experts:
        mixture = Mixture(8)
        call, _ = mixture.described(*mixture.inputs(1), "unquantized")
        call = dataclasses.replace(call, first=dataclasses.replace(call.first, n=4096, k=4096))
        return next(expert_plans.ranked(call, chip)).program(call, chip)
    gemm = Gemm.dense(1, 8192, 8192, torch.device("cuda"), SHUFFLED, activations="unquantized")
    return planner.ranked(gemm, chip)[0].program(gemm, chip)


def vector_instructions_a_weight(architecture, experts=False):
    """All of the main loop's, addresses and moves included, with the planner's tiles."""
    chip = TYPICAL[architecture]
    kernel = next(each for each in _program(chip, experts).kernels if each.name.endswith("gemm"))
    options = dict(kernel.options)
    for name in options.keys() & {"BLOCKS", "SPLIT_K_TILES"}:
        options[name] *= _LONGER
    loop = main_loop(assembly(dataclasses.replace(kernel, options=tuple(options.items()))))
    count = sum(not (_MATRIX.match(name) or _NOT_VECTOR.match(name)) for name in loop)
    weights = options["FEATURES"] * options["TILE_BLOCKS"] * BLOCK
    return count * kernel.warps * chip.warp_lanes / weights


if __name__ == "__main__":
    print(f"Triton {triton.__version__}: dense, experts")
    for architecture in TYPICAL:
        counts = (vector_instructions_a_weight(architecture, experts) for experts in (False, True))
        print(architecture, *(f"{count:.2f}" for count in counts))
