"""The vector unit's ordinary instructions, each a function of numpy arrays of 64 lanes."""

import operator

import ml_dtypes
import numpy as np

from . import lanewise
from .faults import Unsupported
from .opcodes import opcode
from .wave import LANE_NUMBERS, LANES, WORD, lanes_of, mask_of

_TYPES = {
    f"{kind}{bits}": np.dtype(f"{kind}{bits // 8}") for kind in "uif" for bits in (16, 32, 64)
}
_TYPES |= {f"b{bits}": _TYPES[f"u{bits}"] for bits in (16, 32, 64)}
_U32, _F32 = _TYPES["u32"], _TYPES["f32"]
_HALF = 0xFFFF


def _sources(wave, instruction, operands, types):
    return [
        lanewise.read(wave, instruction, operand, position, dtype)
        for position, (operand, dtype) in enumerate(zip(operands, types, strict=False))
    ]


def _define(name, function, types=None):
    """The sources have the type that ends the name, unless `types` names each one's."""
    dtypes = [_TYPES[each] for each in types.split()] if types else [_TYPES[name[-3:]]] * 3

    @opcode(name, modifiers=lanewise.MODIFIERS, operand_modifiers=True)
    def execute(wave, instruction):
        destination, *operands = instruction.operands
        result = function(*_sources(wave, instruction, operands, dtypes))
        lanewise.write(wave, instruction, destination, result)


def _low_24(a):
    """Signed or unsigned, as `a` is."""
    return a << 8 >> 8


def _high_product(a, b):
    wide = np.dtype(f"{a.dtype.kind}8")
    return (a.astype(wide) * b >> 32).astype(a.dtype)


def _field(a, first, width):
    """Sign-extended if `a` is signed."""
    spare = 32 - (width & 31)
    return np.where(spare == 32, 0, a >> (first & 31) << spare >> spare)


def _funnel(high, low, shift):
    return ((high.astype(np.uint64) << 32 | low) >> shift).astype(np.uint32)


def _permute_bytes(high, low, selectors):
    """Selectors 0 to 7 pick a byte, 8 to 11 spread the sign of a half, 12 is 0, and more is 255."""
    eight = np.stack([low, high], 1).view(np.uint8)
    signs = (eight[:, 1::2].view(np.int8) >> 7).view(np.uint8)
    choices = np.hstack([eight, signs, np.tile(np.uint8([0, 255]), (LANES, 1))])
    picks = np.minimum(np.ascontiguousarray(selectors).view(np.uint8).reshape(LANES, 4), 13)
    return np.take_along_axis(choices, picks, 1).view(np.uint32).ravel()


def _reverse_bits(a):
    bits = np.unpackbits(a.astype(">u4").view(np.uint8))
    return np.packbits(bits, bitorder="little").view(np.uint32)


def _pack(low, high):
    return np.stack([low, high], 1).view(np.uint32).ravel()


def _fma(a, b, c):
    """Rounded to odd in float64, so that rounding that to float32 is the only one to count."""
    product = a.astype(np.float64) * b
    total = product + c
    part = total - product
    error = (product - (total - part)) + (c - part)
    inexact_and_even = (error != 0) & np.isfinite(total) & (total.view(np.uint64) & 1 == 0)
    return np.where(inexact_and_even, np.nextafter(total, error * np.inf), total).astype(np.float32)


def _to_integer(a, dtype):
    limits = np.iinfo(dtype)
    return np.nan_to_num(a.astype(np.float64)).clip(limits.min, limits.max).astype(dtype)


for _name in "v_mov_b32", "v_mov_b64", "v_accvgpr_read_b32", "v_accvgpr_write_b32":
    _define(_name, np.copy)
_define("v_accvgpr_mov_b32", np.copy)

