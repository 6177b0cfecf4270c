// Converts a matrix, after any rotation, in a launch of its own. It writes one of three layouts:
//
//   kPlain      for mxfp4.quantize
//   kShuffled   for a weight that was not packed, which it only rearranges, and pads with zeros
//   kStaged     for gemm_tiled.hip, in any format. With SORTED, it gathers each slot's token.
//
// A workgroup takes one k-tile of one tile pair. K is a run-time argument here.
#include "formats.hpp"
#include "picks.hpp"

enum class Layout { kPlain, kShuffled, kStaged };

constexpr Layout kLayout = Layout::LAYOUT;
constexpr u32 kThreads = THREADS, kTileTokens = TOKENS;
constexpr bool kSorted = SORTED;
constexpr u32 kPassTokens = kThreads / kVectorsPerKTile;
constexpr u32 kPasses = kPairRows / kPassTokens;
static_assert(kPasses * kPassTokens == kPairRows);

DEVICE void store(const ShuffledMatrix& to, u32 token, u32 vector,
                  QuantizedVector<E2m1> quantized) {
  const u32 block = vector / kVectorsPerBlock, word = vector % kVectorsPerBlock;
  if constexpr (kLayout == Layout::kShuffled) {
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

DEVICE void run(const Operands operands) {
  const Activations& x = operands.x;
  const ShuffledMatrix to = {operands.buffers.staged_x, x.tokens, x.blocks};
  const u32 first = workgroup_index() / to.k_tiles() * kPairRows;
  const u32 vector =
      workgroup_index() % to.k_tiles() * kVectorsPerKTile + thread_index() % kVectorsPerKTile;
  const auto row = [](u32 pass) { return pass * kPassTokens + thread_index() / kVectorsPerKTile; };

  u32 end = x.tokens, sources[kPasses];
  if constexpr (kSorted) {
    const u32 tile = first / kTileTokens;
    if (tile >= uniform_load(operands.picks.tiles)) return;
    end = tile * kTileTokens + SortedTile(operands.picks, tile).count;
    if (first >= end) return;
  }
#pragma unroll
  for (u32 pass = 0; pass < kPasses; ++pass) {
    sources[pass] = kSorted ? operands.picks.sorted_rows[first + row(pass)] : row(pass);
  }
  InputVector<Type::INPUT> vectors[kPasses];
#pragma unroll
  for (u32 pass = 0; pass < kPasses; ++pass) {
    vectors[pass] = load_vector<Type::INPUT>(x, kSorted ? 0 : first, x.blocks, sources[pass],
                                             row(pass) < end - first, vector);
  }
  keep_order();
  unrolled<kPasses>([&](auto pass) INLINE {
    const auto values = rotated_if<ROTATES>(vectors[pass]);
    if constexpr (kLayout == Layout::kStaged) {
      const StagedMatrix<FORMAT, kTileTokens> staged = {to.data, x.blocks};
      staged.store(values, x.rule_carry, first + row(pass), vector);
    } else {
      store(to, first + row(pass), vector, quantize_vector<E2m1>(values, x.rule_carry));
    }
  });
}

KERNEL(quantize, kThreads)
