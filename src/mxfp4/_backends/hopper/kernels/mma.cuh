// The tensor-core instructions. Weights are the register operand, so rows of a matrix instruction
// are output features and its columns are tokens.
//
// A warp's result is cut into patches of 16 features by 8 tokens. With quad = lane / 4 and
// t = lane % 4, a lane holds one float4 of each patch:
//
//                          token 2t   token 2t+1
//     feature 2*quad           x          y
//     feature 2*quad + 1       z          w
//
// The hardware calls those two rows quad and quad + 8. We feed it neighbouring features instead, so
// that a lane's outputs are adjacent in memory.
#pragma once

#include "ptx.cuh"

constexpr int kPatchFeatures = 16;
constexpr int kPatchTokens = 8;
constexpr int kPatchBytes = kWarpSize * sizeof(float4);
constexpr int kWarpgroupWarps = 4;

inline u32 quad_index() { return lane_index() / 4; }
inline u32 index_in_quad() { return lane_index() % 4; }

inline void add_to(float4& sum, float4 term) {
  sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
}

// The compiler would otherwise put a loop's additions off until its end, and spill their terms.
inline void add_at_once(float4& sum, float4 term) {
  add_to(sum, term);
  asm volatile("" : "+f"(sum.x), "+f"(sum.y), "+f"(sum.z), "+f"(sum.w));
}

// Clears all but a patch's first tokens. Were the count a constant 1, ptxas would find half of
// wgmma's results unused, give their registers away, and have to serialise it.
inline void keep_tokens(float4& sums, u32 count) {
  if (2 * index_in_quad() >= count) sums.x = sums.z = 0;
  if (2 * index_in_quad() + 1 >= count) sums.y = sums.w = 0;
}

inline void add_scaled(float4& sum, float4 term, float factor) {
  sum = {fmaf(term.x, factor, sum.x), fmaf(term.y, factor, sum.y), fmaf(term.z, factor, sum.z),
         fmaf(term.w, factor, sum.w)};
}

// Adds kCount patches in a fixed order, which is what makes split-K deterministic.
template <int kCount>
inline float4 sum_patches(Shared first, int stride) {
  float4 sum = shared_at<float4>(first);
#pragma unroll
  for (int i = 1; i < kCount; ++i) add_to(sum, shared_at<float4>(first + i * stride));
  return sum;
}

inline void mma_bf16(float4& sum, uint4 weights, Pair x0, Pair x1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum.x), "+f"(sum.y), "+f"(sum.z), "+f"(sum.w)
      : "r"(weights.x), "r"(weights.y), "r"(weights.z), "r"(weights.w), "r"(x0), "r"(x1));
}

constexpr int kSwizzleAtomBytes = 1024;  // 8 rows of 128 bytes

// Describes a K-major tile in shared memory under the 128-byte swizzle.
inline u64 swizzled_tile_descriptor(Shared address) {
  constexpr u64 kAtomStride = u64(kSwizzleAtomBytes >> 4) << 32;
  constexpr u64 kSwizzle128 = u64(1) << 62;
  constexpr u32 kAddressField = 0x3FFF;
  return (address >> 4 & kAddressField) | kAtomStride | kSwizzle128;
}

inline void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPatches>
inline void wgmma_await(float4 (&sums)[kPatches]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  // Keeps the compiler from moving a use of the sums above the wait.
#pragma unroll
  for (float4& s : sums) asm volatile("" : "+f"(s.x), "+f"(s.y), "+f"(s.z), "+f"(s.w)::"memory");
}

inline void wgmma_await_all_but_one() {
  asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

// The type in which the tensor cores take both operands.
enum class Cores { kE4m3, kBf16, kFp16 };

// wgmma<cores>(sums, weights, descriptor, accumulate) multiplies 64 features by 32 bytes of K, with
// one overload for each token count. The inputs are listed first, as read-write operands, so that
// their numbers stay the same for all.
// clang-format off
#define SUMS_8(i) "+f"(sums[i].x), "+f"(sums[i].y), "+f"(sums[i].z), "+f"(sums[i].w)
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 1)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 2)
#define SUMS_48(i) SUMS_32(i), SUMS_16(i + 4)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 4)
#define SUMS_72(i) SUMS_64(i), SUMS_8(i + 8)
#define SUMS_80(i) SUMS_64(i), SUMS_16(i + 8)
#define SUMS_96(i) SUMS_64(i), SUMS_32(i + 8)
#define SUMS_112(i) SUMS_96(i), SUMS_16(i + 12)
#define SUMS_128(i) SUMS_64(i), SUMS_64(i + 8)
#define SUMS_144(i) SUMS_128(i), SUMS_16(i + 16)
#define SUMS_160(i) SUMS_128(i), SUMS_32(i + 16)
#define SUMS_192(i) SUMS_128(i), SUMS_64(i + 16)
#define SUMS_224(i) SUMS_128(i), SUMS_96(i + 16)
#define SUMS_256(i) SUMS_128(i), SUMS_128(i + 16)
#define NAMES_8 "%6,%7,%8,%9"
#define NAMES_16 NAMES_8 ",%10,%11,%12,%13"
#define NAMES_32 NAMES_16 ",%14,%15,%16,%17,%18,%19,%20,%21"
#define NAMES_48 NAMES_32 ",%22,%23,%24,%25,%26,%27,%28,%29"
#define NAMES_64 NAMES_48 ",%30,%31,%32,%33,%34,%35,%36,%37"
#define NAMES_72 NAMES_64 ",%38,%39,%40,%41"
#define NAMES_80 NAMES_72 ",%42,%43,%44,%45"
#define NAMES_96 NAMES_80 ",%46,%47,%48,%49,%50,%51,%52,%53"
#define NAMES_112 NAMES_96 ",%54,%55,%56,%57,%58,%59,%60,%61"
#define NAMES_128 NAMES_112 ",%62,%63,%64,%65,%66,%67,%68,%69"
#define NAMES_144 NAMES_128 ",%70,%71,%72,%73,%74,%75,%76,%77"
#define NAMES_160 NAMES_144 ",%78,%79,%80,%81,%82,%83,%84,%85"
#define NAMES_192 NAMES_160 ",%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98,%99,%100,%101"
#define NAMES_224 NAMES_192 \
  ",%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113,%114,%115,%116,%117"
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
  inline void wgmma(float4 (&sums)[tokens / kPatchTokens], uint4 weights, u64 descriptor,       \
                    int accumulate) {                                                           \
    if constexpr (kType == Cores::kE4m3) WGMMA(tokens, "k32.f32.e4m3.e4m3", "");                \
    if constexpr (kType == Cores::kBf16) WGMMA(tokens, "k16.f32.bf16.bf16", ", 0");             \
    if constexpr (kType == Cores::kFp16) WGMMA(tokens, "k16.f32.f16.f16", ", 0");               \
  }
DEFINE_WGMMA(8)
DEFINE_WGMMA(16)
DEFINE_WGMMA(32)
DEFINE_WGMMA(48)
DEFINE_WGMMA(64)
DEFINE_WGMMA(72)
DEFINE_WGMMA(80)
DEFINE_WGMMA(96)
DEFINE_WGMMA(112)
DEFINE_WGMMA(128)
DEFINE_WGMMA(144)
DEFINE_WGMMA(160)
DEFINE_WGMMA(192)
DEFINE_WGMMA(224)
DEFINE_WGMMA(256)
// clang-format on
