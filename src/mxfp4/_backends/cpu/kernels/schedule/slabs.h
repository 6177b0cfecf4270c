// Cuts a product into slabs, each as many rows as fit the scratch memory, and decides how the
// worker threads share each slab.
#pragma once

#include <optional>

#include "format/quantize.h"
#include "schedule/teams.h"

// To quantise or rotate more blocks than this in every worker costs more than sharing them does.
constexpr i64 kMostRepeatedBlocks = 1024;

// The same product for only some rows of x.
inline MultiplyOperands rows_of(MultiplyOperands operands, i64 first_row, i64 most_rows) {
  Activations& x = operands.x;
  x.data += first_row * x.row_bytes;
  if (x.scales) x.scales += first_row * x.blocks;
  x.rows = min(most_rows, x.rows - first_row);
  operands.out.data += first_row * operands.weight.rows * float_bytes(operands.out.type);
  return operands;
}

// For rows that teams cannot take. The workers stage one copy together.
template <class Product>
Outcome multiply_together(const MultiplyOperands& slab, int workers,
                          const Staging<Product>& staging) {
  const Schedule schedule(workers, slab.x.rows, slab.weight.rows,
                          StagedSlab<Product>::row_bytes(slab.x.blocks),
                          Microkernel<Product>::kMostRows);
  StagedSlab<Product> x(slab.x.rows, slab.x.blocks);
  const Buffer<TileRow> totals(workers * schedule.task_totals());
  if (!x || !totals) return Outcome::kOutOfMemory;

  // Staging and multiplying share one parallel region, since waking the pool can cost more than a
  // small product.
  Tasks rows(workers, slab.x.rows), tasks(workers, schedule.tasks());
  std::atomic<bool> in_range = true;
  slab.pool.run(workers, [&](int worker) {
    rows.finish(worker, [&](i64 row) {
      if (!x.fill_row(slab.x, row, staging)) in_range = false;
    });
    if (!in_range) return;
    TileRow* own_totals = totals.data() + worker * schedule.task_totals();
    const Microkernel<Product> microkernel(slab.x.rows);
    tasks.take(worker,
               [&](i64 task) { run_task(slab, x, schedule[task], microkernel, own_totals); });
  });
  return in_range ? Outcome::kDone : Outcome::kOutOfRange;
}

template <class Product>
Outcome multiply_slab(MultiplyOperands slab, const Staging<Product>& staging) {
  Activations& x = slab.x;
  const int workers = workers_for(slab.pool, x.rows, slab.weight.rows, x.blocks);
  const i64 team_rows =
      rows_of_team(workers, x.rows, slab.weight.rows, StagedSlab<Product>::row_bytes(x.blocks),
                   Microkernel<Product>::kMostRows);
  const bool is_costly = team_rows * x.blocks > kMostRepeatedBlocks && workers > 1;
  std::optional<Buffer<u8>> quantized;
  if (is_costly && slab.mode == Mode::kMxfp4 && x.type != Type::kMxfp4) {
    // Codes are a fraction of the staged rows' size, so they are cheap to share.
    const i64 row_bytes = x.blocks * kBlockBytes;
    if (!quantized.emplace(x.rows * (row_bytes + x.blocks))) return Outcome::kOutOfMemory;
    u8 *const codes = quantized->data(), *const scales = codes + x.rows * row_bytes;
    quantize({slab.pool, x, codes, scales});
    x = {codes, scales, row_bytes, x.rows, x.blocks, Type::kMxfp4, x.rule_carry, false};
  }
  if (!team_rows || (is_costly && x.rotate)) return multiply_together(slab, workers, staging);

  const int teams = int(ceil_div(x.rows, team_rows));
  const Buffer<MultiplyOperands> parts(teams);
  if (!parts) return Outcome::kOutOfMemory;
  for (int i = 0; i < teams; ++i) parts.data()[i] = rows_of(slab, i * team_rows, team_rows);
  return multiply_in_teams({parts.data(), teams}, workers, staging);
}

template <class Product>
Outcome multiply_in_slabs(const MultiplyOperands& whole, const Staging<Product>& staging) {
  const i64 most_rows = kSlabBytes / StagedSlab<Product>::row_bytes(whole.x.blocks);
  const i64 slab_rows = even_rows(whole.x.rows, most_rows, Microkernel<Product>::kMostRows);
  for (i64 first_row = 0; first_row < whole.x.rows; first_row += slab_rows) {
    const Outcome outcome = multiply_slab(rows_of(whole, first_row, slab_rows), staging);
    if (outcome != Outcome::kDone) return outcome;
  }
  return Outcome::kDone;
}
