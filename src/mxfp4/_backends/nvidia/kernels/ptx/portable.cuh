// Operations that are one instruction on sm_90, each with an equivalent for older GPUs.
#pragma once

#include "ptx/sm80.cuh"

// Defining this as 0 runs the older GPUs' code on a newer one.
#ifndef USE_SM90
#define USE_SM90 (__CUDA_ARCH__ >= 900)
#endif

// ---- Pairs ----

#define PAIR_OPERATION(name, instruction)                            \
  inline Pair name(Pair a, Pair b) {                                 \
    Pair result;                                                     \
    asm(instruction " %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b)); \
    return result;                                                   \
  }

#if USE_SM90
PAIR_OPERATION(max_uint16, "max.u16x2")
PAIR_OPERATION(sub_bf16, "sub.rn.bf16x2")
PAIR_OPERATION(mul_bf16, "mul.rn.bf16x2")
// These two compare magnitudes, and give the result the product of the signs.
PAIR_OPERATION(max_magnitude_bf16, "max.NaN.xorsign.abs.bf16x2")
PAIR_OPERATION(min_magnitude_bf16, "min.xorsign.abs.bf16x2")

// max(a + b, least), in one instruction. There is no plain addition of pairs here, because ptxas
// 13.0 drops its constant when it recomputes one to save a register.
inline Pair add_then_max_int16(Pair a, Pair b, Pair least) {
  Pair result;
  asm("{ .reg .b32 sum; add.s16x2 sum, %1, %2; max.s16x2 %0, sum, %3; }"
      : "=r"(result)
      : "r"(a), "r"(b), "r"(least));
  return result;
}
#else
constexpr Pair kPairSigns = 0x80008000, kBf16MinusOnes = 0xBF80BF80;
PAIR_OPERATION(max_or_nan_bf16, "max.NaN.bf16x2")
PAIR_OPERATION(min_bf16, "min.bf16x2")

inline Pair max_uint16(Pair a, Pair b) { return __vmaxu2(a, b); }
inline Pair sub_bf16(Pair a, Pair b) { return fma_bf16(b, kBf16MinusOnes, a); }
// Adding -0 changes no product, not even the sign of a zero.
inline Pair mul_bf16(Pair a, Pair b) { return fma_bf16(a, b, kPairSigns); }

inline Pair max_magnitude_bf16(Pair a, Pair b) {
  return max_or_nan_bf16(a & ~kPairSigns, b & ~kPairSigns) | ((a ^ b) & kPairSigns);
}

inline Pair min_magnitude_bf16(Pair a, Pair b) {
  return min_bf16(a & ~kPairSigns, b & ~kPairSigns) | ((a ^ b) & kPairSigns);
}

inline Pair add_then_max_int16(Pair a, Pair b, Pair least) {
  return __vmaxs2(__vadd2(a, b), least);
}
#endif
#undef PAIR_OPERATION

// ---- Dependent launch, and the prefetches that it makes time for ----

#if USE_SM90
// Every kernel is launched while its predecessor in the stream still runs, so none may read or
// write global memory before this, unless it knows that no kernel still running touches it.
inline void await_predecessor() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Lets the next kernel be launched. If every kernel called this before its own wait, ever more
// waiting kernels would pile up on the GPU.
inline void release_successor() { asm volatile("griddepcontrol.launch_dependents;"); }

inline void prefetch_to_l2(const void* address, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

// True in one lane of the warp. Unlike with `lane == 0`, the compiler knows that only one lane
// passes.
inline bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, %1; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected)
               : "n"(kAllLanes));
  return elected;
}
#else
// This code must be launched in the ordinary way, which starts it after its predecessor has ended.
inline void await_predecessor() {}
inline void release_successor() {}

inline void prefetch_to_l2(const void* address, u32 bytes) {
  constexpr u32 kLineBytes = 128;
  for (u32 offset = 0; offset < bytes; offset += kLineBytes) {
    prefetch_to_l2(static_cast<const u8*>(address) + offset);
  }
}

inline bool elect_one() { return lane_index() == 0; }
#endif
