// amx_product.h for a single row, where decoding is nearly all the work.
//
// Weights and activations swap roles in the instruction, which gives the same bits. A vector then
// holds one block of one column, so the weights need no transposing, and the scale only chooses a
// table:
//
//                     | activations 2 |      a pair in each row
//     | weights 3 |   | sums 0        |
//     | weights 4 |   | sums 1        |
#pragma once

#include "products/amx_product.h"

struct AmxRowProduct : AmxProduct {};

template <>
class Microkernel<AmxRowProduct> : public AmxMicrokernel<AmxRowProduct> {
 public:
  static constexpr int kMostRows = 1, kRowsReadPastEnd = 0;

  explicit Microkernel(i64 /* most_rows */) {
    const TileShape sums = {kLanes, sizeof(float)}, x = {AmxProduct::kBlockPairs, sizeof(u32)},
                    weights = {kLanes, AmxProduct::kBlockRowBytes};
    configure_tile_registers({sums, sums, x, weights, weights});
  }

  template <class AfterTile>
  INLINE static void multiply_folded(const StagedKTile* x, int /* rows */,
                                     const WeightTile& weight_tile, const WeightTile& next,
                                     TileRow* totals, bool first, const AfterTile& after_tile) {
    const int blocks = weight_tile.blocks();
    next.prefetch_scales();
    alignas(kCacheLineBytes) Column ring[kRingBlocks][kTileColumns];
    zero_tile<kSums>();
    zero_tile<kSums + 1>();
    DO_NOT_UNROLL for (int ahead = 0; ahead < blocks + kBlocksAhead; ++ahead) {
      if (ahead < blocks) decode(weight_tile, ahead, ring[ahead % kRingBlocks]);
      if (const int block = ahead - kBlocksAhead; block >= 0) {
        const Column* columns = ring[block % kRingBlocks];
        load_tile<kActivations>(x->values[block], sizeof(u32));
        load_tile<kWeights>(columns, sizeof(Column));
        add_tile_products<kSums, kWeights, kActivations>();
        load_tile<kWeights + 1>(columns + kLanes, sizeof(Column));
        add_tile_products<kSums + 1, kWeights + 1, kActivations>();
      }
    }
    TileRow sums;
    store_tile<kSums>(&sums[0], sizeof(float));
    store_tile<kSums + 1>(&sums[1], sizeof(float));
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      const Floats sum = Floats(shuffle<row_of_lane>(Words(sums[v])));
      (*totals)[v] = first ? sum : (*totals)[v] + sum;
    }
    after_tile(0, 1);
  }

 private:
  using Column = u32[AmxProduct::kBlockPairs];

  // As in amx_product.h, but a block takes less time here.
  static constexpr int kBlocksAhead = 3, kRingBlocks = kBlocksAhead + 1;
  // The first register of each kind.
  static constexpr int kSums = 0, kActivations = 2, kWeights = 3;

  INLINE static void decode(const WeightTile weight_tile, int block, Column* columns) {
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        const int row = v * kLanes + lane;
        if (row % kLineBlocks == 0) weight_tile.prefetch_beyond(row, block);
        AmxProduct::decode_row(weight_tile.codes_of(row, block), weight_tile.scale_of(row, block),
                               columns[row]);
      }
    }
  }
};
