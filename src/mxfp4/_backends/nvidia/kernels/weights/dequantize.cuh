// Dequantises weights in registers, to the type that the tensor cores take.
#pragma once

#include "activations/tiles.cuh"
#include "weights/weights.cuh"

// bf16 holds every MXFP4 value as it is. E4M3 and fp16 need the rescale of rescale.cuh.
constexpr bool kRescalesWeights = kCores != Cores::kBf16;

// fp16 is E5M2 with a byte of zeros appended.
using Table = WeightTable<kCores == Cores::kFp16 ? Fp8::kE5m2 : Fp8::kE4m3>;
constexpr int kTableCount = 256;  // one for every scale gap
constexpr int kTablesBytes = kTableCount * sizeof(Table);
// The lower bound on two rows' max scales, packed as WarpTile::scales_of() packs scales.
constexpr Pair kLeastMaxScales = Table::kLeastMaxScale * 0x01010101;

template <int kThreads>
inline void fill_tables(Shared tables, int warp) {
#pragma unroll
  for (int first = 0; first < kTableCount && kRescalesWeights; first += kThreads) {
    const u32 scale_gap = first + threadIdx.x;
    Table table = Table::too_wide();
    if (first == 0 && warp == 0) table = Table::for_scale_gap(scale_gap);
    if (scale_gap < kTableCount) shared_at<Table>(tables + scale_gap * sizeof(table)) = table;
  }
}

// The max scales across a quad, each of whose four lanes has seen one MX block of every k-block.
inline Pair max_across_quad(Pair max_scales) {
  max_scales = max_uint16(max_scales, __shfl_xor_sync(kAllLanes, max_scales, 1));
  return max_uint16(max_scales, __shfl_xor_sync(kAllLanes, max_scales, 2));
}

// Dequantises with shifts and one multiplication.
struct Bf16Dequantizer {
  Pair scale;  // the byte, in both halves

  // The largest scale byte for which 2^126 times the scale is still a finite bf16.
  static constexpr int kLargestPlain = kExponentBias + 1;

  bool has_excess() const { return scale > twice(kLargestPlain); }

  // dequantize() clamps the scale to kLargestPlain. This is the factor that it then leaves out.
  Pair excess() const { return scale_as_bf16(u8(scale) == kNanScale ? kNanScale : excess_byte()); }

  // Pair i holds codes i and i + 4.
  Vector dequantize(u32 codes) const {
    return codes_times(
        codes, (min(scale, twice(kLargestPlain)) << kBf16MantissaBits) + fields(kCodeExponent));
  }

 private:
  u32 excess_byte() const { return max(u32(u8(scale)), kLargestPlain) - 1; }
};

// A lane's codes for one k-block, with the tables or scales that dequantise them. Index 0 is its
// even weight row, and 1 its odd one.
struct WeightKBlock {
  uint4 codes[2];
  Table tables[2];
  Bf16Dequantizer bf16[2];

  template <Cores kFor = kCores>
  void dequantize(int subtile, WeightFragments& weight_fragments) const {
    constexpr int kWordSteps = subtiles_for(kFor), kSubtileWords = kSubtileSteps / kWordSteps;
#pragma unroll
    for (int i = 0; i < kSubtileWords; ++i) {
      const Vector even = dequantize_word<kFor>(0, subtile * kSubtileWords + i);
      const Vector odd = dequantize_word<kFor>(1, subtile * kSubtileWords + i);
#pragma unroll
      for (int step = 0; step < kWordSteps; ++step) {
        const Pair *e = even.pairs + 2 * step, *o = odd.pairs + 2 * step;
        weight_fragments[i * kWordSteps + step] = {e[0], o[0], e[1], o[1]};
      }
    }
    if (kFor == Cores::kBf16 &&
        __builtin_expect(__any_sync(kAllLanes, bf16[0].has_excess() || bf16[1].has_excess()),
                         false)) {
      const Pair even = bf16[0].excess(), odd = bf16[1].excess();
#pragma unroll
      for (uint4& f : weight_fragments) {
        f = {mul_bf16(f.x, even), mul_bf16(f.y, odd), mul_bf16(f.z, even), mul_bf16(f.w, odd)};
      }
    }
#pragma unroll
    for (uint4& f : weight_fragments) pin(f.x), pin(f.y), pin(f.z), pin(f.w);
  }

