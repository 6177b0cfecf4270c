// Dequantises weights as the backward pass needs them, with the features along wgmma's depth.
//
// A warp takes one MX block of each feature, 32 features at a time. Read as 16-bit values of four
// codes each, `ldmatrix.trans` gives a lane these, where quad = lane / 4 and t = lane % 4:
//
//     word j:   | feature 8j + 2t: codes 4 quad to 4 quad + 3 | feature 8j + 2t + 1: the same |
//
// So a word makes four pairs of neighbouring features, one for each of the lane's four outputs.
// The first two outputs are its rows of one wgmma, and the last two its rows of another.
#pragma once

#include "ptx/mma.cuh"
#include "weights/shuffled.cuh"

constexpr int kChunkFeatures = 2 * kWarpTileFeatures;
constexpr int kLaneOutputs = 4;
// Of a CTA's blocks, which are those of one scale tile.
constexpr int kWarpTileCodeBytes = kScaleTileBlocks * kWarpTileBlockBytes;

// Indexed by the warp tile, and then by the pair of outputs.
using ChunkFragments = uint4[2][kLaneOutputs / 2];

class TransposedWeights {
 public:
  explicit TransposedWeights(u32 block)
      : codes_(lane_index() / kWarpTileFeatures * kWarpTileCodeBytes + block * kWarpTileBlockBytes +
               lane_index() % kWarpTileFeatures * kBlockBytes),
        scales_(offset_in_scale_tile(0, 2 * index_in_quad(), block % kBlocksPerKBlock)),
        own_scales_(block < kBlocksPerKBlock ? 0x5410 : 0x7632) {}

  // With kIsRagged, only the first `features` exist. The others get some finite value.
  template <bool kIsRagged>
  void dequantize(Shared codes, Shared scale_tile, int features, ChunkFragments& fragments) const {
    const uint4 loaded = load_transposed_matrices(codes + codes_);
    const u32 words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
    Vector values[2][2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint2 both =
          shared_at<uint2>(scale_tile + scales_ + offset_in_scale_tile(0, 8 * half, 0));
      // The even feature's in each warp tile, and then the odd one's.
      const u32 bytes = permute(both.x, both.y, own_scales_);
#pragma unroll
      for (int tile = 0; tile < 2; ++tile) {
        Pair exponents = (tile ? bytes >> 1 : bytes << kBf16MantissaBits) & twice(kBf16Infinity);
        const int left = features - int(tile * kWarpTileFeatures + 8 * half + 2 * index_in_quad());
        if (kIsRagged) exponents &= left > 1 ? 0xFFFFFFFF : left > 0 ? 0xFFFF : 0;
        values[tile][half] = scaled(words[2 * tile + half], exponents);
      }
    }
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
#pragma unroll
      for (int i = 0; i < kLaneOutputs / 2; ++i) {
        const Pair *first = values[tile][0].pairs + 2 * i, *second = values[tile][1].pairs + 2 * i;
        uint4& f = fragments[tile][i] = {first[0], first[1], second[0], second[1]};
        pin(f.x), pin(f.y), pin(f.z), pin(f.w);
      }
    }
  }

 private:
  // Two multiplications take any scale, with no branch.
  static Vector scaled(u32 codes, Pair exponents) {
    constexpr Pair kSmallestScale = 0x00400040;
    Pair scales = max_uint16(exponents, kSmallestScale);
    scales = fma_bf16(scales, 0, scales);  // the NaN byte reads as infinity until here
    Vector values = codes_times(codes, fields(kExponentBias + kCodeExponent));
#pragma unroll
    for (Pair& pair : values.pairs) pair = mul_bf16(pair, scales);
    return values;
  }

  u32 codes_, scales_, own_scales_;
};
