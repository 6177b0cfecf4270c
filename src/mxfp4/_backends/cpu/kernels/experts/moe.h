// A mixture of experts. Each expert gathers its tokens and runs multiply.h's product twice, and
// then each token adds up its picks in their own order. No choice of threads changes a bit.
#pragma once

#include "experts/gate.h"
#include "experts/picks.h"
#include "products/multiply.h"

// Copying or gating fewer values than this is not worth a thread of its own.
constexpr i64 kLeastRowValues = 1 << 15;
// With no more rows than this, an expert alone would spend much of its time starting and joining
// threads.
constexpr i64 kMostSideBySideRows = 8;

template <class Body>
void for_each_row(const ThreadPool& pool, i64 rows, i64 width, const Body& body) {
  const int workers = pool.workers_for(double(rows) * width, kLeastRowValues);
  Tasks::run(pool, workers, rows, [&](int, i64 row) { body(row); });
}

class Mixture {
 public:
  // `outputs` gets a row of float32 for each slot.
  Mixture(const MoeOperands& operands, const SortedPicks& sorted, float* outputs)
      : in_(operands), sorted_(sorted), outputs_(outputs) {}

  static bool is_whole_layer(const MoeOperands& in) { return in.picks.weights; }
  static i64 width(const MoeOperands& in) {
    return (is_whole_layer(in) ? in.down : in.gate_up).first.rows;
  }

  // Several experts run side by side, as `multiply` allows. False if there was no memory.
  bool run_experts(const i64* experts, int count, const ThreadPool& pool) const {
    const i64 rows = sorted_.rows(experts[0]), all_rows = count * rows;
    const i64 hidden = in_.x.blocks * kBlockValues, value_bytes = float_bytes(in_.x.type);
    const auto outputs_of = [&](int i) {
      return outputs_ + sorted_.first_slot(experts[i]) * width(in_);
    };

    const Buffer<u8> tokens(all_rows * hidden * value_bytes);
    const Buffer<MultiplyOperands> products(count);
    if (!tokens || !products) return false;
    for_each_row(pool, all_rows, hidden, [&](i64 row) {
      const i64 slot = sorted_.first_slot(experts[row / rows]) + row % rows;
      std::memcpy(tokens.data() + row * hidden * value_bytes,
                  in_.x.data + sorted_.pick(slot) / in_.picks.top_k * in_.x.row_bytes,
                  hidden * value_bytes);
    });
    // Expert i's product with its part of `values`.
    const auto set_product = [&](int i, const Stack& stack, const Buffer<u8>& values, i64 k,
                                 float* sums) {
      products.data()[i] =
          product(pool, stack, experts[i], values.data() + i * rows * k * value_bytes, k, sums);
    };
    if (!is_whole_layer(in_)) {
      for (int i = 0; i < count; ++i) set_product(i, in_.gate_up, tokens, hidden, outputs_of(i));
      return multiply({products.data(), count});
    }

    const i64 inner = in_.gate_up.first.rows / 2, bias_bytes = float_bytes(in_.gate_up.bias_type);
    const Buffer<float> pairs(all_rows * 2 * inner);
    const Buffer<u8> gated(all_rows * inner * value_bytes),
        paired_biases(count * 2 * inner * bias_bytes);
    if (!pairs || !gated || !paired_biases) return false;
    for (int i = 0; i < count; ++i) {
      set_product(i, in_.gate_up, tokens, hidden, pairs.data() + i * rows * 2 * inner);
      if (const u8*& bias = products.data()[i].out.bias; bias && in_.gate.bias_is_halves) {
        u8* const paired = paired_biases.data() + i * 2 * inner * bias_bytes;
        (bias_bytes == sizeof(u16) ? alternate<u16> : alternate<u32>)(bias, inner, paired);
        bias = paired;
      }
    }
    if (!multiply({products.data(), count})) return false;
    for_each_row(pool, all_rows, inner, [&](i64 row) {
      gate_row(in_.gate, pairs.data() + row * 2 * inner, inner, in_.x.type,
               gated.data() + row * inner * value_bytes);
    });
    for (int i = 0; i < count; ++i) set_product(i, in_.down, gated, inner, outputs_of(i));
    return multiply({products.data(), count});
  }

