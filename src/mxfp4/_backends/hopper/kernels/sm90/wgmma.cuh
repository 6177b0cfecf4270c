// The asynchronous tensor-core instructions of a warpgroup. mma.cuh has the accumulators' layout.
#pragma once

#include "activations/tiles.cuh"
#include "sm90/ptx.cuh"

constexpr int kWarpgroupWarps = 4;

// Describes a K-major tile in shared memory under the 128-byte swizzle. With a constant `offset`
// kept apart from `base`, each descriptor costs one addition.
inline u64 swizzled_tile_descriptor(Shared base, u32 offset) {
  constexpr u64 kAtomStride = u64(kSwizzleAtomBytes >> 4) << 32;
  constexpr u64 kSwizzle128 = u64(1) << 62;
  constexpr u32 kAddressField = 0x3FFF;
  return ((base >> 4 & kAddressField) + (offset >> 4)) | kAtomStride | kSwizzle128;
}

inline void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kFragments>
inline void wgmma_await(float4 (&sums)[kFragments]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  // Keeps the compiler from moving a use of the sums above the wait.
#pragma unroll
  for (float4& s : sums) asm volatile("" : "+f"(s.x), "+f"(s.y), "+f"(s.z), "+f"(s.w)::"memory");
}

inline void wgmma_await_all_but_one() {
  asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

// Zeroes all but a fragment's first `count` tokens. Were the count a constant 1, ptxas would find
// half of wgmma's results unused, give their registers away, and have to serialise it.
inline void keep_tokens(float4& sums, u32 count) {
  if (2 * index_in_quad() >= count) sums.x = sums.z = 0;
  if (2 * index_in_quad() + 1 >= count) sums.y = sums.w = 0;
}

// wgmma<cores>(sums, weights, descriptor, accumulate) multiplies 64 features by 32 bytes of K, with
// one overload for each token count. The inputs are listed first, as read-write operands, so that
// their numbers stay the same for all.
// clang-format off
#define SUMS_8(i) "+f"(sums[i].x), "+f"(sums[i].y), "+f"(sums[i].z), "+f"(sums[i].w)
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 1)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 2)
#define SUMS_40(i) SUMS_32(i), SUMS_8(i + 4)
#define SUMS_48(i) SUMS_40(i), SUMS_8(i + 5)
#define SUMS_56(i) SUMS_48(i), SUMS_8(i + 6)
#define SUMS_64(i) SUMS_56(i), SUMS_8(i + 7)
#define SUMS_72(i) SUMS_64(i), SUMS_8(i + 8)
#define SUMS_80(i) SUMS_72(i), SUMS_8(i + 9)
#define SUMS_88(i) SUMS_80(i), SUMS_8(i + 10)
#define SUMS_96(i) SUMS_88(i), SUMS_8(i + 11)
#define SUMS_104(i) SUMS_96(i), SUMS_8(i + 12)
#define SUMS_112(i) SUMS_104(i), SUMS_8(i + 13)
#define SUMS_128(i) SUMS_112(i), SUMS_16(i + 14)
#define SUMS_144(i) SUMS_128(i), SUMS_16(i + 16)
#define SUMS_160(i) SUMS_144(i), SUMS_16(i + 18)
#define SUMS_176(i) SUMS_160(i), SUMS_16(i + 20)
#define SUMS_192(i) SUMS_176(i), SUMS_16(i + 22)
#define SUMS_208(i) SUMS_192(i), SUMS_16(i + 24)
#define SUMS_224(i) SUMS_208(i), SUMS_16(i + 26)
#define SUMS_256(i) SUMS_224(i), SUMS_32(i + 28)
#define NAMES_8 "%6,%7,%8,%9"
#define NAMES_16 NAMES_8 ",%10,%11,%12,%13"
#define NAMES_32 NAMES_16 ",%14,%15,%16,%17,%18,%19,%20,%21"
#define NAMES_40 NAMES_32 ",%22,%23,%24,%25"
#define NAMES_48 NAMES_40 ",%26,%27,%28,%29"
#define NAMES_56 NAMES_48 ",%30,%31,%32,%33"
#define NAMES_64 NAMES_56 ",%34,%35,%36,%37"
#define NAMES_72 NAMES_64 ",%38,%39,%40,%41"
#define NAMES_80 NAMES_72 ",%42,%43,%44,%45"
#define NAMES_88 NAMES_80 ",%46,%47,%48,%49"
#define NAMES_96 NAMES_88 ",%50,%51,%52,%53"
#define NAMES_104 NAMES_96 ",%54,%55,%56,%57"
#define NAMES_112 NAMES_104 ",%58,%59,%60,%61"
#define NAMES_128 NAMES_112 ",%62,%63,%64,%65,%66,%67,%68,%69"
#define NAMES_144 NAMES_128 ",%70,%71,%72,%73,%74,%75,%76,%77"
#define NAMES_160 NAMES_144 ",%78,%79,%80,%81,%82,%83,%84,%85"
#define NAMES_176 NAMES_160 ",%86,%87,%88,%89,%90,%91,%92,%93"
#define NAMES_192 NAMES_176 ",%94,%95,%96,%97,%98,%99,%100,%101"
#define NAMES_208 NAMES_192 ",%102,%103,%104,%105,%106,%107,%108,%109"
#define NAMES_224 NAMES_208 ",%110,%111,%112,%113,%114,%115,%116,%117"
#define NAMES_256 NAMES_224 \
  ",%118,%119,%120,%121,%122,%123,%124,%125,%126,%127,%128,%129,%130,%131,%132,%133"
