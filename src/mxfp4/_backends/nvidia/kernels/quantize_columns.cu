// The quantiser for matrices that are stored by columns. Two lanes share an MX block, as ever, so a
// warp reads 16 neighbouring rows at each place along K. A CTA takes kRows rows of kBlocks blocks.
#include "activations/activations.cuh"
#include "format/codes.cuh"

struct ColumnOperands {
  const u8* x;  // [matrices, K, rows]
  uint2* codes;
  u8* scales;
  u32 rows, blocks;
  Pair rule_carry;
};

constexpr int kRows = ROWS, kBlocks = BLOCKS;
constexpr int kLaneValues = HalfBlock::kVectors * kVectorValues;

extern "C" __global__ void __launch_bounds__(kRows * kBlocks * HalfBlock::kLanes)
    quantize_columns(const __grid_constant__ ColumnOperands call) {
  // CTAs go along K first, so that L2 gathers whole lines of their output.
  const u32 across = ceil_div(call.blocks, kBlocks), down = ceil_div(call.rows, kRows);
  const u32 pair = threadIdx.x / HalfBlock::kLanes, half_index = threadIdx.x % HalfBlock::kLanes;
  const u32 block = blockIdx.x % across * kBlocks + pair / kRows;
  const u32 row = blockIdx.x / across % down * kRows + pair % kRows;
  const u64 matrix = blockIdx.x / across / down;
  const bool exists = row < call.rows && block < call.blocks;
  const u64 column = (matrix * call.blocks + block) * kBlockValues + half_index * kLaneValues;
  constexpr u64 kBytes = value_bytes(Type::INPUT);
  const u8* from = call.x + (exists ? column * call.rows + row : 0) * kBytes;
  await_predecessor();
  release_successor();

  float values[kLaneValues];
#pragma unroll
  for (int i = 0; i < kLaneValues; ++i) {
    // Through L1, where neighbouring warps find the rest of each line.
    const u8* value = from + i * kBytes * call.rows;
    values[i] = Type::INPUT == Type::kFp32
                    ? *reinterpret_cast<const float*>(value)
                    : widen<Type::INPUT>(*reinterpret_cast<const u16*>(value));
  }
  Vector vectors[HalfBlock::kVectors];
  to_vectors<Type::INPUT>(values, vectors);
  const HalfBlock half(vectors, call.rule_carry);
  if (!exists) return;
  const u64 place = (matrix * call.rows + row) * call.blocks + block;
  call.codes[place * HalfBlock::kLanes + half_index] = half.codes;
  if (half_index == 0) call.scales[place] = half.scale;
}
