// W4A4, on exact integer block sums.
//
// Twice an element is an integer, so a block's dot product is an integer, times a `unit` that comes
// from the activations' scale, times the weight's scale. The sum starts at the bits of the float
//
//   magic = 1.5 * 2^23 * unit
//
// whose last bit is worth one unit. Read as a float, it therefore ends as magic + dot * unit. One
// subtraction and one multiply-add finish the block, with no conversion.
#pragma once

#include "format/quantize.h"
#include "weights/weights.h"

struct IntegerProduct {
  // A k-tile is the blocks that are summed in registers before they join the total.
  static constexpr int kBlocksPerKTile = 16;
  // The low nibbles of a word of codes are one operand, and the high ones another.
  static constexpr int kOperandsPerWord = 2;

  struct StagedKTile {
    // Signed bytes: the even elements of each block, then the odd.
    u32 integers[kOperandsPerWord][kBlocksPerKTile][kBlockWords];
    u32 seeds[kBlocksPerKTile];  // the bits of magic, less what the weights' bias will add
    float magics[kBlocksPerKTile];
  };

  // Stages `count` blocks of a row. False if magic would overflow for one of them.
  static bool stage(const Activations& x, i64 row, i64 first_block, int count,
                    StagedKTile& staged) {
    Words codes[kBlocksPerKTile / kQuads] = {};
    u8 scales[kBlocksPerKTile] = {};
    read_quantized(x, row, first_block, count, reinterpret_cast<u8*>(codes), scales);

    Words excesses[kBlocksPerKTile / kQuads];  // what the weights' bias will add, for each word
    UNROLL for (int i = 0; i < kBlocksPerKTile / kQuads; ++i) {
      const Words even = subtract_bytes(biased_integers(codes[i]), bias());
      const Words odd = subtract_bytes(biased_integers(codes[i] >> kCodeBits), bias());
      store(staged.integers[0] + i * kQuads, even);
      store(staged.integers[1] + i * kQuads, odd);
      excesses[i] = dot(bias(), add_bytes(even, odd));
    }
    UNROLL for (int block = 0; block < kBlocksPerKTile; block += kLanes) {
      const Words scale = convert<Words>(load<Vector<u8, kLanes>>(scales + block));
      const Words magic = (scale + kScaleToMagic) << kMantissaBits | kOneAndAHalf;
      store(staged.seeds + block, magic - sum_each_block(excesses + block / kQuads));
      store(staged.magics + block, scale == kNanScale ? broadcast<Words>(kQuietNan) : magic);
    }
    const auto bytes = load<Vector<u8, kBlocksPerKTile>>(scales);
    const auto too_large = Vector<u64, 2>((bytes > kLargestScale) & (bytes != kNanScale));
    return !(too_large[0] | too_large[1]);
  }

  using Operand = Words;
  using Decoded = DecodedBlock<Operand, kOperandsPerWord>;

  INLINE static Operand decode(Words codes, int step, Floats) {
    return biased_integers(codes >> step * kCodeBits);
  }

  template <int kRows, class KTile, class WeightBlock>
  INLINE static void accumulate(Floats (&sums)[kRows][kTileVectors], const KTile* x, int block,
                                const WeightBlock& weights) {
    // One row has too few sums to hide the multiplies' latency, so it gets one for each step.
    constexpr int kChains = kRows == 1 ? kOperandsPerWord : 1;
    const auto seed = [=](int row) { return broadcast<Words>(x[row].seeds[block]); };
    BlockSum dots[kRows][kTileVectors][kChains];
    UNROLL for (int word = 0; word < kBlockWords; ++word) {
      UNROLL for (int step = 0; step < kOperandsPerWord; ++step) {
        const Operand w[] = {weights.operand(word, step, 0), weights.operand(word, step, 1)};
        UNROLL for (int row = 0; row < kRows; ++row) {
          const Words integers = broadcast<Words>(x[row].integers[step][block][word]);
          UNROLL for (int v = 0; v < kTileVectors; ++v) {
            BlockSum& sum = dots[row][v][step % kChains];
            if (word == 0 && step < kChains) {
              sum.start(step ? Words{} : seed(row), w[v], integers);
            } else {
              sum.add(w[v], integers);
            }
          }
        }
      }
    }
    UNROLL for (int row = 0; row < kRows; ++row) {
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        Words bits = dots[row][v][0].finish(seed(row));
        if constexpr (kChains > 1) bits += dots[row][v][1].finish(Words{});
        sums[row][v] += (Floats(bits) - x[row].magics[block]) * weights.scales[v];
      }
    }
  }

 protected:
  using Bytes = Vector<u8, sizeof(Words)>;

  INLINE static Words add_bytes(Words a, Words b) { return Words(Bytes(a) + Bytes(b)); }
  INLINE static Words subtract_bytes(Words a, Words b) { return Words(Bytes(a) - Bytes(b)); }
  INLINE static Words bias() { return Words(broadcast<Bytes>(u8(kIntegerBias))); }

  // In each lane, the four products of an unsigned and a signed byte, summed.
  INLINE static Words dot(Words unsigned_bytes, Words signed_bytes) {
    BlockSum sum;
    sum.start(Words{}, unsigned_bytes, signed_bytes);
    return sum.finish(Words{});
  }

  // Lane i gets the sum of the words of block i.
  INLINE static Words sum_each_block(const Words* blocks) {
    return reduce_runs<kBlockWords>(blocks, [](Words a, Words b) { return a + b; });
  }

 private:
  // The unit is a quarter of the scale, since both operands were doubled.
  static constexpr u32 kScaleToMagic = kMantissaBits - 2;
  static constexpr u32 kOneAndAHalf = 1 << (kMantissaBits - 1);
  static constexpr int kLargestScale = 2 * kExponentBias - kScaleToMagic;
};