  void sum_picks(i64 token) const {
    const Picks& picks = in_.picks;
    const i64 hidden = width(in_), value_bytes = float_bytes(in_.x.type);
    // The first pick that is kept has a row of its own, in which the total can grow.
    float* total = nullptr;
    for (i64 pick = token * picks.top_k; pick < (token + 1) * picks.top_k; ++pick) {
      if (sorted_.slot(pick) == SortedPicks::kSkipped) continue;
      const u8* at = picks.weights + pick * float_bytes(picks.weight_type);
      const float weight = load_floats(picks.weight_type, at, 1)[0];
      float* const row = outputs_ + sorted_.slot(pick) * hidden;
      for (i64 i = 0; i < hidden; i += kLanes) {
        const Floats so_far = total ? load<Floats>(total + i) : Floats{};
        store((total ? total : row) + i, so_far + weight * load<Floats>(row + i));
      }
      if (!total) total = row;
    }
    for (i64 i = 0; i < hidden; i += kLanes) {
      store_floats(in_.x.type, in_.out + (token * hidden + i) * value_bytes,
                   total ? load<Floats>(total + i) : Floats{});
    }
  }

  void scatter(i64 slot) const {
    const i64 row_bytes = width(in_) * sizeof(float);
    std::memcpy(in_.out + sorted_.pick(slot) * row_bytes, outputs_ + slot * width(in_), row_bytes);
  }

 private:
  template <class Value>
  static void alternate(const u8* halves, i64 count, u8* pairs) {
    for (i64 i = 0; i < count; ++i) {
      store(pairs + 2 * i * sizeof(Value), load<Value>(halves + i * sizeof(Value)));
      store(pairs + (2 * i + 1) * sizeof(Value), load<Value>(halves + (count + i) * sizeof(Value)));
    }
  }

  MultiplyOperands product(const ThreadPool& pool, const Stack& stack, i64 expert, const u8* values,
                           i64 k, float* sums) const {
    const i64 rows = sorted_.rows(expert),
              bias_row_bytes = stack.first.rows * float_bytes(stack.bias_type);
    const u8* bias = stack.bias ? stack.bias + expert * bias_row_bytes : nullptr;
    const i64 blocks = k / kBlockValues;
    Weight weight = stack.first;
    weight.codes += expert * weight.rows * blocks * kBlockBytes;
    weight.scales +=
        expert * weight.rows * (weight.shuffled ? round_up(blocks, kScaleTileBlocks) : blocks);
    const Activations x{
        values,           nullptr,     k * float_bytes(in_.x.type), rows, blocks, in_.x.type,
        in_.x.rule_carry, stack.rotate};
    const Output out{reinterpret_cast<u8*>(sums), Type::kFp32, bias, stack.bias_type};
    return {pool, x, weight, out, in_.mode};
  }

  const MoeOperands& in_;
  const SortedPicks& sorted_;
  float* outputs_;
};

// False if there was no memory.
inline bool moe(const MoeOperands& in) {
  const i64 experts = in.picks.experts, width = Mixture::width(in);
  const SortedPicks sorted(in.picks, in.x.rows * in.picks.top_k);
  if (!sorted) return false;
  const i64 slots = sorted.first_slot(experts);
  const Buffer<float> outputs(max<i64>(slots, 1) * width);
  const Buffer<i64> order(experts);
  if (!outputs || !order) return false;
  const Mixture mixture(in, sorted, outputs.data());

  // The busiest expert first. One with too large a share of the work that is left gets all the
  // threads, together with any that have the same few rows. The others get one each, and so never
  // wait for one another.
  const auto work = [&](i64 expert) { return sorted.rows(expert) + kDecodingRows; };
  i64 *next = order.data(), *end = next, work_left = 0;
  for (i64 expert = 0; expert < experts; ++expert) {
    if (sorted.rows(expert)) work_left += work(*end++ = expert);
  }
  std::sort(next, end, [&](i64 a, i64 b) { return work(a) > work(b); });
  while (next < end && work(*next) * in.pool.threads * kTasksPerWorker > work_left) {
    const i64 rows = sorted.rows(*next);
    const i64 most = rows > kMostSideBySideRows
                         ? 1
                         : min(min<i64>(in.pool.threads, kMostWorkers), i64(end - next));
    int count = 1;
    while (count < most && sorted.rows(next[count]) == rows) ++count;
    if (!mixture.run_experts(next, count, in.pool)) return false;
    work_left -= count * work(*next);
    next += count;
  }
  std::atomic<i64> taken = 0;
  std::atomic<bool> had_memory = true;
  const double block_products = double(work_left) * in.gate_up.first.rows * in.x.blocks;
  in.pool.run(in.pool.workers_for(block_products, kLeastBlockProducts), [&](int) {
    for (i64 i; (i = taken++) < end - next;) {
      if (!mixture.run_experts(next + i, 1, ThreadPool{nullptr, 1})) had_memory = false;
    }
  });
  if (!had_memory) return false;

  if (Mixture::is_whole_layer(in)) {
    const auto sum = [&](i64 token) { mixture.sum_picks(token); };
    for_each_row(in.pool, in.x.rows, in.picks.top_k * width, sum);
  } else {
    for_each_row(in.pool, slots, width, [&](i64 slot) { mixture.scatter(slot); });
  }
  return true;
}
