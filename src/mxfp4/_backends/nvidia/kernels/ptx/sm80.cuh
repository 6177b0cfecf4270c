// Names for PTX instructions that every GPU from sm_80 on has. No toolkit header is needed.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// Two 16-bit values in one register, the first in the low half.
using Pair = u32;
// A byte address in shared memory.
using Shared = u32;

constexpr int kWarpSize = 32;
constexpr u32 kAllLanes = 0xFFFFFFFF;

template <typename T>
constexpr T ceil_div(T a, u32 b) {
  return (a + b - 1) / b;
}
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

inline u32 lane_index() { return threadIdx.x % kWarpSize; }
// Tells the compiler that a value is the same across the warp.
inline u32 uniform(u32 value) { return __shfl_sync(kAllLanes, value, 0); }
inline int warp_index() { return uniform(threadIdx.x / kWarpSize); }

// Forces a value to be computed by this point, such as an address before a wait. The compiler would
// otherwise sink the computation to the first use.
template <typename T>
inline void pin(T*& pointer) {
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
}
inline void pin(u32& value) { asm volatile("" : "+r"(value)); }

// ---- Bytes and pairs ----

// Byte i of the result is the byte of {low, high} that nibble i of the selector names.
inline u32 permute(u32 low, u32 high, u32 selector) {
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// The bits of `set` where the mask has ones, and of `clear` elsewhere.
inline u32 select_bits(u32 set, u32 clear, u32 mask) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(result) : "r"(set), "r"(clear), "r"(mask));
  return result;
}

// word >> 16, on the multiplier pipe: the logic pipe is what limits the GEMM.
inline u32 high_half(u32 word) {
  u32 result;
  asm("dp2a.lo.u32.u32 %0, %1, 0x0100, 0;" : "=r"(result) : "r"(word));
  return result;
}

// base + the dot product of four unsigned bytes and four signed ones.
inline u32 dot_bytes(u32 unsigned_bytes, u32 signed_bytes, u32 base) {
  u32 result;
  asm("dp4a.u32.s32 %0, %1, %2, %3;"
      : "=r"(result)
      : "r"(unsigned_bytes), "r"(signed_bytes), "r"(base));
  return result;
}

inline Pair fma_bf16(Pair a, Pair b, Pair c) {
  Pair result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

inline float fp16_to_float(u16 bits) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(bits));
  return result;
}

inline Pair round_to_bf16(float first, float second) {
  Pair result;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(result) : "f"(first), "f"(second));
  return result;
}

inline Pair round_to_fp16(float first, float second) {
  Pair result;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(result) : "f"(first), "f"(second));
  return result;
}

// ---- Floats ----

#define FLOAT_OPERATION(name, instruction)                           \
  inline float name(float a, float b) {                              \
    float result;                                                    \
    asm(instruction " %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b)); \
    return result;                                                   \
  }
FLOAT_OPERATION(min_or_nan, "min.NaN.f32")
FLOAT_OPERATION(max_or_nan, "max.NaN.f32")
#undef FLOAT_OPERATION

// These are right to within a few units in the last place, and flush subnormals.
inline float approximate_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

inline float approximate_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

inline float base_2_sigmoid(float x) { return approximate_reciprocal(1 + approximate_exp2(-x)); }

// ---- Global memory ----

// L2 is coherent, so a prefetch is safe before await_predecessor().
inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// A CTA that loads the new count also sees all that the caller had stored or seen.
inline void increment_release(u32* count) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(count) : "memory");
}

inline u32 load_acquire(const u32* count) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(count) : "memory");
  return value;
}

// ---- Shared memory ----

inline Shared shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <typename T>
inline T& shared_at(Shared address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// Copies 16 bytes past L1, or writes 16 zeros without reading.
inline void copy_async_or_zero(Shared to, const void* from, bool copy) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(copy ? 16 : 0)
               : "memory");
}

inline void copy_word_async_or_zero(Shared to, const void* from, bool copy) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from),
               "r"(copy ? 4 : 0)
               : "memory");
}

inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kStillPending>
inline void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillPending) : "memory");
}

constexpr int kNamedBarriers = 16;

inline void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

inline void arrive_threads(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Also says whether any of the threads brought a true flag.
inline bool sync_threads_or(int barrier, int threads, bool flag) {
  u32 any;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
      : "=r"(any)
      : "r"(barrier), "r"(threads), "r"(u32(flag))
      : "memory");
  return any;
}
