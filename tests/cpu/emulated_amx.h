// emulated_bf16.h, with amx.h's instructions as Intel's manual defines them.
//
// Sums and weights are as narrow as the portable kernel's vectors. What would fault on a CPU traps.
#pragma once

#include "emulated_bf16.h"

#define HAS_AMX_PRODUCT

constexpr int kTileRegisters = 8;
constexpr int kTileRegisterRows = 16;

inline Words subtract_or_zero(Words a, Words b) {
  using Halves = Vector<u16, 2 * kLanes>;
  return Words(max(Halves(a), Halves(b)) - Halves(b));
}

struct TileRegisters {
  bool configured;
  u32 words[kTileRegisters][kTileRegisterRows][kTileRegisterRows];
};

inline thread_local TileRegisters tile_registers;

inline void configure_tile_registers() { tile_registers = {true, {}}; }
inline void release_tile_registers() { tile_registers.configured = false; }

template <int kTile>
auto& tile_register() {
  static_assert(kTile < kTileRegisters);
  if (!tile_registers.configured) __builtin_trap();
  return tile_registers.words[kTile];
}

// amx_product.h keeps activations in these two. A row is a whole block, however narrow a vector is.
constexpr int tile_row_bytes(int tile) {
  return tile == 4 || tile == 5 ? kTileRegisterRows * sizeof(u32) : sizeof(Words);
}

template <int kTile>
void zero_tile() {
  std::memset(tile_register<kTile>(), 0, sizeof tile_register<kTile>());
}

template <int kTile>
void load_tile(const void* from, i64 stride) {
  for (int row = 0; row < kTileRegisterRows; ++row) {
    std::memcpy(tile_register<kTile>()[row], static_cast<const u8*>(from) + row * stride,
                tile_row_bytes(kTile));
  }
}

template <int kTile>
void store_tile(void* to, i64 stride) {
  for (int row = 0; row < kTileRegisterRows; ++row) {
    std::memcpy(static_cast<u8*>(to) + row * stride, tile_register<kTile>()[row],
                tile_row_bytes(kTile));
  }
}

template <int kSums, int kActivations, int kWeights>
void add_tile_products() {
  static_assert(kSums != kActivations && kSums != kWeights && kActivations != kWeights);
  static_assert(tile_row_bytes(kActivations) == kTileRegisterRows * sizeof(u32));
  static_assert(tile_row_bytes(kSums) == tile_row_bytes(kWeights));
  auto &sums = tile_register<kSums>(), &x = tile_register<kActivations>();
  const auto& weights = tile_register<kWeights>();
  for (int row = 0; row < kTileRegisterRows; ++row) {
    // The pairs' first and second elements are summed apart.
    Floats halves[2] = {};
    for (int pair = 0; pair < kTileRegisterRows; ++pair) {
      for (int half = 0; half < 2; ++half) {
        add_flushed_product(halves[half], load<Words>(weights[pair]) >> 16 * half,
                            broadcast<Words>(x[row][pair] >> 16 * half));
      }
    }
    store(sums[row], flushed(flushed(load<Floats>(sums[row])) + flushed(halves[0] + halves[1])));
  }
}
