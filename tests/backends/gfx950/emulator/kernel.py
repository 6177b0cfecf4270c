"""Reads a kernel out of a code object. LLVM's AMDGPUUsage document gives the format."""

import functools
import io
import struct

import msgpack
from elftools.elf.elffile import ELFFile
from rocm.llvm.c import disassembler, target

from .faults import BadLaunch, OutOfBounds, Unsupported

_MACHINE_BITS, _GFX950 = 0xFF, 0x4F  # in the ELF header's flags
_METADATA_NOTE = 32
_LONGEST_INSTRUCTION = 16
# LDS, scratch, entry offset, the resource words 3, 1 and 2, the code's properties, and what
# is preloaded.
_DESCRIPTOR = struct.Struct("<II8xq20xIIIHH")
# The user SGPRs that precede the arguments' address, by the property bit that enables each.
_EARLIER_USER_SGPRS = {0: 4, 1: 2, 2: 2}
_WANTS_ARGUMENTS_BIT = 3
_VGPR_GRANULE, _AGPR_OFFSET_GRANULE = 8, 4
_KEEP_SUBNORMALS, _FLUSH_SUBNORMALS = 3, 0


@functools.cache
def _llvm():
    target.LLVMInitializeAllTargetInfos()
    target.LLVMInitializeAllTargetMCs()
    target.LLVMInitializeAllDisassemblers()
    return disassembler.LLVMCreateDisasmCPU(b"amdgcn-amd-amdhsa", b"gfx950", None, 0, None, None)


def _bits(word, first, count=1):
    return word >> first & (1 << count) - 1


def _metadata(elf, name):
    notes = (note for section in elf.iter_sections("SHT_NOTE") for note in section.iter_notes())
    packed = next(note["n_descdata"] for note in notes if note["n_type"] == _METADATA_NOTE)
    kernels = {entry[".name"]: entry for entry in msgpack.unpackb(packed)["amdhsa.kernels"]}
    if name is None and len(kernels) == 1:
        (name,) = kernels
    if name not in kernels:
        raise BadLaunch(f"the code object has {', '.join(kernels)}, not {name}")
    return kernels[name]


class Kernel:
    """`name` may be left out if the code object has only one kernel."""

    def __init__(self, code_object: bytes, name: str | None = None):
        elf = ELFFile(io.BytesIO(code_object))
        if elf["e_machine"] != "EM_AMDGPU" or elf["e_flags"] & _MACHINE_BITS != _GFX950:
            raise BadLaunch("the code object is not for gfx950")
        if elf["e_type"] != "ET_DYN":
            raise BadLaunch("the code object has not been linked")
        self.metadata = _metadata(elf, name)
        self.name = self.metadata[".name"]
        text = elf.get_section_by_name(".text")
        self._text, self._text_start = text.data(), text["sh_addr"]
        self.decoded = {}  # dispatch.py's, by address

        (symbol,) = elf.get_section_by_name(".dynsym").get_symbol_by_name(self.metadata[".symbol"])
        (offset,) = elf.address_offsets(symbol["st_value"])
        self._read_descriptor(symbol["st_value"], _DESCRIPTOR.unpack_from(code_object, offset))

    def _read_descriptor(self, address, fields):
        self.lds_bytes, self.scratch_bytes, entry_offset, *fields = fields
        rsrc3, rsrc1, rsrc2, properties, preload = fields
        first_word = _bits(preload, 7, 9)
        self.preloaded_words = range(first_word, first_word + _bits(preload, 0, 7))
        self.entry = address + entry_offset

        # One file of registers holds the VGPRs, and after them the AGPRs.
        self.vector_registers = (_bits(rsrc1, 0, 6) + 1) * _VGPR_GRANULE
        self.vgprs = (_bits(rsrc3, 0, 6) + 1) * _AGPR_OFFSET_GRANULE

        rounding, subnormals_32, subnormals_16 = (
            _bits(rsrc1, *place) for place in ((12, 4), (16, 2), (18, 2))
        )
        self.flushes_float32 = subnormals_32 == _FLUSH_SUBNORMALS
        if rounding or subnormals_16 != _KEEP_SUBNORMALS or subnormals_32 in (1, 2):
            raise Unsupported("the kernel asks for an unusual floating-point mode")

        self.arguments_sgpr = None
        if _bits(properties, _WANTS_ARGUMENTS_BIT):
            earlier = _EARLIER_USER_SGPRS.items()
            self.arguments_sgpr = sum(size for bit, size in earlier if _bits(properties, bit))
        self.user_sgprs = _bits(rsrc2, 1, 5)
        self.workgroup_axes = [axis for axis in range(3) if _bits(rsrc2, 7 + axis)]

    def disassemble(self, address):
        """The text and the size of one instruction."""
        offset = address - self._text_start
        if not 0 <= offset < len(self._text):
            raise OutOfBounds("the program counter has left the code")
        code, text = self._text[offset : offset + _LONGEST_INSTRUCTION], bytearray(256)
        size = disassembler.LLVMDisasmInstruction(_llvm(), code, len(code), 0, text, len(text))
        if not size:
            raise Unsupported(f"{code[:4].hex()} is no instruction")
        return text.partition(b"\0")[0].decode().strip(), size

    def listing(self):
        """Every instruction from the entry on."""
        address = self.entry
        while address < self._text_start + len(self._text):
            text, size = self.disassemble(address)
            address += size
            yield text
