// The stand-alone quantiser. It writes the plain or the shuffled layout, the latter padded with
// zeros. Given MXFP4 already, it only rearranges it.
//
// A workgroup takes one k-tile of one tile pair. K is a run-time argument here.
#include "quantizer.hpp"

constexpr u32 kThreads = THREADS;
constexpr bool kShuffled = SHUFFLED;
constexpr u32 kPassTokens = kThreads / kVectorsPerKTile;
constexpr u32 kPasses = kPairRows / kPassTokens;
static_assert(kPasses * kPassTokens == kPairRows);

DEVICE void store(const ShuffledMatrix& to, u32 token, u32 vector, QuantizedVector quantized) {
  const u32 block = vector / kVectorsPerBlock, word = vector % kVectorsPerBlock;
  if constexpr (kShuffled) {
    if (token < round_up(to.rows, kMfmaRows) && block < to.blocks) {
      reinterpret_cast<u32*>(to.codes_at(token, block))[word] = quantized.codes;
    }
    if (word == 0) *to.scale_at(token, block) = quantized.scale;
  } else if (token < to.rows && block < to.blocks) {
    const u64 index = u64(token) * to.blocks + block;
    reinterpret_cast<u32*>(to.data.codes + index * kBlockBytes)[word] = quantized.codes;
    if (word == 0) to.data.scales[index] = quantized.scale;
  }
}

KERNEL(kThreads) void quantize(const Operands operands) {
  const Activations& x = operands.x;
  const ShuffledMatrix to = {operands.quantized_x, x.tokens, x.blocks};
  const u32 first_token = workgroup_index() / to.k_tiles() * kPairRows;
  const u32 vector =
      workgroup_index() % to.k_tiles() * kVectorsPerKTile + thread_index() % kVectorsPerKTile;
  const auto token = [](u32 pass) {
    return pass * kPassTokens + thread_index() / kVectorsPerKTile;
  };

  const VectorReader<Type::INPUT, kPairRows> reader(x, first_token, x.blocks);
  InputVector<Type::INPUT> vectors[kPasses];
#pragma unroll
  for (u32 pass = 0; pass < kPasses; ++pass) vectors[pass] = reader.load(token(pass), vector);
  keep_order();
#pragma unroll
  for (u32 pass = 0; pass < kPasses; ++pass) {
    store(to, first_token + token(pass), vector, quantize_vector(vectors[pass], x.rule_carry));
  }
}
