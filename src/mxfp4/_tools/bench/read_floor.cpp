// Reads a buffer and does nothing else, on the threads that a product would use.
#include "schedule/tasks.h"

struct Operands {
  ThreadPool pool;
  const u8* data;
  i64 bytes;
};

// A core keeps more reads in flight over many streams than over one, even with prefetch hints.
constexpr int kStreams = 16;
constexpr i64 kLeastBytes = 64 << 10;

static u64 fold(const u8* data, i64 bytes) {
  using Line = Vector<u64, kCacheLineBytes / sizeof(u64)>;
  // An odd number of lines keeps the streams out of each other's cache sets.
  const i64 lines = bytes / kCacheLineBytes / kStreams;
  const i64 stream_bytes = (lines && lines % 2 == 0 ? lines - 1 : lines) * kCacheLineBytes;
  Line lanes = {};
  for (i64 at = 0; at < stream_bytes; at += kCacheLineBytes) {
    UNROLL for (int i = 0; i < kStreams; ++i) lanes ^= load<Line>(data + i * stream_bytes + at);
  }
  u64 folded = 0;
  for (unsigned i = 0; i < sizeof(Line) / sizeof(u64); ++i) folded ^= lanes[i];
  for (i64 at = kStreams * stream_bytes; at < bytes; at += sizeof(u64)) {
    folded ^= load<u64>(data + at);
  }
  return folded;
}

// The exclusive or of all the buffer's 64-bit words.
extern "C" [[gnu::visibility("default")]] u64 read_floor(const void* argument) {
  const auto operands = load<Operands>(argument);
  const int workers = operands.pool.workers_for(operands.bytes, kLeastBytes);
  const i64 share = round_up(ceil_div(operands.bytes, workers), kCacheLineBytes);
  std::atomic<u64> folded = 0;
  Tasks::run(operands.pool, workers, workers, [&](int, i64 task) {
    folded ^= fold(operands.data + task * share, min(share, operands.bytes - task * share));
  });
  return folded;
}
