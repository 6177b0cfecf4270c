// One k-block of a warp's weights in shared memory:
//
//     | codes of warp tile 0, 1, ... | the scale tile of warp tiles 0 and 1 | of 2 and 3 |
#pragma once

#include "tile/copies.cuh"
#include "tile/shape.cuh"
#include "weights/dequantize.cuh"

static_assert(kWarpTiles == 1 || kWarpTiles == 2 || kWarpTiles == 4);

class WeightRows {
  static constexpr int kCodesBytes = kWarpTiles * kWarpTileKBlockBytes;
  static constexpr int kScalesBytes = ceil_div(kWarpTiles, 2) * kScaleTileBytes;
  static constexpr int kScaleTileLanes = kScaleTileBytes / sizeof(uint4);
  static constexpr int kScaleLanes = kScalesBytes / sizeof(uint4);
  static constexpr bool kIsRagged = kNumWarpTiles % kWarpTiles;

 public:
  static constexpr int kBytes = kCodesBytes + kScalesBytes;

  // Warp tiles beyond the last read others instead, and their results are never stored. `offset`
  // is from the start of a stage.
  WeightRows(const Weights& weights, u32 first_warp_tile, u32 k_block, u32 offset)
      : first_(min(first_warp_tile, (kNumWarpTiles - 1) / kWarpTiles * kWarpTiles)),
        write_{offset + SharedWarpTile::write_offset(),
               offset + (SharedWarpTile::write_offset() ^ SharedWarpTile::offset(2, 0))},
        read_{offset + SharedWarpTile::read_offset(),
              offset + (SharedWarpTile::read_offset() ^ kBlockBytes)},
        write_scales_(offset + kCodesBytes + scale_lane() * sizeof(uint4)),
        read_scales_(offset + kCodesBytes + WarpTile::share_offset()) {
    codes_ = weights.codes + warp_tile_codes_offset(kBlocks, first_) +
             (k_block * kWarpTileKBlockBytes + lane_index() * kBlockBytes);
    const u32 warp_tile = first_ + existing(scale_lane() / kScaleTileLanes * 2);
    scales_ = weights.scales + warp_tile_scales_offset(kBlocks, warp_tile) +
              scale_lane() % kScaleTileLanes * sizeof(uint4);
    pin(codes_), pin(scales_), pin(write_scales_), pin(read_scales_);
    pin(write_[0]), pin(write_[1]), pin(read_[0]), pin(read_[1]);
  }

  // Each call is for the k-block that lies kStep after the last. Codes beyond K are left as they
  // are, since they meet zeros.
  template <int kStep>
  void copy(Shared stage, u32 k_block, bool is_wanted) {
    copy_async_if(is_wanted && lane_index() < kScaleLanes, stage + write_scales_,
                  scales_ + u64(k_block / kScaleTileKBlocks) * kScaleTileBytes);
    const u32 block = k_block * kBlocksPerKBlock + lane_index() / kWarpTileFeatures;
#pragma unroll
    for (int i = 0; i < kWarpTiles; ++i) {
      const u8* from = codes_ + warp_tile_codes_offset(kBlocks, existing(i));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        copy_async_if(is_wanted && WarpTile::has_block(block + 2 * half),
                      stage + write_[half] + i * kWarpTileKBlockBytes,
                      from + half * 2 * kWarpTileBlockBytes);
      }
    }
    codes_ += kStep * kWarpTileKBlockBytes;
    pin(codes_);
  }

  // Where this lane's MX block of its even or odd row lies.
  Shared codes(Shared stage, int warp_tile, int row) const {
    return stage + read_[row] + warp_tile * kWarpTileKBlockBytes;
  }

  // Those blocks' scale bytes, each in both halves of a Pair. Padding reads as a scale of one.
  void read_scales(Shared stage, u32 k_block, Pair (&scales)[kWarpTiles][2]) const {
#pragma unroll
    for (int i = 0; i < kWarpTiles; ++i) {
      uint2 share = shared_at<uint2>(stage + read_scales_ + i / 2 * kScaleTileBytes);
      constexpr u32 kOnes = kExponentBias * 0x01010101, kFirstTwice = 0x4040, kNextByte = 0x0101;
      if (!WarpTile::has_block(WarpTile::own_block(k_block))) share = {kOnes, kOnes};
      const u32 byte = k_block % kScaleTileKBlocks * 2 + (kWarpTiles == 1 ? first_ : i) % 2;
      scales[i][0] = permute(share.x, 0, kFirstTwice + byte * kNextByte);
      scales[i][1] = permute(share.y, 0, kFirstTwice + byte * kNextByte);
    }
  }

 private:
  static u32 scale_lane() { return lane_index() % kScaleLanes; }
  u32 existing(u32 i) const { return kIsRagged ? min(i, kNumWarpTiles - 1 - first_) : i; }

  u32 first_, write_[2], read_[2], write_scales_, read_scales_;
  const u8 *codes_, *scales_;
};