_define("v_not_b32", operator.invert)
_define("v_and_b32", operator.and_)
_define("v_or_b32", operator.or_)
_define("v_xor_b32", operator.xor)
_define("v_or3_b32", lambda a, b, c: a | b | c)
_define("v_and_or_b32", lambda a, b, c: a & b | c)
_define("v_bfi_b32", lambda mask, a, b: mask & a | ~mask & b)
_define("v_bfe_u32", _field)
_define("v_bfe_i32", _field)
_define("v_bfrev_b32", _reverse_bits)
_define("v_alignbit_b32", lambda high, low, shift: _funnel(high, low, shift & 31))
_define("v_alignbyte_b32", lambda high, low, shift: _funnel(high, low, 8 * (shift & 3)))
_define("v_perm_b32", _permute_bytes)
_define("v_pack_b32_f16", _pack)
_define("v_lshl_or_b32", lambda a, shift, b: a << (shift & 31) | b)
_define("v_lshl_add_u32", lambda a, shift, b: (a << (shift & 31)) + b)
_define("v_lshl_add_u64", lambda a, shift, b: (a << (shift & 7)) + b, "u64 u32 u64")
_define("v_add_lshl_u32", lambda a, b, shift: a + b << (shift & 31))
for _bits in 16, 32, 64:
    for _name, _kind, _shift in (
        ("lshlrev_b", "u", operator.lshift),
        ("lshrrev_b", "u", operator.rshift),
        ("ashrrev_i", "i", operator.rshift),
    ):
        _define(
            f"v_{_name}{_bits}",
            lambda count, a, shift=_shift, bits=_bits: shift(a, (count % bits).astype(a.dtype)),
            f"u{min(_bits, 32)} {_kind}{_bits}",
        )

_define("v_add_i32", operator.add)
_define("v_add3_u32", lambda a, b, c: a + b + c)
_define("v_xad_u32", lambda a, b, c: (a ^ b) + c)
_define("v_mul_lo_u16", operator.mul)
_define("v_mul_lo_u32", operator.mul)
_define("v_mad_legacy_u16", lambda a, b, c: a * b + c)
for _type in "u32", "i32":
    _types = f"{_type} {_type} {_type}"
    _define(f"v_mul_hi_{_type}", _high_product)
    _define(f"v_mul_{_type}_{_type[0]}24", lambda a, b: _low_24(a) * _low_24(b), _types)
    _define(f"v_mad_{_type}_{_type[0]}24", lambda a, b, c: _low_24(a) * _low_24(b) + c, _types)
    _define(
        f"v_mul_hi_{_type}_{_type[0]}24", lambda a, b: _high_product(_low_24(a), _low_24(b)), _types
    )
    _define(f"v_max3_{_type}", lambda a, b, c: np.maximum(np.maximum(a, b), c))
    _define(f"v_min3_{_type}", lambda a, b, c: np.minimum(np.minimum(a, b), c))
    _define(f"v_cvt_f32_{_type}", lambda a: a.astype(np.float32))
    _define(f"v_cvt_{_type}_f32", lambda a, dtype=_TYPES[_type]: _to_integer(a, dtype))
for _type in "u16", "i16", "u32", "i32", "f32":
    _define(f"v_max_{_type}", np.fmax)
    _define(f"v_min_{_type}", np.fmin)

_define("v_add_f32", operator.add)
_define("v_sub_f32", operator.sub)
_define("v_mul_f32", operator.mul)
# The last two have a literal operand. In the text they stand in the order of a * b + c.
for _name in "v_fma_f32", "v_fmamk_f32", "v_fmaak_f32":
    _define(_name, _fma)
_define("v_rcp_f32", np.reciprocal)
_define("v_rcp_iflag_f32", np.reciprocal)
_define("v_exp_f32", lambda a: lanewise.flush_subnormals(np.exp2(a)))
_define("v_ldexp_f32", np.ldexp, "f32 i32")
# A division is a fixed sequence, whose last instruction gets both operands again. Only the result
# of the whole is modelled: the correctly rounded quotient.
_define("v_div_fmas_f32", _fma)
_define("v_div_fixup_f32", lambda estimate, denominator, numerator: numerator / denominator)
_define("v_cvt_f32_f16", lambda a: a.astype(np.float32))
_define("v_cvt_f16_f32", lambda a: a.astype(np.float16))
_define("v_cvt_pk_f16_f32", lambda a, b: _pack(a.astype(np.float16), b.astype(np.float16)))
_define("v_cvt_pk_bf16_f32", lambda a, b: _pack(*np.stack([a, b]).astype(ml_dtypes.bfloat16)))


@opcode("v_div_scale_f32", operand_modifiers=True)
def _scale_for_division(wave, instruction):
    destination, was_scaled, *operands = instruction.operands
    wave.set_vector(destination, _sources(wave, instruction, operands, [_F32])[0])
    wave.set_scalar(was_scaled, 0)


