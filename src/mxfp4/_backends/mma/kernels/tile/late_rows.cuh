// Does a staging kernel's work in the main loop, so that a few tokens take one launch. Each thread
// normalises, rotates and rounds the chunks that it has copied, and so needs no barrier first.
//
// A norm's factor commutes with the product. So where bf16 rows need nothing but a norm, the loop
// applies only the gain, and the factor then scales the sums.
#pragma once

#include "activations/norm.cuh"
#include "tile/stage.cuh"

constexpr bool kRoundsRows = kRotates || kFormat != Format::kUnquantized;
constexpr bool kHasLateRows = !kIsStaged && (kNormalizes || kRoundsRows);
static_assert(!kHasLateRows || Type::INPUT == Type::kBf16 || Type::INPUT == Type::kFp16);

class LateRows {
  static constexpr bool kScalesSums =
      !kRoundsRows && Type::INPUT == Type::kBf16 && Type::GAIN == Type::kBf16;
  // Each warp's sum of squares for each token lies at the end of shared memory.
  static constexpr int kBytes = kWarps * kTokens * sizeof(float), kOffset = SHARED_BYTES - kBytes;
  static_assert(kIsStaged || !kNormalizes || kTeams * kTeamBytes <= kOffset);

 public:
  // The whole CTA must call.
  void start(const Activations& x, u32 first_row, u32 k_block) {
    rule_carry_ = x.rule_carry;
    if (kNormalizes) find_factors(x, first_row, k_block);
  }

  // The whole warp must call.
  void prepare(const TokenRows& tokens, Shared stage, u32 next_k_block) {
#pragma unroll
    for (int i = 0; i < TokenRows::kCopies; ++i) {
      // Neighbouring lanes share an MX block, so they all take part.
      if (!(kScalesSums ? tokens.has(i) : __any_sync(kAllLanes, tokens.has(i)))) break;
      uint4& chunk = shared_at<uint4>(tokens.own_place(stage, i));
      const uint4 bits = prepared({{tokens.has(i) ? chunk : uint4{}}}, factors_[i]);
      if (tokens.has(i)) chunk = bits;
    }
    if (kNormalizes) load_gain(next_k_block);
  }

  static void finish(Sums& sums) {
#pragma unroll
    for (int fragment = 0; fragment < kFragments && kScalesSums; ++fragment) {
      const u32 token = fragment * kFragmentTokens + 2 * index_in_quad();
      const float2 factors = {factor(token % kTokens), factor((token + 1) % kTokens)};
#pragma unroll
      for (auto& of_warp_tile : sums) scale_tokens(of_warp_tile[fragment], factors);
    }
  }

 private:
  // It reads whole rows, since the CTA may multiply only a part of K.
  void find_factors(const Activations& x, u32 first_row, u32 k_block) {
    gains_ = x.gain;
    load_gain(k_block);
    float squares[kTokens] = {};
#pragma unroll 2
    for (u32 first = 0; first < kBlocks * kBlockVectors; first += kThreads) {
#pragma unroll
      for (int token = 0; token < kTokens; ++token) {
        PieceReader<Type::INPUT, 1, false> reader(x, first_row + token, first + threadIdx.x);
        reader.load();
        squares[token] += reader.squares();
      }
    }
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      const float sum = sum_across_lanes<kWarpSize>(squares[token]);
      if (lane_index() == 0) entry(threadIdx.x / kWarpSize, token) = sum;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < TokenRows::kCopies && !kScalesSums; ++i) {
      factors_[i] = factor(TokenRows::own_row(i) % kTokens);
    }
  }

  uint4 prepared(RawVector<Type::INPUT> chunk, float factor) const {
    const uint4 x = chunk.bits[0], g = gain_[0].bits[0];
    if (kScalesSums) {
      return {mul_bf16(x.x, g.x), mul_bf16(x.y, g.y), mul_bf16(x.z, g.z), mul_bf16(x.w, g.w)};
    }
    Vector vectors[] = {{x.x, x.y, x.z, x.w}};
    if constexpr (kNormalizes) {
      normalize<kTileInput>({chunk}, gain_, factor, vectors);
    } else if constexpr (kRotates || Type::INPUT != Type::kBf16) {
      float values[kVectorValues];
      chunk.to_floats(values);
      to_vectors<Type::INPUT>(values, vectors);
    }
    round_in_place(vectors, rule_carry_);
    const Pair* pairs = vectors[0].pairs;
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }

  static float& entry(u32 warp, u32 token) {
    return shared_at<float>(shared_base() + kOffset + (token * kWarps + warp) * sizeof(float));
  }

  static float factor(u32 token) {
    float squares = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) squares += entry(warp, token);
    return norm_factor(squares);
  }

  void load_gain(u32 k_block) {
    const u32 vector = k_block * kVectorsPerKBlock + TokenRows::own_chunk();
    gain_[0].load(gains_ + vector * kVectorBytes<Type::GAIN>, vector < kBlocks * kBlockVectors);
  }

  const u8* gains_;
  RawVector<Type::GAIN> gain_[1];
  float factors_[TokenRows::kCopies];  // of this thread's rows
  Pair rule_carry_;
};
