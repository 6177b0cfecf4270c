// The entry points. Each takes a struct of operands.h, at any alignment.
#include "experts/moe.h"
#include "format/quantize.h"
#include "products/multiply.h"

#pragma GCC visibility push(default)
extern "C" {

// False if there was no memory.
bool mxfp4_multiply(const void* operands) { return multiply(load<MultiplyOperands>(operands)); }

// The same.
bool mxfp4_moe(const void* operands) { return moe(load<MoeOperands>(operands)); }

void mxfp4_quantize(const void* operands) { quantize(load<QuantizeOperands>(operands)); }
}
#pragma GCC visibility pop
