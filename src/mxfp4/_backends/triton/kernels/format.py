"""MXFP4 and FP8 arithmetic on tiles. Tiles are [rows, K], and `elements` are [rows, blocks, 32]."""

import triton
import triton.language as tl

BLOCK = tl.constexpr(32)
NAN_SCALE = tl.constexpr(255)

_MANTISSA_BITS = tl.constexpr(23)
_BIAS = tl.constexpr(127)
_MAGNITUDE = tl.constexpr(0x7FFFFFFF)
_INFINITY = tl.constexpr(0x7F800000)
_ONE = tl.constexpr(0x3F800000)
_LARGEST_E2M1_EXPONENT = tl.constexpr(2)
_LARGEST_E4M3_EXPONENT = tl.constexpr(8)
_LEAST_NORMAL_E4M3 = tl.constexpr(0x3C800000)  # 2^-6
_E4M3_LOST_BITS = tl.constexpr(20)  # of float32's mantissa


@triton.jit
def _float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def by_block(tile: tl.tensor, ITEMS: tl.constexpr) -> tl.tensor:
    return tile.reshape(tile.shape[0], tile.shape[1] // ITEMS, ITEMS)


@triton.jit
def _by_row(tile: tl.tensor) -> tl.tensor:
    return tile.reshape(tile.shape[0], tile.shape[1] * tile.shape[2])


@triton.jit
def _times_hadamard(tile: tl.tensor) -> tl.tensor:
    """Each block of float32, bit for bit and by the same shuffles as in _core/rotation.py."""
    STAGES: tl.constexpr = 5
    BLOCKS: tl.constexpr = tile.shape[0] * tile.shape[1] // BLOCK
    blocks = tile.reshape(BLOCKS, BLOCK)
    for _ in tl.static_range(STAGES):
        first, second = tl.split(by_block(blocks, 2))
        blocks = _by_row(tl.join(first + second, first - second).permute(0, 2, 1))
    return blocks.reshape(tile.shape)


@triton.jit
def rotated(x: tl.tensor, NORMALIZER: tl.constexpr) -> tl.tensor:
    """Here and below, a NORMALIZER of 0 stands for no rotation."""
    if NORMALIZER > 0:
        values = _times_hadamard(x.to(tl.float32)) * NORMALIZER
        x = values.to(tl.bfloat16) if x.dtype == tl.bfloat16 else values
    return x


@triton.jit
def unrotated(x: tl.tensor, NORMALIZER: tl.constexpr) -> tl.tensor:
    if NORMALIZER > 0:
        x = _times_hadamard(x.to(tl.float32) * NORMALIZER)
    return x


@triton.jit
def scale_powers(scales: tl.tensor) -> tl.tensor:
    """Scale bytes as float32, in which byte 0 is a subnormal. NaN's byte becomes infinity."""
    SMALLEST: tl.constexpr = 0x00400000
    return _float(tl.maximum(scales << _MANTISSA_BITS, SMALLEST))


@triton.jit
def round_blocks(x: tl.tensor, rule_carry: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Floats as E2M1 values in float32, and their blocks' scale bytes in int32."""
    bits = by_block(x, BLOCK).to(tl.float32).to(tl.int32, bitcast=True)
    magnitudes = bits & _MAGNITUDE
    largest = tl.max(magnitudes, 2)
    scales = tl.maximum(((largest + rule_carry) >> _MANTISSA_BITS) - _LARGEST_E2M1_EXPONENT, 0)
    sizes = _float(magnitudes) * _float((2 * _BIAS - scales) << _MANTISSA_BITS)[:, :, None]
    # Adding 2^22 times a value's own binade leaves room for one mantissa bit, so the adder rounds
    # to nearest even for us. Below 1 the steps stay at a half.
    binades = tl.maximum(sizes.to(tl.int32, bitcast=True) & _INFINITY, _ONE)
    magic = _float(binades + (22 << _MANTISSA_BITS))
    rounded = tl.minimum(sizes + magic - magic, 6.0).to(tl.int32, bitcast=True)
    finite = largest < _INFINITY
    elements = tl.where(finite[:, :, None], rounded | (bits ^ magnitudes), 0)
    return _float(elements), tl.where(finite, scales, NAN_SCALE)


@triton.jit
def to_values(elements: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Elements times their scales, as bf16. It holds every MXFP4 value, and FP8 from 2^-130 up."""
    # The elements of a NaN scale are zeros, which its infinity makes NaN.
    return _by_row(elements * scale_powers(scales)[:, :, None]).to(tl.bfloat16)


@triton.jit
def to_codes(elements: tl.tensor) -> tl.tensor:
    """E2M1 values as bytes, with the even element of a pair in the low nibble."""
    bits = elements.to(tl.int32, bitcast=True)
    # From 1 up, a code is the exponent and the first mantissa bit, less those of 0.5.
    HALF: tl.constexpr = 2 * (_BIAS - 1)
    leading = (bits & _MAGNITUDE) >> (_MANTISSA_BITS - 1)
    codes = tl.maximum(leading - HALF, (leading != 0).to(tl.int32)) | ((bits >> 28) & 8)
    even, odd = tl.split(by_block(_by_row(codes), 2))
    return (even | (odd << 4)).to(tl.uint8)


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """As these integers, magnitudes keep their order, and NaN comes after infinity."""
    return x.to(tl.float32).to(tl.int32, bitcast=True) & _MAGNITUDE


@triton.jit
def fp8_scales(largest: tl.tensor, carry: tl.tensor) -> tl.tensor:
    """Each token's scale byte, from the largest of its `magnitude_bits`."""
    scales = tl.maximum(((largest + carry) >> _MANTISSA_BITS) - _LARGEST_E4M3_EXPONENT, 1)
    return tl.where(largest < _INFINITY, scales, NAN_SCALE)


@triton.jit
def round_to_e4m3(x: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Floats over their scales [rows, blocks], as E4M3 `elements` in float32."""
    bits = by_block(x, BLOCK).to(tl.float32).to(tl.int32, bitcast=True)
    magnitudes = bits & _MAGNITUDE
    sizes = _float(magnitudes) * _float((2 * _BIAS - scales) << _MANTISSA_BITS)[:, :, None]
    # As in `round_blocks`, the adder rounds, here to three mantissa bits.
    binades = tl.maximum(sizes.to(tl.int32, bitcast=True) & _INFINITY, _LEAST_NORMAL_E4M3)
    magic = _float(binades + (_E4M3_LOST_BITS << _MANTISSA_BITS))
    rounded = (sizes + magic - magic).to(tl.int32, bitcast=True)
    return _float(tl.where((scales != NAN_SCALE)[:, :, None], rounded | (bits ^ magnitudes), 0))


@triton.jit
def to_fp8_codes(elements: tl.tensor) -> tl.tensor:
    """E4M3 values as bytes. At 2^-120 times the size, float32 has E4M3's exponent field."""
    bits = (_by_row(elements) * 2.0**-120).to(tl.int32, bitcast=True)
    return (((bits >> _E4M3_LOST_BITS) & 0x7F) | ((bits >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def fp4_to_fp8_codes(codes: tl.tensor) -> tl.tensor:
    """Bytes of two E2M1 codes each, as E4M3 codes of the same values."""
    HALF: tl.constexpr = 0x30  # E4M3's 0.5
    nibbles = _by_row(tl.join(codes & 0xF, codes >> 4))
    sizes = nibbles & 7
    # From 1 up, the exponent and the mantissa bit only move. Below are zero and a half.
    return (tl.where(sizes > 1, sizes * 4 + HALF, sizes * HALF) | (nibbles & 8) << 4).to(tl.uint8)


@triton.jit
def split_off_bf16(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Float32 as its bf16 head and 2^8 times the rest, which so cannot underflow."""
    BF16_BITS: tl.constexpr = -1 << 16
    head = _float(x.to(tl.int32, bitcast=True) & BF16_BITS)
    return head.to(tl.bfloat16), tl.where(x == head, 0.0, (x - head) * 256.0)
