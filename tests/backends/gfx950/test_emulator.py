"""The emulator's guards. Each case runs clean, and then faults once one thing in it is changed."""

import struct

import numpy as np
import pytest

from mxfp4._runtime.hip_clang import compile_hip
from tests.backends.gfx950.emulator import Kernel, Memory, dispatch, faults, run

THREADS = 128
# The array's address is in s[8:9], and v1 has the offset of the thread's own word.
FRAME = """
extern "C" __attribute__((global, amdgpu_flat_work_group_size(128, 128))) void probe(void* array) {
  asm volatile(R"(%s)" ::"{s[8:9]}"(array), "{v1}"(4 * __builtin_amdgcn_workitem_id_x())
               : "v2", "v3", "v4", "v5", "v6", "v7", "s10", "s11", "s12", "s13", "memory");
}
"""
OWN = np.arange(THREADS, dtype=np.uint32) * 4  # v1, and the array's first contents
OTHER_WAVES = OWN ^ 256


def build(assembly, architecture="gfx950"):
    source = FRAME % assembly.replace(";", "\n")
    return compile_hip(
        {"probe.hip": source}, "probe.hip", [f"--offload-arch={architecture}", "-O2"]
    )


def execute(assembly, words=OWN):
    """Runs two waves, and returns what each thread left in v2."""
    array, memory = words.copy(), Memory()
    arguments = struct.pack("Q", memory.map(array))
    kernel = Kernel(build(f"{assembly}; global_store_dword v1, v2, s[8:9]"))
    run(kernel, (1,), THREADS, arguments, memory, dynamic_lds=OWN.nbytes)
    return array


LOAD = "global_load_dword v2, v1, s[8:9]; s_waitcnt vmcnt(0)"
TWO_LOADS = "global_load_dword v2, v1, s[8:9]; global_load_dword v3, v1, s[8:9]; s_waitcnt vmcnt(1)"
SCALAR_LOADS = (
    "s_load_dword s10, s[8:9], 0; s_load_dword s11, s[8:9], 4; s_waitcnt lgkmcnt(0);"
    "v_add_u32 v2, s10, v1"
)
THROUGH_LDS = "ds_write_b32 v1, v1; ds_read_b32 v2, v1 offset:0; s_waitcnt lgkmcnt(0)"
HAND_OVER = (
    "v_xor_b32 v3, 256, v1; ds_write_b32 v1, v1; s_waitcnt lgkmcnt(0); s_barrier;"
    "ds_read_b32 v2, v3; s_waitcnt lgkmcnt(0)"
)
REUSE = HAND_OVER + "; s_nop 1; s_barrier; ds_write_b32 v1, v2"
COPY = (
    "v_readfirstlane_b32 s10, v1; s_mov_b32 m0, s10; global_load_lds_dword v1, s[8:9];"
    "s_waitcnt vmcnt(0); ds_read_b32 v2, v1; s_waitcnt lgkmcnt(0)"
)
COPY_AND_HAND_OVER = COPY.replace(
    "ds_read_b32 v2, v1", "s_barrier; v_xor_b32 v3, 256, v1; ds_read_b32 v2, v3"
)
# A buffer over the first wave's half of the array.
BUFFER = (
    "s_mov_b32 s10, 256; s_mov_b32 s11, 0x20000; buffer_load_dword v2, v1, s[8:11], 0 offen;"
    "s_waitcnt vmcnt(0)"
)
MFMA = "s_nop 1; v_mfma_f32_16x16x32_bf16 v[4:7], v[4:7], v[4:7], 0; v_mov_b32 v2, v1"
MOVE = "v_mov_b32 v2, v1"

