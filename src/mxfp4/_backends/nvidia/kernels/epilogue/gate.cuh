// The epilogue of a gated product: adds the bias, applies the gate and stores the result.
//
// Gate and up rows alternate, so a lane's fragment holds both inputs of one output for two tokens,
// and a warp tile makes one vector (8 values) of each token.
#pragma once

#include "activations/tiles.cuh"
#include "epilogue/epilogue.cuh"
#include "epilogue/gate_functions.cuh"

// With kStages, it writes rows as stage_picks would for the bf16 tensor cores (see gather.cuh), so
// that the second product can follow at once. In W4A8, each pair then has a scale of its own. With
// kInTiles too, it writes tiles as stage_tiles would. Otherwise the rows are plain.
template <bool kStages, bool kInTiles = false>
class GateEpilogue {
  static constexpr int kOutputs = kFeatures / 2;
  static constexpr int kRowValues = kStages ? round_up(kOutputs, kValuesPerKBlock) : kOutputs;
  static constexpr int kValueBytes = value_bytes(Type::OUTPUT);
  // Two lanes swap values, so that each stores a pair for one token. Staged pairs lie four apart.
  static constexpr int kPartnerQuad = kStages ? 4 : 1;
  static_assert(!kStages || (kCores == Cores::kBf16 && kFormat != Format::kMxfp4));

 public:
  GateEpilogue(const Operands& operands, u32 warp_tile, int first_token, int end_token)
      : out_(operands.out),
        rule_carry_(operands.x.rule_carry),
        vector_(StoredTile(warp_tile).place_of_outputs()),
        first_fragment_(first_token / kFragmentTokens) {
    const int token = first_token + 2 * index_in_quad() + takes_odd_token();
    tokens_left_ = warp_tile < kNumWarpTiles ? max(end_token - token, 0) : 0;
    first_ = out_.values + i64(token) * kTokenBytes + offset_of_output(token);
    pin(tokens_left_), pin(first_);
  }

  void load_bias() {
    if (Type::BIAS == Type::kNone) return;
    const u32 output = min(vector_, kNumWarpTiles - 1) * kVectorValues + quad_index();
    bias_ = {
        load_float<Type::BIAS>(out_.bias, BIAS_IS_HALVES ? output : 2 * output),
        load_float<Type::BIAS>(out_.bias, BIAS_IS_HALVES ? kOutputs + output : 2 * output + 1)};
  }

  Residual load_residual(int fragment) const {
    Residual residual;
    const bool exists = fragment * kFragmentTokens < tokens_left_;
    residual.of_token[0].load<Type::OUTPUT, true>(out_, place(fragment), exists, exists);
    return residual;
  }

  // The whole warp must call.
  void store(int fragment, float4 sums, const Residual& residual = {}) const {
    if (Type::BIAS != Type::kNone) add_to(sums, {bias_.x, bias_.x, bias_.y, bias_.y});
    const float even = apply_gate(sums.x, sums.z), odd = apply_gate(sums.y, sums.w);
    const bool exists = fragment * kFragmentTokens < tokens_left_;
    Pair pair;
    if constexpr (kResidual == Type::kNone && Type::OUTPUT != Type::kFp32) {
      const Pair own = round_to<Type::OUTPUT>(even, odd);
      const Pair partners = __shfl_xor_sync(kAllLanes, own, 4 * kPartnerQuad);
      constexpr u32 kEvenToken = 0x5410, kOddTokenSwapped = 0x3276;
      pair = permute(own, partners, takes_odd_token() ? kOddTokenSwapped : kEvenToken);
    } else {
      const float given = takes_odd_token() ? even : odd;
      const float taken = __shfl_xor_sync(kAllLanes, given, 4 * kPartnerQuad);
      float2 values = takes_odd_token() ? float2{taken, odd} : float2{even, taken};
      residual.of_token[0].add_to(values.x, values.y);
      if constexpr (Type::OUTPUT == Type::kFp32) {
        if (exists) *reinterpret_cast<float2*>(place(fragment)) = values;
        return;
      }
      pair = round_to<Type::OUTPUT>(values.x, values.y);
    }
    if constexpr (kStages && kFormat == Format::kFp8) {
      pair = Fp8Quantizer(larger_magnitude(pair), rule_carry_).rounded(pair);
    }

    Pair* to = reinterpret_cast<Pair*>(place(fragment));
    if (exists) *to = pair;
    // The next word of a slot is the next block's. Those beyond the last meet zero weights, but
    // must not be NaN.
    constexpr int kPaddingBlocks = (kRowValues - kOutputs) / kBlockValues;
#pragma unroll
    for (int block = 1; block <= kPaddingBlocks; ++block) {
      if (exists && vector_ + kBlockVectors >= kNumWarpTiles) to[block] = 0;
    }
  }

 private:
  static constexpr int kTokenBytes = kInTiles ? kSubtileRowBytes : kRowValues * kValueBytes;

  static bool takes_odd_token() { return quad_index() & kPartnerQuad; }

  // From the token's place in a row, or in its token tile's first subtile.
  u32 offset_of_output(u32 token) const {
    if (!kStages) return (vector_ * kVectorValues + quad_index() / 2 * 2) * kValueBytes;
    const u32 tokens = kInTiles ? out_.tile_tokens : 1;
    const u32 swizzle = kInTiles ? token % kSubtileSlots : 0;
    const u32 first_word = vector_offset<Cores::kBf16>(tokens, 0, vector_ % kVectorsPerKBlock);
    return vector_ / kVectorsPerKBlock * tile_bytes(tokens) +
           (first_word ^ (quad_index() % kPartnerQuad ^ swizzle) * kSlotBytes);
  }

  u8* place(int fragment) const {
    u8* in_rows = first_ + u64(fragment * kFragmentTokens) * kTokenBytes;
    if (!kInTiles) return in_rows;
    // Each earlier token tile has all its other subtiles in between.
    constexpr u32 kOtherSubtiles = ceil_div(kOutputs, kValuesPerKBlock) * kSubtiles - 1;
    const u32 token_tile = __umulhi(2 * (first_fragment_ + fragment), out_.tile_reciprocal);
    return in_rows + u64(token_tile * out_.tile_tokens) * (kOtherSubtiles * kSubtileRowBytes);
  }

  const Output out_;
  Pair rule_carry_;
  u32 vector_, first_fragment_, tokens_left_;
  u8* first_;
  float2 bias_;
};
