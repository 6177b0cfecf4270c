// Names for the compiler's builtins. This stands in for HIP's headers, so plain clang is enough.
//
// No instruction is written in assembly: only around its own builtins does clang add the wait
// states that the hardware needs, and an emulator cannot tell when one is missing.
#pragma once

#define DEVICE __attribute__((device, always_inline)) inline
#define LDS __attribute__((shared))
#define KERNEL(threads) \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(threads, threads)))

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

template <typename T, int kLength>
using Vector = T __attribute__((ext_vector_type(kLength)));
using Words4 = Vector<u32, 4>;
using Floats4 = Vector<float, 4>;

constexpr u32 kLanes = 64;

template <typename To, typename From>
DEVICE To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

constexpr u32 ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }
constexpr u32 round_up(u32 a, u32 multiple) { return ceil_div(a, multiple) * multiple; }
constexpr u32 min(u32 a, u32 b) { return a < b ? a : b; }
constexpr u32 max(u32 a, u32 b) { return a > b ? a : b; }

DEVICE u32 workgroup_index() { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE u32 thread_index() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE u32 lane_index() { return thread_index() % kLanes; }
// The result is in a scalar register, and so is all that is derived from it.
DEVICE u32 wave_index() { return __builtin_amdgcn_readfirstlane(thread_index() / kLanes); }

// Hands LDS over between waves. Loads from global memory stay in flight.
DEVICE void barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
}

// Waits for this wave's Buffer::copy_to_lds. Before clang 21 a fence does not.
DEVICE void await_copies() {
  constexpr int kOnlyVmcntZero = 0x0F70;
  __builtin_amdgcn_s_waitcnt(kOnlyVmcntZero);
}

// The compiler moves no instruction across this, so loads that stand before it start early.
DEVICE void keep_order() { __builtin_amdgcn_sched_barrier(0); }

// Makes the compiler have a value ready here. It would put the work off until the first use.
DEVICE void need_now(Floats4 value) { asm volatile("" ::"v"(value)); }
template <typename T, u32 kLength>
DEVICE void need_now(const T (&values)[kLength]) {
#pragma unroll
  for (u32 i = 0; i < kLength; ++i) need_now(values[i]);
}

// The same value, but the compiler no longer knows it, and so keeps it in a vector register.
DEVICE u32 opaque(u32 value) {
  asm("" : "+v"(value));
  return value;
}

// The largest value among each four neighbouring lanes.
DEVICE u32 quad_max(u32 value) {
  constexpr int kSwapNeighbours = 0b10'11'00'01, kSwapPairs = 0b01'00'11'10, kAll = 0xF;
  value = max(value, __builtin_amdgcn_update_dpp(0u, value, kSwapNeighbours, kAll, kAll, true));
  return max(value, __builtin_amdgcn_update_dpp(0u, value, kSwapPairs, kAll, kAll, true));
}

// clang 20 has this intrinsic, but no builtin for it.
using LdsPointer = __attribute__((address_space(3))) void*;
__attribute__((device)) void buffer_load_to_lds(
    __amdgpu_buffer_rsrc_t, LdsPointer, int bytes, u32 lane_offset, u32 wave_offset, int immediate,
    int cache_policy) __asm("llvm.amdgcn.raw.ptr.buffer.load.lds");

// A range of global memory, the same for a whole wave. A lane whose offset is past the end gets
// zeros and requests nothing, so ragged edges need no branches.
class Buffer {
 public:
  // Past the end of every buffer, and far from wrapping around.
  static constexpr u32 kNowhere = 1u << 31;

  // Should `bytes` end up in a vector register, every load would become a loop over its values.
  DEVICE Buffer(const u8* start, u32 bytes)
      : resource_(__builtin_amdgcn_make_buffer_rsrc(
            const_cast<u8*>(start), 0, __builtin_amdgcn_readfirstlane(bytes), kFormat)) {}

  DEVICE u32 byte(u32 at) const { return __builtin_amdgcn_raw_buffer_load_b8(resource_, at, 0, 0); }
  DEVICE u32 word(u32 at) const {
    return __builtin_amdgcn_raw_buffer_load_b32(resource_, at, 0, 0);
  }
  DEVICE Words4 words4(u32 at) const {
    return __builtin_amdgcn_raw_buffer_load_b128(resource_, at, 0, 0);
  }

  // Starts copying one value for each lane, from `at` on, without passing through registers.
  template <typename T>
  DEVICE void copy_to_lds(u32 at, T (&to)[kLanes]) const {
    const u32 lane_at = at + lane_index() * sizeof(T);
    buffer_load_to_lds(resource_, (LdsPointer)to, sizeof(T), lane_at, 0, 0, 0);
  }

 private:
  // The descriptor's data format: 32 bits. Loads ignore which, but zero would mean "unbound".
  static constexpr int kFormat = 4 << 15;
  __amdgpu_buffer_rsrc_t resource_;
};
