// The whole product: tries the kinds that suit the operands, from the fastest, until one is in
// range.
#pragma once

#include <type_traits>

#include "float_product.h"
#include "float_row_product.h"
#include "fp8.h"
#include "integer_product.h"
#include "paired_product.h"
#include "slabs.h"

#if defined(HAS_AMX_PRODUCT)
#include "amx_row_product.h"
using BestBf16Product = AmxProduct;
using BestBf16RowProduct = AmxRowProduct;
#elif defined(HAS_BF16_PRODUCT)
#include "bf16_product.h"
using BestBf16Product = Bf16Product;
using BestBf16RowProduct = Bf16Product;
#endif

// W4A16 or W4A8.
template <class Product>
Outcome multiply_floats(const MultiplyOperands& operands) {
  const auto finish_row = operands.mode == Mode::kFp8 ? round_row_to_fp8<Product> : nullptr;
  return multiply_in_slabs<Product>(operands, {Product::stage, finish_row});
}

inline Outcome multiply(const MultiplyOperands& operands) {
  if (operands.mode != Mode::kMxfp4) {
#ifdef HAS_BF16_PRODUCT
    if (operands.x.type == Type::kBf16) {
      const Outcome outcome = operands.x.rows == 1 ? multiply_floats<BestBf16RowProduct>(operands)
                                                   : multiply_floats<BestBf16Product>(operands);
      if (outcome != Outcome::kOutOfRange) return outcome;
    }
#endif
    if (operands.x.rows == 1) {
      const Outcome outcome = multiply_floats<FloatRowProduct>(operands);
      if (outcome != Outcome::kOutOfRange) return outcome;
    }
    return multiply_floats<FloatProduct>(operands);
  }
#ifdef HAS_AMX_PRODUCT
  if (operands.x.rows >= AmxProduct::kLeastQuantizedRows) {
    const Outcome outcome = multiply_in_slabs<AmxProduct>(operands, {AmxProduct::stage_quantized});
    if (outcome != Outcome::kOutOfRange) return outcome;
  }
#endif
  using Integers = std::conditional_t<kAddersAreIdle, PairedProduct, IntegerProduct>;
  const Outcome outcome = multiply_in_slabs<Integers>(operands, {Integers::stage});
  if (outcome != Outcome::kOutOfRange) return outcome;
  return multiply_in_slabs<FloatProduct>(operands, {FloatProduct::stage_quantized});
}