# The program, what it returns, the change, and the fault.
PLANTED = {
    "opcode": (MOVE, OWN, ("v_mov_b32", "v_sin_f32"), faults.Unsupported),
    "encoding": (MOVE, OWN, (MOVE, ".long 0xffffffff"), faults.Unsupported),
    "modifier": (MOVE, OWN, (MOVE, "v_mul_f32 v2, v1, v1 mul:2"), faults.Unsupported),
    "load past the end": (LOAD, OWN, ("s[8:9]", "s[8:9] offset:1"), faults.OutOfBounds),
    "load before the start": (LOAD, OWN, ("s[8:9]", "s[8:9] offset:-4"), faults.OutOfBounds),
    "store past the end": (MOVE, OWN, (MOVE, "v_add_u32 v1, 4, v1"), faults.OutOfBounds),
    "scalar load past the end": (SCALAR_LOADS, OWN, ("], 4", "], 512"), faults.OutOfBounds),
    "LDS past the end": (THROUGH_LDS, OWN, ("offset:0", "offset:512"), faults.OutOfBounds),
    "register past the end": (MOVE, OWN, ("v2", "v200"), faults.OutOfBounds),
    "buffer longer than its array": (
        BUFFER,
        OWN * (OWN < 256),
        ("s_mov_b32 s10, 256", "s_mov_b32 s10, 512; s_add_u32 s8, s8, 4"),
        faults.OutOfBounds,
    ),
    "unwritten LDS": (THROUGH_LDS, OWN, ("write_b32", "write_b16"), faults.UnwrittenLds),
    "no vmcnt": (LOAD, OWN, ("vmcnt", "lgkmcnt"), faults.MissingWait),
    "vmcnt one too high": (TWO_LOADS, OWN, ("vmcnt(1)", "vmcnt(2)"), faults.MissingWait),
    "overwriting a load's register": (
        TWO_LOADS,
        OWN,
        ("vmcnt(1)", "vmcnt(1); v_mov_b32 v3, 0"),
        faults.MissingWait,
    ),
    "no lgkmcnt": (THROUGH_LDS, OWN, ("lgkmcnt", "vmcnt"), faults.MissingWait),
    "scalar loads in order": (SCALAR_LOADS, OWN, ("lgkmcnt(0)", "lgkmcnt(1)"), faults.MissingWait),
    "copy not awaited": (COPY, OWN, ("vmcnt", "lgkmcnt"), faults.MissingWait),
    "no barrier": (HAND_OVER, OTHER_WAVES, ("s_barrier", "s_nop 0"), faults.UnwrittenLds),
    "no barrier before the second wave reads": (
        HAND_OVER.replace("v_xor_b32 v3, 256", "v_and_b32 v3, 255"),
        OWN % 256,
        ("s_barrier", "s_nop 0"),
        faults.MissingBarrier,
    ),
    "write in flight at the barrier": (
        HAND_OVER,
        OTHER_WAVES,
        ("s_waitcnt lgkmcnt(0); s_barrier", "s_barrier"),
        faults.MissingBarrier,
    ),
    "no barrier before reuse": (REUSE, OTHER_WAVES, ("1; s_barrier", "1"), faults.MissingBarrier),
    "read in flight at the barrier": (
        REUSE,
        OTHER_WAVES,
        ("s_waitcnt lgkmcnt(0); s_nop 1; s_barrier", "s_barrier; s_waitcnt lgkmcnt(0)"),
        faults.MissingBarrier,
    ),
    "two writers": (
        "v_and_b32 v3, 255, v1; ds_write_b32 v3, v3; " + MOVE,
        OWN,
        ("v3, v3", "v3, v1"),
        faults.MissingBarrier,
    ),
    "copy in flight at the barrier": (
        COPY_AND_HAND_OVER,
        OTHER_WAVES,
        ("s_waitcnt vmcnt(0); s_barrier", "s_barrier; s_waitcnt vmcnt(0)"),
        faults.MissingBarrier,
    ),
    "MFMA in a branch": (MFMA, OWN, ("s_nop 1", "s_mov_b32 exec_hi, 0"), faults.InactiveLanes),
    "endless loop": (MOVE, OWN, (MOVE, "s_branch -1"), faults.Runaway),
}


@pytest.mark.parametrize("case", PLANTED)
def test_planted_fault(case, monkeypatch):
    monkeypatch.setattr(dispatch, "_MOST_WAVE_INSTRUCTIONS", 100)
    assembly, expected, change, fault = PLANTED[case]
    assert np.array_equal(execute(assembly), expected)
    with pytest.raises(fault, match=r"probe\+0x\w+, workgroup \(0, 0, 0\), wave \d"):
        execute(assembly.replace(*change))


def test_a_launch_must_fit_the_code_object():
    code = build(MOVE)
    kernel, address = Kernel(code), bytes(8)
    for attempt, message in (
        (lambda: Kernel(code, "other"), "has probe, not other"),
        (lambda: Kernel(build(MOVE, "gfx942")), "not for gfx950"),
        (lambda: run(kernel, (1,), 2 * THREADS, address, Memory()), "128 is the most"),
        (lambda: run(kernel, (1,), THREADS, bytes(4), Memory()), "4 bytes of arguments"),
        (lambda: run(kernel, (1,), THREADS, address, Memory(), dynamic_lds=1 << 18), "of LDS"),
    ):
        with pytest.raises(faults.BadLaunch, match=message):
            attempt()


@pytest.mark.parametrize(
    ("value", "scale", "code", "is_documented"),
    [
        (5.0, 1.0, 6, True),  # a tie
        (-100.0, 1.0, 15, True),
        (3.0, 2.5, 3, True),  # divided by 2
        (2.0**-127, 2.0**-100, 0, True),
        (2.0**-127, 2.0**-126, 1, False),
        (2.0**-126, 0.0, 4, False),
    ],
)
def test_the_convert_is_right_only_where_amd_says_what_it_does(value, scale, code, is_documented):
    words = np.full(THREADS, value, np.float32).view(np.uint32)
    assembly = (
        f"{LOAD}; v_mov_b32 v3, {np.float32(scale).view(np.uint32)}; v_mov_b32 v4, v2;"
        "v_mov_b32 v2, -1; v_cvt_scalef32_pk_fp4_f32 v2, v4, 0, v3 op_sel:[0,0,1,0]"
    )
    result = execute(assembly, words)[0]
    assert result | 0xFF00 == 0xFFFFFFFF
    assert (result >> 8 & 0xFF == code) == is_documented
