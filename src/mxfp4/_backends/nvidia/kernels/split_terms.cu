// Splits some rows of float32 activations into bf16 terms, as [terms, rows, K], after any rotation.
// Rows past the last token are zeros. A thread takes one vector.
#include "format/terms.cuh"

struct TermOperands {
  Activations x;
  uint4* terms;
  u32 first_token, rows, blocks;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    split_terms(const __grid_constant__ TermOperands call) {
  const u32 index = blockIdx.x * THREADS + threadIdx.x, row_vectors = call.blocks * kBlockVectors;
  const VectorReader<Type::INPUT> reader(
      call.x, call.blocks, call.first_token + index / row_vectors, index % row_vectors);
  await_predecessor();
  release_successor();
  float values[kVectorValues];
  reader.read_floats(0, values);
  if (kRotates) rotate_block(values);
  if (index >= call.rows * row_vectors) return;
#pragma unroll
  for (int i = 0; i < TERMS; ++i) {
    const auto [pairs] = take_term(values);
    call.terms[i * call.rows * row_vectors + index] = {pairs[0], pairs[1], pairs[2], pairs[3]};
  }
}
