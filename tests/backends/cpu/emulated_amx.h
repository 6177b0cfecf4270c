// emulated_bf16.h, with amx.h's instructions as Intel's manual defines them.
//
// Sums are as narrow as the portable kernel's vectors. What would fault on a CPU traps.
#pragma once

#include "isa/emulated_bf16.h"

#define HAS_AMX_PRODUCT

constexpr int kTileRegisters = 8;
constexpr int kTileRegisterRows = 16;

inline Words subtract_or_zero(Words a, Words b) {
  using Halves = Vector<u16, 2 * kLanes>;
  return Words(max(Halves(a), Halves(b)) - Halves(b));
}

inline Words repeat_quad(const void* from) { return load<Words>(from); }

struct TileShape {
  int rows, row_bytes;
};

struct TileRegister : TileShape {
  u32 words[kTileRegisterRows][kTileRegisterRows];
};

inline thread_local TileRegister tile_registers[kTileRegisters];

inline void configure_tile_registers(const TileShape (&shapes)[kTileRegisters]) {
  for (int tile = 0; tile < kTileRegisters; ++tile) tile_registers[tile] = {shapes[tile], {}};
}
inline void release_tile_registers() { configure_tile_registers({}); }

template <int kTile>
TileRegister& tile_register() {
  static_assert(kTile < kTileRegisters);
  if (!tile_registers[kTile].rows) __builtin_trap();
  return tile_registers[kTile];
}

template <int kTile>
void zero_tile() {
  std::memset(tile_register<kTile>().words, 0, sizeof(TileRegister::words));
}

template <int kTile>
void load_tile(const void* from, i64 stride) {
  TileRegister& tile = tile_register<kTile>();
  for (int row = 0; row < tile.rows; ++row) {
    std::memcpy(tile.words[row], static_cast<const u8*>(from) + row * stride, tile.row_bytes);
  }
}

template <int kTile>
void stream_tile(const void* from, i64 stride) {
  load_tile<kTile>(from, stride);
}

template <int kTile>
void store_tile(void* to, i64 stride) {
  const TileRegister& tile = tile_register<kTile>();
  for (int row = 0; row < tile.rows; ++row) {
    std::memcpy(static_cast<u8*>(to) + row * stride, tile.words[row], tile.row_bytes);
  }
}

template <int kSums, int kLeft, int kRight>
void add_tile_products() {
  static_assert(kSums != kLeft && kSums != kRight && kLeft != kRight);
  TileRegister& sums = tile_register<kSums>();
  const TileRegister &left = tile_register<kLeft>(), &right = tile_register<kRight>();
  if (sums.rows != left.rows || sums.row_bytes != right.row_bytes ||
      left.row_bytes != right.rows * int(sizeof(u32))) {
    __builtin_trap();
  }
  for (int row = 0; row < sums.rows; ++row) {
    // The pairs' first and second elements are summed apart.
    Floats halves[2] = {};
    for (int pair = 0; pair < right.rows; ++pair) {
      for (int half = 0; half < 2; ++half) {
        add_flushed_product(halves[half], load<Words>(right.words[pair]) >> 16 * half,
                            broadcast<Words>(left.words[row][pair] >> 16 * half));
      }
    }
    const Floats before = load<Floats>(sums.words[row]);
    store(sums.words[row], flushed(flushed(before) + flushed(halves[0] + halves[1])));
  }
}
