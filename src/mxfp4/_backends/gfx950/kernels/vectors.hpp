// Reads activations, and rotates them.
//
// A lane takes a vector: the 8 values that make one word of codes. Four neighbouring lanes have a
// block, and half a wave has one k-tile of one token.
#pragma once

#include "shuffled.hpp"

constexpr u32 kVectorValues = 8, kVectorWords = kVectorValues / 2;
constexpr u32 kVectorsPerBlock = kBlockValues / kVectorValues;
constexpr u32 kVectorsPerKBlock = kBlocksPerKBlock * kVectorsPerBlock;
constexpr u32 kVectorsPerKTile = kBlocksPerKTile * kVectorsPerBlock;

using VectorFloats = Vector<float, kVectorValues>;

template <Type kType>
struct InputVector {
  using Values = Vector<Element<kType>, kVectorValues>;
  static constexpr u32 kBytes = sizeof(Values), kPieces = kBytes / sizeof(Words4);
  Words4 pieces[kPieces];

  static DEVICE InputVector rounded(VectorFloats floats) {
    return bit_cast<InputVector>(__builtin_convertvector(floats, Values));
  }
  DEVICE VectorFloats floats() const {
    return __builtin_convertvector(bit_cast<Values>(*this), VectorFloats);
  }
};

template <>
struct InputVector<Type::kMxfp4> {
  static constexpr u32 kBytes = sizeof(u32);
  u32 codes, scale;
};

// Reads vectors from `first_row` on. What does not exist, or lies past `end_block`, is zeros.
template <Type kType>
DEVICE InputVector<kType> load_vector(const Activations& x, u32 first_row, u32 end_block, u32 row,
                                      bool row_exists, u32 vector_in_row) {
  constexpr u32 kBytes = InputVector<kType>::kBytes;
  const u32 block = vector_in_row / kVectorsPerBlock;
  const bool exists = row_exists & (block < end_block);
  const Buffer values(x.values + u64(first_row) * x.row_bytes, Buffer::kNowhere);
  const u32 at = exists ? row * x.row_bytes + vector_in_row * kBytes : Buffer::kNowhere;
  InputVector<kType> vector;
  if constexpr (kType == Type::kMxfp4) {
    const Buffer scales(x.scales + u64(first_row) * x.blocks, Buffer::kNowhere);
    vector.codes = values.word(at);
    vector.scale = scales.byte(exists ? row * x.blocks + block : Buffer::kNowhere);
  } else {
#pragma unroll
    for (u32 i = 0; i < vector.kPieces; ++i) {
      vector.pieces[i] = values.words4(at + i * sizeof(Words4));
    }
  }
  return vector;
}

constexpr Type rotated_type(Type type, bool is_rotated) {
  return is_rotated && type != Type::kBf16 ? Type::kFp32 : type;
}

// The 32-wide Hadamard rotation, bit for bit as _core/rotation.py specifies it. All four lanes of a
// block must call this together.
template <bool kRotates, Type kType>
DEVICE InputVector<rotated_type(kType, kRotates)> rotated_if(const InputVector<kType>& vector) {
  if constexpr (kRotates) {
#pragma clang fp contract(off)
    constexpr float kNormalizer = 0x1.6a09e6p-3f;
    VectorFloats values = vector.floats();
#pragma unroll
    for (u32 stride = 1; stride < kVectorValues; stride *= 2) {
      const VectorFloats old = values;
#pragma unroll
      for (u32 i = 0; i < kVectorValues; ++i) {
        values[i] = i & stride ? old[i ^ stride] - old[i] : old[i] + old[i ^ stride];
      }
    }
    unrolled<2>([&](auto level) INLINE {
      constexpr u32 kDistance = 1 << level;
      const float sign = lane_index() & kDistance ? -1 : 1;
#pragma unroll
      for (u32 i = 0; i < kVectorValues; ++i) {
        const float own = values[i];
        const float other = bit_cast<float>(from_quad_partner<kDistance>(bit_cast<u32>(own)));
        values[i] = __builtin_fmaf(own, sign, other);
      }
    });
    return InputVector<rotated_type(kType, true)>::rounded(values * kNormalizer);
  } else {
    return vector;
  }
}
