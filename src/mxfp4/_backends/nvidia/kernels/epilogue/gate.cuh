// The epilogue of the experts' first product: adds the bias, applies SwiGLU and stores the result.
//
// Gate and up rows alternate, so a lane's fragment holds both inputs of one output for two tokens,
// and a warp tile makes one vector (8 values) of each token.
#pragma once

#include "activations/tiles.cuh"
#include "epilogue/epilogue.cuh"

inline float swiglu(float gate, float up) {
  constexpr float kAlpha = ALPHA, kLimit = LIMIT, kUpOffset = UP_OFFSET;  // a limit of 0 is none
  constexpr float kLog2E = 0x1.715476p0f;
  if (kLimit > 0) gate = min_or_nan(gate, kLimit), up = max_or_nan(min_or_nan(up, kLimit), -kLimit);
  return gate * base_2_sigmoid(gate * (kAlpha * kLog2E)) * (kUpOffset == 0 ? up : up + kUpOffset);
}

// With kStages, it writes rows as stage_picks would for the bf16 tensor cores (see gather.cuh), so
// that the second product can follow at once. In W4A8, each pair then has a scale of its own.
// Otherwise the rows are plain.
template <bool kStages>
class GateEpilogue {
  static constexpr int kOutputs = kFeatures / 2;
  static constexpr int kRowValues = kStages ? round_up(kOutputs, kValuesPerKBlock) : kOutputs;
  static constexpr int kValueBytes = sizeof(u16);
  // Two lanes swap values, so that each stores a pair for one token. Staged pairs lie four apart.
  static constexpr int kPartnerQuad = kStages ? 4 : 1;
  static_assert(!kStages || (kCores == Cores::kBf16 && kFormat != Format::kMxfp4));

 public:
  GateEpilogue(const Operands& operands, u32 warp_tile, int first_token, int end_token)
      : bias_source_(operands.out.bias), rule_carry_(operands.x.rule_carry), warp_tile_(warp_tile) {
    const int token = first_token + 2 * index_in_quad() + takes_odd_token();
    tokens_left_ = warp_tile < kNumWarpTiles ? max(end_token - token, 0) : 0;
    first_ = operands.out.values + i64(token) * (kRowValues * kValueBytes) + offset_in_row();
    pin(tokens_left_), pin(first_);
  }

  void load_bias() {
    if (Type::BIAS == Type::kNone) return;
    const u32 output = min(warp_tile_, kNumWarpTiles - 1) * kVectorValues + quad_index();
    bias_ = {
        load_float<Type::BIAS>(bias_source_, BIAS_IS_HALVES ? output : 2 * output),
        load_float<Type::BIAS>(bias_source_, BIAS_IS_HALVES ? kOutputs + output : 2 * output + 1)};
  }

  // The whole warp must call.
  void store(int fragment, float4 sums) const {
    if (Type::BIAS != Type::kNone) add_to(sums, {bias_.x, bias_.x, bias_.y, bias_.y});
    const Pair own = round_to<Type::OUTPUT>(swiglu(sums.x, sums.z), swiglu(sums.y, sums.w));
    const Pair partners = __shfl_xor_sync(kAllLanes, own, 4 * kPartnerQuad);
    constexpr u32 kEvenToken = 0x5410, kOddTokenSwapped = 0x3276;
    Pair pair = permute(own, partners, takes_odd_token() ? kOddTokenSwapped : kEvenToken);
    if constexpr (kStages && kFormat == Format::kFp8) {
      pair = Fp8Quantizer(larger_magnitude(pair), rule_carry_).rounded(pair);
    }

    const u32 step = fragment * kFragmentTokens;
    Pair* to = reinterpret_cast<Pair*>(first_ + u64(step) * (kRowValues * kValueBytes));
    if (step < tokens_left_) *to = pair;
    // The next word of a slot is the next block's. Those beyond the last meet zero weights, but
    // must not be NaN.
    constexpr int kPaddingBlocks = (kRowValues - kOutputs) / kBlockValues;
#pragma unroll
    for (int block = 1; block <= kPaddingBlocks; ++block) {
      if (step < tokens_left_ && warp_tile_ + kBlockVectors >= kNumWarpTiles) to[block] = 0;
    }
  }

 private:
  static bool takes_odd_token() { return quad_index() & kPartnerQuad; }

  u32 offset_in_row() const {
    if (!kStages) return (warp_tile_ * kVectorValues + quad_index() / 2 * 2) * kValueBytes;
    return warp_tile_ / kVectorsPerKBlock * (kValuesPerKBlock * kValueBytes) +
           vector_offset<Cores::kBf16>(1, 0, warp_tile_ % kVectorsPerKBlock) +
           quad_index() % kPartnerQuad * kSlotBytes;
  }

  const u8* bias_source_;
  Pair rule_carry_;
  u32 warp_tile_, tokens_left_;
  u8* first_;
  float2 bias_;
};
