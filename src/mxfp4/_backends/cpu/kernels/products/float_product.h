// W4A16 and W4A8, in float32, which holds both operands exactly.
//
// W4A4 comes here too when its activations are too large for integer_product.h.
#pragma once

#include "format/quantize.h"
#include "weights/weights.h"

template <int kBlocks>
struct FloatProductOf {
  static constexpr int kBlocksPerKTile = kBlocks;
  // Each nibble of a word of codes is one operand.
  static constexpr int kOperandsPerWord = kWordValues;

  struct StagedKTile {
    float values[kBlocksPerKTile][2][kBlockBytes];  // the even elements of a block, then the odd

    INLINE float operand(int block, int word, int step) const {
      return values[block][step % 2][word * (kWordValues / 2) + step / 2];
    }
  };

  static bool stage(const Activations& x, i64 row, i64 first_block, int count,
                    StagedKTile& staged) {
    if (x.rotate) {
      read_rotated(x, row, first_block, count, staged.values);
      return true;
    }
    with_float_type(x.type, [&](auto type) {
      for (int i = 0; i < count; ++i) {
        const i64 offset = (first_block + i) * kBlockValues * float_bytes(type);
        store(staged.values[i], FloatBlock::of<type()>(x.data + row * x.row_bytes + offset));
      }
    });
    return true;
  }

  static bool stage_quantized(const Activations& x, i64 row, i64 first_block, int count,
                              StagedKTile& staged) {
    u8 codes[kBlocksPerKTile][kBlockBytes], scales[kBlocksPerKTile];
    read_quantized(x, row, first_block, count, reinterpret_cast<u8*>(codes), scales);
    for (int i = 0; i < count; ++i) {
      const float scale = scale_values(broadcast<Words>(u32(scales[i])), 0)[0];
      for (int pair = 0; pair < kBlockBytes; ++pair) {
        staged.values[i][0][pair] = kElements[codes[i][pair] & 0xF] * scale;
        staged.values[i][1][pair] = kElements[codes[i][pair] >> kCodeBits] * scale;
      }
    }
    return true;
  }

  // Calls `change(values)` on all of a block's activations, and keeps what it returns.
  template <class Change>
  INLINE static void change_block(StagedKTile& staged, int block, const Change& change) {
    u8* values = reinterpret_cast<u8*>(staged.values[block]);
    for (u8* at = values; at < values + sizeof staged.values[0]; at += sizeof(Floats)) {
      store(at, change(load<Floats>(at)));
    }
  }

  using Operand = Floats;
  using Decoded = DecodedBlock<Operand, kOperandsPerWord>;

  INLINE static Operand decode(Words codes, int step, Floats scales) {
    return elements(codes, step) * scales;
  }

  template <int kRows, class WeightBlock>
  INLINE static void accumulate(Floats (&sums)[kRows][kTileVectors], const StagedKTile* x,
                                int block, const WeightBlock& weights) {
    DO_NOT_UNROLL for (int word = 0; word < kBlockWords; ++word) {
      UNROLL for (int step = 0; step < kOperandsPerWord; ++step) {
        const Operand w[] = {weights.operand(word, step, 0), weights.operand(word, step, 1)};
        UNROLL for (int row = 0; row < kRows; ++row) {
          const float value = x[row].operand(block, word, step);
          UNROLL for (int v = 0; v < kTileVectors; ++v) sums[row][v] += w[v] * value;
        }
      }
    }
  }
};

using FloatProduct = FloatProductOf<4>;