#define WGMMA(tokens, depth_and_types, layout)                                                  \
  asm volatile("{ .reg .pred accumulate; setp.ne.b32 accumulate, %5, 0;\n"                      \
               "wgmma.mma_async.sync.aligned.m64n" #tokens depth_and_types                      \
               " {" NAMES_##tokens "}, {%0, %1, %2, %3}, %4, accumulate, 1, 1" layout "; }"     \
               : "+r"(weights.x), "+r"(weights.y), "+r"(weights.z), "+r"(weights.w),            \
                 "+l"(descriptor), "+r"(accumulate), SUMS_##tokens(0))
#define DEFINE_WGMMA(tokens)                                                                    \
  template <Cores kType>                                                                        \
  inline void wgmma(float4 (&sums)[tokens / kFragmentTokens], uint4 weights, u64 descriptor,       \
                    int accumulate) {                                                           \
    if constexpr (kType == Cores::kE4m3) WGMMA(tokens, "k32.f32.e4m3.e4m3", "");                \
    if constexpr (kType == Cores::kBf16) WGMMA(tokens, "k16.f32.bf16.bf16", ", 0");             \
    if constexpr (kType == Cores::kFp16) WGMMA(tokens, "k16.f32.f16.f16", ", 0");               \
  }
DEFINE_WGMMA(8)
DEFINE_WGMMA(16)
DEFINE_WGMMA(32)
DEFINE_WGMMA(40)
DEFINE_WGMMA(48)
DEFINE_WGMMA(56)
DEFINE_WGMMA(64)
DEFINE_WGMMA(72)
DEFINE_WGMMA(80)
DEFINE_WGMMA(88)
DEFINE_WGMMA(96)
DEFINE_WGMMA(104)
DEFINE_WGMMA(112)
DEFINE_WGMMA(128)
DEFINE_WGMMA(144)
DEFINE_WGMMA(160)
DEFINE_WGMMA(176)
DEFINE_WGMMA(192)
DEFINE_WGMMA(208)
DEFINE_WGMMA(224)
DEFINE_WGMMA(256)
// clang-format on

// A false that the compiler cannot see through, for `accumulate`. If ptxas sees that the sums are
// overwritten, it may give the next wgmma other registers so as to delay the promotion's additions,
// and then spill.
inline bool hidden_false() { return blockDim.y > 1; }

// Issues the wgmmas of one subtile, for its tokens from `base + offset` on. Unless they are to
// accumulate, the sums are overwritten.
template <Cores kOn = kCores, int kFragments>
inline void issue_subtile_wgmmas(float4 (&sums)[kFragments], const WeightFragments& weights,
                                 Shared base, u32 offset, bool accumulate) {
  wgmma_begin();
#pragma unroll
  for (int i = 0; i < kSubtileSteps; ++i) {
    wgmma<kOn>(sums, weights[i], swizzled_tile_descriptor(base, offset + 2 * kSlotBytes * i),
               accumulate || i > 0);
  }
  wgmma_commit();
}
