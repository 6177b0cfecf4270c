// The RMS norm in front of a product: x * rsqrt(mean(x^2) + eps) * gain, rounded to x's type.
//
// A kernel loads its share of a token, adds up the squares with whoever holds the rest, and then
// normalises that share. All that follows is as without a norm.
#pragma once

#include "activations/activations.cuh"
#include "weights/weights.cuh"

inline float norm_factor(float squares) { return rsqrtf(squares / SHAPE_K + float(EPS)); }

// Extends a sum to kLanes lanes that lie kStride apart, which all get the same bits.
template <int kLanes, int kStride = 1>
inline float sum_across_lanes(float value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) {
    value += __shfl_xor_sync(kAllLanes, value, step * kStride);
  }
  return value;
}

// A vector in registers, as it lay in memory.
template <Type kType>
struct RawVector {
  uint4 bits[value_bytes(kType) / sizeof(u16)];

  void load(const u8* address, bool exists) {
#pragma unroll
    for (int i = 0; i < sizeof(bits) / sizeof(uint4); ++i) {
      bits[i] = exists ? reinterpret_cast<const uint4*>(address)[i] : uint4{};
    }
  }

  void to_floats(float (&values)[kVectorValues]) const {
    load_floats<kType>(reinterpret_cast<const u8*>(bits), values);
  }
};

// With kRounds, the values are rounded to x's type.
template <bool kRounds>
inline void apply_norm(const RawVector<Type::INPUT>& x, const RawVector<Type::GAIN>& gain,
                       float factor, float (&values)[kVectorValues]) {
  float gains[kVectorValues];
  x.to_floats(values), gain.to_floats(gains);
#pragma unroll
  for (int i = 0; i < kVectorValues; ++i) values[i] = values[i] * factor * gains[i];
#pragma unroll
  for (int i = 0; i < kVectorValues && kRounds && Type::INPUT != Type::kFp32; i += 2) {
    const Pair pair = round_to<Type::INPUT>(values[i], values[i + 1]);
    values[i] = widen<Type::INPUT>(pair), values[i + 1] = widen<Type::INPUT>(pair >> 16);
  }
}

// Gives what VectorReader<kAs> would read of the norm's result. The whole warp must call.
template <Type kAs, int kVectors>
inline void normalize(const RawVector<Type::INPUT> (&x)[kVectors],
                      const RawVector<Type::GAIN> (&gain)[kVectors], float factor,
                      Vector (&vectors)[kVectors]) {
  float values[kVectors][kVectorValues];
  if constexpr (kAs == Type::kBf16 && !kRotates) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      apply_norm<false>(x[i], gain[i], factor, values[i]);
#pragma unroll
      for (int j = 0; j < kVectorValues; j += 2) {
        vectors[i].pairs[j / 2] = round_to<Type::INPUT>(values[i][j], values[i][j + 1]);
      }
    }
  } else {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) apply_norm<true>(x[i], gain[i], factor, values[i]);
    to_vectors<kAs>(reinterpret_cast<float (&)[kVectors * kVectorValues]>(values), vectors);
  }
}

// Reads a lane's consecutive vectors of one MX block as VectorReader<kAs> does, through the call's
// norm if it has one. A kernel that is short of registers loads the gain only in finish().
template <Type kAs, int kVectors, bool kHoldsGain = true>
class PieceReader {
  static constexpr Type kInput = Type::INPUT, kGain = Type::GAIN;

 public:
  PieceReader() = default;

  PieceReader(const Activations& x, u32 token, u32 first_vector, u32 end_block = kBlocks)
      : reader_(x, kBlocks, token, first_vector, end_block),
        gain_source_(x.gain + first_vector * kVectorBytes<kGain>) {}

  void prefetch() const {
    reader_.prefetch();
    if (kNormalizes && reader_.is_inside()) prefetch_to_l2(gain_source_);
  }

  // The whole warp must call.
  void load() {
    if constexpr (kNormalizes) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) x_[i].load(reader_.address(i), reader_.is_inside());
      if (kHoldsGain) load_gain();
    } else {
      reader_.read(vectors_);
    }
  }

  float squares() const {
    float sums[2] = {}, values[kVectorValues];
#pragma unroll
    for (const auto& vector : x_) {
      vector.to_floats(values);
#pragma unroll
      for (int i = 0; i < kVectorValues; ++i) sums[i % 2] = fmaf(values[i], values[i], sums[i % 2]);
    }
    return sums[0] + sums[1];
  }

  // The whole warp must call.
  void finish(float factor, Vector (&vectors)[kVectors]) {
    if (kNormalizes && !kHoldsGain) load_gain();
    if constexpr (kNormalizes) {
      normalize<kAs>(x_, gain_, own(factor), vectors);
    } else {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) vectors[i] = vectors_[i];
    }
  }

  // In the place of both load() and finish(), for one vector as floats.
  void read_floats(float factor, float (&values)[kVectorValues]) {
    if (!kNormalizes) return reader_.read_floats(0, values);
    load();
    apply_norm<true>(x_[0], gain_[0], own(factor), values);
  }

 private:
  void load_gain() {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      gain_[i].load(gain_source_ + i * kVectorBytes<kGain>, reader_.is_inside());
    }
  }

  // The factor may be infinite, and padding must stay zero.
  float own(float factor) const { return reader_.is_inside() ? factor : 0; }

  VectorReader<kAs> reader_;
  Vector vectors_[kVectors];  // without a norm
  const u8* gain_source_;
  RawVector<kInput> x_[kVectors];
  RawVector<kGain> gain_[kVectors];
};

// For the rare paths, in which a quad finds a token's factor alone. The whole warp must call.
inline float find_norm_factor(const Activations& x, u32 token) {
  float squares = 0;
#pragma unroll 4
  for (u32 block = 0; block < kBlocks && kNormalizes; ++block) {
    PieceReader<Type::INPUT, 1, false> reader(x, token, block * kBlockVectors + index_in_quad());
    reader.load();
    squares += reader.squares();
  }
  return kNormalizes ? norm_factor(sum_across_lanes<kBlockVectors>(squares)) : 1;
}

// For a token whose factor is known. The whole warp must call.
template <int kVectors>
inline void read_normalized(const Activations& x, u32 token, u32 first_vector, float factor,
                            Vector (&vectors)[kVectors]) {
  PieceReader<Type::INPUT, kVectors> reader(x, token, first_vector);
  reader.load();
  reader.finish(factor, vectors);
}
