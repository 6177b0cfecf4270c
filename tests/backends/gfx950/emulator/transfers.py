"""Instructions that move data between registers, global memory, scratch and LDS."""

import numpy as np

from .faults import OutOfBounds, Unsupported
from .opcodes import opcode
from .syntax import named
from .wave import LANE_NUMBERS, LANES, WORD

_M0 = named("m0")
_SWIZZLE_OR_ADD_LANE, _FORMAT = 1 << 63 | 1 << 119, 0xF << 111
_CACHE_HINTS = ("sc0", "sc1", "nt")
_WORDS = {"dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16}
_LOADS = {"ubyte": 1, "ushort": 2, **_WORDS}
_STORES = {"byte": 1, "byte_d16_hi": 1, "short": 2, "short_d16_hi": 2, **_WORDS}
_LDS_WORDS = {"b32": 4, "b64": 8, "b96": 12, "b128": 16}
_LDS_READS = {"u8": 1, "u16": 2, **_LDS_WORDS}
_LDS_WRITES = {"b8": 1, "b8_d16_hi": 1, "b16": 2, "b16_d16_hi": 2, **_LDS_WORDS}
_SCALAR_LOADS = {"dword": 4} | {f"dwordx{count}": 4 * count for count in (2, 4, 8, 16)}


def _names(prefix, sizes):
    return [f"{prefix}_{suffix}" for suffix in sizes]


def _size(instruction, sizes):
    return sizes[instruction.opcode.split("_", 2)[2]]


def _offset(instruction):
    return instruction.modifiers.get("offset", 0)


def _receive(wave, destination, data, queue, lds_access=None):
    """Zero-extends bytes [active lanes, size] into registers, which then await an `s_waitcnt`."""
    wave.counters.start(queue, destination.registers, lds_access)
    words = data.view(np.uint32) if data.shape[1] >= 4 else data.view(f"u{data.shape[1]}")
    wave.vgprs[destination.registers.start : destination.registers.stop, wave.active] = words.T


def _bytes_to_send(wave, instruction, source, size):
    first = 2 if instruction.opcode.endswith("d16_hi") else 0
    data = np.ascontiguousarray(wave.rows(source).T[wave.active]).view(np.uint8)
    return data[:, first : first + size]


def _copy_to_lds(wave, instruction, data):
    """Lanes land side by side, from the address in M0 on."""
    size = data.shape[1]
    if size not in (4, 16):
        raise Unsupported(f"a copy to LDS of {size} bytes a lane")
    addresses = (
        wave.scalar(_M0) + _offset(instruction) + LANE_NUMBERS[wave.active].astype(int) * size
    )
    access = wave.lds.write(wave.number, addresses, data, is_copy=True)
    wave.counters.start(wave.counters.vector_memory, lds_access=access)


@opcode(*_names("s_load", _SCALAR_LOADS), modifiers=("offset",))
def _scalar_load(wave, instruction):
    destination, base, offset = instruction.operands
    address = wave.scalar(base) + _offset(instruction)
    address += wave.scalar(offset) if offset.registers else offset.constant
    if address % 4:
        raise Unsupported("a misaligned scalar load, whose low bits the hardware would drop")
    data = wave.memory.load(np.array([address], np.uint64), _size(instruction, _SCALAR_LOADS))
    wave.set_scalar(destination, int.from_bytes(data.tobytes(), "little"))
    wave.counters.start(wave.counters.scalar_memory, destination.registers)


def _global_addresses(wave, instruction, lane_part, base):
    if base.is_off:
        addresses = wave.vector(lane_part, 8)
    else:
        addresses = wave.vector(lane_part) + np.uint64(wave.scalar(base))
    return addresses[wave.active] + np.uint64(_offset(instruction) % 2**64)


@opcode(*_names("global_load", _LOADS), modifiers=("offset", *_CACHE_HINTS))
def _global_load(wave, instruction):
    destination, *address = instruction.operands
    addresses = _global_addresses(wave, instruction, *address)
    data = wave.memory.load(addresses, _size(instruction, _LOADS))
    _receive(wave, destination, data, wave.counters.vector_memory)


@opcode(*_names("global_load_lds", _WORDS), modifiers=("offset", *_CACHE_HINTS))
def _global_load_to_lds(wave, instruction):
    addresses = _global_addresses(wave, instruction, *instruction.operands)
    size = _WORDS[instruction.opcode.rpartition("_")[2]]
    _copy_to_lds(wave, instruction, wave.memory.load(addresses, size))


@opcode(*_names("global_store", _STORES), modifiers=("offset", *_CACHE_HINTS))
def _global_store(wave, instruction):
    lane_part, source, base = instruction.operands
    data = _bytes_to_send(wave, instruction, source, _size(instruction, _STORES))
    wave.memory.store(_global_addresses(wave, instruction, lane_part, base), data)
    wave.counters.start(wave.counters.vector_memory)


def _buffer_addresses(wave, instruction, size):
    """Which active lanes are within the buffer's range, and their addresses.

    descriptor   bits 0-47 start | 63 swizzle | 64-95 bytes | 111-114 format | 119 add lane

    Its stride only matters to instructions with an index, which are not modelled.
    """
    lane_part, descriptor, wave_part = instruction.operands[-3:]
    descriptor, wave_offset = wave.scalar(descriptor), wave.scalar(wave_part)
    start, length = descriptor & (1 << 48) - 1, descriptor >> 64 & WORD
    if descriptor & _SWIZZLE_OR_ADD_LANE or not descriptor & _FORMAT:
        raise Unsupported("a buffer that is swizzled or unbound")
    lane_offsets = np.zeros(LANES, np.uint32) if lane_part.is_off else wave.vector(lane_part)
    offsets = (lane_offsets + _offset(instruction))[wave.active].astype(np.int64)
    inside = offsets < length
    # Sources differ on whether the wave's offset counts towards the range.
    if (offsets[inside] + wave_offset + size > length).any():
        raise Unsupported("a lane that is neither clearly inside its buffer nor clearly outside")
    return inside, start + wave_offset + offsets[inside]


@opcode(*_names("buffer_load", _LOADS), modifiers=("offen", "offset", "lds", *_CACHE_HINTS))
def _buffer_load(wave, instruction):
    """A lane that is out of range requests nothing, and gets zeros."""
    size = _size(instruction, _LOADS)
    inside, addresses = _buffer_addresses(wave, instruction, size)
    data = np.zeros((len(inside), size), np.uint8)
    data[inside] = wave.memory.load(addresses, size)
    if "lds" in instruction.modifiers:
        _copy_to_lds(wave, instruction, data)
    else:
        _receive(wave, instruction.operands[0], data, wave.counters.vector_memory)


@opcode(*_names("buffer_store", _STORES), modifiers=("offen", "offset", *_CACHE_HINTS))
def _buffer_store(wave, instruction):
    size = _size(instruction, _STORES)
    inside, addresses = _buffer_addresses(wave, instruction, size)
    data = _bytes_to_send(wave, instruction, instruction.operands[0], size)
    wave.memory.store(addresses, data[inside])
    wave.counters.start(wave.counters.vector_memory)


def _scratch_place(wave, instruction, lane_part, base):
    """Only what spills need: the same place in every lane's own memory."""
    if not lane_part.is_off:
        raise Unsupported("scratch memory with an address for each lane")
    first = _offset(instruction) + (0 if base.is_off else wave.scalar(base))
    end = first + _size(instruction, _WORDS)
    if first < 0 or end > wave.kernel.scratch_bytes:
        raise OutOfBounds(f"an access ends at scratch byte {end}, of {wave.kernel.scratch_bytes}")
    return wave.active, slice(first, end)


@opcode(*_names("scratch_load", _WORDS), modifiers=("offset",))
def _scratch_load(wave, instruction):
    destination, *address = instruction.operands
    data = wave.scratch[_scratch_place(wave, instruction, *address)]
    _receive(wave, destination, data, wave.counters.vector_memory)


@opcode(*_names("scratch_store", _WORDS), modifiers=("offset",))
def _scratch_store(wave, instruction):
    lane_part, source, base = instruction.operands
    data = _bytes_to_send(wave, instruction, source, _size(instruction, _WORDS))
    wave.scratch[_scratch_place(wave, instruction, lane_part, base)] = data
    wave.counters.start(wave.counters.vector_memory)


def _lds_addresses(wave, instruction, address, size):
    """Lane by lane. `read2` and `write2` have two each, in units of their size or 64 times that."""
    kind = instruction.opcode.split("_")[1]
    if "2" in kind:
        unit = size * (64 if kind.endswith("st64") else 1)
        offsets = [instruction.modifiers.get(name, 0) * unit for name in ("offset0", "offset1")]
    else:
        offsets = [_offset(instruction)]
    return (wave.vector(address)[wave.active, None] + np.uint32(offsets)).ravel(), len(offsets)


def _pair_names(action):
    return [f"ds_{action}{kind}_{size}" for kind in ("2", "2st64") for size in ("b32", "b64")]


_LDS_OFFSETS = ("offset", "offset0", "offset1")


@opcode(*_names("ds_read", _LDS_READS), *_pair_names("read"), modifiers=_LDS_OFFSETS)
def _lds_read(wave, instruction):
    destination, address = instruction.operands
    size = _size(instruction, _LDS_READS)
    addresses, count = _lds_addresses(wave, instruction, address, size)
    wave.memory.lds_reads.add((size, wave.active.tobytes(), addresses.tobytes()))
    data, access = wave.lds.read(wave.number, addresses, size)
    _receive(wave, destination, data.reshape(-1, count * size), wave.counters.lds, access)


@opcode(*_names("ds_write", _LDS_WRITES), *_pair_names("write"), modifiers=_LDS_OFFSETS)
def _lds_write(wave, instruction):
    address, *sources = instruction.operands
    size = _size(instruction, _LDS_WRITES)
    addresses, _ = _lds_addresses(wave, instruction, address, size)
    data = np.hstack([_bytes_to_send(wave, instruction, source, size) for source in sources])
    access = wave.lds.write(wave.number, addresses, data.reshape(-1, size))
    wave.counters.start(wave.counters.lds, lds_access=access)


@opcode("ds_add_u32", "ds_add_rtn_u32", modifiers=("offset",))
def _lds_add(wave, instruction):
    """AMD's pseudocode: `tmp = MEM[addr].u32; MEM[addr].u32 += DATA.u32; RETURN_DATA.u32 = tmp`."""
    *destination, address, amount = instruction.operands
    addresses = wave.vector(address)[wave.active] + _offset(instruction)
    old, access = wave.lds.add(wave.number, addresses, wave.vector(amount)[wave.active])
    if destination:
        _receive(wave, *destination, old[:, None].view(np.uint8), wave.counters.lds, access)
    else:
        wave.counters.start(wave.counters.lds, lds_access=access)


@opcode("ds_bpermute_b32", modifiers=("offset",))
def _read_other_lanes(wave, instruction):
    """It goes through the LDS's crossbar, and touches none of its memory."""
    destination, address, source = instruction.operands
    lanes = (wave.vector(address) + _offset(instruction)) // 4 % LANES
    words = (wave.vector(source) * wave.active)[lanes[wave.active]]
    _receive(wave, destination, words[:, None].view(np.uint8), wave.counters.lds)
