// The whole product: tries the microkernels that suit the operands, from the fastest, until one can
// represent the range of the activations.
#pragma once

#include <type_traits>

#include "format/fp8.h"
#include "products/float_product.h"
#include "products/float_row_product.h"
#include "products/integer_product.h"
#include "products/paired_product.h"
#include "schedule/slabs.h"

#if defined(HAS_AMX_PRODUCT)
#include "products/amx_row_product.h"
using BestBf16Product = AmxProduct;
using BestBf16RowProduct = AmxRowProduct;
#elif defined(HAS_BF16_PRODUCT)
#include "products/bf16_product.h"
using BestBf16Product = Bf16Product;
using BestBf16RowProduct = Bf16Product;
#endif

template <class Product>
Outcome multiply_as(Products products, const Staging<Product>& staging) {
  const MultiplyOperands& first = products.each[0];
  if (products.count == 1) return multiply_in_slabs(first, staging);
  const int workers =
      workers_for(first.pool, first.x.rows, first.weight.rows, first.x.blocks, products.count);
  return multiply_in_teams(products, max(workers, products.count), staging);
}

// W4A16 or W4A8.
template <class Product>
Outcome multiply_floats(Products products) {
  const auto finish_row = products.each[0].mode == Mode::kFp8 ? round_row_to_fp8<Product> : nullptr;
  return multiply_as<Product>(products, {Product::stage, finish_row});
}

// Several products must have the same few rows each, and the pool a thread for each. They try only
// the first microkernel, since one product's values must not change another's bits.
inline Outcome try_each_kind(Products products) {
  const MultiplyOperands& first = products.each[0];
  const auto is_final = [&](Outcome outcome) {
    return outcome != Outcome::kOutOfRange || products.count > 1;
  };
  if (first.mode != Mode::kMxfp4) {
#ifdef HAS_BF16_PRODUCT
    if (first.x.type == Type::kBf16) {
      const Outcome outcome = first.x.rows == 1 ? multiply_floats<BestBf16RowProduct>(products)
                                                : multiply_floats<BestBf16Product>(products);
      if (is_final(outcome)) return outcome;
    }
#endif
    if (first.x.rows == 1) {
      const Outcome outcome = multiply_floats<FloatRowProduct>(products);
      if (is_final(outcome)) return outcome;
    }
    return multiply_floats<FloatProduct>(products);
  }
#ifdef HAS_AMX_PRODUCT
  if (first.x.rows >= AmxProduct::kLeastQuantizedRows) {
    const Outcome outcome = multiply_as<AmxProduct>(products, {AmxProduct::stage_quantized});
    if (is_final(outcome)) return outcome;
  }
#endif
  using Integers = std::conditional_t<kAddersAreIdle, PairedProduct, IntegerProduct>;
  const Outcome outcome = multiply_as<Integers>(products, {Integers::stage});
  if (is_final(outcome)) return outcome;
  return multiply_as<FloatProduct>(products, {FloatProduct::stage_quantized});
}

// False if there was no memory.
inline bool multiply(Products products) {
  const Outcome outcome = try_each_kind(products);
  if (outcome != Outcome::kOutOfRange) return outcome == Outcome::kDone;
  for (int i = 0; i < products.count; ++i) {
    if (try_each_kind({products.each + i, 1}) != Outcome::kDone) return false;
  }
  return true;
}

inline bool multiply(const MultiplyOperands& operands) { return multiply(Products{&operands, 1}); }
