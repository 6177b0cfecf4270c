// The instructions of avx512_bf16.h, and those that amx_product.h needs.
//
// AMX has eight tile registers. Each is up to kTileRegisterRows rows, a stride apart in memory.
// They are not GCC's intrinsics, which do not tell the compiler what memory they read.
#pragma once

#include "isa/avx512_bf16.h"

#define HAS_AMX_PRODUCT

constexpr int kTileRegisters = 8;
constexpr int kTileRegisterRows = 16;

// In each half of each lane, as unsigned numbers.
INLINE Words subtract_or_zero(Words a, Words b) {
  return Words(_mm512_subs_epu16(__m512i(a), __m512i(b)));
}

// A block's codes, in every quad.
INLINE Words repeat_quad(const void* from) {
  return Words(_mm512_broadcast_i32x4(load<__m128i>(from)));
}

struct TileShape {
  int rows, row_bytes;
};

// A thread needs this before it uses a tile register.
INLINE void configure_tile_registers(const TileShape (&shapes)[kTileRegisters]) {
  struct {
    u8 palette = 1, start_row = 0, reserved[14] = {};
    u16 row_bytes[16] = {};
    u8 rows[16] = {};
  } config;
  static_assert(sizeof config == 64);
  for (int tile = 0; tile < kTileRegisters; ++tile) {
    config.row_bytes[tile] = shapes[tile].row_bytes;
    config.rows[tile] = shapes[tile].rows;
  }
  asm volatile("ldtilecfg %0" : : "m"(config));
}

// Until then, the operating system saves 8 KiB more at each switch of threads.
INLINE void release_tile_registers() { asm volatile("tilerelease"); }

template <int kTile>
INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

template <int kTile>
INLINE void load_tile(const void* from, i64 stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kTile) : "memory");
}

// The same, for memory that should not push other lines out of L1.
template <int kTile>
INLINE void stream_tile(const void* from, i64 stride) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kTile) : "memory");
}

template <int kTile>
INLINE void store_tile(void* to, i64 stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(kTile) : "memory");
}

// To row r of kSums, adds the products of each row k of kRight with pair k of kLeft's row r.
// Subnormals count as zero, in and out.
template <int kSums, int kLeft, int kRight>
INLINE void add_tile_products() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
}
