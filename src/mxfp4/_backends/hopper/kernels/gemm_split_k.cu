// The dense product for few tokens. split_k.cuh draws how the work is shared out.
#include "epilogue/dense.cuh"
#include "split_k/split_k.cuh"

// A norm's factor commutes with the product, so the main loop need not wait for it. But that would
// change what quantised activations round to, and x times the gain could overflow in fp16.
constexpr bool kScalesSums = kNormalizes && kFormat == Format::kUnquantized && !kRescalesWeights;

extern "C" __global__ void __maxnreg__(MAX_REGISTERS)
    gemm_split_k(const __grid_constant__ Operands operands) {
  extern __shared__ __align__(kSwizzleAtomBytes) u8 shared_memory[];
  const Shared base = shared_address(shared_memory);
  const WarpWork work;
  if (work.first_token >= operands.x.tokens) return;  // the last raster group may be short

  const WarpTile warp_tile(operands.weights, work.warp_tile);
  const Shared stages = work.stages(base);
  const bool prefetches = PREFETCH_K_BLOCKS > 0 && (kFused || !operands.staging.prefetches_weights);
  if (prefetches && work.token_tile == 0 && elect_one()) {
    const u32 k_blocks = min(work.split.size, PREFETCH_K_BLOCKS);
    warp_tile.prefetch(work.split.first, k_blocks,
                       kFused && kRounds == 1 ? k_blocks : work.split.size);
  }
  Stream weights(warp_tile, work.split, work.buffer(base), work.scales(base));
  u32 end_token = operands.x.tokens;
  if (kLiveTokens < kTokens) end_token = min(end_token, work.first_token + kLiveTokens);
  DenseEpilogue epilogue(operands, work.warp_tile, work.first_token, end_token);
  // If it takes few registers, the residual is loaded behind the main loop.
  constexpr bool kHoldsResiduals = kOwnFragments * value_bytes(kResidual) <= 8;
  Residuals residuals;
  auto load_for_epilogue = [&] {
    epilogue.load_bias();
    if (kHoldsResiduals) residuals.load(work, epilogue);
  };

  float4 sums[kFragments] = {};
  if constexpr (kFused) {
    Fused tiles(operands, work.first_token, work.split, stages);
    tiles.prefetch();
    set_up(work, base);
    await_predecessor();
    release_successor();
    tiles.load();
    weights.start();
    load_for_epilogue();
    const Squares squares{base + memory::kSquares};
    constexpr bool kAwaitsSquares = kNormalizes && !kScalesSums;
    if constexpr (kNormalizes) tiles.share_squares(squares);
    if (kAwaitsSquares) weights.find_max_scales(base + memory::kTables);
    if constexpr (kAwaitsSquares) tiles.find_factors(squares);
    tiles.write();
    if (!kAwaitsSquares) weights.find_max_scales(base + memory::kTables);
    multiply(tiles.made(), weights, work, [&] { work.publish_tiles(); }, sums);
    if constexpr (kScalesSums) squares.apply(sums);
    if constexpr (kLiveTokens < kTokens) keep_tokens(sums[0], end_token - work.first_token);
  } else {
    const Staged tiles(operands, work.token_tile, work.split, stages,
                       base + memory::kTileBarriers + work.split_in_cta * Staged::kBarriersBytes,
                       work.warp_in_split == 0);
    tiles.init_barriers();
    set_up(work, base);
    // With per-token scales, the staging kernel lets this one launch only after its own wait, so
    // the weights are safe to read already. Otherwise it may launch before that wait.
    constexpr bool kEarlyWeights = kPerTokenScales;
    if (kEarlyWeights) weights.start(), weights.find_max_scales(base + memory::kTables);
    await_predecessor();
    release_successor();
    // ptxas would hold these copies back until the weights' scales had arrived. Only the first goes
    // ahead of the weights, which would otherwise queue behind them all.
    tiles.start(0, 1);
    if (!kEarlyWeights) weights.start();
    tiles.start(1, kStages);
    load_for_epilogue();
    if (!kEarlyWeights) weights.find_max_scales(base + memory::kTables);
    multiply(tiles, weights, work, [] {}, sums);
    // Every stage holds the same token scales, and by now no copy into stage 0 is in flight.
    if constexpr (kPerTokenScales) TokenScales<kTokens>(tiles.token_scales(0, 0)).apply(sums);
  }

  write_partials(operands, work, work.first_token, base, weights, sums);
  if (!kHoldsResiduals) residuals.load(work, epilogue);
  reduce_and_store(work, base, epilogue, residuals);
}