 private:
  // E4M3 fills only the first two registers.
  template <Cores kFor>
  Vector dequantize_word(int feature, int index) const {
    const uint4 own = codes[feature];
    const u32 words[] = {own.x, own.y, own.z, own.w};
    if (kFor == Cores::kBf16) return bf16[feature].dequantize(words[index]);
    const uint2 bytes = tables[feature].dequantize(words[index]);
    if (kFor == Cores::kE4m3) return {{bytes.x, bytes.y}};
    constexpr u32 kFirstTwo = 0x1404, kLastTwo = 0x3424;
    return {{permute(bytes.x, 0, kFirstTwo), permute(bytes.x, 0, kLastTwo),
             permute(bytes.y, 0, kFirstTwo), permute(bytes.y, 0, kLastTwo)}};
  }
};

// The swizzled layout of one k-block of a warp tile's codes in shared memory. Eight neighbouring
// lanes read two rows of four MX blocks, and flipping bits 0 and 2 of the row spreads those over
// all the banks. With kIsHalves, the eight gate rows come first, and bits 1 and 2 do so.
struct SharedWarpTile {
  // Takes a lane from its even row to its odd one, by XOR.
  static constexpr u32 kOddRow = (kIsHalves ? kHalfTileRows : 1) * kBlockBytes;

  static constexpr u32 offset(u32 block, u32 feature) {
    const u32 flips = kIsHalves ? 2 * block : block % 2 + block / 2 * 4;
    return block * kWarpTileBlockBytes + (feature ^ flips) * kBlockBytes;
  }
  static u32 write_offset() {
    return offset(lane_index() / kWarpTileFeatures, lane_index() % kWarpTileFeatures);
  }
  static u32 read_offset(u32 half = 0) { return offset(index_in_quad(), WarpTile::even_row(half)); }

  // Each lane copies one row of MX block 0 or 1, and of block 2 or 3, or else writes zeros. `to`
  // includes write_offset(), and `step` is a multiple of kWarpTileKBlockBytes.
  static void copy(Shared to, u32 step, const u8* from, u32 k_block, bool exists = true) {
    const u32 block = k_block * kBlocksPerKBlock + lane_index() / kWarpTileFeatures;
    copy_async_or_zero(to + step, from, exists && WarpTile::has_block(block));
    copy_async_or_zero((to ^ offset(2, 0)) + step, from + 2 * kWarpTileBlockBytes,
                       exists && WarpTile::has_block(block + 2));
  }
};

// The max scales of a lane's two weight rows over a range of K. They select each block's look-up
// table, and give the dequant scales that undo the rescale afterwards.
class Dequantizer {
 public:
  Dequantizer() = default;

  Dequantizer(Pair max_scales, Shared tables)
      : max_scales_(max_scales),
        table_of_scale_0_{dot_bytes(max_scales, sizeof(Table), tables),
                          dot_bytes(max_scales, sizeof(Table) << 16, tables)} {}

  // Gives a k-block its tables or bf16 scales. The even row's scale is byte 0 of `scales`, and the
  // odd row's is byte kOddByte.
  template <int kOddByte, Cores kFor = kCores>
  void prepare(WeightKBlock& k_block, u32 scales) const {
    constexpr u32 kTableBack = u8(-int(sizeof(Table))), kFirstTwice = 0x4040, kNextByte = 0x0101;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (kFor != Cores::kBf16) {
        k_block.tables[i] = shared_at<Table>(
            dot_bytes(scales, kTableBack << 8 * kOddByte * i, table_of_scale_0_[i]));
      } else {
        k_block.bf16[i].scale = permute(scales, 0, kFirstTwice + i * kOddByte * kNextByte);
      }
    }
  }

  // Undoes the weights' rescale on a fragment of sums.
  float4 undo_rescale(float4 sums) const {
    if (!kRescalesWeights) return sums;
    const float even = dequant_scale(0), odd = dequant_scale(1);
    return {sums.x * even, sums.y * even, sums.z * odd, sums.w * odd};
  }

 private:
  float dequant_scale(int feature) const {
    const int max_scale = u8(max_scales_ >> 16 * feature);
    return max_scale == kNanScale ? __uint_as_float(kFp32Nan) : Table::dequant_scale(max_scale);
  }

  Pair max_scales_;
  Shared table_of_scale_0_[2];
};
