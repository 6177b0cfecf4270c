"""Float32 activations on the bf16 tensor cores, with no rounding. Each value is three bf16 terms:

    split_terms -> a bf16 product of three times the rows -> sum_parts

Tokens go a piece at a time, which bounds the scratch memory.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch

from mxfp4._backends.enumerators import TYPE_NAMES, epilogue_macros
from mxfp4._backends.gemm import Epilogue, Gemm, Operand, Prologue
from mxfp4._backends.nvidia.build import NvidiaKernel
from mxfp4._backends.nvidia.operands import activations, renamed
from mxfp4._backends.nvidia.staging import FRAGMENT_TOKENS, VECTOR_VALUES
from mxfp4._core.format import BLOCK
from mxfp4._core.integers import ceil_div
from mxfp4._runtime.program import Launch, Program

_TERMS, _TERM_RATIO = 3, 256  # as in format/terms.cuh
_THREADS = 256
_SUMMED_VALUES = 4  # by each thread, where rows allow it
_PIECE_BYTES = 120 << 20
# With fewer multiplications than this, gemm_exact is faster, being one launch.
_LEAST_PRODUCTS = 1 << 26

# Scratch buffers.
PARTS = "parts"
_SPLIT = "terms"


def sum_parts(
    kernels: type[NvidiaKernel],
    gemm: Gemm,
    count: int,
    part_rows: int,
    first_row: int = 0,
    ratio: int = 1,
) -> Launch:
    """Writes the product's output from `first_row` on, from `count` float32 parts."""
    columns = gemm.outputs
    values = 1 if columns % _SUMMED_VALUES else _SUMMED_VALUES
    macros = {"threads": _THREADS, "thread_values": values, "part_ratio": ratio}
    outputs = min(part_rows, gemm.m - first_row) * columns
    operands = {
        "parts": PARTS,
        "bias": "bias",
        "out": "out",
        "first_output": first_row * columns,
        "count": count,
        "part_values": part_rows * columns,
        "outputs": outputs,
        "columns": columns,
    }
    kernel = kernels.of("sum_parts", **macros, **epilogue_macros(gemm))
    return Launch(kernel, operands, (ceil_div(outputs, _THREADS * values), 1, 1), _THREADS)


def suits(gemm: Gemm, tokens: int) -> bool:
    is_float32 = gemm.x.format == "unquantized" and gemm.x.dtype == torch.float32
    products = max(tokens, FRAGMENT_TOKENS) * gemm.n * gemm.k
    return is_float32 and products >= _LEAST_PRODUCTS and not gemm.is_backward


@dataclass(frozen=True)
class TermsPlan:
    piece_tokens: int

    @classmethod
    def for_sizes(cls, m: int, n: int, k: int) -> "TermsPlan":
        # For each term: its sums, and its values before and after staging.
        most = max(1, _PIECE_BYTES // (_TERMS * 4 * (n + k)))
        return cls(ceil_div(m, ceil_div(m, most)))

    def product(self, gemm: Gemm) -> Gemm:
        """That of one piece's terms."""
        x, epilogue = Operand(torch.bfloat16, "unquantized"), Epilogue(torch.float32)
        return replace(
            gemm, m=_TERMS * self.piece_tokens, x=x, prologue=Prologue(), epilogue=epilogue
        )

    def program(
        self, kernels: type[NvidiaKernel], gemm: Gemm, multiply: Callable[[Gemm], Program]
    ) -> Program:
        product, rows = self.product(gemm), self.piece_tokens
        row_bytes = gemm.k * product.x.dtype.itemsize
        middle = multiply(product)
        names = {"x": _SPLIT, "row_bytes": row_bytes, "out": PARTS}
        split = kernels.of(
            "split_terms",
            threads=_THREADS,
            terms=_TERMS,
            input=TYPE_NAMES[gemm.x.dtype],
            rotate=gemm.prologue.rotation is not None,
        )
        sizes = {"rows": rows, "blocks": gemm.k // BLOCK}
        grid = ceil_div(rows * gemm.k, _THREADS * VECTOR_VALUES), 1, 1

        def launches() -> Iterator[Launch]:
            for first in range(0, gemm.m, rows):
                operands = {"x": activations(gemm), "terms": _SPLIT, "first_token": first, **sizes}
                yield Launch(split, operands, grid, _THREADS)
                for each in middle.launches:
                    yield each._replace(arguments=renamed(each.arguments, names))
                yield sum_parts(kernels, gemm, _TERMS, rows, first, _TERM_RATIO)

        scratch = {_SPLIT: product.m * row_bytes, PARTS: product.m * gemm.n * 4}
        return Program(tuple(launches()), middle.scratch | scratch)