@opcode(
    "v_fma_mix_f32", "v_fma_mixlo_f16", modifiers=("op_sel", "op_sel_hi"), operand_modifiers=True
)
def _mixed_multiply_add(wave, instruction):
    """One list says which sources are float16, and the other which half of those to take."""
    destination, *operands = instruction.operands
    halves, are_narrow = (instruction.modifiers.get(m, [0] * 3) for m in ("op_sel", "op_sel_hi"))
    values = _sources(wave, instruction, operands, [_F32] * 3)
    for place, operand in enumerate(operands):
        if are_narrow[place]:
            if operand.negated or operand.absolute:
                raise Unsupported("unknown modifier on a float16 operand")
            values[place] = _packed_half(wave, operand, halves[place], _TYPES["f16"]).astype(_F32)
    result = _fma(*values)
    if instruction.opcode.endswith("f16"):  # the upper half stays as it is
        result = result.astype(np.float16).view(np.uint16) | wave.vector(destination) & (
            WORD ^ _HALF
        )
    lanewise.write(wave, instruction, destination, result)


@opcode("v_fmac_f32", operand_modifiers=True)
def _multiply_accumulate(wave, instruction):
    destination, a, b = instruction.operands
    result = _fma(*_sources(wave, instruction, (a, b, destination), [_F32] * 3))
    lanewise.write(wave, instruction, destination, result)


_SUMS = {"add": operator.add, "sub": operator.sub, "subrev": lambda a, b: b - a}


@opcode(
    *(f"v_{name}_{type_}" for name in _SUMS for type_ in ("u16", "u32")),
    modifiers=(*lanewise.MODIFIERS, "clamp"),
    operand_modifiers=True,
)
def _add_unsigned(wave, instruction):
    _, name, type_ = instruction.opcode.split("_")
    destination, *operands = instruction.operands
    a, b = _sources(wave, instruction, operands, [_TYPES[type_]] * 2)
    if "clamp" in instruction.modifiers:
        result = _SUMS[name](a.astype(int), b).clip(0, np.iinfo(a.dtype).max).astype(a.dtype)
    else:
        result = _SUMS[name](a, b)
    lanewise.write(wave, instruction, destination, result)


@opcode("v_add_co_u32", "v_addc_co_u32", "v_sub_co_u32", "v_subb_co_u32")
def _add_with_carry(wave, instruction):
    destination, carry_out, a, b, *carry_in = instruction.operands
    b = wave.vector(b).astype(int) + (lanes_of(wave.scalar(*carry_in, 8)) if carry_in else 0)
    result = wave.vector(a) + b if "add" in instruction.opcode else wave.vector(a) - b
    wave.set_vector(destination, result.astype(np.uint32))
    wave.set_scalar(carry_out, mask_of((result >> 32 != 0) & wave.active))


@opcode("v_mad_u64_u32", "v_mad_i64_i32")
def _multiply_add_wide(wave, instruction):
    destination, carry_out, *operands = instruction.operands
    _, _, wide, narrow = instruction.opcode.split("_")
    a, b, c = _sources(wave, instruction, operands, [_TYPES[t] for t in (narrow, narrow, wide)])
    product = a.astype(c.dtype) * b
    result = product + c
    bit_64 = result < c if wide == "u64" else np.where((product ^ c) < 0, result, c) < 0
    wave.set_vector(destination, result)
    wave.set_scalar(carry_out, mask_of(bit_64 & wave.active))


@opcode("v_bitop3_b32", "v_bitop3_b16", modifiers=("bitop3",))
def _truth_table(wave, instruction):
    destination, *operands = instruction.operands
    is_16 = instruction.opcode.endswith("16")
    a, b, c = (wave.vector(operand, 2 if is_16 else 4) for operand in operands)
    result = np.zeros(LANES, np.uint32)
    for row in range(8):
        if instruction.modifiers.get("bitop3", 0) >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    if is_16:  # instructions that can select a half leave the other as it is
        result = result & _HALF | wave.vector(destination) & (WORD ^ _HALF)
    wave.set_vector(destination, result)


_RELATIONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_ORDERS = ("lt", "le", "gt", "ge")
_FLOAT_RELATIONS = {
    **{name: _RELATIONS[name] for name in ("eq", *_ORDERS)},
    **{f"n{name}": lambda a, b, name=name: ~_RELATIONS[name](a, b) for name in _ORDERS},
    "neq": operator.ne,
    "o": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "u": lambda a, b: np.isnan(a) | np.isnan(b),
}


