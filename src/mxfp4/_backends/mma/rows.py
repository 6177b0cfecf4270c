"""Activations as the main loop reads them: rows of 16, 8 or 4 bits a value."""

from dataclasses import dataclass

import torch

from mxfp4._backends.gemm import Gemm, Prologue
from mxfp4._backends.mma.chips import Chip
from mxfp4._backends.nvidia.exact import has_exact_output
from mxfp4._backends.nvidia.expert_operands import STAGED_VALUES, TOKEN_SCALES
from mxfp4._backends.nvidia.operands import Members, activations, gemm_operands
from mxfp4._backends.nvidia.sorted_experts import LONGEST_K, stage_picks
from mxfp4._backends.nvidia.staging import K_BLOCK, TOKEN_SCALE_BYTES, Tiles
from mxfp4._core.integers import round_up
from mxfp4._runtime.program import Program


@dataclass(frozen=True)
class _CodeRows(Tiles):
    """code_rows.cuh."""

    def cores(self, gemm: Gemm) -> str:
        return "kE2m1"


def tiles(bits: int, tokens: int = 1) -> Tiles:
    """A row is a tile of one token."""
    if bits == 16:
        return Tiles(value_bytes=2, tokens=tokens, per_token_scales=False)
    return (Tiles if bits == 8 else _CodeRows)(1, tokens, per_token_scales=bits == 8)


def are_plain(gemm: Gemm) -> bool:
    """Whether x is multiplied as it is."""
    return gemm.x.format == "unquantized" and gemm.prologue == Prologue()


def can_be_late(gemm: Gemm) -> bool:
    """Whether tile/late_rows.cuh can take the place of a staging kernel."""
    return not are_plain(gemm) and gemm.x.dtype in (torch.bfloat16, torch.float16)


def least_bits(gemm: Gemm, chip: Chip) -> int:
    """Of the narrowest tensor cores that can multiply these activations."""
    if gemm.x.format not in ("fp8", "mxfp4") or gemm.k > LONGEST_K:
        return 16
    if chip.kernels.has_block_scales:
        return 8 if gemm.x.format == "fp8" else 4
    # The way that the FP8 cores sum would show in W4A4's float32 output.
    suits_fp8 = gemm.x.format == "fp8" or not has_exact_output(gemm)
    return 8 if chip.kernels.has_fp8 and suits_fp8 else 16


def dense_staging(gemm: Gemm, bits: int, chip: Chip) -> tuple[Program, Members]:
    """The launch before gemm_tiles, and the members of TiledOperands that go with it."""
    if bits == 16:
        program = tiles(bits).program(chip.kernels, gemm)
        return program, {"product": program.launches[0].arguments, "staged": None}
    staged = {"values": STAGED_VALUES, "token_scales": TOKEN_SCALES}
    no_picks = {"routing": None, "sorted": None, "sparse": None, "sort_ctas": 0}
    arguments = {"x": activations(gemm), "staged": staged, **no_picks}
    launch = stage_picks(chip.kernels, gemm, tiles(bits), arguments, trips=1)
    scratch = {
        STAGED_VALUES: gemm.m * round_up(gemm.k, K_BLOCK),
        TOKEN_SCALES: gemm.m * TOKEN_SCALE_BYTES,
    }
    return Program((launch,), scratch), {"product": gemm_operands(gemm), "staged": staged}
