"""Turns FP4 codes and their scales into bf16, on chips that have no instruction for it.

Each block gets a table of its eight magnitudes times its scale. One permute instruction looks up a
byte of four elements at once, so the table is held as low bytes and high bytes, two words of each.
No bf16 arithmetic is needed, which AMD's chips lack.
"""

from typing import Any

import triton
import triton.language as tl

from mxfp4._backends.triton.kernels.format import BLOCK, by_block, scale_powers

_BLOCK_WORDS = tl.constexpr(4)
_MAGNITUDES = tl.constexpr((0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))
_SIGNS = tl.constexpr(0x80808080)


@tl.core.extern
def _intrinsic(name: tl.constexpr, a: tl.tensor, b: tl.tensor, c: tl.tensor, _semantic: Any) -> Any:
    """An LLVM intrinsic of three words. Inline assembly would get no wait states on AMD's chips."""
    signatures = {(tl.uint32,) * 3: (name.value, tl.uint32)}
    return tl.core.extern_elementwise("", "", [a, b, c], signatures, True, _semantic=_semantic)


@triton.jit
def _permute(low: tl.tensor, high: tl.tensor, indices: tl.tensor, AMD: tl.constexpr) -> tl.tensor:
    """Four of two words' eight bytes. An index is a byte for AMD, and a nibble for NVIDIA."""
    if AMD:
        return _intrinsic("llvm.amdgcn.perm", high, low, indices)
    else:
        return _intrinsic("llvm.nvvm.prmt", low, high, indices)


@triton.jit
def _pick(low: tl.tensor, high: tl.tensor, BYTES: tl.constexpr, AMD: tl.constexpr) -> tl.tensor:
    """`_permute`, by the constant indices that are the hexadecimal digits of BYTES."""
    SPREAD: tl.constexpr = (
        BYTES & 0xF | (BYTES & 0xF0) << 4 | (BYTES & 0xF00) << 8 | (BYTES & 0xF000) << 12
    )
    return _permute(low, high, tl.full((), SPREAD if AMD else BYTES, tl.uint32), AMD)


@triton.jit
def _zip(first: tl.tensor, second: tl.tensor, AMD: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Two words' bytes in turn."""
    return _pick(first, second, 0x5140, AMD), _pick(first, second, 0x7362, AMD)


@triton.jit
def _table(scales: tl.tensor, AMD: tl.constexpr) -> Any:
    """The low and the high bytes of entries 0 to 3, and then those of entries 4 to 7."""
    powers = scale_powers(scales)
    zero = powers * 0.0  # or NaN, which so reaches every entry
    entries = (zero.to(tl.uint32, bitcast=True),)  # type: Any
    for index in tl.static_range(1, 8):
        entries += (tl.fma(powers, _MAGNITUDES[index], zero).to(tl.uint32, bitcast=True),)
    # bf16 holds every entry, so the upper half of a float32 is exact.
    table = ()  # type: Any
    for index in tl.static_range(0, 8, 4):
        first = _pick(entries[index], entries[index + 1], 0x7362, AMD)
        second = _pick(entries[index + 2], entries[index + 3], 0x7362, AMD)
        low, high = _pick(first, second, 0x5410, AMD), _pick(first, second, 0x7632, AMD)
        table += low[:, :, None], high[:, :, None]
    return table


@triton.jit
def dequantize(words: tl.tensor, scales: tl.tensor, AMD: tl.constexpr) -> tl.tensor:
    """uint32 words of codes, times their scales, as bf16."""
    small_low, small_high, large_low, large_high = _table(scales, AMD)

    # A word's eight codes are looked up in two fours. `signs` has each one's in a byte's top bit.
    codes = by_block(words, _BLOCK_WORDS)
    if AMD:  # the even codes, and the odd ones
        indices, signs = (codes & 0x07070707, codes >> 4 & 0x07070707), (codes << 4, codes)
    else:  # the first four, and the last
        magnitudes = codes & 0x77777777
        indices, signs = (magnitudes, magnitudes >> 16), _zip(codes << 4, codes, AMD)
    pairs = ()  # type: Any
    for four in tl.static_range(2):
        low = _permute(small_low, large_low, indices[four], AMD)
        high = _permute(small_high, large_high, indices[four], AMD)
        pairs += _zip(low, high | signs[four] & _SIGNS, AMD)
    joined = tl.join(tl.join(pairs[0], pairs[2]), tl.join(pairs[1], pairs[3]))
    values = tl.join(joined.to(tl.uint16), (joined >> 16).to(tl.uint16))  # [..., four, pair, half]

    if AMD:
        values = values.permute(0, 1, 2, 4, 5, 3)
    return values.to(tl.bfloat16, bitcast=True).reshape(scales.shape[0], scales.shape[1] * BLOCK)


@triton.jit
def in_mfma_order(tile: tl.tensor, LANE_BLOCKS: tl.constexpr, EIGHTS: tl.constexpr) -> tl.tensor:
    """Reorders K, which both operands of a product must then be.

    An MFMA wants four neighbouring values, or on gfx950 eight, from each of LANE_BLOCKS lanes. In
    this order they are those that `dequantize` left there, so no weight passes through LDS.
    """
    ROWS: tl.constexpr = tile.shape[0]
    K: tl.constexpr = tile.shape[1]
    SHAPE: tl.constexpr = ROWS, K // (LANE_BLOCKS * BLOCK), LANE_BLOCKS, _BLOCK_WORDS, 4
    # Through views alone, Triton would stage x in LDS as it was loaded, and reads would conflict.
    even, odd = tl.split(by_block(tile, 2))
    by_code = tl.join(even.reshape(SHAPE), odd.reshape(SHAPE))
    ordered = by_code.permute(0, 1, 3, 2, 5, 4) if EIGHTS else by_code.permute(0, 1, 3, 5, 2, 4)
    return ordered.reshape(ROWS, K)


@triton.jit
def hide_joins(tile: tl.tensor) -> tl.tensor:
    """If Triton sees a join ahead of a product, it loads the operands without `ldmatrix`.

    Triton 3.6 cannot pipeline this ahead of a product in tensor memory.
    """
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tile], tl.bfloat16, False, 2)
