// The instructions of the kernel for other CPUs than AMD's with AVX-512 bf16.
#pragma once

#include "isa/avx512_vnni.h"
#include "isa/bf16_pairs.h"
