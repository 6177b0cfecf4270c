// Conversions to and from FP8. Any GPU may include this, but a kernel that calls one needs sm_89.
#pragma once

#include "ptx/sm80.cuh"

inline u32 round_to_e4m3(float first, float second) {
  u16 result;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(result) : "f"(first), "f"(second));
  return result;
}

inline Pair e4m3_to_fp16(u32 two_bytes) {
  Pair result;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(result) : "h"(u16(two_bytes)));
  return result;
}

inline u32 round_to_e5m2(float first, float second) {
  u16 result;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(result) : "f"(first), "f"(second));
  return result;
}
