// A tile: one chunk of some tokens' activations, as wgmma reads it from shared memory.
//
//     E4M3:     | panel | a float factor for each token |
//     16 bits:  | panel | panel |
//     panel:    | token 0: 128 bytes | token 1 | ...
//
// A lane widens one whole block of weights, and wgmma takes four bytes from each lane of a quad in
// turn. A token's bytes are ordered to match, in slots of 16:
//
//     slot s:   | word s of block 0 | of block 1 | of block 2 | of block 3 |
//
// Within its panel, slot s is at position s ^ (token % 8): the hardware's 128-byte swizzle.
#pragma once

#include "rebase.cuh"
#include "wgmma.cuh"

constexpr Cores kCores = Cores::CORES;
constexpr bool kQuantizes = kCores == Cores::kE4m3;

constexpr int kSlotBytes = 16;
constexpr int kPanelSlots = 8;
constexpr int kPanelRowBytes = kPanelSlots * kSlotBytes;
constexpr int kPanels = kQuantizes ? 1 : 2;
constexpr int kPanelSteps = 4;  // each wgmma takes two slots
constexpr int kPieceSlots = kPanels * kPanelSlots / kBlockPieces;

constexpr int panel_bytes(int tokens) { return tokens * kPanelRowBytes; }
constexpr int tile_bytes(int tokens) {
  return kPanels * panel_bytes(tokens) + (kQuantizes ? tokens * sizeof(float) : 0);
}
constexpr int padded_tile_bytes(int tokens) {
  return round_up(tile_bytes(tokens), kSwizzleAtomBytes);
}

// Where the first slot of a piece lies in a tile. Its slot s is at that offset ^ s * kSlotBytes.
template <int kTokens>
inline u32 piece_offset(u32 token, u32 piece) {
  const u32 slot = piece % kBlockPieces * kPieceSlots;
  return slot / kPanelSlots * panel_bytes(kTokens) + token * kPanelRowBytes +
         (slot ^ token) % kPanelSlots * kSlotBytes + piece / kBlockPieces * sizeof(u32);
}

// Two patches' factors are interleaved, so that a lane gets its four in one load:
//
//     | token 0 1 8 9 | 2 3 10 11 | 4 5 12 13 | 6 7 14 15 |
//
// The offset is from a tile's first factor.
template <int kTokens>
inline u32 factor_offset(u32 token) {
  const u32 interleaved = token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2;
  return (kTokens == kPatchTokens ? token : interleaved) * sizeof(float);
}

// Turns a lane's pieces of a token's chunk into slots, and returns the chunk's factor if it has
// one. The whole warp must call.
template <int kPieces>
inline float to_slots(const Piece (&pieces)[kPieces], Pair rule_carry,
                      u32 (&slots)[kPieces * kPieceSlots]) {
  if constexpr (kQuantizes) {
    const BlockScale scale = BlockScale::of(pieces, rule_carry);
    const ActivationRebase<Window::kNormals> rebase(
        max_across_lanes<kBlockPieces / kPieces, kChunkPieces / kPieces>(scale.exponent));
    rebase.encode(pieces, scale, slots);
    return rebase.factor();
  } else {
#pragma unroll
    for (int slot = 0; slot < kPieces * kPieceSlots; ++slot) {
      // Bf16Widener pairs values that lie four apart.
      constexpr u32 kLowHalves = 0x5410, kHighHalves = 0x7632;
      const Pair* pairs = pieces[slot / kPieceSlots].pairs;
      const int i = slot % kPieceSlots;
      slots[slot] = kCores == Cores::kFp16
                        ? pairs[i]
                        : permute(pairs[i / 2], pairs[i / 2 + 2], i % 2 ? kHighHalves : kLowHalves);
    }
    return 1;
  }
}

// A lane's factors for a tile.
template <int kTokens>
struct Factors {
  static constexpr int kPatches = kTokens / kPatchTokens;
  float2 of_patch[kPatches];

  explicit Factors(Shared first) {
    if constexpr (kTokens == kPatchTokens) {
      of_patch[0] = shared_at<float2>(first + index_in_quad() * sizeof(float2));
    } else {
#pragma unroll
      for (int patch = 0; patch < kPatches; patch += 2) {
        const float4 both = shared_at<float4>(first + index_in_quad() * sizeof(float4) +
                                              patch * kPatchTokens * sizeof(float));
        of_patch[patch] = {both.x, both.y}, of_patch[patch + 1] = {both.z, both.w};
      }
    }
  }

  // Adds a chunk's sums to others that are in true units.
  void promote(const float4 (&chunk_sums)[kPatches], float4 (&sums)[kPatches]) const {
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      const float2 f = of_patch[patch];
      const float4 c = chunk_sums[patch];
      float4& s = sums[patch];
      s = {fmaf(c.x, f.x, s.x), fmaf(c.y, f.y, s.y), fmaf(c.z, f.x, s.z), fmaf(c.w, f.y, s.w)};
    }
  }

  // For sums over chunks that share their factors.
  void apply(float4 (&sums)[kPatches]) const {
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      const float2 f = of_patch[patch];
      float4& s = sums[patch];
      s = {s.x * f.x, s.y * f.y, s.z * f.x, s.w * f.y};
    }
  }
};

// The register operands of one panel's instructions.
using Fragments = uint4[kPanelSteps];

// For `accumulate`. If ptxas sees that sums are overwritten, it may give the next product other
// registers so as to delay plain additions, and then spill.
inline bool hidden_false() { return blockDim.y > 1; }

// Starts the product of a panel, or of its tokens from `rows` on. Unless they are to accumulate,
// the sums are overwritten.
template <int kPatches>
inline void start_panel(float4 (&sums)[kPatches], const Fragments& weights, Shared rows,
                        bool accumulate) {
  constexpr int kDescriptorStep = 2 * kSlotBytes >> 4;
  const u64 descriptor = swizzled_tile_descriptor(rows);
  wgmma_begin();
#pragma unroll
  for (int i = 0; i < kPanelSteps; ++i) {
    wgmma<kCores>(sums, weights[i], descriptor + i * kDescriptorStep, accumulate || i > 0);
  }
  wgmma_commit();
}
