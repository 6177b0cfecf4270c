"""The programs that only convert a tensor: the quantisers, the dequantiser and the shuffle."""

import math

from mxfp4._backends.conversion import Dequantization, Quantization
from mxfp4._backends.enumerators import TYPE_NAMES
from mxfp4._backends.gemm import Gemm
from mxfp4._backends.nvidia.build import NvidiaKernel
from mxfp4._backends.nvidia.operands import SHUFFLED_WEIGHT, quantize_operands, shuffle_operands
from mxfp4._backends.nvidia.staging import LANE_VALUES, VECTOR_VALUES
from mxfp4._core.format import BLOCK
from mxfp4._core.integers import ceil_div, round_up
from mxfp4._core.layouts import SHUFFLED
from mxfp4._runtime.program import Launch, Program

_THREADS = 256
_COLUMN_ROWS, _COLUMN_BLOCKS = 64, 2  # for each CTA
_THREAD_VECTORS = 4


def _alone(kernel: NvidiaKernel, operands: object, ctas: int) -> Program:
    return Program((Launch(kernel, operands, (ctas, 1, 1), _THREADS),), {})


def quantize_program(kernels: type[NvidiaKernel], job: Quantization) -> Program:
    dtype, rows, k, rule, rotates, length = job
    macros: dict[str, int | str] = {"input": TYPE_NAMES[dtype], "rotate": rotates}
    operands = quantize_operands(rows, k, rule)
    if not length:
        kernel = kernels.of("quantize", threads=_THREADS, **macros)
        return _alone(kernel, operands, ceil_div(rows * k, _THREADS * LANE_VALUES))
    kernel = kernels.of("quantize_columns", rows=_COLUMN_ROWS, blocks=_COLUMN_BLOCKS, **macros)
    operands |= {"x": "x", "rows": length, "rule_carry": operands["x"]["rule_carry"]}
    ctas = ceil_div(length, _COLUMN_ROWS) * ceil_div(k, _COLUMN_BLOCKS * BLOCK)
    return _alone(kernel, operands, rows // length * ctas)


def dequantize_program(kernels: type[NvidiaKernel], job: Dequantization) -> Program:
    assert job.layout is SHUFFLED or job.columns == job.k
    kernel = kernels.of(
        "dequantize",
        output=TYPE_NAMES[job.dtype],
        rotate=job.is_rotated,
        is_shuffled=job.layout is SHUFFLED,
        threads=_THREADS,
        thread_vectors=_THREAD_VECTORS,
    )
    operands = {
        "weights": {"codes": "codes", "scales": "scales"},
        "out": "out",
        "rows": job.rows,
        "blocks": job.columns // BLOCK,
        "first_block": "first_block",
        "weight_blocks": job.k // BLOCK,
    }
    vectors = round_up(job.rows, _THREAD_VECTORS) * job.columns // VECTOR_VALUES
    return _alone(kernel, operands, ceil_div(vectors, _THREADS * _THREAD_VECTORS))


def shuffle_program(kernels: type[NvidiaKernel], gemm: Gemm) -> Program:
    """Brings a plain weight into the shuffled layout, anew for each call."""
    if gemm.weight.is_shuffled:
        return Program((), {})
    shapes = SHUFFLED.shapes(gemm.n, gemm.k)
    kernel = kernels.of("shuffle", threads=_THREADS)
    ctas = ceil_div(shapes[0][0] * gemm.k // BLOCK, _THREADS)
    scratch = dict(zip(SHUFFLED_WEIGHT.values(), map(math.prod, shapes), strict=True))
    return _alone(kernel, shuffle_operands(gemm.n, gemm.k), ctas)._replace(scratch=scratch)
