// The entry points. Each takes a struct of operands.h, and returns false if there was no memory.
#include "experts/moe.h"
#include "format/quantize.h"
#include "products/multiply.h"

#pragma GCC visibility push(default)
extern "C" {

bool mxfp4_multiply(const MultiplyOperands* operands) { return multiply(*operands); }

bool mxfp4_moe(const MoeOperands* operands) { return moe(*operands); }

bool mxfp4_quantize(const QuantizeOperands* operands) {
  quantize(*operands);
  return true;
}
}
#pragma GCC visibility pop