@opcode(
    *(
        f"v_cmp_{name}_{kind}{bits}"
        for name in _RELATIONS
        for kind in "ui"
        for bits in (16, 32, 64)
    ),
    *(f"v_cmp_{name}_f{bits}" for name in _FLOAT_RELATIONS for bits in (16, 32)),
    modifiers=("src0_sel", "src1_sel"),
    operand_modifiers=True,
)
def _compare(wave, instruction):
    _, _, name, type_ = instruction.opcode.split("_")
    destination, *operands = instruction.operands
    relation = (_FLOAT_RELATIONS if type_[0] == "f" else _RELATIONS)[name]
    holds = relation(*_sources(wave, instruction, operands, [_TYPES[type_]] * 2))
    wave.set_scalar(destination, mask_of(holds & wave.active))


@opcode("v_cndmask_b32", modifiers=lanewise.MODIFIERS, operand_modifiers=True)
def _select(wave, instruction):
    destination, *operands, condition = instruction.operands
    if_clear, if_set = _sources(wave, instruction, operands, [_U32] * 2)
    chosen = np.where(lanes_of(wave.scalar(condition, 8)), if_set, if_clear)
    lanewise.write(wave, instruction, destination, chosen)


def _packed_half(wave, operand, half, dtype):
    if dtype.itemsize == 2:
        return (wave.vector(operand, 2) >> 16 * half).astype(np.uint16).view(dtype)
    if operand.registers:
        return wave.vector(operand.word(half)).view(dtype)
    if half and operand.constant != 0:
        raise Unsupported("the upper half of a constant")
    return wave.vector(operand).view(dtype)


_PACKED = {
    "v_pk_add_f32": operator.add,
    "v_pk_mul_f32": operator.mul,
    "v_pk_fma_f32": _fma,
    "v_pk_max_u16": np.maximum,
}


@opcode(*_PACKED, modifiers=("op_sel", "op_sel_hi", "neg_lo", "neg_hi"))
def _packed(wave, instruction):
    """Two results at once. For each, one list picks the sources' halves and one negates them."""
    destination, *operands = instruction.operands
    dtype, modifiers = _TYPES[instruction.opcode[-3:]], instruction.modifiers
    flushes = dtype == _F32 and wave.kernel.flushes_float32
    flush = lanewise.flush_subnormals if flushes else np.asarray
    results = []
    for default, (select, negate) in enumerate([("op_sel", "neg_lo"), ("op_sel_hi", "neg_hi")]):
        halves, signs = modifiers.get(select, [default] * 3), modifiers.get(negate, [0] * 3)
        values = []
        for operand, half, negated in zip(operands, halves, signs, strict=False):
            value = flush(_packed_half(wave, operand, half, dtype))
            values.append(-value if negated else value)
        results.append(flush(_PACKED[instruction.opcode](*values)))
    wave.set_vector(destination, np.stack(results, 1))


@opcode("v_pk_mov_b32", modifiers=("op_sel",))
def _move_pair(wave, instruction):
    destination, *operands = instruction.operands
    halves = instruction.modifiers.get("op_sel", [0, 0])
    pair = [_packed_half(wave, *each, _U32) for each in zip(operands, halves, strict=True)]
    wave.set_vector(destination, np.stack(pair, 1))


@opcode("v_readfirstlane_b32")
def _read_first_lane(wave, instruction):
    destination, source = instruction.operands
    wave.set_scalar(destination, int(wave.vector(source)[wave.active.argmax()]))


@opcode("v_readlane_b32")
def _read_lane(wave, instruction):
    destination, source, lane = instruction.operands
    wave.set_scalar(destination, int(wave.vector(source)[wave.scalar(lane) % LANES]))


@opcode("v_writelane_b32")
def _write_lane(wave, instruction):
    destination, source, lane = instruction.operands
    wave.rows(destination)[0, wave.scalar(lane) % LANES] = wave.scalar(source)


@opcode("v_permlane16_swap_b32", "v_permlane32_swap_b32")
def _swap_rows(wave, instruction):
    """The first register's odd groups of lanes change places with the second's even groups."""
    if not wave.active.all():
        raise Unsupported("a swap with inactive lanes")
    first, second = (wave.rows(operand)[0] for operand in instruction.operands)
    odd = LANE_NUMBERS & (16 if "16" in instruction.opcode else 32) != 0
    first[odd], second[~odd] = second[~odd], first[odd]
