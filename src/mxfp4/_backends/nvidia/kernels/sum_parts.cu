// Adds float32 matrices in a fixed order, and then the bias. Each counts PART_RATIO times less than
// the last. A thread takes kValues neighbours in a row.
#include "operands.cuh"

struct PartOperands {
  const float* parts;
  const u8* bias;
  u8* out;
  u64 first_output;
  u32 count, part_values, outputs, columns;
};

constexpr int kValues = THREAD_VALUES;

extern "C" __global__ void __launch_bounds__(THREADS)
    sum_parts(const __grid_constant__ PartOperands call) {
  struct alignas(kValues * sizeof(float)) Values {
    float at[kValues];
  };
  const u32 first = (blockIdx.x * THREADS + threadIdx.x) * kValues;
  await_predecessor();
  release_successor();
  if (first >= call.outputs) return;
  float sums[kValues] = {}, significance = 1;
#pragma unroll 4
  for (u64 part = 0; part < call.count; ++part, significance /= PART_RATIO) {
    const Values terms =
        *reinterpret_cast<const Values*>(call.parts + part * call.part_values + first);
#pragma unroll
    for (int i = 0; i < kValues; ++i) sums[i] = fmaf(terms.at[i], significance, sums[i]);
  }
#pragma unroll
  for (int i = 0; i < kValues && Type::BIAS != Type::kNone; ++i) {
    sums[i] += load_float<Type::BIAS>(call.bias, first % call.columns + i);
  }
  store_floats<Type::OUTPUT>(call.out, call.first_output + first, sums);
}
