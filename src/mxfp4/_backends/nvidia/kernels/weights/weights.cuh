// A weight's shape, which is fixed at compile time, and a warp's view of it.
#pragma once

#include "operands.cuh"
#include "ptx/mma.cuh"
#include "weights/shuffled.cuh"

constexpr int kFeatures = SHAPE_N;
constexpr int kBlocks = SHAPE_K / kBlockValues;
constexpr int kNumKBlocks = ceil_div(kBlocks, kBlocksPerKBlock);
constexpr int kNumWarpTiles = ceil_div(kFeatures, kWarpTileFeatures);

// One of kSplits nearly equal ranges of k-blocks. What holds for all of them is a compile-time
// constant, so that most bounds checks fold away.
template <int kSplits>
struct Split {
  static constexpr int kShortest = kNumKBlocks / kSplits;
  static constexpr int kLongest = ceil_div(kNumKBlocks, kSplits);
  static constexpr int kLongSplits = kNumKBlocks % kSplits;

  u32 first, size;

  explicit Split(u32 number)
      : first(number * kShortest + (kLongSplits ? min(number, kLongSplits) : 0)),
        size(kShortest + (kLongSplits && number < kLongSplits)) {}

  bool has(int index) const { return index < kShortest || (index < kLongest && index < size); }
  u32 end() const { return first + size; }
};

// A warp tile is the 16 weight rows that one warp multiplies. This is one lane's view of it:
// rows 2 * (lane / 4) and the next, and MX block lane % 4 of every k-block.
class WarpTile {
 public:
  // A warp tile beyond the last reads the last instead, and its results are never stored.
  WarpTile(const Weights& weights, u32 warp_tile) {
    warp_tile = min(warp_tile, kNumWarpTiles - 1);
    codes_ = weights.codes + warp_tile_codes_offset(kBlocks, warp_tile);
    scales_ = weights.scales + warp_tile_scales_offset(kBlocks, warp_tile);
    constexpr u32 kFirstByteOfEachWord = 0x4400, kEveryNibble = 0x1111;
    selector_ = kFirstByteOfEachWord + warp_tile % 2 * kEveryNibble;
  }

  // Whether an MX block lies within K, given that its k-block starts within K.
  static bool has_block(u32 block) { return kBlocks % kBlocksPerKBlock == 0 || block < kBlocks; }
  static u32 own_block(u32 k_block) { return k_block * kBlocksPerKBlock + index_in_quad(); }

  const u8* codes(u32 k_block) const { return codes_ + u64(k_block) * kWarpTileKBlockBytes; }

  // Where the 8 bytes that hold this lane's scales lie in a scale tile (see shuffled.cuh).
  static u32 share_offset() { return offset_in_scale_tile(0, 2 * quad_index(), index_in_quad()); }

  // Those 8 bytes in the scale tile that covers a k-block, for scales_of().
  const uint2* scale_share(u32 k_block) const {
    return reinterpret_cast<const uint2*>(scale_tile(k_block) + share_offset());
  }

  // This lane's two scales for a k-block: the even row's in both low bytes, and the odd row's in
  // both high bytes, so that either can be compared as a 16-bit number. Padding reads as 0.
  Pair scales_of(uint2 share, u32 k_block) const {
    constexpr u32 kSecondKBlock = 0x2222;
    const Pair scales = permute(share.x, share.y, selector_ + k_block % 2 * kSecondKBlock);
    return kBlocks % kScaleTileBlocks == 0 || own_block(k_block) < kBlocks ? scales : 0;
  }

  // Prefetches the codes of `k_blocks` k-blocks (at least one) into L2, and the scales of
  // `scale_k_blocks`, which may be more. One lane calls this.
  void prefetch(u32 first_k_block, u32 k_blocks, u32 scale_k_blocks) const {
    const u32 tiles =
        ceil_div(first_k_block % kScaleTileKBlocks + scale_k_blocks, kScaleTileKBlocks);
    u32 blocks = k_blocks * kBlocksPerKBlock;
    if (kBlocks % kBlocksPerKBlock) {
      blocks = min(blocks, kBlocks - first_k_block * kBlocksPerKBlock);
    }
    prefetch_to_l2(scale_tile(first_k_block), tiles * kScaleTileBytes);
    prefetch_to_l2(codes(first_k_block), blocks * kWarpTileBlockBytes);
  }

 private:
  const u8* scale_tile(u32 k_block) const {
    return scales_ + k_block / kScaleTileKBlocks * kScaleTileBytes;
  }

  const u8 *codes_, *scales_;
  u32 selector_;
};
