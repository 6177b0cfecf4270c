"""The programs that only convert a tensor."""

import math

import torch

from mxfp4._backends.conversion import Dequantization, Quantization
from mxfp4._backends.triton.build import TritonKernel
from mxfp4._backends.triton.chips import Chip
from mxfp4._backends.triton.plans import Rows, normalizer, quantize_rows
from mxfp4._core.format import BLOCK, RULE_CARRIES
from mxfp4._core.integers import ceil_div
from mxfp4._core.layouts import SHUFFLED
from mxfp4._runtime.program import Program

_MOST_ROWS = 2**31 - 1  # a kernel's sizes are int32
_EXPANDED_ROWS, _EXPANDED_BLOCKS = 32, 8
_COLUMN_WARPS, _COLUMN_BLOCKS = 4, 2
# Shorter columns would leave most lanes idle, and a copy is faster.
_LEAST_COLUMN_LENGTH = 32


def quantize_program(job: Quantization, chip: Chip) -> Program | None:
    dtype, rows, k, rule, rotates, length = job
    if not length:
        to = "codes", "scales"
        launch = quantize_rows(chip, torch.uint8, rows, k, rule, Rows(dtype), to, rotates)
        return Program((launch,), {})
    if length < _LEAST_COLUMN_LENGTH:
        return None
    tokens = _COLUMN_WARPS * chip.warp_lanes
    kernel = TritonKernel.of(
        "quantize_columns",
        chip,
        _COLUMN_WARPS,
        x_columns=dtype,
        out=torch.uint8,
        scales=torch.uint8,
        NORMALIZER=normalizer(rotates),
        TOKENS=tokens,
        TILE_BLOCKS=_COLUMN_BLOCKS,
    )
    programs = rows // length * ceil_div(length, tokens) * ceil_div(k, _COLUMN_BLOCKS * BLOCK)
    values = "x", "codes", "scales", length, k // BLOCK, RULE_CARRIES[rule]
    return Program((kernel.launch((programs, 1), *values),), {})


def dequantize_program(job: Dequantization, chip: Chip) -> Program | None:
    rows, row_blocks, out_blocks = job.rows, job.k // BLOCK, job.columns // BLOCK
    if job.layout is not SHUFFLED and out_blocks == row_blocks:
        # Blocks are independent, so rows are cut anew to make each tile full and contiguous.
        blocks = rows * row_blocks
        row_blocks = out_blocks = math.gcd(blocks, _EXPANDED_BLOCKS)
        rows = blocks // row_blocks
    if rows > _MOST_ROWS:
        return None
    kernel = TritonKernel.of(
        "expand",
        chip,
        warps=_EXPANDED_ROWS * _EXPANDED_BLOCKS // chip.warp_lanes,  # a block for each lane
        w_codes=torch.uint32,
        w_scales=torch.uint8,
        out=job.dtype,
        SHUFFLED=job.layout is SHUFFLED,
        NORMALIZER=normalizer(job.is_rotated),
        AMD=not chip.capability,
        ROWS=_EXPANDED_ROWS,
        TILE_BLOCKS=_EXPANDED_BLOCKS,
    )
    programs = ceil_div(rows, _EXPANDED_ROWS) * ceil_div(out_blocks, _EXPANDED_BLOCKS)
    values = "codes", "scales", "out", rows, row_blocks, "first_block", out_blocks
    return Program((kernel.launch((programs, 1), *values),), {})
